//! `merge.json`: what lets a run be judged again as one share of a larger fleet.
//!
//! A check that looks at one GPU or one worker has had its say, and that is kept. One that
//! [spans the fleet](super::checker::Checker::spans_fleet) keeps what it compares instead.

use std::{collections::BTreeMap, mem::take, sync::Arc};

use serde::{Deserialize, Serialize};

use super::{
    burn::SavedBurns,
    conclusion::{Examination, Standing},
    judge::Judge,
    records::{GpuRecord, Records, Stage},
    rules::Rules,
    servers::slow::SavedSpeed,
    slow_gpu::SavedSeries,
    throttled::SavedClock,
    unlike_peers::Setup,
    verifier::Votes,
    work_done::SavedPace,
};
use crate::{
    report::{
        GpuSummary, Summary,
        finding::Finding,
        for_merge::{ForMerge, Histograms},
        kind::Kind,
    },
    types::{GpuId, LANES, Time},
};

const FORMAT: u64 = 1;

#[derive(Serialize, Deserialize)]
pub(crate) struct Share {
    format: u64,
    /// These two are the summary's, and tell whether the two files belong together.
    started_at: Option<String>,
    measured_ns: u64,
    pub measured_from_unix_ns: u64,
    pub(super) rules: Rules,
    pub histograms: Histograms,
    /// Without those that a merge makes afresh.
    pub notes: Vec<String>,
    /// Those that no larger fleet could change, with the symptoms that a cause hid.
    pub findings: Vec<Finding>,
    /// What the checks that do not span the fleet concluded. Most GPUs have the same.
    pub(super) standings: Vec<BTreeMap<Kind, Standing>>,
    pub workers: Vec<Host>,
    /// As in the summary.
    pub(super) gpus: Vec<Card>,
    pub(super) votes: Option<Votes>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Host {
    pub worker: String,
    pub(super) expected_gpus: Option<u32>,
    pub(super) listed_gpus: Vec<u32>,
}

/// One GPU. Arrays of two hold its Infers and its loads.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Card {
    /// Its worker's place in the list.
    pub worker: u32,
    pub standings: usize,
    pub make: Option<String>,
    pub is_busy: bool,
    pub successes: [u64; 2],
    pub longest_ns: [u64; 2],
    pub series: Vec<SavedSeries>,
    pub pace: SavedPace,
    pub clock: SavedClock,
    pub setup: Setup,
    pub burns: SavedBurns,
    pub peer_gb_s: BTreeMap<u32, f64>,
    pub speeds: Vec<SavedSpeed>,
}

impl Share {
    /// Whether it was written with this summary, and its indexes lead somewhere.
    pub fn belongs_with(&self, summary: &Summary) -> bool {
        let models = self.rules.models.len();
        let fits = |(card, row): (&Card, &GpuSummary)| {
            let entries = card.series.iter().map(|it| it.model);
            let mut entries = entries.chain(card.speeds.iter().map(|it| it.model));
            self.workers.get(card.worker as usize).is_some_and(|host| host.worker == row.worker)
                && card.standings < self.standings.len()
                && entries.all(|entry| (entry as usize) < models)
        };
        (&self.started_at, self.measured_ns) == (&summary.started_at, summary.measured_ns)
            && [summary.models.len(), self.histograms.models.len()] == [models; 2]
            && self.gpus.len() == summary.gpus.len()
            && self.gpus.iter().zip(&summary.gpus).all(fits)
            && self.votes.as_ref().map_or(!self.rules.verify, |it| it.fits(self.gpus.len(), models))
    }
}

impl Judge {
    /// Comes before the last [`conclude`](Self::conclude), and takes the same `gpus` and `now`.
    pub fn keep_for_merge(
        &mut self,
        summary: &mut Summary,
        gpus: &[GpuId],
        now: Time,
        (histograms, epoch_ns): (Histograms, u64),
    ) {
        let (settled, notes) = self.settle(summary, now);
        let (run, checkers) = (&self.records, &self.checkers);
        let mut makes = BTreeMap::new();
        for (row, gpu) in summary.gpus.iter().zip(gpus) {
            let name = row.facts.get("name").map(|name| name.trim()).filter(|it| !it.is_empty());
            makes.extend(name.map(|name| (run.gpus[gpu.index()].make, name)));
        }
        let mut standings = BTreeMap::new();
        let card = |gpu: &GpuId| {
            let (gpu, next) = (&run.gpus[gpu.index()], standings.len());
            let mut card = Card {
                standings: *standings.entry(settled.standings_of(gpu.index)).or_insert(next),
                make: makes.get(&gpu.make).map(|&name| name.into()),
                ..Card::of(gpu)
            };
            checkers.iter().for_each(|check| check.save(gpu, &mut card));
            card
        };
        let cards = gpus.iter().map(card).collect();
        let mut standings = Vec::from_iter(standings);
        standings.sort_by_key(|&(_, index)| index);
        let host = |(name, worker): (&String, u32)| {
            let expected_gpus = run.settings.expected_gpus(worker);
            let mut host = Host { worker: name.clone(), expected_gpus, listed_gpus: Vec::new() };
            checkers.iter().for_each(|check| check.save_worker(worker, &mut host));
            host
        };
        let has_digests = !run.capabilities.has_lanes;
        let share = Share {
            format: FORMAT,
            started_at: summary.started_at.clone(),
            measured_ns: summary.measured_ns,
            measured_from_unix_ns: epoch_ns.saturating_add(run.measured_from.0),
            rules: Rules::of(run),
            histograms,
            notes,
            findings: settled.findings,
            standings: standings.into_iter().map(|(by_kind, _)| by_kind).collect(),
            workers: run.workers.iter().zip(0..).map(host).collect(),
            gpus: cards,
            votes: run.verifier.as_ref().map(|verifier| verifier.save(gpus, has_digests)),
        };
        summary.for_merge = ForMerge(serde_json::to_string(&share).ok().map(Arc::new));
    }

    /// What needs no peers, and the notes so far.
    fn settle(&mut self, summary: &mut Summary, now: Time) -> (Examination, Vec<String>) {
        // Checks add to the summary that they are given.
        let rows = take(&mut summary.gpus);
        let mut scratch = summary.clone();
        summary.gpus = rows;
        let mut settled = Examination::default();
        self.records.begin_examining(Stage::End, now);
        self.each(|check, run: &mut Records| match check.spans_fleet(run) {
            true => settled.findings.extend(check.settled(run)),
            false => settled.add(check, run, Some(&mut scratch)),
        });
        (settled, scratch.notes)
    }
}

impl Card {
    fn of(gpu: &GpuRecord) -> Self {
        Self {
            worker: gpu.place.worker,
            is_busy: gpu.is_busy,
            successes: LANES.map(|lane| gpu.lanes[lane].successes),
            longest_ns: LANES.map(|lane| gpu.lanes[lane].longest_ns),
            burns: gpu.burns.save(),
            ..Default::default()
        }
    }

    pub fn restore(&self, gpu: &mut GpuRecord) {
        gpu.is_busy = self.is_busy;
        for (index, lane) in LANES.into_iter().enumerate() {
            gpu.lanes[lane].successes = self.successes[index];
            gpu.lanes[lane].longest_ns = self.longest_ns[index];
        }
        gpu.burns.restore(&self.burns);
    }
}
