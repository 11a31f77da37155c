//! What the benchmarks share: peers that do the least possible, and ways to measure from outside.

pub mod bare;
pub mod detection;
pub mod process;
pub mod reflector;

/// The middle one of three or more runs, by `key`.
pub fn median<T>(runs: usize, mut run: impl FnMut() -> T, key: impl Fn(&T) -> f64) -> T {
    let mut results: Vec<_> = (0..runs).map(|_| run()).collect();
    results.sort_by(|a, b| key(a).total_cmp(&key(b)));
    results.swap_remove(runs / 2)
}

/// Whether the part of this name was asked for: `cargo bench --bench loopback -- idle`.
pub fn is_wanted(part: &str) -> bool {
    let mut names =
        std::env::args().skip(1).filter(|argument| !argument.starts_with('-')).peekable();
    names.peek().is_none() || names.any(|name| name == part)
}
