//! The GPUs as a [`Device`]. It only passes jobs to their threads, so the server never waits.

use std::{
    io,
    sync::Arc,
    task::{Context, Poll},
    thread,
};

use clockwork_io::Clock;
use clockwork_proto::Fact;
use tokio::sync::mpsc;
use worker_core::{Device, Done, Finished, Job, Lane, ModelDir};

use crate::{
    gpu::Gpu,
    infers::{self, Run},
    lane::Outcome,
    loads::{self, Direction, Move},
    model::{Library, Model},
    profile,
};

type Report = (Lane, Finished<Arc<Model>>);

/// Carries outcomes to the server's thread. It holds at most what the lanes' depths allow.
#[derive(Clone)]
struct Reporter {
    sender: mpsc::UnboundedSender<Report>,
    clock: Clock,
}

impl Reporter {
    fn report(&self, lane: Lane, outcome: Outcome) {
        let _ = self.sender.send((lane, Finished { at_ns: self.clock.now_ns(), outcome }));
    }
}

pub struct CudaDevice {
    gpus: Arc<[Gpu]>,
    /// A path, and the largest batch size wanted.
    registrations: crossbeam_channel::Sender<(String, u32)>,
    reporter: Reporter,
    reports: mpsc::UnboundedReceiver<Report>,
}

impl CudaDevice {
    pub fn new(
        gpus: Vec<Gpu>,
        folder: Option<ModelDir>,
        max_batch: u32,
        clock: Clock,
    ) -> io::Result<Self> {
        let (sender, reports) = mpsc::unbounded_channel();
        let (registrations, requests) = crossbeam_channel::bounded(1);
        let reporter = Reporter { sender, clock };
        let device = Self { gpus: gpus.into(), registrations, reporter, reports };

        let (gpus, reporter) = (device.gpus.clone(), device.reporter.clone());
        thread::Builder::new().name("registry".into()).spawn(move || {
            let mut library = Library::new(folder);
            for (path, wanted) in requests {
                let outcome = register(&mut library, &gpus, &path, max_batch.min(wanted));
                if let Err(failure) = &outcome {
                    tracing::warn!("a model was refused: {}", failure.message);
                }
                reporter.report(Lane::Registry, outcome);
            }
        })?;
        Ok(device)
    }

    /// Reports a job's outcome, or in its place a fault that is still to be reported.
    fn reply(&self, lane: Lane, gpu: &Gpu, may_fail: bool) -> impl FnOnce(Outcome) + use<> {
        let (reporter, card) = (self.reporter.clone(), gpu.card.clone());
        move |outcome| {
            let fault = (may_fail && outcome.is_ok()).then(|| card.take_unreported()).flatten();
            reporter.report(lane, fault.map_or(outcome, Err));
        }
    }
}

fn register(library: &mut Library, gpus: &[Gpu], path: &str, max_batch: u32) -> Outcome {
    let (model, origin) = library.open(path, gpus.iter().map(|gpu| &*gpu.card))?;
    let profile = profile::measure(gpus, &model, max_batch)?;
    tracing::info!(
        "{path:?} is {} with {origin}: a load takes {:.2} ms, and batch 1 {:.2} ms",
        model.network,
        profile.load_ns as f64 / 1e6,
        profile.exec_ns[0].1 as f64 / 1e6,
    );
    Ok(Done::Registered(model, profile))
}

impl Device for CudaDevice {
    type Model = Arc<Model>;

    fn cache_pages(&self) -> Vec<u32> {
        self.gpus.iter().map(|gpu| gpu.card.cache_pages).collect()
    }

    fn facts(&mut self, gpu: u32, _now_ns: u64) -> Vec<Fact> {
        self.gpus[gpu as usize].card.health.facts()
    }

    fn depth(&self, lane: Lane) -> usize {
        match lane {
            Lane::Registry => 1,
            Lane::Weights(_) => loads::DEPTH,
            Lane::Execution(_) => infers::DEPTH,
        }
    }

    fn start(
        &mut self,
        lane: Lane,
        _at_ns: u64,
        job: Job<'_, Arc<Model>>,
    ) -> Option<Finished<Arc<Model>>> {
        let gpu = match lane {
            Lane::Weights(gpu) | Lane::Execution(gpu) => &self.gpus[gpu as usize],
            Lane::Registry => &self.gpus[0],
        };
        let move_weights = |direction, model: &Arc<Model>, pages: &[u32]| {
            let job = Move { direction, model: model.clone(), pages: pages.into() };
            gpu.loads.push(job, self.reply(lane, gpu, direction == Direction::Load));
        };
        match job {
            Job::Register { path, max_batch_size } => {
                let _ = self.registrations.send((path.into(), max_batch_size));
            }
            Job::Load { model, pages } => move_weights(Direction::Load, model, pages),
            Job::Evict { model, pages } => move_weights(Direction::Evict, model, pages),
            Job::Infer { model, pages, padded_batch_size: padded_batch, input, .. } => {
                let job = Run { network: model.network, pages: pages.into(), padded_batch, input };
                gpu.infers.push(job, self.reply(lane, gpu, true));
            }
        }
        None
    }

    fn poll_finished(&mut self, cx: &mut Context<'_>) -> Poll<Report> {
        match self.reports.poll_recv(cx) {
            Poll::Ready(Some(report)) => Poll::Ready(report),
            _ => Poll::Pending,
        }
    }
}
