//! `corrupt-output` on an LLM server. Greedy output differs under batching, so only its answers to
//! fixed prompts on a quiet server are compared, and only where they have been seen to repeat.

use std::collections::BTreeMap;

use gpu_health::{Conclusion, Finding, Kind, NextAction};

use crate::{
    detectors::{
        checker::{Checker, Event, slot},
        records::{GpuRecord, Records},
    },
    types::{Count, FIXED_PROMPTS, Probed, Replies},
};

/// Whose answers an adapter gave.
#[derive(Clone, Copy, PartialEq)]
enum Twin {
    Base,
    Adapter(u32),
}

#[derive(Default)]
struct History {
    first: Option<Replies>,
    /// Where its weights are, if it is an adapter.
    path: Option<String>,
    /// The probes after the first.
    compared: u64,
    /// Of those: some answer was new and repeated, and every answer was new.
    changed: u64,
    all_changed: u64,
    is_unsteady: bool,
    /// It or its base model left a probe unanswered.
    has_gap: bool,
    twin: Option<Twin>,
}

impl History {
    fn add(&mut self, replies: Replies) {
        self.is_unsteady |= !replies.do_repeat;
        let Some(first) = self.first else { return self.first = Some(replies) };
        let new = first.hashes.iter().zip(replies.hashes).filter(|(old, new)| *old != new).count();
        self.compared += 1;
        self.changed += u64::from(first.do_repeat && replies.do_repeat && new > 0);
        self.all_changed += u64::from(first.do_repeat && new == FIXED_PROMPTS);
    }

    /// A model that has been seen to waver may repeat a new answer by chance.
    fn wrong(&self) -> u64 {
        if self.is_unsteady { self.all_changed } else { self.changed }
    }

    fn lack(&self) -> Option<&'static str> {
        if self.is_unsteady {
            Some("a model's answers to the same prompt do not repeat, even one at a time")
        } else if self.has_gap {
            Some("a model did not answer the fixed prompts")
        } else {
            (self.compared == 0).then_some("a model was asked the fixed prompts only once")
        }
    }
}

/// One server's, by model.
#[derive(Default)]
struct Models(BTreeMap<u32, History>);

impl Models {
    /// Returns whether the model is suspect.
    fn observe(&mut self, &Probed { entry, replies, ref adapter }: &Probed) -> bool {
        let twin = replies.zip(adapter.as_ref()).and_then(|(replies, (path, base))| {
            let is_same =
                |other: Option<Replies>| other.is_some_and(|it| it.hashes == replies.hashes);
            let mut others =
                self.0.iter().filter(|(_, other)| other.path.iter().any(|it| it != path));
            // A pair is one finding.
            let other =
                others.find(|(_, it)| is_same(it.first) && it.twin != Some(Twin::Adapter(entry)));
            is_same(*base).then_some(Twin::Base).or(other.map(|(&entry, _)| Twin::Adapter(entry)))
        });
        let history = self.0.entry(entry).or_default();
        history.twin = history.twin.or(twin);
        history.has_gap |= replies.is_none();
        if let Some((path, base)) = adapter {
            history.has_gap |= base.is_none();
            history.is_unsteady |= base.is_some_and(|base| !base.do_repeat);
            history.path = Some(path.clone());
        }
        replies.into_iter().for_each(|replies| history.add(replies));
        history.twin.is_some() || history.wrong() > 0
    }

    fn answers_compared(&self) -> u64 {
        let steady = self.0.values().filter(|it| it.first.is_some_and(|first| first.do_repeat));
        steady.map(|history| history.compared * FIXED_PROMPTS as u64).sum()
    }
}

/// By GPU.
#[derive(Default)]
pub(super) struct FixedPrompts(Vec<Models>);

impl Checker for FixedPrompts {
    fn kind(&self) -> Kind {
        Kind::CorruptOutput
    }

    fn on_event(&mut self, event: &Event<'_>, run: &mut Records) {
        let &Event::Probed(gpu, probed) = event else { return };
        let models = slot(&mut self.0, gpu.index());
        run.has_changed |= models.observe(probed);
        run.fleet.cards[gpu.index()].outputs_checked = models.answers_compared();
    }

    fn conclude(&self, gpu: &GpuRecord, run: &Records) -> Conclusion {
        if !run.standard.verify || !run.standard.workers.is_llm() {
            return Conclusion::NotApplicable;
        }
        let Some(Models(models)) = self.0.get(gpu.index).filter(|it| !it.0.is_empty()) else {
            return Conclusion::NotTested("no model was asked the fixed prompts".into());
        };
        let finding =
            |(&entry, history)| Some(describe(history, run)?.model(run.standard.model(entry)));
        let lack = models.values().find_map(History::lack);
        Conclusion::of(models.iter().filter_map(finding), lack.is_none(), lack.unwrap_or_default())
    }
}

fn describe(history: &History, run: &Records) -> Option<Finding> {
    let (wrong, compared) = (history.wrong(), history.compared);
    let finding = match history.twin {
        Some(Twin::Base) => Finding::new(
            "the adapter answered every fixed prompt as its base model does",
        )
        .text("cause", "same-as-base")
        .remedy(
            "Check that the server applies it. One that changes very little can look the same.",
        ),
        Some(Twin::Adapter(other)) => {
            let other = run.standard.model(other);
            Finding::new(format!("the adapter answered every fixed prompt as {other:?} does"))
                .text("cause", "same-as-adapter")
                .text("other", other)
                .remedy(
                    "Check that their weights differ. If so, the server is mixing its adapters up.",
                )
        }
        None if wrong > 0 => Finding::new(format!(
            "its answers to the fixed prompts were not its first ones, in {} of {} later askings",
            Count(wrong),
            Count(compared)
        ))
        .text("cause", "wrong-output")
        .count("wrong", wrong)
        .count("checked", compared)
        .remedy("Run that model alone on a server that nobody else uses, with churn and without."),
        None => return None,
    };
    Some(finding.action(NextAction::FixSoftware))
}
