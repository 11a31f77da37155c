//! Among a thousand workers, none is still in the cache when its turn comes. Asked for all at once,
//! its memory arrives together; left alone, it comes a line at a time.

const LINE_BYTES: usize = 64;
/// Of anything larger, a turn would use too little.
const MOST_BYTES: usize = 12 << 10;

/// Has the processor begin to fetch `value`, unless it is large.
#[inline]
pub fn prefetch<T: ?Sized>(value: &T) {
    let (start, bytes) = (std::ptr::from_ref(value).cast::<i8>(), size_of_val(value));
    if (1..=MOST_BYTES).contains(&bytes) {
        for line in 0..bytes.div_ceil(LINE_BYTES) {
            prefetch_line(start.wrapping_add(line * LINE_BYTES));
        }
        prefetch_line(start.wrapping_add(bytes - 1));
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
