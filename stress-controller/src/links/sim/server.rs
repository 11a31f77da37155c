//! A simulated inference server, which answers in the engine's own terms.

use std::{
    collections::{BTreeMap, VecDeque},
    ops::Range,
    sync::Arc,
    time::Duration,
};

use clockwork_proto::{ActionKind, Status};
use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus};

use super::{LATENCY, VirtualLink};
use crate::{
    engine::Engine,
    types::{
        Answer, Answered, Capabilities, Ending, Extras, Gap, Gauge, Inventory, Job, Lengths,
        LinkCommand, LinkFailure, ListedGpu, Observation, Order, Readings, Stream, Task, Time,
    },
};

/// A server that runs one Infer at a time, beside its loads. For our own tests: not a stable API.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct SimulatedServer {
    /// Without it, every model is loaded.
    pub can_load: bool,
    pub load_time: Duration,
    pub infer_time: Duration,
    /// Each time is longer by up to this share.
    pub jitter: f64,
    /// Infers take this many times as long from this time on.
    pub slowdown: (f64, Duration),
    /// Each load of a model makes its Infers longer by this much.
    pub slower_each_load: Duration,
    /// What would end in this period ends after it.
    pub frozen: Range<Duration>,
    pub blocks_while_loading: bool,
    /// Loads that would end from then on fail.
    pub loads_fail_from: Duration,
    /// The bytes that each load leaks, if its memory is watched.
    pub leak: Option<u64>,
    /// With this it is an LLM server, whose answers have from the first to the second number of
    /// tokens unless a length is asked for. They run side by side, and each token takes `infer_time`.
    pub tokens: Option<(u32, u32)>,
    /// What the first token takes beyond that, for each of the prompt's.
    pub prompt_token_time: Duration,
    /// No first token comes before this time.
    pub cold_until: Duration,
    /// Each first token is later by this share of the time since the start.
    pub first_token_growth: f64,
    /// This share of its answers end after three tokens.
    pub cut_share: f64,
    /// How many answers it makes at a time. The others wait.
    pub slots: Option<usize>,
}

impl Default for SimulatedServer {
    fn default() -> Self {
        Self {
            can_load: true,
            load_time: Duration::from_millis(100),
            infer_time: Duration::from_micros(1500),
            jitter: 0.2,
            slowdown: (1.0, Duration::ZERO),
            slower_each_load: Duration::ZERO,
            frozen: Duration::ZERO..Duration::ZERO,
            blocks_while_loading: false,
            loads_fail_from: Duration::MAX,
            leak: None,
            tokens: None,
            prompt_token_time: Duration::from_micros(100),
            cold_until: Duration::ZERO,
            first_token_growth: 0.0,
            cut_share: 0.0,
            slots: None,
        }
    }
}

pub(crate) struct ServerLink {
    server: SimulatedServer,
    random: Xoshiro256PlusPlus,
    /// By model: whether it is loaded, and how often it has been.
    models: BTreeMap<i32, (bool, u32)>,
    free_at: Time,
    /// By when they arrive, and their ids.
    answers: BTreeMap<(Time, i32), Answer>,
    /// By when their next tokens are due, and their ids.
    streams: BTreeMap<(Time, i32), OpenStream>,
    /// Those that have no slot yet, each with the time that its first token will take.
    queue: VecDeque<(Duration, OpenStream)>,
    loading_until: Time,
    last_token: Time,
}

struct OpenStream {
    order: Order,
    sent: Time,
    token_time: Duration,
    answer: Answered,
}

impl ServerLink {
    pub fn new(server: SimulatedServer, seed: u64) -> Self {
        let (models, free_at, answers, streams, queue, loading_until, last_token) =
            Default::default();
        let random = Xoshiro256PlusPlus::seed_from_u64(seed);
        Self { server, random, models, free_at, answers, streams, queue, loading_until, last_token }
    }

    fn thawed(&self, time: Time) -> Time {
        let frozen = &self.server.frozen;
        if frozen.contains(&(time - Time::ZERO)) { Time::ZERO + frozen.end } else { time }
    }

    /// With no jitter.
    fn infer_time(&self, model: i32, now: Time) -> Duration {
        let ((factor, from), loads) =
            (self.server.slowdown, self.models.get(&model).map_or(0, |model| model.1));
        let factor = if now >= Time::ZERO + from { factor } else { 1.0 };
        (self.server.infer_time + loads * self.server.slower_each_load).mul_f64(factor)
    }

    fn open_stream(&mut self, order: Order, (least, most): (u32, u32), now: Time) {
        let Task::Run(job) = &order.task else { return };
        let ask = job.ask.as_deref().copied().unwrap_or_default();
        let prompt = ask.content.lengths.prompt.unwrap_or(100);
        let output =
            ask.content.lengths.output.or_else(|| Some(self.random.random_range(least..=most)));
        let (server, is_held) = (&self.server, ask.content.lengths.output.is_some());
        let is_short = server.cut_share > 0.0 && self.random.random_bool(server.cut_share);
        let counted = Lengths { prompt: Some(prompt), output: is_short.then_some(3).or(output) };
        let (due, asked, token_time) =
            (ask.due, ask.content.lengths, self.infer_time(job.model, now));
        let answer = Answered { due, asked, counted, is_short, is_held, ..Default::default() };
        let growth = (now - Time::ZERO).mul_f64(server.first_token_growth);
        let to_first = prompt * server.prompt_token_time + token_time + growth;
        self.queue.push_back((to_first, OpenStream { order, sent: now, token_time, answer }));
        self.fill_slot(now);
    }

    fn fill_slot(&mut self, now: Time) {
        if self.server.slots.is_none_or(|slots| self.streams.len() < slots)
            && let Some((to_first, open)) = self.queue.pop_front()
        {
            let first = (now + to_first).max(Time::ZERO + self.server.cold_until);
            self.streams.insert((first, open.order.id), open);
        }
    }

    fn give_token(&mut self, mut open: OpenStream, now: Time) {
        let blocked_until = if self.server.blocks_while_loading { self.loading_until } else { now };
        let resumes = self.thawed(now.max(blocked_until));
        if resumes > now {
            self.streams.insert((resumes, open.order.id), open);
            return;
        }
        let silence = now - std::mem::replace(&mut self.last_token, now).max(open.sent);
        let to_first = now - open.answer.due.unwrap_or(open.sent);
        if let Some(Stream { gaps, last, .. }) = &mut open.answer.stream {
            gaps.push(Gap::new(now - *last, self.loading_until > *last));
        }
        let begun = Stream { to_first, first: now, ..Default::default() };
        let stream = open.answer.stream.get_or_insert(begun);
        (stream.last, stream.silence) = (now, stream.silence.max(silence));
        if Some(stream.gaps.len() as u32 + 1) < open.answer.counted.output {
            let time =
                open.token_time.mul_f64(1.0 + self.server.jitter * self.random.random::<f64>());
            self.streams.insert((now + time, open.order.id), open);
            return;
        }
        let extras = Extras { tokens: Some(Arc::new(open.answer)), ..Default::default() };
        let answer = Answer::to(&open.order, Ending::Done(Observation::default()));
        self.answers.insert((now, answer.id), Answer { extras: Some(Box::new(extras)), ..answer });
        self.fill_slot(now);
    }

    fn memory(&self, leak: u64) -> Readings {
        let held = |&(is_loaded, loads): &(bool, u32)| {
            u64::from(is_loaded) * (1 << 30) + u64::from(loads) * leak
        };
        vec![(Gauge::Process, self.models.values().map(held).sum())]
    }

    fn run(&mut self, job: &Job, now: Time, extras: &mut Extras) -> (Time, Ending) {
        let before = self.server.leak.map(|leak| (self.memory(leak), leak));
        let infer_time = self.infer_time(job.model, now);
        let (server, jitter) =
            (&self.server, 1.0 + self.server.jitter * self.random.random::<f64>());
        let (is_loaded, loads) = self.models.entry(job.model).or_insert((!server.can_load, 0));
        let end = match job.kind {
            ActionKind::Infer if !*is_loaded => {
                return (now, Ending::Failed(Status(404), "not loaded".into()));
            }
            ActionKind::Infer => {
                self.free_at = self.free_at.max(now) + infer_time.mul_f64(jitter);
                self.free_at
            }
            ActionKind::LoadWeights => {
                let end = now + server.load_time.mul_f64(jitter);
                if end >= Time::ZERO + server.loads_fail_from {
                    return (end, Ending::Failed(Status(500), "out of memory".into()));
                }
                (*is_loaded, *loads) = (true, *loads + 1);
                self.loading_until = self.loading_until.max(end);
                if server.blocks_while_loading {
                    self.free_at = self.free_at.max(end);
                }
                end
            }
            _ => {
                *is_loaded = false;
                extras.memory = before.map(|(before, leak)| Ok([before, self.memory(leak)]));
                now
            }
        };
        (end, Ending::Done(Observation::default()))
    }
}

impl VirtualLink for ServerLink {
    fn command(&mut self, index: u32, command: LinkCommand, engine: &mut Engine) {
        self.answers.clear();
        self.streams.clear();
        self.queue.clear();
        if command == LinkCommand::Connect {
            let mut capabilities =
                Capabilities { can_load: self.server.can_load, ..Capabilities::SERVER };
            if self.server.tokens.is_some() {
                capabilities.kind = gpu_health::WorkerKind::LlmServer { streams: true };
            }
            engine.link_up(index, capabilities);
        }
    }

    fn send(&mut self, _: u32, order: Order, engine: &mut Engine) -> Result<(), LinkFailure> {
        if let (Some(lengths), ActionKind::Infer) = (self.server.tokens, order.task.kind()) {
            self.open_stream(order, lengths, engine.now);
            return Ok(());
        }
        let (mut extras, now) = (Box::<Extras>::default(), engine.now + LATENCY);
        let (end, ending) = if let Task::Run(job) = &order.task {
            self.run(job, now, &mut extras)
        } else {
            let is_loaded =
                |id: &i32| self.models.get(id).map_or(!self.server.can_load, |model| model.0);
            let paths = engine.settings.models.iter().map(|model| model.path.clone());
            let gpu = ListedGpu {
                resident: (0..paths.len() as i32).filter(is_loaded).collect(),
                ..Default::default()
            };
            (
                now,
                Ending::Described(Box::new(Inventory::of_server(
                    gpu,
                    paths,
                    engine.settings.batch,
                ))),
            )
        };
        let answer = Answer { extras: Some(extras), ..Answer::to(&order, ending) };
        self.answers.insert((self.thawed(end) + LATENCY, order.id), answer);
        Ok(())
    }

    fn receive(&mut self, _: u32, engine: &mut Engine) -> Result<Option<Answer>, LinkFailure> {
        while let Some(due) = self.streams.first_entry().filter(|it| it.key().0 <= engine.now) {
            let open = due.remove();
            self.give_token(open, engine.now);
        }
        Ok(self
            .answers
            .first_entry()
            .filter(|first| first.key().0 <= engine.now)
            .map(|first| first.remove()))
    }

    fn due(&self) -> Time {
        let firsts = [self.answers.keys().next(), self.streams.keys().next()];
        firsts.into_iter().flatten().map(|&(due, _)| due).min().unwrap_or(Time::MAX)
    }
}
