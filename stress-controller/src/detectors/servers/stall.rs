//! `no-progress` on a server. With no profile, a wait is held to what that work usually takes.

use std::{collections::BTreeMap, time::Duration};

use clockwork_proto::ActionKind;
use gpu_health::{Conclusion, Finding, Kind, Stage};

use super::times::{ByModel, Times};
use crate::{
    detectors::{
        checker::{Checker, Event, Served},
        incidents::STALL_REMEDY,
        records::{GpuRecord, Records, series::Sides},
    },
    types::{Time, nanos},
};

/// Beyond the threshold, a wait may be this many times the usual.
const USUAL_TIMES: f64 = 4.0;

#[derive(Default)]
struct Waits {
    /// Until the first sign of life: the result, or a stream's first token.
    e2e: Times,
    prompt_tokens: Times,
    /// The longest for which nothing ended, and when that was over; `beside` a load or an unload.
    longest: Sides<(Duration, Time)>,
}

impl Waits {
    /// An LLM is silent while it reads a prompt, for as much longer as that is longer.
    fn usual_ns(&self) -> f64 {
        let longest_prompt = self.prompt_tokens.at(1.0) / self.prompt_tokens.at(0.5).max(1.0);
        self.e2e.at(0.5) * longest_prompt.max(1.0)
    }
}

#[derive(Default)]
pub(super) struct ServerStall(ByModel<BTreeMap<ActionKind, Waits>>);

impl Checker for ServerStall {
    fn kind(&self) -> Kind {
        Kind::NoProgress
    }

    fn on_event(&mut self, event: &Event<'_>, run: &mut Records) {
        let &Event::Served(&Served { sample, waited, beside_move, ref tokens, .. }) = event else {
            return;
        };
        let waits = self.0.of(sample.gpu, sample.entry).entry(sample.kind).or_default();
        // A first load may come from a cold disk.
        if waits.e2e.count > 0 || sample.kind == ActionKind::Infer {
            let longest = waits.longest.side(beside_move);
            *longest = (waited, run.now).max(*longest);
        }
        let stream = tokens.as_ref().and_then(|answer| answer.stream.as_ref());
        waits.e2e.add(stream.map_or(sample.measured.e2e_ns, |stream| nanos(stream.to_first)));
        if let Some(count) = tokens.as_ref().and_then(|it| it.counted.prompt.or(it.asked.prompt)) {
            waits.prompt_tokens.add(count.into());
        }
    }

    fn conclude(&self, gpu: &GpuRecord, run: &Records) -> Conclusion {
        if run.stage == Stage::Interval {
            return Conclusion::NotApplicable;
        }
        let all = self.0.on(gpu).flat_map(|(_, kinds)| kinds);
        let usual = |is_counted: &dyn Fn(ActionKind, &Waits) -> bool| {
            let counted = all.clone().filter(|&(&kind, waits)| is_counted(kind, waits));
            Duration::from_nanos(
                counted
                    .map(|(_, waits)| (USUAL_TIMES * waits.usual_ns()) as u64)
                    .max()
                    .unwrap_or(0),
            )
        };
        // Some servers serve nothing while they load, which is for `interference` to judge.
        let alone = usual(&|kind, _| kind == ActionKind::Infer);
        let (beside, repeated) = (usual(&|_, _| true), usual(&|_, waits| waits.e2e.count > 1));
        let longest_over = |beside: Duration| {
            let waits = all.clone().flat_map(|(&kind, Waits { longest, .. })| {
                [(longest.alone, alone), (longest.beside, beside.max(alone))]
                    .map(|(wait, usual)| (wait, usual, kind))
            });
            let stall = run.settings.thresholds.stall;
            waits.filter(|&((waited, _), usual, _)| waited >= stall + usual).max()
        };
        let finding = longest_over(beside).map(|((waited, at), _, kind)| {
            let message = if run.standard.workers.streams() && kind == ActionKind::Infer {
                format!("it gave no token for {waited:.1?} while a request was waiting")
            } else {
                format!("it completed no {} for {waited:.1?} while one was waiting", kind.name())
            };
            Finding::new(message)
                .remedy(STALL_REMEDY)
                .text("cause", "stall")
                .count("first_at_ns", (at - waited).0)
                .count("last_at_ns", at.0)
        });
        let why_not = "it stood still during a model's only load, which may just be slow: raise --cycles or --duration";
        Conclusion::of(finding, longest_over(repeated).is_none(), why_not)
    }
}
