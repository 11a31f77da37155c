//! The flags that say where results go.

use std::path::PathBuf;

use clap::{Args, ValueEnum};
use stress_launch::Failure;

#[derive(Args, Clone, Debug)]
#[command(next_help_heading = "Output")]
pub struct OutputFlags {
    #[command(flatten)]
    pub watch: WatchFlags,
    /// Store the results in this folder
    #[arg(long, value_name = "DIR")]
    pub out: Option<PathBuf>,
    /// Write a tab-separated line for every action
    #[arg(long, value_name = "FILE")]
    pub log_actions: Option<PathBuf>,
    /// Write a JSON line for every Infer, with its times, token counts and finish reason
    #[arg(long, value_name = "FILE")]
    pub log_requests: Option<PathBuf>,
    /// Replace an earlier run's results
    #[arg(long)]
    pub overwrite: bool,
    /// off, error, warn, info or debug [default: warn, or $RUST_LOG]
    #[arg(long, value_name = "LEVEL")]
    pub log_level: Option<tracing::level_filters::LevelFilter>,
}

/// How a run or a check is watched as it goes.
#[derive(Args, Clone, Debug)]
pub struct WatchFlags {
    /// How to show the run as it goes; live is a full-screen view
    #[arg(long, value_name = "F", default_value = "table", ignore_case = true)]
    pub format: Format,
    /// Serve /metrics here during the run: host:port, or a port of 127.0.0.1
    #[arg(long, value_name = "ADDRESS", value_parser = listening_address)]
    pub prometheus: Option<String>,
}

fn listening_address(text: &str) -> Result<String, &'static str> {
    let (host, port) = text.trim().rsplit_once(':').unwrap_or(("", text.trim()));
    let port = port.parse::<u16>().ok().filter(|_| !host.contains('/'));
    let port = port.ok_or("expected a port, host:port or [::1]:port")?;
    Ok(format!("{}:{port}", if host.is_empty() { "127.0.0.1" } else { host }))
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Format {
    Table,
    Clockwork,
    Jsonl,
    Live,
}

/// Why the place that `flag` names cannot take results.
pub fn unusable_output(flag: &str, error: stress_report::Error) -> Failure {
    let is_taken = matches!(error, stress_report::Error::AlreadyThere { .. });
    let hint = if is_taken { "; choose another place, or pass --overwrite" } else { "" };
    Failure::bad_input(format!("{flag}: {error}{hint}"))
}
