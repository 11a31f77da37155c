//! Among a thousand workers, none is still in the cache when its turn comes. Asked for all at once,
//! its memory arrives while the socket is read; left alone, it comes a line at a time.

const LINE_BYTES: usize = 64;
/// Enough for the lanes of eight GPUs. Of anything larger, a turn would use too little.
const MOST_BYTES: usize = 12 << 10;

/// Has the processor begin to fetch `value`, unless it is large.
#[inline]
pub(crate) fn prefetch<T: ?Sized>(value: &T) {
    let (start, bytes) = (std::ptr::from_ref(value).cast::<i8>(), size_of_val(value));
    if (1..=MOST_BYTES).contains(&bytes) {
        let offsets = (0..bytes).step_by(LINE_BYTES).chain([bytes - 1]);
        offsets.for_each(|offset| prefetch_line(start.wrapping_add(offset)));
    }
}

#[inline]
fn prefetch_line(_address: *const i8) {
    #[cfg(target_arch = "x86_64")]
    #[allow(unsafe_code)]
    // SAFETY: every x86-64 processor has SSE, and a prefetch is a hint that cannot fault.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T1>(_address);
    }
}
