//! Gathers what every engine of a run saw, has it judged, and makes the reports. It never knows
//! how many threads there are, so they change nothing in what it says.

mod entry;
mod in_step;
mod summary;

use std::{collections::BTreeMap, sync::Arc};

pub(crate) use self::{
    entry::{Entry, Facts, GpuEntry, Mark, Notes, Totals, Waits},
    in_step::InStep,
};
use crate::{
    detectors::{Detector, Detectors, Event, Pause, Records, Retest},
    report::observer::{Report, Wanted},
    settings::Settings,
    stats::{Recorder, TokenRecorder},
    types::{GpuId, LANES, Time},
};

/// What one engine has told.
#[derive(Default)]
struct Source {
    /// The run's id for each of the engine's own.
    gpus: Vec<GpuId>,
    totals: Totals,
}

pub(crate) struct Collector {
    settings: Arc<Settings>,
    wanted: Wanted,
    epoch_ns: u64,
    sources: Vec<Source>,
    /// For each worker, its GPUs by their numbers.
    workers: Vec<BTreeMap<u32, GpuId>>,
    facts: Vec<Facts>,
    recorder: Recorder,
    /// From when a link turns out to be to an LLM server.
    tokens: Option<Box<TokenRecorder>>,
    times_evicts: bool,
    detectors: Detectors,
    notes: Notes,
    progress_notes: Notes,
    now: Time,
    measured_from: Time,
    measured_until: Time,
    interval_from: Time,
    pub reports: Vec<Report>,
    pub retest: Option<Arc<Retest>>,
}

impl Collector {
    pub fn new(
        records: Records,
        detectors: Vec<Box<dyn Detector>>,
        wanted: Wanted,
        epoch_ns: u64,
    ) -> Self {
        Self {
            settings: records.settings.clone(),
            wanted,
            epoch_ns,
            sources: Vec::new(),
            workers: vec![BTreeMap::new(); records.fleet.hosts.len()],
            facts: Vec::new(),
            recorder: Recorder::new(records.settings.models.len(), wanted.intervals),
            tokens: None,
            times_evicts: true,
            detectors: Detectors::new(records, detectors),
            notes: Notes::default(),
            progress_notes: Notes::default(),
            now: Time::ZERO,
            measured_from: Time::MAX,
            measured_until: Time::MAX,
            interval_from: Time::MAX,
            reports: Vec::new(),
            retest: None,
        }
    }

    /// Takes in what an engine wrote `now`. A mark must come once, when every engine has reached it.
    pub fn read(&mut self, engine: usize, now: Time, entry: Entry) {
        if engine >= self.sources.len() {
            self.sources.resize_with(engine + 1, Source::default);
        }
        self.now = self.now.max(now);
        let (source, records) = (&mut self.sources[engine], &mut self.detectors.records);
        match entry {
            Entry::Mark(mark) => self.pass(mark, now),
            Entry::NewGpu { worker, number } => {
                let gpu = GpuId(self.facts.len() as u32);
                source.gpus.push(gpu);
                self.workers[worker as usize].insert(number, gpu);
                self.facts.push(Facts::default());
                self.recorder.add_gpu();
                self.detectors.add_gpu(worker, number);
            }
            Entry::Gpu(own, entry) => {
                let gpu = source.gpus[own.index()];
                self.read_of_gpu(gpu, now, entry);
            }
            Entry::Sums(mut taken) => {
                for (gpu, kind, sums) in &mut taken.work {
                    *gpu = source.gpus[gpu.index()];
                    records.add(*gpu, *kind, sums);
                }
                taken.percentiles.iter_mut().for_each(|(gpu, _)| *gpu = source.gpus[gpu.index()]);
                records.standard.is_open_loop |=
                    taken.requests.as_ref().is_some_and(|it| !it.is_closed_loop);
                self.recorder.add(&taken);
            }
            Entry::Waits(all, controller) => {
                records.controller.merge(&controller);
                for (gpu, waits) in source.gpus.iter().zip(all) {
                    for kind in LANES {
                        let window = &mut records.gpus[gpu.index()].window[kind];
                        (window.wanted, window.is_backlogged) =
                            (waits.wanted[kind], waits.is_backlogged);
                    }
                }
            }
            Entry::Totals(totals) => source.totals = *totals,
            Entry::Listed { worker, gpus } => records.listed(worker, &gpus),
            Entry::Incident(place, incident, sample) => {
                records.incident(place, incident, now, sample)
            }
            Entry::WokeLate(by) => self.detectors.notify(&Event::WokeLate(by), now),
            Entry::IsLlm(kind) => {
                (records.capabilities.kind, records.standard.workers) = (kind, kind);
                let models = self.settings.models.len();
                self.tokens.get_or_insert_with(|| Box::new(TokenRecorder::new(models)));
            }
            Entry::UnloadsFreeNothing => self.times_evicts = false,
            Entry::CutShort(reason) => drop(records.cut_short.get_or_insert(reason)),
            Entry::Note(text) => self.reports.extend(self.notes.add(text).map(Report::Note)),
            Entry::Progress(text) => {
                self.reports.extend(self.progress_notes.add(text.into()).map(Report::Note))
            }
            Entry::Starting { worker, state } => {
                self.reports.push(Report::Starting(records.worker(worker).into(), state))
            }
            Entry::Actions(log) => self.reports.push(Report::Actions(log)),
        }
    }

    fn read_of_gpu(&mut self, gpu: GpuId, now: Time, entry: GpuEntry) {
        let (detectors, tokens) = (&mut self.detectors, self.tokens.as_deref_mut());
        let records = &mut detectors.records;
        let (record, verifier) = (&mut records.gpus[gpu.index()], detectors.verifier.as_mut());
        match entry {
            GpuEntry::Ready { cache_pages, longest_ns } => {
                record.cache_pages = cache_pages;
                for kind in LANES {
                    let lane = &mut records.fleet.cards[gpu.index()].lanes[kind];
                    lane.longest_ns = lane.longest_ns.max(longest_ns[kind]);
                }
            }
            GpuEntry::Facts { current, kept } => {
                detectors.facts_read(gpu, &current, now);
                self.facts[gpu.index()] = kept;
            }
            GpuEntry::Lost => detectors.notify(&Event::Lost(gpu), now),
            GpuEntry::CacheWasFull(at) => record.cache_full_at = Some(at),
            GpuEntry::CacheShrank { held, total } => {
                let place = record.place;
                records.cache_shrank(place, held, total, now);
            }
            GpuEntry::Error { entry, kind, outcome } => {
                self.recorder.error(gpu, entry, kind);
                self.recorder.unanswered(kind, outcome);
            }
            GpuEntry::Failed { kind, since } => records.failed(gpu, kind, since, now),
            GpuEntry::Recovered(kind) => _ = record.failing.remove(&kind),
            GpuEntry::Burned { mut sample, is_measured } => {
                sample.gpu = gpu;
                records.burned(&sample, is_measured, now);
            }
            GpuEntry::Collectives(test, seen) => records.joined(gpu, test, *seen),
            GpuEntry::Output { question, output } => {
                records.has_changed |= verifier.is_some_and(|it| it.observe(gpu, question, &output))
            }
            GpuEntry::Digest { entry, batch, digest } => {
                records.has_changed |=
                    verifier.is_some_and(|it| it.observe_digest(gpu, entry, batch, digest))
            }
            GpuEntry::Probed(probed) => detectors.notify(&Event::Probed(gpu, &probed), now),
            GpuEntry::Served { mut served, measured } => {
                served.sample.gpu = gpu;
                if let Some((tokens, answer)) = tokens.zip(served.tokens.as_ref()) {
                    tokens.answered((gpu, served.sample.entry), answer, measured, now);
                }
                detectors.notify(&Event::Served(&served), now);
            }
            GpuEntry::Counted { entry, counted } => {
                self.recorder.counted(gpu, entry, &counted);
                detectors.notify(&Event::Counted { gpu, entry, counted: &counted }, now);
                if counted.count > 0 {
                    detectors.notify(
                        &Event::DeviceMean { gpu, entry, ns: counted.device_mean_ns() },
                        now,
                    );
                }
            }
            GpuEntry::Shed { entry } => detectors.notify(&Event::Shed { gpu, entry }, now),
            GpuEntry::LoadEnded { entry } => {
                detectors.notify(&Event::LoadEnded { gpu, entry }, now)
            }
            GpuEntry::Unloaded(mut unload) => {
                unload.gpu = gpu;
                detectors.notify(&Event::Unloaded(&unload), now);
            }
            GpuEntry::Abandoned { entry } => {
                tokens.into_iter().for_each(|it| it.abandoned(gpu, entry))
            }
            GpuEntry::QueueReading { reading, is_measured } => {
                tokens.into_iter().for_each(|it| it.queue_reading(gpu, reading, is_measured))
            }
            GpuEntry::Completed(mut done) => {
                done.gpu = gpu;
                detectors.observe(&done);
            }
        }
    }

    fn pass(&mut self, mark: Mark, now: Time) {
        match mark {
            Mark::Start => self.reports.push(Report::Started(self.fleet())),
            Mark::MeasuringBegins => {
                (self.measured_from, self.interval_from) = (now, now);
                self.detectors.begin_measuring(now);
            }
            Mark::Window => self.detectors.close_window(now),
            Mark::Interval => self.close_interval(now),
            Mark::Checkpoint => {
                let summary = Box::new(self.summary_at(now, false));
                self.reports.push(Report::Checkpoint(summary));
            }
            Mark::End { was_measuring } => {
                self.measured_until = now;
                if was_measuring {
                    self.close_interval(now);
                } else {
                    self.measured_from = Time::MAX;
                }
            }
        }
    }

    /// The pauses in loads that the last window asks of an engine's GPUs, by its own ids.
    pub fn take_pauses(&mut self, engine: usize) -> Vec<(GpuId, Pause)> {
        let gpus = self.sources.get(engine).into_iter().flat_map(|source| &source.gpus);
        let records = &mut self.detectors.records.gpus;
        let pause =
            |(gpu, own): (&GpuId, u32)| Some((GpuId(own), records[gpu.index()].pause.take()?));
        gpus.zip(0..).filter_map(pause).collect()
    }
}
