//! Takes every GPU through the burn-in tests, on one schedule for the fleet.

mod collectives;
mod rounds;
mod schedule;

use std::{
    collections::{BTreeMap, HashMap},
    time::Duration,
};

use gpu_health::{Facts, facts::TestState};

use self::{
    collectives::Collectives,
    schedule::{Schedule, Step},
};
use crate::{
    engine::{Context, Policy},
    settings::{Level, Test},
    types::{Action, Completion, ConfigError, GpuId, ModelId, Refused, Residency, Time, nanos},
};

const CHURNED_MODEL: &str = "resnet50_v2";
const CHURNED_COPIES: u32 = 8;
const KEPT_RESIDENT: usize = 3;
/// On each lane, so that the next action waits in the worker and not on the network.
const OUTSTANDING: u32 = 2;
/// How often idle GPUs are looked at. One whose action failed also waits for this.
const TICK: Duration = Duration::from_millis(50);
const READ_AGAIN: Duration = Duration::from_secs(1);
/// About as long as one Infer of a link's test takes.
const LINK_ACTION: Duration = Duration::from_millis(100);
const POWER_STEP: Duration = Duration::from_millis(1500);
const SHORTEST: Duration = Duration::from_secs(10);
const COLLECTIVES_STEP: &str = "all-reduce";
/// Each all-reduce measures for one part in this many of the check, within these bounds.
const COLLECTIVE_PARTS: u32 = 120;
const COLLECTIVE_TIMES: [Duration; 2] = [Duration::from_millis(250), Duration::from_secs(30)];
/// A sound fleet has this many rounds of them.
const USUAL_ROUNDS: u32 = 4;

type Cx<'a, 'b> = &'a mut Context<'b, HealthCheck>;

/// What `stressctl check` runs: each burn-in test in turn, then churn with checked outputs, and
/// last the tests that join cards.
///
/// Give it to [`Builder::health_check`](crate::Builder::health_check) first, which adds its models.
///
/// ```
/// use stress_controller::{Controller, policies::{HealthCheck, Level}};
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let worker = worker_sim::Simulator::builder().build()?.listen("127.0.0.1:0")?;
/// # let address = worker.address().to_string();
/// let check = HealthCheck::new(Level::Passive);
/// let controller = Controller::builder().worker(address.parse()?).health_check(&check).build()?;
/// let (summary, _) = controller.run(check).await?;
/// println!("{}", summary.health_report());
/// # Ok(())
/// # }
/// ```
#[derive(Clone, Debug)]
pub struct HealthCheck {
    level: Level,
    /// If the user chose them.
    length: Option<Duration>,
    only: Option<Vec<Test>>,
    includes_busy: bool,
    schedule: Schedule,
    tests: Vec<(Test, ModelId)>,
    churned: Vec<ModelId>,
    gpus: Vec<GpuPlace>,
    workers: HashMap<String, Worker>,
    collectives: Collectives,
    /// When the timed steps end, if those follow.
    collectives_from: Time,
}

#[derive(Clone, Debug, Default)]
struct Worker {
    gpus: u32,
    /// The last to have had its turn at the links.
    link_user: Option<GpuId>,
}

#[derive(Clone, Debug, Default)]
struct GpuPlace {
    /// Its place among its worker's GPUs, unless it is left alone.
    turn: Option<u32>,
    /// A retest has it only as a partner for others.
    is_borrowed: bool,
    infers_sent: usize,
    /// The last test of its links for which it was sent an Infer.
    link_tested: Option<Test>,
    /// Its place in the ring of copies that churn goes round.
    next_load: usize,
}

impl HealthCheck {
    /// A check of that level's usual length.
    pub fn new(level: Level) -> Self {
        let (tests, churned, gpus, workers, collectives) = Default::default();
        let (length, only, schedule) = (None, None, Schedule::new(level, usual_length(level)));
        Self {
            level,
            length,
            only,
            includes_busy: false,
            schedule,
            tests,
            churned,
            gpus,
            workers,
            collectives,
            collectives_from: Time::MAX,
        }
    }

    fn replan(self) -> Self {
        let schedule = match &self.only {
            Some(tests) => {
                Schedule::new(self.level, usual_length(self.level)).only(tests, self.length)
            }
            None => Schedule::new(self.level, self.duration()),
        };
        Self { schedule, ..self }
    }

    /// Runs only the tests with these names, such as `bf16`, and no churn.
    pub fn only_tests(self, names: &[impl AsRef<str>]) -> Result<Self, ConfigError> {
        let parse = |name: &str| {
            name.trim().to_lowercase().parse::<Test>().map_err(|_| {
                let all = Vec::from_iter(Test::ALL.iter().map(|test| test.name())).join(", ");
                ConfigError::new("tests", format!("there is no test {name:?}, only {all}"))
            })
        };
        let tests: Vec<_> =
            names.iter().map(|name| parse(name.as_ref())).collect::<Result<_, _>>()?;
        match (self.level, tests.is_empty()) {
            (Level::Passive, _) => Err(ConfigError::new("tests", "a passive check runs no tests")),
            (_, true) => Err(ConfigError::new("tests", "name at least one test")),
            _ => Ok(Self { only: Some(tests), ..self }.replan()),
        }
    }

    /// Also tests the cards that another program is using. They are left alone by default.
    #[must_use]
    pub fn include_busy(self, includes_busy: bool) -> Self {
        Self { includes_busy, ..self }
    }

    /// Stretches or shrinks its steps to this length in all: 10 s or more, and not if it is passive.
    pub fn lasting(self, duration: Duration) -> Result<Self, ConfigError> {
        if self.level == Level::Passive {
            return Err(ConfigError::new("duration", "a passive check has no duration"));
        }
        if duration < SHORTEST {
            return Err(ConfigError::new(
                "duration",
                format!("a check takes at least {SHORTEST:?}"),
            ));
        }
        Ok(Self { length: Some(duration), ..self }.replan())
    }

    /// How long it takes, once the workers are ready. `allreduce` and `network` add to this, by as
    /// long as NCCL takes to connect and as many rounds as the fleet's faults call for.
    pub fn duration(&self) -> Duration {
        if !self.has_timed_steps() {
            return self
                .length
                .unwrap_or(USUAL_ROUNDS * (usual_length(self.level) / COLLECTIVE_PARTS));
        }
        let of_tests = || {
            self.only
                .as_ref()
                .map(|_| self.schedule.tests().map(|(_, time)| time).sum::<Duration>())
        };
        let of_tests =
            || of_tests().map(|time| Duration::from_secs(time.as_secs_f64().round() as u64));
        self.length.or_else(of_tests).unwrap_or(usual_length(self.level))
    }

    /// What it does that long after it began, in words for a person.
    pub fn step_at(&self, elapsed: Duration) -> &'static str {
        match self.collectives_begin().is_some_and(|begin| elapsed >= begin) {
            true => COLLECTIVES_STEP,
            false => self.schedule.at(elapsed).0.name(),
        }
    }

    /// Whether it pairs nodes, which can take half an hour if some of them hang.
    pub fn tests_network(&self) -> bool {
        self.collective_tests().any(|test| test == Test::Network)
    }

    fn collective_tests(&self) -> impl Iterator<Item = Test> {
        let by_level = [(Test::Allreduce, Level::Quick), (Test::Network, Level::Standard)];
        let is_chosen = |(test, least): &(Test, Level)| {
            self.only.as_ref().map_or(self.level >= *least, |only| only.contains(test))
        };
        by_level.into_iter().filter(is_chosen).map(|(test, _)| test)
    }

    fn has_timed_steps(&self) -> bool {
        self.only.as_ref().is_none_or(|only| only.iter().any(|test| !test.is_collective()))
    }

    fn collectives_begin(&self) -> Option<Duration> {
        let begin = || if self.has_timed_steps() { self.duration() } else { Duration::ZERO };
        self.collective_tests().next().map(|_| begin())
    }

    pub(crate) fn level(&self) -> Level {
        self.level
    }

    /// Each with its copies. A run needs one even if it sends nothing.
    pub(crate) fn models(&self) -> Vec<(&'static str, u32)> {
        let tests = self.schedule.tests().map(|(test, _)| test).chain(self.collective_tests());
        let tests = tests.map(|test| (test.model(), 1));
        match self.level {
            Level::Passive => vec![(Test::Fp32.model(), 1)],
            _ => tests
                .chain(self.only.is_none().then_some((CHURNED_MODEL, CHURNED_COPIES)))
                .collect(),
        }
    }

    pub(crate) fn steps(&self) -> Vec<crate::report::Step> {
        let step =
            |begin| crate::report::Step { name: COLLECTIVES_STEP.into(), from_ns: nanos(begin) };
        self.schedule.steps().into_iter().chain(self.collectives_begin().map(step)).collect()
    }

    /// Cards take turns at the links, so those tests have no set length.
    pub(crate) fn planned(&self) -> BTreeMap<Test, Duration> {
        self.schedule.tests().filter(|(test, _)| !test.is_link()).collect()
    }

    /// Ends a passive check, unless a worker shows something that may soon pass.
    fn read_on(&self, cx: Cx) -> Result<(), Refused> {
        let mut workers = HashMap::<_, Vec<_>>::new();
        for gpu in cx.gpus().map(|gpu| cx.gpu(gpu)) {
            workers.entry(gpu.worker()).or_default().push(Facts::from_iter(gpu.facts()));
        }
        let longest = workers.into_values().map(gpu_health::time_to_settle).max();
        if Some(cx.now() - cx.measured_from()) < longest {
            return cx.set_timer(cx.now() + READ_AGAIN, 0);
        }
        cx.finish();
        Ok(())
    }

    fn pump(&mut self, cx: Cx, gpu: GpuId) -> Result<(), Refused> {
        if !cx.gpu(gpu).is_ready() || self.gpus.get(gpu.index()).is_none_or(|it| it.turn.is_none())
        {
            return Ok(());
        }
        if cx.now() >= self.collectives_from || self.gpus[gpu.index()].is_borrowed {
            return Ok(());
        }
        let (step, into, length) = self.schedule.at(cx.now() - cx.measured_from());
        match step {
            Step::Facts => Ok(()),
            Step::Alone(test) if test.is_link() => {
                match self.take_turn(cx, gpu, test, into, length) {
                    true => {
                        let before = self.gpus[gpu.index()].infers_sent;
                        self.burn(cx, gpu, &[test], 1)?;
                        let place = &mut self.gpus[gpu.index()];
                        place.link_tested =
                            if place.infers_sent > before { Some(test) } else { place.link_tested };
                        Ok(())
                    }
                    false => Ok(()),
                }
            }
            Step::Alone(test) => self.burn(cx, gpu, &[test], OUTSTANDING),
            Step::AllTests => {
                // Its rate means something only while every card runs it.
                let tests = self.tests.iter().map(|it| it.0).filter(|&it| it != Test::HostCopies);
                self.burn(cx, gpu, &Vec::from_iter(tests), OUTSTANDING)
            }
            Step::PowerSteps if (into.as_millis() / POWER_STEP.as_millis()).is_multiple_of(2) => {
                Ok(())
            }
            Step::PowerSteps => self.burn(cx, gpu, &[Test::Bf16], OUTSTANDING),
            Step::Churn if has_churn_turn(cx, gpu, into.div_duration_f64(length)) => {
                self.churn(cx, gpu)
            }
            Step::Churn => Ok(()),
        }
    }

    /// A worker's GPUs share switches, so they test their links one after another.
    fn take_turn(
        &mut self,
        cx: Cx,
        gpu: GpuId,
        test: Test,
        into: Duration,
        length: Duration,
    ) -> bool {
        let GpuPlace { turn, link_tested, .. } = self.gpus[gpu.index()];
        let Some((worker, turn)) = self.workers.get_mut(cx.gpu(gpu).worker()).zip(turn) else {
            return false;
        };
        let each = length / worker.gpus;
        let Some(into_turn) = into.checked_sub(each * turn).filter(|&it| it < each) else {
            return false;
        };
        // In a short check, one more copy could run through most of the next card's turn.
        if link_tested == Some(test) && each - into_turn < LINK_ACTION {
            return false;
        }
        // One that hangs keeps the links for only half of the next turn.
        let is_copying = |user| user != gpu && cx.gpu(user).infers_outstanding() > 0;
        if worker.link_user.is_some_and(is_copying) && into_turn < each / 2 {
            return false;
        }
        worker.link_user = Some(gpu);
        true
    }

    /// Runs the tests in rotation. In place of one that the card lacks, `fp32` keeps it hot.
    fn burn(&mut self, cx: Cx, gpu: GpuId, tests: &[Test], window: u32) -> Result<(), Refused> {
        let sent = &mut self.gpus[gpu.index()].infers_sent;
        while cx.gpu(gpu).infers_outstanding() < window {
            let mut test = tests[*sent % tests.len()];
            if TestState::is_skipped(test, cx.gpu(gpu).facts()) {
                test = Test::Fp32;
            }
            let Some(&(_, model)) = self.tests.iter().find(|known| known.0 == test) else { break };
            match cx.gpu(gpu).residency(model) {
                Residency::Resident => cx.submit(gpu, Action::infer(model))?,
                Residency::Absent => return load_test(cx, gpu, model),
                _ => break,
            }
            *sent += 1;
        }
        Ok(())
    }

    /// Loads the copies in a ring, runs the newest, and evicts the oldest.
    fn churn(&mut self, cx: Cx, gpu: GpuId) -> Result<(), Refused> {
        let oldest = &mut self.gpus[gpu.index()].next_load;
        let ring = (0..self.churned.len()).map(|age| (*oldest + age) % self.churned.len());
        let with = |residency| {
            let copies = ring.clone().map(|place| (place, self.churned[place]));
            Vec::from_iter(copies.filter(|&(_, model)| cx.gpu(gpu).residency(model) == residency))
        };
        let (mut older, absent) = (with(Residency::Resident), with(Residency::Absent));
        if let Some((_, newest)) = older.pop() {
            while cx.gpu(gpu).infers_outstanding() < OUTSTANDING {
                cx.submit(gpu, Action::infer(newest))?;
            }
            if cx.gpu(gpu).wants_loads_paused() {
                return Ok(());
            }
        }
        let mut is_full = older.len() >= KEPT_RESIDENT;
        for (place, model) in absent {
            let card = cx.gpu(gpu);
            let fits =
                card.free_pages().is_none_or(|free| card.profile(model).pages() <= Some(free));
            is_full |= !fits;
            if !fits || card.loads_outstanding() >= OUTSTANDING {
                break;
            }
            cx.submit(gpu, Action::load(model))?;
            *oldest = place + 1;
        }
        evict_idle(cx, gpu, older.into_iter().filter(|_| is_full).map(|(_, model)| model))
    }
}

fn load_test(cx: Cx, gpu: GpuId, model: ModelId) -> Result<(), Refused> {
    // An earlier run may have left the cache full.
    if cx.gpu(gpu).free_pages() == Some(0) {
        evict_idle(cx, gpu, cx.models())?;
    }
    cx.submit(gpu, Action::load(model))
}

fn usual_length(level: Level) -> Duration {
    match level {
        Level::Passive => Duration::from_millis(100),
        Level::Quick => Duration::from_secs(60),
        Level::Standard => Duration::from_secs(600),
        Level::Long => Duration::from_secs(3600),
    }
}

/// Whether it is in the group whose turn it is, that far through the churn.
fn has_churn_turn(cx: Cx, gpu: GpuId, progress: f64) -> bool {
    let groups = cx.churn_groups();
    let share = cx.share();
    let place =
        share.start + (share.end - share.start) * gpu.index() as f64 / cx.gpus().len() as f64;
    let [own, current] =
        [place, progress].map(|it| ((it * groups as f64) as usize).min(groups - 1));
    own == current
}

/// Evicts the first of these that is resident and has no Infer outstanding.
fn evict_idle(
    cx: Cx,
    gpu: GpuId,
    mut models: impl Iterator<Item = ModelId>,
) -> Result<(), Refused> {
    let card = cx.gpu(gpu);
    let is_idle = |&model: &ModelId| {
        card.residency(model) == Residency::Resident && card.infers_outstanding_of(model) == 0
    };
    models.find(is_idle).map_or(Ok(()), |model| cx.submit(gpu, Action::evict(model)))
}

impl Policy for HealthCheck {
    fn fork(&mut self) -> Option<Self> {
        self.collectives.fork();
        Some(self.clone())
    }

    fn started(&mut self, cx: &mut Context<'_, Self>) -> Result<(), Refused> {
        for model in cx.models() {
            match Test::of_model(cx.model_path(model)) {
                Some(test) if test.is_collective() => self.collectives.models.push((test, model)),
                Some(test) => self.tests.push((test, model)),
                None => self.churned.push(model),
            }
        }
        self.collectives_from =
            self.collectives_begin().map_or(Time::MAX, |it| cx.measured_from() + it);
        if self.tests.len() < self.schedule.tests().count()
            || self.collectives.models.len() < self.collective_tests().count()
        {
            cx.mark_incomplete("it lacks the tests' models, which Builder::health_check adds");
            cx.finish();
        }
        let wait = if self.level == Level::Passive { self.duration() } else { TICK };
        cx.set_timer(cx.now() + wait, 0)
    }

    fn gpu_ready(&mut self, cx: &mut Context<'_, Self>, gpu: GpuId) -> Result<(), Refused> {
        self.gpus.resize_with(cx.gpus().len(), GpuPlace::default);
        let facts = Facts::from_iter(cx.gpu(gpu).facts());
        if facts.left_alone.is_some() || (facts.other_processes > Some(0) && !self.includes_busy) {
            return Ok(());
        }
        self.gpus[gpu.index()].is_borrowed =
            cx.engine.settings.partners.contains(cx.gpu(gpu).worker());
        self.gpus[gpu.index()].turn.get_or_insert_with(|| {
            let worker = self.workers.entry(cx.gpu(gpu).worker().into()).or_default();
            worker.gpus += 1;
            worker.gpus - 1
        });
        self.pump(cx, gpu)
    }

    fn completed(&mut self, cx: &mut Context<'_, Self>, done: Completion) -> Result<(), Refused> {
        self.collectives.completed(&done);
        if done.is_ok() { self.pump(cx, done.gpu()) } else { Ok(()) }
    }

    fn timer(&mut self, cx: &mut Context<'_, Self>, _: u64) -> Result<(), Refused> {
        if self.level == Level::Passive {
            return self.read_on(cx);
        }
        cx.set_timer(cx.now() + TICK, 0)?;
        if cx.now() >= self.collectives_from {
            let parts = if self.has_timed_steps() { COLLECTIVE_PARTS } else { USUAL_ROUNDS };
            let measure = (self.duration() / parts).clamp(COLLECTIVE_TIMES[0], COLLECTIVE_TIMES[1]);
            let has_turn =
                |gpu: GpuId| self.gpus.get(gpu.index()).is_some_and(|it| it.turn.is_some());
            return self.collectives.pump(cx, measure, has_turn);
        }
        cx.gpus().try_for_each(|gpu| self.pump(cx, gpu))
    }
}
