//! The main thread of one GPU's process, which passes the supervisor's requests to the lanes.

use std::{
    collections::HashMap,
    convert::Infallible,
    io::{self, BufReader},
    os::{fd::AsFd, unix::net::UnixStream},
    process,
    sync::Arc,
    thread,
};

use borsh::BorshDeserialize;
use clockwork_proto::Status;
use gpu_health::Test;
use parking_lot::Mutex;
use worker_core::ModelDir;

use crate::{
    burn::Tests,
    gpu::{Gpu, Prepared, Settings},
    loads::Move,
    messages::{self, Assignment, Direction, Fault, ModelKey, Report, Request},
    resnet::Library,
    workload::Workload,
};

type Models = Arc<Mutex<HashMap<ModelKey, &'static dyn Workload>>>;

pub fn serve(settings: Settings, folder: Option<ModelDir>) -> io::Result<Infallible> {
    // The end of the socket tells of the supervisor's death too, but not to a process that is stuck.
    nix::sys::prctl::set_pdeathsig(nix::sys::signal::Signal::SIGKILL)?;
    let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let mut requests = BufReader::new(&socket);
    let assignment = Assignment::deserialize_reader(&mut requests)?;

    // Whatever ends this, the supervisor says why.
    if let Ok(Some(gpu)) = start(assignment, settings, &mut requests) {
        let (gpu, models) = (&*Box::leak(Box::new(gpu)), Models::default());
        let registry = spawn_registry(gpu, folder, models.clone())?;
        while let Ok(request) = Request::deserialize_reader(&mut requests) {
            pass_on(request, gpu, &models, &registry);
        }
    }
    process::exit(0)
}

fn start(
    assignment: Assignment,
    settings: Settings,
    requests: &mut BufReader<&UnixStream>,
) -> io::Result<Option<Gpu>> {
    let socket = *requests.get_ref();
    let prepared = Prepared::new(assignment, settings).and_then(|gpu| Ok((gpu.room()?, gpu)));
    messages::send(socket, &prepared.as_ref().map(|(room, _)| room))?;
    let Ok((_, prepared)) = prepared else { return Ok(None) };

    let gpu = prepared.start(u32::deserialize_reader(requests)?, socket.try_clone()?);
    messages::send(socket, &gpu.as_ref().map(drop))?;
    Ok(gpu.ok())
}

/// A model's key and path, and the largest batch size wanted.
type Registry = crossbeam_channel::Sender<(ModelKey, String, u32)>;

fn spawn_registry(
    gpu: &'static Gpu,
    folder: Option<ModelDir>,
    models: Models,
) -> io::Result<Registry> {
    let (registry, requests): (Registry, _) = crossbeam_channel::bounded(1);
    let (mut library, mut tests) = (Library::new(folder), Tests::new(gpu));
    thread::Builder::new().name("registry".into()).spawn(move || {
        for (key, path, max_batch) in requests {
            let workload: Result<&'static dyn Workload, _> = match Test::of_model(&path) {
                Some(test) => tests.open(test),
                None => library.open(&path, gpu).map(|resnet| resnet as _),
            };
            let profile = workload.and_then(|workload| {
                // It stays even if profiling fails, since the other GPUs may register it.
                models.lock().insert(key, workload);
                workload.profile(max_batch.min(gpu.settings.max_batch))
            });
            gpu.card.report(&Report::Registered(profile));
        }
    })?;
    Ok(registry)
}

fn pass_on(request: Request, gpu: &'static Gpu, models: &Models, registry: &Registry) {
    let card = &gpu.card;
    let find = |key| {
        models.lock().get(&key).copied().ok_or_else(|| {
            let message = format!("GPU {}: this model could not be registered on it", card.id);
            Fault::new(Status::RUNTIME_ERROR, message)
        })
    };
    match request {
        Request::Register { model, path, max_batch } => {
            let _ = registry.send((model, path, max_batch));
        }
        Request::Move { model, direction, pages } => {
            let job = find(model).map(|found| Move { direction, weights: found.weights(), pages });
            let reply = move |outcome| match direction {
                Direction::Load => card.report(&Report::Moved(card.or_unreported(outcome))),
                Direction::Evict => card.report(&Report::Moved(outcome)),
            };
            gpu.weights_lane.push(move |slot| gpu.loads.submit(card, job?, slot), reply);
        }
        Request::GiveUpSpareMemory => card.give_up_spare(),
        Request::Infer { model, run } => {
            let workload = find(model);
            let reply = |outcome| card.report(&Report::Inferred(card.or_unreported(outcome)));
            gpu.execution_lane.push(move |slot| workload?.submit(run, slot), reply);
        }
    }
}
