//! The findings that need no method: incidents, and a run that was cut short.

use clockwork_proto::ActionKind;
use gpu_health::{
    Conclusion, Finding, Kind, LOST_COPY, Needs, NextAction, Stage, Test,
    text::{Count, Nanos, counting},
};

use super::{
    checker::Checker,
    incidents::{Incident, Occurrences, Place, STALL_REMEDY},
    records::{GpuRecord, Records},
};
use crate::report::Summary;

pub(super) fn checkers() -> Vec<Box<dyn Checker>> {
    use Kind::*;
    let kinds = [
        MissingWorker,
        Disconnect,
        Protocol,
        ActionErrors,
        Timeout,
        CorruptOutput,
        NoProgress,
        CapacityShrink,
    ];
    let reported = kinds.into_iter().map(|kind| Box::new(Reported(kind)) as _);
    reported.chain([Box::new(CutShort) as _]).collect()
}

struct Reported(Kind);

impl Checker for Reported {
    fn kind(&self) -> Kind {
        self.0
    }

    fn needs(&self) -> Needs {
        if matches!(self.0, Kind::MissingWorker | Kind::Disconnect) {
            Needs::Nothing
        } else {
            Needs::Work
        }
    }

    fn sum_up(&mut self, run: &mut Records, _: Option<&mut Summary>) -> Vec<Finding> {
        let finding = |(place, incident, seen): (Place, _, &Occurrences)| {
            describe(incident, seen, run)
                .at(run.worker(place.worker), place.gpu)
                .count("count", seen.count)
                .count("first_at_ns", seen.first.0)
                .count("last_at_ns", seen.last.0)
        };
        run.incidents.of_kind(self.0).map(finding).collect()
    }

    /// Any work tests for a kind that is all incidents. The others have checks of their own.
    fn conclude(&self, _: &GpuRecord, _: &Records) -> Conclusion {
        match self.0 {
            Kind::CorruptOutput | Kind::NoProgress | Kind::CapacityShrink => {
                Conclusion::NotApplicable
            }
            _ => Conclusion::Passed,
        }
    }
}

fn describe(incident: Incident, seen: &Occurrences, run: &Records) -> Finding {
    let Occurrences { count, sample, pages: (held, total), .. } = seen;
    let actions = counting(*count, "action");
    let times = if *count == 1 { String::new() } else { format!(" ({} times)", Count(*count)) };
    let quoting = |message| Finding::new(message).text("sample", sample);
    match incident {
        Incident::Error(status) => {
            let name = (run.capabilities.status_name)(status);
            quoting(format!("{actions} failed with {name}, such as: {sample}"))
                .count("status", status.0)
                .text("status_name", status.name().unwrap_or("unknown"))
        }
        Incident::WrongResult { test, may_be_ours } => {
            let results = counting(*count, "wrong result");
            let mut finding = quoting(format!("{results}, such as: {sample}"));
            finding.model = test.map(|test| test.model().into());
            let (cause, action, remedy) = if may_be_ours {
                finding.message += "; this may be our fault, since that kernel has never run on this family of cards";
                (
                    "untried-kernel",
                    NextAction::Retest,
                    "Try a like card that is known to be sound. If it fails too, the test is at fault: please report it.",
                )
            } else if sample.contains(LOST_COPY) {
                (
                    "lost-copy",
                    NextAction::FixSoftware,
                    "The machine drops copies between cards over PCIe. Boot it with iommu=pt, or turn ACS off, and run again.",
                )
            } else if test.is_some_and(Test::is_copy) {
                (
                    "wrong-copy",
                    NextAction::Inspect,
                    "Take the card out of service. Check its seating, the other end of the link, and the host's memory.",
                )
            } else {
                (
                    "wrong-result",
                    NextAction::Replace,
                    "Take the card out of service, and send this report to its vendor.",
                )
            };
            let finding = finding.text("cause", cause).action(action);
            match test.zip(seed_in(sample)) {
                Some((test, seed)) => finding.count("seed", seed).remedy(&format!(
                    "{remedy} To work that problem again, run stressctl check --tests {test} --problem-seed {seed} on its machine."
                )),
                None => finding.remedy(remedy),
            }
        }
        Incident::NotRestored => Finding::new(format!("it is not as it was found: {sample}"))
            .remedy("Load or unload the models in the notes yourself.")
            .text("cause", "not-restored"),
        Incident::Timeout => {
            let moves = [ActionKind::LoadWeights, ActionKind::EvictWeights];
            let kind = moves.into_iter().find(|kind| kind.name() == sample);
            let timeout =
                run.settings.timeout_of(kind.unwrap_or(ActionKind::Infer), &run.capabilities);
            Finding::new(format!(
                "{actions} got no result within {timeout:?} (the first: {sample})"
            ))
            .count("timeout_ns", timeout.as_nanos())
        }
        Incident::Unfinished => Finding::new(format!(
            "{actions} had no result when the run ended (the first: {sample})"
        ))
        .text("cause", "unfinished"),
        Incident::Disconnect => quoting(format!("the connection ended{times}: {sample}")),
        Incident::MissingWorker => quoting(format!("the run started without it: {sample}")),
        Incident::Protocol(cause) => quoting(format!("{sample}{times}")).text("cause", cause),
        Incident::Stall => {
            Finding::new(format!("{sample}{times}")).remedy(STALL_REMEDY).text("cause", "stall")
        }
        Incident::Dead => Finding::new(sample)
            .remedy("Read the worker's log, and its host's kernel log for a hung GPU.")
            .text("cause", "dead-lane"),
        Incident::Shrink => {
            Finding::new(format!("the cache was full with only {held} of its {total} pages in use"))
                .count("used_pages", *held)
                .count("total_pages", *total)
        }
    }
}

fn seed_in(message: &str) -> Option<u32> {
    message.rsplit_once("seed ")?.1.split(' ').next()?.parse().ok()
}

struct CutShort;

impl Checker for CutShort {
    fn kind(&self) -> Kind {
        Kind::Incomplete
    }

    fn needs(&self) -> Needs {
        Needs::Nothing
    }

    fn sum_up(&mut self, run: &mut Records, summary: Option<&mut Summary>) -> Vec<Finding> {
        let finding = |(reason, summary): (&String, &mut Summary)| {
            let measured = Nanos(summary.measured_ns as f64);
            Finding::new(format!("the run ended after measuring for {measured}: {reason}"))
                .count("measured_ns", summary.measured_ns)
        };
        let reason = run.cut_short.as_ref().filter(|_| run.stage == Stage::End);
        reason.zip(summary).map(finding).into_iter().collect()
    }

    fn conclude(&self, _: &GpuRecord, run: &Records) -> Conclusion {
        Conclusion::of(None, run.stage == Stage::End, "the run had not ended")
    }
}
