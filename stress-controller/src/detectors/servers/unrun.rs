//! `incomplete` for a model that was sent Infers and did not run them: a cache answered for it, or
//! all were shed.

use clockwork_proto::ActionKind;
use gpu_health::{Conclusion, Finding, Kind, Stage};

use super::times::{ByModel, LEAST_INFERS};
use crate::{
    detectors::{
        checker::{Checker, Event, Served},
        records::{GpuRecord, Records},
    },
    types::{Cache, Count},
};

#[derive(Default)]
struct Answers {
    served: u64,
    shed: u64,
    /// These are the server's counts.
    ran: u64,
    cache_hits: u64,
    cache: Cache,
}

impl Answers {
    /// Why it was not tested, and what would mend that.
    fn lack(&self, verifies: bool) -> Option<(String, &'static str)> {
        let [ran, hits, shed] = [self.ran, self.cache_hits, self.shed].map(Count);
        if self.served == 0 && self.shed >= LEAST_INFERS {
            let remedy =
                "See why the server or its gateway turns that model away, or lower --rate.";
            Some((format!("all {shed} of its Infers were turned away"), remedy))
        } else if self.ran < LEAST_INFERS.min(self.cache_hits)
            || (self.cache == Cache::Own && self.ran == 0 && self.served >= LEAST_INFERS)
        {
            let remedy =
                "Turn its response cache off, or give it more varied requests with --input.";
            Some((format!("it ran {ran} times, and the response cache answered {hits}"), remedy))
        } else if self.cache == Cache::InStepWithRepeats {
            let remedy = "Turn that step's response cache off, or give the model seeded inputs.";
            Some(("a step's response cache answers its sample requests".into(), remedy))
        } else if self.cache != Cache::None && verifies {
            let remedy = "Turn its response cache off, or leave it out of a run with --verify.";
            Some(("its outputs cannot be verified, since a cache repeats them".into(), remedy))
        } else {
            None
        }
    }
}

#[derive(Default)]
pub(super) struct UnrunModel(ByModel<Answers>);

impl Checker for UnrunModel {
    fn kind(&self) -> Kind {
        Kind::Incomplete
    }

    fn on_event(&mut self, event: &Event<'_>, _: &mut Records) {
        match *event {
            Event::Served(Served { sample, .. }) if sample.kind == ActionKind::Infer => {
                self.0.of(sample.gpu, sample.entry).served += 1
            }
            Event::Shed { gpu, entry } => self.0.of(gpu, entry).shed += 1,
            Event::Counted { gpu, entry, counted } => {
                let answers = self.0.of(gpu, entry);
                answers.ran += counted.count;
                answers.cache_hits += counted.cache_hits;
                answers.cache = counted.cache;
            }
            _ => {}
        }
    }

    /// It clears no GPU: that is for the check of whether the run was cut short.
    fn conclude(&self, gpu: &GpuRecord, run: &Records) -> Conclusion {
        let finding = |(entry, answers): (u32, &Answers)| {
            let (why, remedy) = answers.lack(run.settings.verify.is_some())?;
            let finding = Finding::new(format!("the model was not tested: {why}")).remedy(remedy);
            Some(
                finding
                    .model(run.standard.model(entry))
                    .text("cause", "not-run")
                    .text("check", "model"),
            )
        };
        let models = self.0.on(gpu).filter(|_| run.stage == Stage::End);
        Conclusion::found_or(models.filter_map(finding), Conclusion::NotApplicable)
    }
}
