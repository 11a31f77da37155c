//! The flags that say when a request is met.

use std::time::Duration;

use clap::Args;
use serde::Serialize;
use stress_launch::Failure;

use super::{LoadFlags, values::Span};

#[derive(Args, Clone, Debug, Default, Serialize)]
#[serde(rename_all = "kebab-case")]
pub struct SloFlags {
    /// A request is met if it is served this soon after it was due, or in a closed loop sent
    #[arg(long, value_name = "T", help_heading = "SLO")]
    pub slo: Option<Span>,
    /// On LLM servers, only if its first token comes this soon
    #[arg(long, value_name = "T", help_heading = "SLO")]
    pub slo_ttft: Option<Span>,
    /// On LLM servers, only if its later tokens take at most this long each, on average
    #[arg(long, value_name = "T", help_heading = "SLO")]
    pub slo_tpot: Option<Span>,
}

impl SloFlags {
    /// On the whole request, on TTFT and on TPOT.
    pub fn limits(&self) -> [Option<Duration>; 3] {
        [self.slo, self.slo_ttft, self.slo_tpot].map(|slo| slo.map(|span| span.0))
    }

    pub fn are_given(&self) -> bool {
        self.limits() != [None; 3]
    }

    /// Call [`LoadFlags::resolve`] first.
    pub fn check(&self, timeout: Span, load: &mut LoadFlags) -> Result<(), Failure> {
        for (flag, slo) in [("slo", self.slo), ("slo-ttft", self.slo_ttft)] {
            if let Some(slo) = slo.filter(|slo| slo.0 > timeout.0) {
                return Err(Failure::bad_input(format!(
                    "--{flag}: {slo} is longer than a request may wait, which is {timeout}; raise --timeout"
                )));
            }
        }
        if load.no_infer && self.are_given() {
            return Err(Failure::bad_input("--no-infer: an SLO is for Infers"));
        }
        load.need_tokens_for(&[
            ("slo-ttft", self.slo_ttft.is_some()),
            ("slo-tpot", self.slo_tpot.is_some()),
        ])
    }
}
