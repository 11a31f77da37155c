//! Logs on stderr, as `--log-level` or else `RUST_LOG` asks.

use tracing::level_filters::LevelFilter;
use tracing_subscriber::{filter::Targets, fmt, prelude::*};

use crate::terminal::say;

/// How the names of our crates begin.
const OUR_TARGETS: [&str; 3] = ["stress", "worker", "clockwork"];

pub fn start(level: Option<LevelFilter>) {
    let targets = level.is_none().then(from_environment).flatten().unwrap_or_default();
    let level = level.or(targets.default_level()).unwrap_or(LevelFilter::WARN);
    let lines = fmt::layer().with_writer(std::io::stderr).with_target(false);
    let logger = tracing_subscriber::registry().with(lines.log_internal_errors(false));
    let _ = logger.with(targets.with_default(level)).try_init();
}

/// The variable may be meant for another program, so a bad one does not stop this one.
fn from_environment() -> Option<Targets> {
    let value = std::env::var_os("RUST_LOG").filter(|value| !value.is_empty())?;
    // Any word parses as a target, a misspelled level too.
    let is_ours = |(name, _): (&str, _)| OUR_TARGETS.iter().any(|start| name.starts_with(start));
    let applies = |asked: &Targets| asked.default_level().is_some() || asked.iter().any(is_ours);
    let targets = value.to_string_lossy().parse().ok().filter(applies);
    if targets.is_none() {
        let expected =
            "off, error, warn, info, debug or trace, or a list such as stress_controller=debug";
        say(format!("note: RUST_LOG={value:?} is ignored: expected {expected}"));
    }
    targets
}
