//! The flags of open-loop load.

use clap::Args;
use serde::Serialize;
use stress_controller::policies::{Arrivals, OpenLoop, OpenLoopBuilder, Popularity};

use super::{
    LoadFlags, RunFlags,
    values::{Span, Spelled},
};
use crate::exit::Failure;

/// Those that only a run has. A search picks its own rates.
#[derive(Args, Clone, Debug, Serialize)]
#[command(next_help_heading = "Open loop")]
#[serde(rename_all = "kebab-case")]
pub struct OpenLoopFlags {
    /// Offer N requests a second over the fleet, instead of keeping every GPU busy
    #[arg(long, value_name = "N", conflicts_with = "no_infer")]
    pub rate: Option<f64>,
    /// Load what fits before the first request
    #[arg(long)]
    pub preload: bool,
    #[command(flatten)]
    #[serde(flatten)]
    pub traffic: TrafficFlags,
}

/// Unset ones stay unset in the stored settings, so that a closed loop's can be run again.
#[derive(Args, Clone, Debug, Serialize)]
#[command(next_help_heading = "Open loop")]
#[serde(rename_all = "kebab-case")]
pub struct TrafficFlags {
    /// A request is met if it is served this soon after it was due
    #[arg(long, value_name = "T")]
    pub slo: Option<Span>,
    /// poisson, constant, or gamma:CV for bursts [default: poisson]
    #[arg(long, value_name = "KIND")]
    pub arrivals: Option<Spelled<Arrivals>>,
    /// uniform or zipf:S, over the model copies [default: uniform]
    #[arg(long, value_name = "KIND")]
    pub popularity: Option<Spelled<Popularity>>,
    /// Drop requests while this many are waiting [default: 100000]
    #[arg(long, value_name = "N")]
    pub max_backlog: Option<u32>,
}

impl TrafficFlags {
    pub fn apply(&self, builder: OpenLoopBuilder, load: &LoadFlags) -> OpenLoopBuilder {
        let mut builder = builder
            .arrivals(self.arrivals.as_ref().map(|kind| kind.0).unwrap_or_default())
            .popularity(self.popularity.as_ref().map(|kind| kind.0).unwrap_or_default())
            .max_loads(load.max_loads)
            .max_infers(load.max_infers)
            .batch(load.batch)
            .churn(!load.no_churn);
        builder = self.slo.into_iter().fold(builder, |builder, slo| builder.slo(slo.0));
        builder = self.max_backlog.into_iter().fold(builder, OpenLoopBuilder::max_backlog);
        load.max_resident.into_iter().fold(builder, OpenLoopBuilder::max_resident)
    }

    pub fn check(&self, timeout: Span) -> Result<(), Failure> {
        match self.slo {
            Some(slo) if slo.0 > timeout.0 => Err(Failure::bad_input(format!(
                "--slo: {slo} is longer than a request may wait, which is {timeout}; raise --timeout"
            ))),
            _ => Ok(()),
        }
    }
}

impl RunFlags {
    /// The open loop that the flags ask for, if they do.
    pub fn open_loop(&mut self) -> Result<Option<OpenLoop>, Failure> {
        let OpenLoopFlags { rate, preload, traffic } = &self.open_loop;
        traffic.check(self.fleet.timeout)?;
        let Some(rate) = rate else { return self.open_loop.refuse_strays().map(|()| None) };
        let builder = traffic.apply(OpenLoop::at_rate(*rate), &self.load);
        Ok(Some(builder.preload(*preload || self.load.no_churn).build()?))
    }
}

impl OpenLoopFlags {
    fn refuse_strays(&self) -> Result<(), Failure> {
        let given = [
            ("slo", self.traffic.slo.is_some()),
            ("arrivals", self.traffic.arrivals.is_some()),
            ("popularity", self.traffic.popularity.is_some()),
            ("max-backlog", self.traffic.max_backlog.is_some()),
            ("preload", self.preload),
        ];
        given.iter().find(|(_, is_given)| *is_given).map_or(Ok(()), |(flag, _)| {
            Err(Failure::bad_input(format!(
                "--{flag} is for open-loop load: add --rate or --trace"
            )))
        })
    }
}
