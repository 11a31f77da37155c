//! Builds the stand-in, starts a worker on it, and speaks the protocol.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io::{self, BufRead, BufReader, Read},
    net::TcpStream,
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    sync::LazyLock,
    thread,
    time::{Duration, Instant},
};

use bytes::{Buf, Bytes, BytesMut};
use clockwork_proto::{
    Action, ClockSync, ErrorResult, EvictWeights, Frame, FrameQueue, GetWorkerState, GpuInfo,
    Infer, InferResult, LoadModelFromDisk, LoadModelResult, LoadWeights, Reply,
};
use tempfile::TempDir;

pub const PATIENCE: Duration = Duration::from_secs(300);

/// The stand-in's folder. It is built again only when a source is newer.
pub static STAND_IN: LazyLock<PathBuf> = LazyLock::new(|| {
    let package = Path::new(env!("CARGO_MANIFEST_DIR"));
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("stand-in");
    fs::create_dir_all(&folder).unwrap();
    // Some test runners give each test a process.
    let lock = File::create(folder.join("lock")).unwrap();
    lock.lock().unwrap();

    let modified = |path: PathBuf| path.metadata().and_then(|file| file.modified()).ok();
    let sources = ["stand-in", "kernels"].map(|name| fs::read_dir(package.join(name)).unwrap());
    let newest = sources.into_iter().flatten().filter_map(|file| modified(file.ok()?.path())).max();
    if modified(folder.join("libnvidia-ml.so.1")) < newest {
        let mut build = Command::new("sh");
        let status = build.arg(package.join("stand-in/build.sh")).arg(&folder).status().unwrap();
        assert!(status.success(), "these tests need a C++ compiler to build the stand-in driver");
    }
    folder
});

/// The worker's command, on the stand-in.
pub fn command(flags: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_worker-cuda"));
    command.env("LD_LIBRARY_PATH", &*STAND_IN).env("WORKER_CUDA_ROOT", &*STAND_IN);
    command.env_remove("CUDA_VISIBLE_DEVICES").env_remove("NVIDIA_VISIBLE_DEVICES");
    command.arg("--until-stdin-closes").args(flags);
    if !flags.contains(&"--listen") {
        command.args(["--listen", "127.0.0.1:0"]);
    }
    if !flags.contains(&"--nccl") {
        command.args(["--nccl", "none"]);
    }
    // A busy CPU is far slower than any card.
    if !flags.contains(&"--hang-limit") {
        command.args(["--hang-limit", "300"]);
    }
    command
}

pub struct Worker {
    pub process: Child,
    faults: TempDir,
    socket: TcpStream,
    received: BytesMut,
}

impl Worker {
    /// GPUs start with the `skip-network` fault, since the arithmetic is slow on a CPU.
    pub fn start(gpus: u32, command: Command) -> Self {
        Self::start_with(gpus, command, &[])
    }

    /// With these faults, and their files' contents, from the start.
    pub fn start_with(gpus: u32, mut command: Command, planted: &[(u32, &str, &str)]) -> Self {
        let faults = TempDir::new().unwrap();
        for (gpu, fault, contents) in planted {
            fs::write(faults.path().join(format!("gpu{gpu}.{fault}")), contents).unwrap();
        }
        command.env("STAND_IN_GPUS", gpus.to_string()).env("STAND_IN_FAULTS", faults.path());
        let mut process = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let mut line = String::new();
        BufReader::new(process.stdout.take().unwrap()).read_line(&mut line).unwrap();
        let socket =
            TcpStream::connect(line.trim().strip_prefix("listening on ").unwrap()).unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        socket.set_nodelay(true).unwrap();
        let worker = Self { process, faults, socket, received: BytesMut::new() };
        (0..gpus).for_each(|gpu| worker.plant(gpu, "skip-network", ""));
        worker
    }

    pub fn plant(&self, gpu: u32, fault: &str, contents: &str) {
        fs::write(self.faults.path().join(format!("gpu{gpu}.{fault}")), contents).unwrap();
    }

    pub fn heal(&self, gpu: u32, fault: &str) {
        fs::remove_file(self.faults.path().join(format!("gpu{gpu}.{fault}"))).unwrap();
    }

    pub fn send(&mut self, action: Action) {
        let mut frames = FrameQueue::new();
        frames.push(&action, ClockSync::new().stamp(1)).unwrap();
        io::copy(&mut frames.reader(), &mut self.socket).unwrap();
    }

    pub fn receive(&mut self) -> Reply {
        loop {
            if let Some(frame) = Frame::decode(&mut self.received).unwrap() {
                return frame.message;
            }
            let mut chunk = [0; 1 << 16];
            let count = self.socket.read(&mut chunk).unwrap();
            assert!(count > 0, "the worker hung up");
            self.received.extend_from_slice(&chunk[..count]);
        }
    }

    fn ask(&mut self, action: Action) -> Reply {
        self.send(action);
        self.receive()
    }

    #[track_caller]
    pub fn succeeds(&mut self, action: Action) -> Reply {
        match self.ask(action) {
            Reply::Error(error) => panic!("{error:?}"),
            reply => reply,
        }
    }

    #[track_caller]
    pub fn fails(&mut self, action: Action) -> ErrorResult {
        match self.ask(action) {
            Reply::Error(error) => error,
            _ => panic!("the action succeeded"),
        }
    }

    #[track_caller]
    pub fn register(&mut self, path: &str, first_id: i32) -> LoadModelResult {
        match self.succeeds(register(path, first_id)) {
            Reply::LoadModelFromDisk(result) => result,
            other => panic!("{other:?}"),
        }
    }

    #[track_caller]
    pub fn run(&mut self, gpu: u32, model: i32, images: &[usize]) -> InferResult {
        inferred(self.ask(infer(gpu, model, images)))
    }

    pub fn gpus(&mut self) -> Vec<GpuInfo> {
        match self.ask(Action::GetWorkerState(GetWorkerState::default())) {
            Reply::GetWorkerState(state) => state.worker_memory_info.gpus,
            other => panic!("{other:?}"),
        }
    }

    pub fn facts(&mut self, gpu: usize) -> BTreeMap<String, String> {
        self.gpus().remove(gpu).facts.into_iter().map(|fact| (fact.key, fact.value)).collect()
    }

    pub fn await_fact(&mut self, gpu: usize, key: &str, value: &str) {
        eventually(|| self.facts(gpu).get(key).is_some_and(|read| read.contains(value)));
    }

    /// The ids of the GPUs' processes.
    pub fn children(&self) -> Vec<u32> {
        let parent = format!("PPid:\t{}\n", self.process.id());
        let names = fs::read_dir("/proc").unwrap().flatten().map(|entry| entry.file_name());
        let ids = names.filter_map(|name| name.to_str()?.parse().ok());
        ids.filter(|&id| status(id).contains(&parent)).collect()
    }
}

/// What Linux says of a process, or nothing if it has gone.
pub fn status(process: u32) -> String {
    fs::read_to_string(format!("/proc/{process}/status")).unwrap_or_default()
}

#[track_caller]
pub fn eventually(mut holds: impl FnMut() -> bool) {
    let began = Instant::now();
    while !holds() {
        assert!(began.elapsed() < PATIENCE);
        thread::sleep(Duration::from_millis(20));
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

#[track_caller]
pub fn inferred(reply: Reply) -> InferResult {
    match reply {
        Reply::Infer(result) => result,
        other => panic!("{other:?}"),
    }
}

/// Ten copies.
pub fn register(path: &str, model_id: i32) -> Action {
    Action::LoadModelFromDisk(LoadModelFromDisk {
        model_id,
        model_path: path.into(),
        latest: u64::MAX,
        no_of_copies: 10,
        max_batch_size: 32,
        max_exec_duration: u64::MAX,
        ..Default::default()
    })
}

pub fn load(gpu_id: u32, model_id: i32) -> Action {
    Action::LoadWeights(LoadWeights { gpu_id, model_id, latest: u64::MAX, ..Default::default() })
}

pub fn evict(gpu_id: u32, model_id: i32) -> Action {
    Action::EvictWeights(EvictWeights { gpu_id, model_id, latest: u64::MAX, ..Default::default() })
}

/// With no images, a batch of one that the worker makes up.
pub fn infer(gpu_id: u32, model_id: i32, images: &[usize]) -> Action {
    Action::Infer(Infer {
        gpu_id,
        model_id,
        latest: u64::MAX,
        batch_size: images.len().max(1) as u32,
        input: images.iter().flat_map(|&seed| image(seed)).flat_map(f32::to_le_bytes).collect(),
        ..Default::default()
    })
}

/// `scripts/cuda/timm_reference.py` computes image 0 too.
fn image(seed: usize) -> impl Iterator<Item = f32> {
    let level = move |i: usize| (i % 224 * (i / 224) / (7 + 40 * seed) + i * i % 61) % 256;
    (0..3 * 224 * 224).map(move |i| (level(i) as f32 - 128.0) / 64.0)
}

pub fn floats(output: &Bytes) -> Vec<f32> {
    output.as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes)).collect()
}
