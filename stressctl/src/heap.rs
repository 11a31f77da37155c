//! Keeps the heap from creeping up in a long run of a large fleet.

/// Each report on thousands of GPUs is a block of megabytes that is soon freed. glibc would learn
/// to put these on the heap, where small blocks split the hole before the next report can use it.
pub fn return_large_blocks() {
    #[cfg(target_env = "gnu")]
    #[allow(unsafe_code)]
    // SAFETY: `mallopt` takes two integers, and no other thread has started.
    unsafe {
        use nix::libc::{M_MMAP_THRESHOLD, M_TRIM_THRESHOLD, mallopt};
        mallopt(M_MMAP_THRESHOLD, 1 << 20);
        // Fixing the first also fixes this one, at a size that would trim after every large input.
        mallopt(M_TRIM_THRESHOLD, 4 << 20);
    }
}
