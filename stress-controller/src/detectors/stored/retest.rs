//! Puts a retest's evidence in place of its cards' in the first run's fleet.

use std::collections::{BTreeSet, HashMap, HashSet};

use gpu_health::{Finding, Floors, GpuStatus, Severity, Standard};

use super::{RunEvidence, Votes, partners::carry_over};
use crate::{
    report::{GpuSummary, Summary},
    types::counting,
};

type Place<'a> = (&'a str, u32);

fn place(row: &GpuSummary) -> Place<'_> {
    (&row.worker, row.gpu)
}

/// The run of which another tests some workers again.
pub(crate) struct Retest {
    first: Summary,
    evidence: RunEvidence<'static>,
    /// How the retest asks less than that run did.
    pub loosened: Option<String>,
    /// The workers that it has only borrowed.
    pub partners: BTreeSet<String>,
}

impl Retest {
    pub fn new(
        first: Summary,
        evidence: RunEvidence<'static>,
        loosened: Option<String>,
        floors: &mut Floors,
    ) -> Self {
        let has_lower_floor = floors.inherit(&evidence.standard, &evidence.fleet.cards);
        let loosened = loosened.or(has_lower_floor.then(|| "it has a lower floor".into()));
        Self { first, evidence, loosened, partners: BTreeSet::new() }
    }

    /// `own` is the retest's last summary, with its evidence.
    pub fn whole_fleet(&self, mut own: Summary) -> Summary {
        let json = own.for_merge.0.as_ref().expect("a retest keeps its evidence");
        let mut again: RunEvidence =
            serde_json::from_str(json).expect("evidence reads as it was written");
        again.leave_out(&self.partners, &mut own);
        self.evidence.after_retest(&self.first, again, own, self.loosened.as_deref())
    }
}

impl RunEvidence<'_> {
    /// The whole fleet as it now stands.
    fn after_retest(
        &self,
        first: &Summary,
        mut again: Self,
        own: Summary,
        loosened: Option<&str>,
    ) -> Summary {
        let hosts = Vec::from_iter(again.fleet.hosts.iter().map(|host| host.worker.clone()));
        let why_not = loosened.map(String::from);
        let why_not = why_not.or(again.fleet.is_cut_short.then(|| "it was cut short".into()));
        let work = |it: &Standard| (it.level, it.models.clone(), it.duration_ns, it.verify);
        let is_other_work = why_not.is_some() || work(&again.standard) != work(&self.standard);
        let (mut whole, mut summary) = match why_not {
            Some(why) => {
                let mut whole = self.clone();
                whole.notes.push(format!("this retest clears nothing, since {why}"));
                (whole, first.clone())
            }
            None => {
                let mut summary = own.clone();
                self.fill_in(first, &mut again, &mut summary);
                let (count, all) =
                    (counting(hosts.len() as u64, "worker"), again.fleet.hosts.len());
                again.notes.push(format!(
                    "this retest was of {count} of {all}; the others' results are the first run's"
                ));
                again.notes.pop_if(|_| hosts.len() == all);
                (again, summary)
            }
        };
        let places: HashMap<_, _> =
            whole.fleet.hosts.iter().map(|it| it.worker.clone()).zip(0..).collect();
        summary.gpus.sort_by_key(|row| (places.get(&row.worker).copied(), row.gpu));
        whole.judge_and_store(&mut summary);

        // What only the retest's own work could show stands too.
        let key = |it: &Finding| (it.kind, it.worker.clone(), it.gpu, it.cause());
        let known = HashSet::<_>::from_iter(summary.findings.iter().map(key));
        let mut more = own.findings;
        more.retain(|it| {
            is_other_work && it.severity == Severity::Failure && !known.contains(&key(it))
        });
        if !more.is_empty() {
            whole.fleet.to_mut().findings.extend(more);
            whole.judge_and_store(&mut summary);
        }
        summary
    }

    /// Adds to the retest's evidence and summary all of this run's that it does not replace.
    fn fill_in(&self, first: &Summary, again: &mut Self, summary: &mut Summary) {
        let retested =
            HashSet::<_>::from_iter(again.fleet.hosts.iter().map(|it| it.worker.clone()));
        let came = HashSet::<_>::from_iter(summary.gpus.iter().map(|row| &*row.worker));
        let untested = summary.gpus.iter().filter(|row| row.status == GpuStatus::Untested);
        let untested = HashSet::<_>::from_iter(untested.map(place));
        // A bad card stays bad until it has been tested.
        let stands = |row: &&GpuSummary| {
            !came.contains(&*row.worker)
                || (row.status == GpuStatus::Fail && untested.contains(&place(row)))
        };
        let kept = HashSet::<_>::from_iter(first.gpus.iter().filter(stands).map(place));
        let is_whole =
            kept.is_empty() && self.fleet.hosts.iter().all(|it| retested.contains(&it.worker));
        let is_kept = |worker: &str, gpu| kept.contains(&(worker, gpu));

        let mut earlier = self.clone();
        earlier.keep_cards(is_kept);
        again.keep_cards(|worker, gpu| !is_kept(worker, gpu));
        summary.gpus.retain(|row| !is_kept(&row.worker, row.gpu));
        summary.gpus.extend(first.gpus.iter().filter(|row| kept.contains(&place(row))).map(
            |row| GpuSummary {
                tested_at: row.tested_at.clone().or(first.started_at.clone()),
                ..row.clone()
            },
        ));

        let (old, new) = (earlier.fleet.to_mut(), again.fleet.to_mut());
        carry_over(self, &mut old.cards, &mut new.cards);
        old.findings.retain(|it| match (&it.worker, it.gpu) {
            (None, _) => !self.fleet.hosts.iter().all(|host| retested.contains(&host.worker)),
            (Some(worker), gpu) => {
                !retested.contains(worker) || gpu.is_some_and(|gpu| is_kept(worker, gpu))
            }
        });
        new.findings.retain(|it| {
            it.worker.as_ref().zip(it.gpu).is_none_or(|(worker, gpu)| !is_kept(worker, gpu))
        });
        new.findings.append(&mut old.findings);
        let order: HashMap<_, _> = self.fleet.hosts.iter().map(|it| &it.worker).zip(0..).collect();
        new.hosts.extend(old.hosts.drain(..).filter(|host| !retested.contains(&host.worker)));
        new.hosts.sort_by_key(|host| order.get(&host.worker).copied().unwrap_or(usize::MAX));
        if new.baseline.is_empty() || !old.baseline.is_empty() {
            new.baseline = std::mem::take(&mut old.baseline);
        }
        if is_whole {
            return;
        }
        (new.has_worked, new.has_partial_totals) = (new.has_worked || old.has_worked, true);

        // The others cannot be held to work that they were not given.
        let Standard { level, models, duration_ns, planned_ns, verify, .. } = earlier.standard;
        if (&models, verify) != (&again.standard.models, again.standard.verify) {
            for card in &mut new.cards {
                (card.device_times, card.server_speeds) = Default::default();
            }
            again.votes = Vec::from_iter(verify.then(|| Votes::none(new.cards.len())));
        }
        again.standard =
            Standard { level, models, duration_ns, planned_ns, verify, ..again.standard.clone() };
        new.cards.append(&mut old.cards);
        again.votes.append(&mut earlier.votes);
    }

    pub(super) fn keep_cards(&mut self, is_kept: impl Fn(&str, u32) -> bool) {
        let cards = &mut self.fleet.to_mut().cards;
        let mut kept = cards.iter().map(|card| is_kept(&card.worker, card.gpu));
        self.votes.iter_mut().for_each(|votes| votes.retain(|| kept.next() == Some(true)));
        cards.retain(|card| is_kept(&card.worker, card.gpu));
    }
}
