//! Workers that answer at once from frames that were encoded once, so that only the controller is
//! measured.

use std::{
    io::Write,
    net::SocketAddr,
    ops::Range,
    path::{Path, PathBuf},
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    thread::JoinHandle,
    time::Duration,
};

use clockwork_proto::*;
use mio::{
    Events, Interest, Poll, Token,
    net::{TcpListener, TcpStream},
};

use crate::bare::{Splitter, aligned, drain, frame, varint};

/// The id in the frames below takes five bytes, so that any other fits in its place.
const WIDE: i32 = i32::MAX;
const ID_AT: usize = PREAMBLE_BYTES + 1;
/// In an Infer's result: after the id, three timings and the field's key.
const GPU_AT: usize = ID_AT + 5 + 3 * 29 + 1;

/// Running workers, shared among threads that have a core each.
pub struct Reflector {
    /// Where they listen.
    pub addresses: Vec<SocketAddr>,
    threads: Vec<(Arc<Shared>, JoinHandle<()>)>,
}

/// One thread's, and aligned so that no two threads write to one cache line.
#[derive(Default)]
#[repr(align(128))]
struct Shared {
    actions: AtomicU64,
    stop: AtomicBool,
    /// The thread's, under `/proc`.
    folder: OnceLock<PathBuf>,
}

/// A result for each action's type; the last is an Infer's with an output.
fn results(gpus: u32, sizes: (u64, u64)) -> [Vec<u8>; 7] {
    let (action_id, timing) = (WIDE, Timing::lasting(1, 1000));
    let registered = LoadModelResult {
        action_id,
        input_size: sizes.0,
        output_size: sizes.1,
        supported_batch_sizes: vec![1],
        batch_size_exec_times_nanos: vec![1000],
        num_weights_pages: 7,
        weights_load_time_nanos: 1000,
        ..Default::default()
    };
    let weights = WeightsResult { action_id, timing, action_received: 1, result_sent: 1001 };
    let inferred = InferResult {
        action_id,
        exec_timing: timing,
        gpu_id: WIDE as u32,
        gpu_clock: 1380,
        action_received: 1,
        result_sent: 1001,
        ..Default::default()
    };
    let gpus = (0..gpus as i32)
        .map(|id| GpuInfo { id, weights_cache_total_pages: 1376, ..Default::default() })
        .collect();
    let worker_memory_info = MemoryInfo { page_size: 1 << 24, gpus, ..Default::default() };
    [
        Reply::LoadModelFromDisk(registered),
        Reply::LoadWeights(weights.clone()),
        Reply::Infer(inferred.clone()),
        Reply::EvictWeights(weights),
        Reply::ClearCache(ClearCacheResult { action_id, ..Default::default() }),
        Reply::GetWorkerState(WorkerStateResult {
            action_id,
            worker_memory_info,
            ..Default::default()
        }),
        Reply::Infer(InferResult { output: vec![1; sizes.1 as usize].into(), ..inferred }),
    ]
    .map(|reply| frame(&reply))
}

fn put_wide(bytes: &mut [u8], value: u64) {
    for (index, byte) in bytes[..5].iter_mut().enumerate() {
        *byte = (value >> (7 * index)) as u8 & 0x7f | if index < 4 { 0x80 } else { 0 };
    }
}

fn answer(
    results: &[Vec<u8>; 7],
    message_type: u64,
    header: &[u8],
    body_len: usize,
    output: &mut Vec<u8>,
) {
    let start = output.len();
    output.extend_from_slice(&results[if body_len > 0 { 6 } else { message_type as usize - 1 }]);
    let mut fields = &header[1..];
    put_wide(&mut output[start + ID_AT..], varint(&mut fields));
    if message_type == 3 {
        let [_key, _model, _next_key, gpu] = [(); 4].map(|()| varint(&mut fields));
        put_wide(&mut output[start + GPU_AT..], gpu);
    }
}

impl Reflector {
    /// On the second core. `sizes` are the model's input and output.
    pub fn start(workers: usize, gpus: u32, sizes: (u64, u64)) -> Self {
        Self::start_on(1..2, workers, gpus, sizes)
    }

    /// With a thread on each of these cores, and a run of neighbouring workers for each thread.
    pub fn start_on(cores: Range<usize>, workers: usize, gpus: u32, sizes: (u64, u64)) -> Self {
        clockwork_io::reserve_open_files(2 * workers).expect("enough files");
        let mut reflector = Self { addresses: Vec::new(), threads: Vec::new() };
        for (index, core) in cores.clone().enumerate() {
            let listeners: Vec<_> = (reflector.addresses.len()
                ..workers * (index + 1) / cores.len())
                .map(|_| TcpListener::bind(([127, 0, 0, 1], 0).into()).expect("a free port"))
                .collect();
            let address = |listener: &TcpListener| listener.local_addr().expect("it is bound");
            reflector.addresses.extend(listeners.iter().map(address));
            let (shared, results) = (Arc::<Shared>::default(), results(gpus, sizes));
            let own = shared.clone();
            let thread = std::thread::spawn(move || {
                crate::process::pin(core);
                own.folder.get_or_init(|| {
                    Path::new("/proc/thread-self").canonicalize().expect("this is Linux")
                });
                serve(listeners, &results, &own.actions, &own.stop);
            });
            reflector.threads.push((shared, thread));
        }
        reflector
    }

    /// How many actions they have answered.
    pub fn actions(&self) -> u64 {
        self.threads.iter().map(|(shared, _)| shared.actions.load(Relaxed)).sum()
    }

    /// The CPU time of all their threads.
    pub fn cpu_seconds(&self) -> f64 {
        let folders = self.threads.iter().filter_map(|(shared, _)| shared.folder.get());
        folders.map(|folder| crate::process::cpu_seconds(folder)).sum()
    }
}

impl Drop for Reflector {
    fn drop(&mut self) {
        self.threads.iter().for_each(|(shared, _)| shared.stop.store(true, Relaxed));
        self.threads.drain(..).for_each(|(_, thread)| drop(thread.join()));
    }
}

fn serve(
    mut listeners: Vec<TcpListener>,
    results: &[Vec<u8>; 7],
    actions: &AtomicU64,
    stop: &AtomicBool,
) {
    let (mut poll, mut events, count) =
        (Poll::new().expect("a poller"), Events::with_capacity(1024), listeners.len());
    for (index, listener) in listeners.iter_mut().enumerate() {
        poll.registry()
            .register(listener, Token(count + index), Interest::READABLE)
            .expect("it registers");
    }
    let mut peers: Vec<Option<(TcpStream, Splitter)>> = (0..count).map(|_| None).collect();
    let (mut chunk, mut output) = (vec![0; 1 << 18], Vec::new());
    while !stop.load(Relaxed) {
        poll.poll(&mut events, Some(Duration::from_millis(50))).expect("it polls");
        for Token(index) in events.iter().map(|event| event.token()) {
            if let Some(worker) = index.checked_sub(count) {
                let (mut stream, _) = listeners[worker].accept().expect("a connection");
                stream
                    .set_nodelay(true)
                    .and_then(|()| {
                        poll.registry().register(&mut stream, Token(worker), Interest::READABLE)
                    })
                    .expect("it registers");
                peers[worker] = Some((stream, Splitter::default()));
                continue;
            }
            let Some((stream, splitter)) = &mut peers[index] else { continue };
            let is_open = drain(&mut &*stream, aligned(&mut chunk), |bytes| {
                let mut answered = 0;
                splitter.feed(bytes, |message_type, header, body_len| {
                    answer(results, message_type, header, body_len, &mut output);
                    answered += 1;
                });
                actions.fetch_add(answered, Relaxed);
                let mut rest = &output[..];
                while !rest.is_empty() && !stop.load(Relaxed) {
                    match (&*stream).write(rest) {
                        Ok(written) => rest = &rest[written..],
                        Err(error) if error.kind() == std::io::ErrorKind::WouldBlock => {}
                        Err(_) => break,
                    }
                }
                output.clear();
            });
            peers[index].take_if(|_| !is_open);
        }
    }
}
