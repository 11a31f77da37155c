//! An LLM server with the routes and habits of vLLM 0.36, SGLang 1.0 or llama.cpp's router. A
//! model's name, or an adapter's path, picks its fault.

use std::{
    cell::RefCell,
    collections::BTreeMap,
    io::{self, BufRead, BufReader, Read, Write},
    net::{TcpListener, TcpStream},
    sync::{Arc, Mutex, MutexGuard},
    thread,
    time::Duration,
};

use serde_json::{Value, json};

pub const PAUSE: Duration = Duration::from_millis(50);

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Like {
    /// It lists models and answers, and no more.
    #[default]
    Gateway,
    Vllm,
    /// With the routes for adapters, and those for sleep.
    VllmInDevelopment,
    Sglang,
    Router,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Model {
    pub is_loaded: bool,
    /// An adapter's.
    pub path: Option<String>,
}

#[derive(Default)]
pub struct State {
    like: Like,
    pub models: BTreeMap<String, Model>,
    pub loads: BTreeMap<String, u32>,
    pub is_asleep: bool,
    /// What `/server_info` and `/props` say, in place of the usual.
    pub about: Option<Value>,
    /// The bodies of the requests for answers, and of those to sleep.
    pub requests: Vec<Value>,
    pub sleeps: Vec<Value>,
    /// What a careful client never does.
    pub abuses: Vec<String>,
    pub dropped_streams: u32,
    open_streams: u32,
    pub most_open_streams: u32,
    /// The router refuses a load this many more times.
    tidying: u32,
    stuck: Option<String>,
    pages: u32,
    cuts: u32,
}

pub struct Mock {
    pub url: String,
    state: Arc<Mutex<State>>,
}

impl Mock {
    /// Each is `NAME`, `NAME=PATH` for an adapter, or `-NAME` if it is not loaded.
    pub fn start(like: Like, models: &[&str]) -> Self {
        let model = |spelled: &&str| {
            let (name, path) = spelled.split_once('=').unzip();
            let model = Model { is_loaded: !spelled.starts_with('-'), path: path.map(Into::into) };
            (name.unwrap_or(spelled).trim_start_matches('-').into(), model)
        };
        let state =
            State { like, models: models.iter().map(model).collect(), ..Default::default() };
        let (state, listener) =
            (Arc::new(Mutex::new(state)), TcpListener::bind("127.0.0.1:0").unwrap());
        let (url, alive) =
            (format!("http://{}", listener.local_addr().unwrap()), Arc::downgrade(&state));
        thread::spawn(move || {
            while let (Ok((stream, _)), Some(state)) = (listener.accept(), alive.upgrade()) {
                thread::spawn(move || serve(&stream, &state));
            }
        });
        Self { url, state }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }
}

fn serve(mut stream: &TcpStream, state: &Mutex<State>) -> io::Result<()> {
    stream.set_nodelay(true)?;
    let (mut reader, mut is_spent) = (BufReader::new(stream), false);
    loop {
        let lines = (&mut reader).lines().map_while(Result::ok);
        let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
        let Some(target) =
            head.first().and_then(|line| line.split(' ').nth(1)).filter(|_| !is_spent)
        else {
            return Ok(());
        };
        let length = head.iter().find_map(|line| line.strip_prefix("content-length: "));
        let mut body = vec![0; length.map_or(0, |length| length.parse().unwrap())];
        reader.read_exact(&mut body)?;
        let body: Value = serde_json::from_slice(&body).unwrap_or_default();
        let routed = state.lock().unwrap().route(target, &body);
        match routed {
            Routed::Whole(status, text) => write!(
                stream,
                "HTTP/1.1 {status} X\r\ncontent-length: {}\r\n\r\n{text}",
                text.len()
            )?,
            Routed::Stream(voice) => {
                let streamed = stream_answer(stream, &body, &voice, state);
                state.lock().unwrap().dropped_streams += u32::from(streamed.is_err());
                streamed?;
                is_spent = body["model"] == "hangs-up";
            }
        }
    }
}

enum Routed {
    Whole(u16, String),
    /// Each of its tokens is this.
    Stream(String),
}

/// Counts a stream as open until it is dropped.
struct Open<'a>(&'a Mutex<State>);

impl Drop for Open<'_> {
    fn drop(&mut self) {
        self.0.lock().unwrap().open_streams -= 1;
    }
}

fn stream_answer(
    mut stream: &TcpStream,
    body: &Value,
    voice: &str,
    state: &Mutex<State>,
) -> io::Result<()> {
    let (open, model) = (Open(state), body["model"].as_str().unwrap());
    stream.write_all(b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n")?;
    static SLOT: Mutex<()> = Mutex::new(());
    let _slot = (model == "one-slot").then(|| SLOT.lock());
    let held = RefCell::new(String::new());
    let raw = |text: &str| {
        *held.borrow_mut() += &format!("{:x}\r\n{text}\r\n", text.len());
        let is_held = model == "buffered" && !text.is_empty();
        if is_held { Ok(()) } else { { stream }.write_all(held.take().as_bytes()) }
    };
    let event = |json: Value| raw(&format!("data: {json}\n\n"));
    let choices = body["n"].as_u64().filter(|_| model != "ignores-n").unwrap_or(1);
    let choice = |mut choice: Value, reason: Value| {
        choice["finish_reason"] = reason;
        (0..choices).try_for_each(|index| {
            choice["index"] = index.into();
            event(
                json!({"choices": [choice], "usage": {"prompt_tokens": 0, "completion_tokens": 0}}),
            )
        })
    };
    let token = || match body["prompt"].is_string() {
        true => choice(json!({"text": voice}), Value::Null),
        false => choice(json!({"delta": {"content": voice}}), Value::Null),
    };
    let pause = |count| thread::sleep(count * PAUSE);
    let asked = body["max_tokens"].as_u64().unwrap();
    let is_every_other = model == "cut" && {
        let mut state = state.lock().unwrap();
        state.cuts += 1;
        state.cuts % 2 == 1
    };
    let (tokens, chunks) = match model {
        "empty" => (0, 0),
        "brief" => (asked / 2, asked / 2),
        "cut" if is_every_other => (1, 1),
        // Two tokens in each chunk.
        "timed" => (asked, asked / 2),
        _ => (asked, asked),
    };
    choice(json!({"delta": {"role": "assistant", "content": ""}}), Value::Null)?;
    for chunk in 0..chunks {
        pause(u32::from(matches!(
            model,
            "timed" | "slow" | "buffered" | "blank" | "cut" | "one-slot"
        )));
        match model {
            "blank" if chunk >= 2 => choice(json!({"delta": {"content": ""}}), Value::Null)?,
            _ => token()?,
        }
    }
    let error = || event(json!({"error": {"message": "the engine died", "code": 500}}));
    let finish = |reason: &str| choice(json!({"delta": {}}), reason.into());
    match model {
        "error" => return error().and(raw("")),
        "error-then-done" => error()?,
        "error-after-finish" => finish("stop").and(error())?,
        "ends" => return raw(""),
        "done-early" => {}
        "breaks" => return stream.shutdown(std::net::Shutdown::Both),
        "proxy" => return raw("upstream connect error").and(raw("")),
        "aborted" => finish("abort")?,
        "endless-event" => loop {
            raw(&"x".repeat(1 << 16))?
        },
        "endless-flood" => loop {
            raw(&format!(": {}\n", "x".repeat(1 << 16)))?
        },
        "endless-trickle" => loop {
            token().map(|()| pause(1))?
        },
        "keeps-alive" => loop {
            raw(": ping\n\n").map(|()| pause(1))?
        },
        _ => finish(if tokens < asked { "stop" } else { "length" })?,
    }
    let texts = body["messages"].as_array().into_iter().flatten().map(|it| &it["content"]);
    let words =
        texts.chain([&body["prompt"]]).filter_map(Value::as_str).flat_map(|it| it.split(' '));
    let seen = words.count().min(if model == "brief" { 10 } else { usize::MAX });
    if model != "uncounted" {
        event(
            json!({"choices": [], "usage": {"prompt_tokens": seen, "completion_tokens": choices * tokens}}),
        )?;
    }
    drop(open);
    raw("data: [DONE]\n\n").and(raw(""))
}

impl State {
    fn route(&mut self, target: &str, body: &Value) -> Routed {
        let (path, query) = target.split_once('?').unwrap_or((target, ""));
        let name = body["model"].as_str().or(body["lora_name"].as_str()).unwrap_or_default();
        let complaint =
            |code, message: &str| (code, json!({"error": {"message": message, "code": code}}));
        let (status, json) = match (self.like, path) {
            (_, "/v1/models") | (Like::Router, "/models") => (200, self.list()),
            (_, "/v1/chat/completions" | "/v1/completions") => {
                match self.voice(name, query, body) {
                    Some(_) if name == "full" && self.requests.len().is_multiple_of(2) => {
                        complaint(429, "full")
                    }
                    Some(voice) => {
                        self.open_streams += 1;
                        self.most_open_streams = self.most_open_streams.max(self.open_streams);
                        return Routed::Stream(voice);
                    }
                    None => complaint(400, "model is not loaded"),
                }
            }
            (_, "/v1/embeddings") => {
                let inputs = body["input"].as_array().unwrap();
                let vector = json!({"embedding": [0.5, (name != "nan").then_some(1.0)]});
                (200, json!({"data": vec![vector; inputs.len()], "usage": {"prompt_tokens": 5}}))
            }
            (_, "/metrics") => return Routed::Whole(200, self.metrics()),
            (Like::Vllm | Like::VllmInDevelopment, "/version") => {
                (200, json!({"version": "0.36.0"}))
            }
            (_, "/server_info" | "/props") if let Some(about) = &self.about => (200, about.clone()),
            (Like::Sglang, "/server_info") => {
                (200, json!({"version": "1.0.1", "enable_memory_saver": true}))
            }
            (Like::VllmInDevelopment, "/is_sleeping") => {
                (200, json!({"is_sleeping": self.is_asleep}))
            }
            (Like::VllmInDevelopment, "/sleep") | (Like::Sglang, "/release_memory_occupation") => {
                self.sleeps.push(body.clone());
                self.is_asleep = true;
                (200, Value::Null)
            }
            (Like::VllmInDevelopment, "/wake_up") | (Like::Sglang, "/resume_memory_occupation") => {
                self.is_asleep = false;
                (200, Value::Null)
            }
            (Like::VllmInDevelopment, "/v1/load_lora_adapter")
            | (Like::Sglang, "/load_lora_adapter") => {
                if self.models.contains_key(name) {
                    complaint(400, "it has already been loaded")
                } else {
                    let path = Some(body["lora_path"].as_str().unwrap().into());
                    self.models.insert(name.into(), Model { is_loaded: true, path });
                    *self.loads.entry(name.into()).or_default() += 1;
                    (200, json!({"success": true}))
                }
            }
            (Like::VllmInDevelopment, "/v1/unload_lora_adapter")
            | (Like::Sglang, "/unload_lora_adapter") => {
                // An answer that was dropped keeps its reference, which the unload waits for.
                let is_held = name == "leaks-references" && self.dropped_streams > 0;
                if is_held || self.models.remove(name).is_some() {
                    (200, json!({"success": true}))
                } else {
                    complaint(404, &format!("The lora adapter '{name}' cannot be found."))
                }
            }
            (Like::Router, "/models/load") if self.tidying > 0 => {
                self.tidying -= 1;
                complaint(400, "model is already running")
            }
            (Like::Router, "/models/load") => {
                let room = self.about.as_ref().and_then(|it| it["max_instances"].as_u64());
                if room == Some(self.models.values().filter(|it| it.is_loaded).count() as u64) {
                    self.abuses.push(format!("{name} was loaded with no room for it"));
                }
                self.stuck = (name == "damaged").then(|| name.into()).or(self.stuck.take());
                self.models.get_mut(name).unwrap().is_loaded = name != "damaged";
                self.models
                    .get_mut("pushed-out")
                    .into_iter()
                    .for_each(|it| it.is_loaded = name == "pushed-out");
                *self.loads.entry(name.into()).or_default() += 1;
                (200, json!({"success": true}))
            }
            (Like::Router, "/models/unload") => {
                self.stuck.take_if(|stuck| stuck == name);
                (self.models.get_mut(name).unwrap().is_loaded, self.tidying) = (false, 2);
                (200, json!({"success": true}))
            }
            _ => (404, json!({"detail": "Not Found"})),
        };
        Routed::Whole(status, json.to_string())
    }

    fn base(&self) -> &str {
        self.models.iter().find(|(_, model)| model.path.is_none()).unwrap().0
    }

    fn list(&self) -> Value {
        let card = |(name, model): (&String, &Model)| {
            let parent = model.path.as_ref().map(|_| self.base());
            let value = match model.is_loaded {
                _ if self.stuck.as_ref() == Some(name) => "loading",
                true => "loaded",
                false => "unloaded",
            };
            match self.like {
                Like::Gateway => json!({"id": name}),
                Like::Router => {
                    json!({"id": name, "owned_by": "llamacpp", "status": {"value": value}})
                }
                Like::Sglang => {
                    json!({"id": name, "owned_by": "sglang", "root": model.path, "parent": parent})
                }
                _ => json!({"id": name, "owned_by": "vllm", "root": model.path, "parent": parent}),
            }
        };
        json!({"object": "list", "data": self.models.iter().map(card).collect::<Value>()})
    }

    /// `None` if the model cannot answer.
    fn voice(&mut self, asked: &str, query: &str, body: &Value) -> Option<String> {
        self.requests.push(body.clone());
        let name = match self.like {
            Like::Sglang => {
                asked.split_once(':').map_or(self.base(), |(_, adapter)| adapter).to_owned()
            }
            _ => asked.to_owned(),
        };
        let model = self.models.get(&name).filter(|model| model.is_loaded && !self.is_asleep);
        if model.is_none() || (self.like == Like::Router && query != "autoload=false") {
            self.abuses.push(format!("{asked} was asked with {query:?}"));
        }
        let voice = match model?.path.as_deref().unwrap_or(&name) {
            "/ignored" => self.base().to_owned(),
            "/mixed-up" => "/one".into(),
            "/changes" => format!("{}", self.loads.get(&name) > Some(&2)),
            "wavers" => self.requests.len().to_string(),
            own => own.into(),
        };
        // As in a real batch, company changes the answer.
        Some(format!("{voice} {}", self.open_streams))
    }

    fn metrics(&mut self) -> String {
        self.pages += 1;
        let names = match self.like {
            Like::Sglang => [
                "sglang:num_queue_reqs",
                "sglang:token_usage",
                "sglang:num_retracted_requests_total",
            ],
            _ => [
                "vllm:num_requests_waiting",
                "vllm:kv_cache_usage_perc",
                "vllm:num_preemptions_total",
            ],
        };
        let engine = |(engine, share)| {
            let values = [3.0, share, f64::from(1_000_000 + self.pages)];
            names
                .iter()
                .zip(values)
                .map(move |(name, value)| format!("{name}{{engine=\"{engine}\"}} {value}\n"))
        };
        let memory = "process_resident_memory_bytes 1e9\n".to_owned();
        [(0, 0.25), (1, 0.75)].into_iter().flat_map(engine).chain([memory]).collect()
    }
}
