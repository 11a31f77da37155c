//! Watching a run or a check as it goes: in the terminal, and from Prometheus.

mod board;
mod metrics;
mod screen;
mod server;
mod tokens;
mod view;

use std::{io::IsTerminal, time::Duration};

use serde_json::Value;
use stress_controller::{
    Builder,
    policies::{HealthCheck, Level},
};
use stress_launch::Failure;

pub use self::screen::Screen;
use self::{board::SharedBoard, server::Exporter};
use crate::{
    console::Console,
    flags::{Format, WatchFlags},
    terminal::say,
};

/// What is to be run.
#[derive(Clone, Default)]
pub struct Plan {
    pub warmup: Duration,
    /// `None` if it runs until something ends it.
    pub duration: Option<Duration>,
    pub check: Option<(HealthCheck, Level)>,
}

/// Keep it until the run is over. Dropping it gives the terminal back, and then waits for
/// Prometheus to fetch the verdict.
#[must_use]
pub struct Watch {
    screen: Option<Screen>,
    _exporter: Option<Exporter>,
    /// Whether the summary goes to stdout.
    pub prints_summary: bool,
}

impl Drop for Watch {
    fn drop(&mut self) {
        self.screen.iter().for_each(Screen::close);
    }
}

impl WatchFlags {
    /// Adds the observers that these flags ask for. `table` adds the one for the usual format.
    pub fn attach(
        &self,
        mut builder: Builder,
        plan: Plan,
        settings: Value,
        table: impl FnOnce(Builder, &Plan) -> Builder,
    ) -> Result<(Builder, Watch), Failure> {
        let mut format = self.format;
        let is_dumb = std::env::var_os("TERM").is_some_and(|name| name == "dumb");
        if format == Format::Live && (is_dumb || !std::io::stdout().is_terminal()) {
            say("note: --format live needs a terminal, so this is --format table".into());
            format = Format::Table;
        }
        let board = SharedBoard::new(plan.clone());
        let exporter = self.prometheus.as_deref().map(|at| Exporter::start(at, board.clone()));
        let exporter = exporter.transpose()?;
        let screen = (format == Format::Live).then(|| Screen::open(board.clone())).transpose()?;
        if exporter.is_some() || screen.is_some() {
            builder = builder.observer(board);
        }
        let builder = match format {
            Format::Table => table(builder, &plan),
            _ => builder.observer(Console::new(format, &plan, settings, screen.clone())),
        };
        let prints_summary = matches!(format, Format::Table | Format::Live);
        Ok((builder, Watch { screen, _exporter: exporter, prints_summary }))
    }
}
