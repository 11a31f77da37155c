//! A small inference server with Triton's habits or MLServer's, which keeps a diary.

use std::{
    collections::BTreeMap,
    io::{self, BufRead, BufReader, Read, Write},
    net::{TcpListener, TcpStream},
    sync::{Arc, Mutex, MutexGuard},
    thread,
    time::Duration,
};

use serde_json::{Value, json};

pub const MIB: u64 = 1 << 20;
/// Triton's unloads last for this many looks at the index.
const UNLOADING_FOR: u32 = 3;

#[derive(Clone, Copy, PartialEq)]
pub enum Like {
    Triton,
    MlServer,
    /// It has no index, and no load or unload.
    Bare,
    /// It has no index, but loads and unloads.
    KServe,
    /// It is bare, and answers an unknown URL with 400.
    OpenVino,
}

#[derive(Clone, Default)]
pub struct Model {
    pub is_loaded: bool,
    unloading: u32,
    pub loads: u64,
    /// In this stay, and in each that has ended.
    pub infers: u64,
    pub stays: Vec<u64>,
}

#[derive(Default)]
pub struct State {
    /// By name as it is in a URL. The name picks the model's fault.
    pub models: BTreeMap<String, Model>,
    pub leaked: u64,
    pub leak_per_infer: u64,
    pub connections: u32,
    pub commands: Vec<String>,
    pub last_infer: Vec<u8>,
    /// What a careful client never does.
    pub abuses: Vec<String>,
    /// It hangs up on everything once it has had this many Infers.
    pub dies_after: Option<u64>,
    all_infers: u64,
    /// Loads are not answered while this is set, and model `disturbed` is slow.
    pub holds_loads: bool,
    /// How the models `half-shed` and `all-shed` turn Infers away.
    pub shed_status: u16,
}

pub struct Mock {
    pub url: String,
    state: Arc<Mutex<State>>,
}

impl Mock {
    /// A name that ends in `*` is loaded already.
    pub fn start(like: Like, names: &[&str]) -> Self {
        let model = |name: &&str| {
            let is_loaded = name.ends_with('*');
            (name.trim_end_matches('*').into(), Model { is_loaded, ..Default::default() })
        };
        let state = State { models: names.iter().map(model).collect(), ..Default::default() };
        let (state, listener) =
            (Arc::new(Mutex::new(state)), TcpListener::bind("127.0.0.1:0").unwrap());
        let (url, alive) =
            (format!("http://{}", listener.local_addr().unwrap()), Arc::downgrade(&state));
        thread::spawn(move || {
            while let (Ok((stream, _)), Some(state)) = (listener.accept(), alive.upgrade()) {
                state.lock().unwrap().connections += 1;
                thread::spawn(move || serve(&stream, like, &state));
            }
        });
        Self { url, state }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    pub fn loaded(&self) -> Vec<String> {
        let state = self.state();
        let held = state.models.iter().filter(|(_, model)| model.is_loaded || model.unloading > 0);
        held.map(|(name, _)| name.clone()).collect()
    }
}

fn serve(mut stream: &TcpStream, like: Like, state: &Mutex<State>) -> io::Result<()> {
    let mut reader = BufReader::new(stream);
    loop {
        let lines = (&mut reader).lines().map_while(Result::ok);
        let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
        let Some(path) = head.first().and_then(|line| line.split(' ').nth(1)) else {
            return Ok(());
        };
        let length = head.iter().find_map(|line| line.strip_prefix("content-length: "));
        let mut body = vec![0; length.map_or(0, |length| length.parse().unwrap())];
        reader.read_exact(&mut body)?;
        let Some((status, text)) = state.lock().unwrap().answer(like, path, body) else {
            return Ok(());
        };
        let holds_loads = || state.lock().unwrap().holds_loads;
        while holds_loads() && path.ends_with("/load") {
            thread::sleep(Duration::from_millis(10));
        }
        if holds_loads() && path.ends_with("/disturbed/infer") {
            thread::sleep(Duration::from_millis(150));
        }
        // So that 200 of them, two at a time, outlast the stall threshold.
        if status == 503 && path.ends_with("/all-shed/infer") {
            thread::sleep(Duration::from_millis(15));
        }
        let response =
            format!("HTTP/1.1 {status} X\r\ncontent-length: {}\r\n\r\n{text}", text.len());
        stream.write_all(response.as_bytes())?;
    }
}

impl State {
    fn answer(&mut self, like: Like, path: &str, body: Vec<u8>) -> Option<(u16, String)> {
        if self.dies_after.is_some_and(|count| self.all_infers >= count) {
            return None;
        }
        let is_loaded = |name: &str| self.models.get(name).is_some_and(|model| model.is_loaded);
        let (status, json) = match path.split('/').skip(1).collect::<Vec<_>>()[..] {
            ["metrics" | ""] => return Some((200, self.metrics())),
            ["v2"] => {
                let extensions =
                    (like == Like::Triton).then_some(["binary_tensor_data", "model_configuration"]);
                (200, json!({"name": "mock", "version": "1", "extensions": extensions}))
            }
            ["v2", "repository", "index"] if matches!(like, Like::Triton | Like::MlServer) => {
                (200, self.index())
            }
            ["v2", "repository", "models", name, verb]
                if !matches!(like, Like::Bare | Like::OpenVino) =>
            {
                self.command(like, name, verb)
            }
            ["v2", "models", name] | ["v2", "models", name, "ready"] if is_loaded(name) => {
                let input = json!({"name": "x", "datatype": "FP32", "shape": [-1, 3, -1]});
                let inputs = if name == "shapeless" { vec![] } else { vec![input] };
                let size = if name == "undersized" { 2 } else { -1 };
                let output = json!({"name": "y", "datatype": "FP32", "shape": [size]});
                (200, json!({"inputs": inputs, "outputs": [output]}))
            }
            ["v2", "models", name, "config"] if like == Like::Triton && is_loaded(name) => {
                (200, json!({"model_transaction_policy": {"decoupled": name == "decoupled"}}))
            }
            ["v2", "models", name, "stats"] if like == Like::Triton && is_loaded(name) => {
                let count = self.models[name].infers;
                let compute = json!({"compute_infer": {"count": count, "ns": count * 7000}});
                (200, json!({"model_stats": [{"inference_stats": compute}]}))
            }
            ["v2", "models", name, "infer"] if is_loaded(name) => self.infer(name, body),
            ["v2", "models", _, "infer"] => {
                self.abuses.push(path.into());
                (404, json!({"error": "it is not loaded"}))
            }
            _ if like == Like::OpenVino => (400, json!({"error": "Invalid request URL"})),
            _ => (404, json!({"detail": "Not Found"})),
        };
        Some((status, json.to_string()))
    }

    /// The models differ in size by far more than any leaks.
    fn metrics(&self) -> String {
        let sizes = self.models.values().zip(1..).map(|(model, rank)| {
            let held = 100 * rank + 9 * u64::from(model.infers > 0);
            u64::from(model.is_loaded || model.unloading > 0) * held * MIB
        });
        format!("process_resident_memory_bytes {}\n", self.leaked + sizes.sum::<u64>())
    }

    fn index(&mut self) -> Value {
        let entry = |(name, model): (&String, &mut Model)| {
            let name = name.replace("%20", " ").replace("%2F", "/");
            model.unloading = model.unloading.saturating_sub(1);
            match model {
                Model { is_loaded: true, .. } => json!({"name": name, "state": "READY"}),
                Model { unloading: 1.., .. } => json!({"name": name, "state": "UNLOADING"}),
                Model { loads: 0, .. } => json!({"name": name}),
                _ => json!({"name": name, "state": "UNAVAILABLE"}),
            }
        };
        self.models.iter_mut().map(entry).collect()
    }

    fn command(&mut self, like: Like, name: &str, verb: &str) -> (u16, Value) {
        self.commands.push(format!("{verb} {name}"));
        let model = self.models.get_mut(name).filter(|model| verb == "load" || model.is_loaded);
        match (model, verb) {
            (None, "unload") if like == Like::Triton => {}
            (None, _) => return (404, json!({"error": format!("Model {name} not found")})),
            (Some(_), "load") if name == "broken" => return (500, json!({"error": "no weights"})),
            (Some(model), "load") => {
                self.abuses.extend((model.unloading > 0).then(|| format!("{name} was unloading")));
                (model.is_loaded, model.loads) = (true, model.loads + 1);
                let leaks = name == "leaky" || (name == "levels-off" && model.loads <= 4);
                self.leaked += u64::from(leaks) * 5 * MIB;
            }
            (Some(model), _) => {
                model.is_loaded = false;
                model.unloading = if like == Like::Triton { UNLOADING_FOR } else { 0 };
                model.stays.push(std::mem::take(&mut model.infers));
            }
        }
        (200, json!({}))
    }

    fn infer(&mut self, name: &str, body: Vec<u8>) -> (u16, Value) {
        let model = self.models.get_mut(name).unwrap();
        (model.infers, self.all_infers) = (model.infers + 1, self.all_infers + 1);
        self.leaked += self.leak_per_infer;
        match name {
            "half-shed" if model.infers.is_multiple_of(2) => return (self.shed_status, json!({})),
            "all-shed" => return (self.shed_status, json!({})),
            "picky" => return (400, json!({"error": "that will not do"})),
            _ => {}
        }
        let sum: f64 = body.iter().copied().map(f64::from).sum();
        let value = match name {
            "wrong" if model.infers.is_multiple_of(7) => sum * 2.0,
            "rounding" => sum + (model.infers % 3) as f64 * 0.01,
            "zeros" => 0.0,
            "garbled" => return (200, json!("hello")),
            _ => sum,
        };
        self.last_infer = body;
        let (size, data) = match name {
            "nan" => (1, json!([null])),
            "empty" => (0, json!([])),
            "short" => (2, json!([value])),
            _ => (1, json!([value])),
        };
        let output = json!({"name": "y", "datatype": "FP32", "shape": [size], "data": data});
        (200, json!({"id": self.all_infers.to_string(), "outputs": [output]}))
    }
}
