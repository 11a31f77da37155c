//! Two runs GPU by GPU: which are newly bad, mended, replaced, wearing or slower.

use std::collections::{BTreeMap, HashMap, HashSet};

use gpu_health::{facts::key, wear::Counter};
use stress_controller::{
    findings::{Check, Finding, Kind},
    print::Count,
    report::{GpuStatus, GpuSummary},
};

use super::{
    Comparison,
    matching::{Matching, identity},
    speed::Tolerance,
};
use crate::{
    StoredRun,
    cards::{Card, is_cut_short, kinds},
    hosts,
    report::page::{counted, text},
};

const LISTED_OF_A_CHANGE: usize = 64;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Change {
    NewlyBad,
    Gone,
    Wearing,
    Slower,
    StillBad,
    NewWarning,
    NotRetested,
    Replaced,
    Mended,
}

impl Change {
    fn name(self) -> &'static str {
        match self {
            Self::NewlyBad => "newly bad",
            Self::Gone => "gone",
            Self::Wearing => "wearing",
            Self::Slower => "slower",
            Self::StillBad => "still bad",
            Self::NewWarning => "new warning",
            Self::NotRetested => "not retested",
            Self::Replaced => "replaced",
            Self::Mended => "mended",
        }
    }
}

pub struct Fleets<'a> {
    after: &'a StoredRun,
    /// Whether the second run came to its end.
    is_whole: bool,
    cards: [Vec<Card<'a>>; 2],
    matching: Matching,
}

#[derive(Default)]
struct Changes(BTreeMap<Change, Vec<String>>);

impl Changes {
    fn add(&mut self, change: Change, card: &Card, detail: impl std::fmt::Display) {
        self.0.entry(change).or_default().push(format!("  {}: {detail}", card.name()));
    }
}

/// The findings that make it bad, or else its warnings.
fn gravest<'a>(card: &Card<'a>) -> Vec<&'a Finding> {
    let failures = Vec::from_iter(card.failures());
    if failures.is_empty() { card.findings.clone() } else { failures }
}

fn trouble(card: &Card) -> String {
    let findings = gravest(card);
    let first = findings.first().map(|it| format!(": {}", text(&it.message))).unwrap_or_default();
    kinds(findings) + &first
}

fn is_replaced([before, after]: [&Card; 2]) -> bool {
    let known =
        [key::UUID, key::SERIAL].into_iter().find_map(|key| before.fact(key).zip(after.fact(key)));
    known.is_some_and(|(before, after)| before != after)
}

impl<'a> Fleets<'a> {
    pub fn new(runs @ [_, after]: [&'a StoredRun; 2]) -> Self {
        let cards = runs.map(|run| {
            Card::from_parts(
                run.summary().map_or(&[], |summary| &summary.gpus),
                run.view().findings(),
            )
        });
        let is_whole = after.summary().is_some_and(|summary| !is_cut_short(summary));
        Self { after, is_whole, matching: Matching::of([&cards[0], &cards[1]]), cards }
    }

    fn pairs(&self) -> impl Iterator<Item = [&Card<'a>; 2]> {
        let [before, after] = &self.cards;
        self.matching.pairs.iter().map(|&[a, b]| [&before[a], &after[b]])
    }

    fn unpaired(&self, side: usize) -> impl Iterator<Item = &Card<'a>> {
        self.matching.unpaired[side].iter().map(move |&index| &self.cards[side][index])
    }

    /// The GPUs that both runs have.
    pub fn shared(&self) -> Vec<[&'a GpuSummary; 2]> {
        self.pairs().filter_map(|[before, after]| Some([before.gpu?, after.gpu?])).collect()
    }

    pub fn add_to(&self, comparison: &mut Comparison, limits: Tolerance) {
        comparison.worse.extend((!self.is_whole).then(|| "it was cut short".into()));
        let mut changes = Changes::default();
        self.pairs().for_each(|pair| self.judge_pair(pair, limits, &mut changes));
        for card in self.unpaired(1).filter(|card| !card.findings.is_empty()) {
            let change = if card.is_bad() { Change::NewlyBad } else { Change::NewWarning };
            changes.add(change, card, trouble(card));
        }
        self.judge_those_left_behind(&mut changes);

        let [only_a, only_b] =
            [0, 1].map(|side| self.unpaired(side).filter(|it| it.gpu.is_some()).count());
        let [both, only_a, only_b] =
            [self.shared().len(), only_a, only_b].map(|it| Count(it as u64));
        let unchanged = if changes.0.is_empty() { "; none changed" } else { "" };
        let lines = &mut comparison.lines;
        lines.push(format!(
            "\nGPU by GPU: {both} in both runs, {only_a} only in A, {only_b} only in B{unchanged}"
        ));
        for (change, cards) in changes.0 {
            let count = cards.len();
            lines.push(format!("{} ({}):", change.name(), Count(count as u64)));
            lines.extend(cards.into_iter().take(LISTED_OF_A_CHANGE));
            if count > LISTED_OF_A_CHANGE {
                lines.push(format!("  and {} more", Count((count - LISTED_OF_A_CHANGE) as u64)));
            }
            if change <= Change::Slower {
                comparison.worse.push(format!("{} {}", counted(count, "GPU"), change.name()));
            }
        }
    }

    fn judge_pair(
        &self,
        pair @ [before, after]: [&Card; 2],
        limits: Tolerance,
        changes: &mut Changes,
    ) {
        let had = gravest(before);
        let has_still = |old: &&Finding| after.findings.iter().any(|new| new.kind == old.kind);
        let is_new = |new: &&Finding| before.findings.iter().all(|old| old.kind != new.kind);
        if is_replaced(pair) {
            let old = before.fact(key::SERIAL).or(identity(before)).unwrap_or_default();
            let why =
                if had.is_empty() { String::new() } else { format!(", which had {}", kinds(had)) };
            changes.add(Change::Replaced, after, format_args!("in place of {}{why}", text(old)));
            if after.is_bad() {
                changes.add(Change::NewlyBad, after, trouble(after));
            }
        } else if after.is_bad() {
            let change = if before.is_bad() { Change::StillBad } else { Change::NewlyBad };
            changes.add(change, after, trouble(after));
        } else if had.iter().any(has_still) {
            if before.is_bad() {
                changes.add(Change::StillBad, after, trouble(after));
            }
        } else if !had.is_empty() {
            let is_mended = had.iter().all(|finding| self.would_show(finding, after));
            let change = if is_mended { Change::Mended } else { Change::NotRetested };
            changes.add(change, after, format_args!("it had {}", kinds(had)));
        }
        if !after.is_bad() && after.findings.iter().any(is_new) {
            changes.add(Change::NewWarning, after, trouble(after));
        }
        let leap = |counter: &Counter| {
            let [old, new] = pair.map(|card| card.fact(counter.key())?.parse().ok());
            counter.leap(&[old?, new?])
        };
        let leaps = Vec::from_iter(Counter::ALL.iter().filter_map(leap));
        if !leaps.is_empty() && !is_replaced(pair) {
            changes.add(Change::Wearing, after, leaps.join(", "));
        }
        let slowdowns = before.gpu.zip(after.gpu).map(|gpus| limits.slowdowns(gpus.into()));
        if let Some(slowdowns) = slowdowns.filter(|all| !all.is_empty()) {
            changes.add(Change::Slower, after, slowdowns.join(", "));
        }
    }

    /// Whether the second run would have found this again on that card.
    fn would_show(&self, finding: &Finding, card: &Card) -> bool {
        let (Some(summary), Some(gpu)) = (self.after.summary(), card.gpu) else { return false };
        let is_tested = match finding.kind {
            Kind::MissingGpu | Kind::MissingWorker => true,
            // Older runs say only what was not tested anywhere.
            kind if summary.coverage.is_empty() => {
                summary.checks.get(&kind) != Some(&Check::NotTested)
            }
            kind => !gpu.not_tested.contains(&kind),
        };
        let has_run = |model: &String| {
            summary.models.iter().any(|it| it.name == *model && it.infer.count + it.load.count > 0)
        };
        self.is_whole
            && card.status != GpuStatus::Untested
            && is_tested
            && finding.model.iter().all(has_run)
    }

    /// The first run's cards that the second lacks. Most are on workers that it left out.
    fn judge_those_left_behind(&self, changes: &mut Changes) {
        let [listed_before, listed_after] = self.cards.each_ref().map(|cards| {
            let mut by_worker = HashMap::<_, Vec<_>>::new();
            for card in cards.iter().filter(|card| card.gpu.is_some()) {
                by_worker.entry(card.worker).or_default().push(card);
            }
            by_worker
        });
        // The same machine can answer at another address.
        let is_same_host = |[a, b]: &[&Card; 2]| {
            a.fact(key::HOST).is_some() && a.fact(key::HOST) == b.fact(key::HOST)
        };
        let moved: HashMap<_, _> =
            self.pairs().filter(is_same_host).map(|[a, b]| (a.worker, b.worker)).collect();
        let incomplete: HashSet<_> =
            self.cards[1].iter().filter(|it| it.gpu.is_none()).map(|it| it.worker).collect();
        let hosts_of = |card: &Card<'a>| {
            [card.host(), hosts::name(card.worker, None)].map(|it| (it, card.worker))
        };
        let newcomers: HashMap<_, _> = self.unpaired(1).flat_map(hosts_of).collect();

        for card in self.unpaired(0) {
            // One that was never reached is known only by its host, and may have another port now.
            let is_elsewhere = card.number.is_none() && !listed_after.contains_key(card.worker);
            let newcomer = newcomers.get(card.host()).filter(|_| is_elsewhere);
            let worker = newcomer.or(moved.get(card.worker)).unwrap_or(&card.worker);
            let now = listed_after.get(worker).map_or(&[][..], Vec::as_slice);
            let count_before = listed_before.get(card.worker).map_or(0, Vec::len);
            let is_fewer =
                (1..count_before).contains(&now.len()) && self.after.settings["gpus"].is_null();
            let had = kinds(gravest(card));
            if card.gpu.is_none() && now.len() > count_before && !incomplete.contains(worker) {
                let is_mended = self.is_whole && now.iter().all(|card| !card.is_bad());
                let change = if is_mended { Change::Mended } else { Change::StillBad };
                let count = counted(now.len(), "GPU");
                changes.add(
                    change,
                    card,
                    format_args!("it had {had}, and the worker now lists {count}"),
                );
            } else if card.is_bad() {
                changes.add(
                    Change::NotRetested,
                    card,
                    format_args!("it had {had}, and is not in B"),
                );
            } else if is_fewer {
                changes.add(Change::Gone, card, "its worker no longer lists it");
            }
        }
    }
}
