//! `stressctl search`: the highest rate at which the fleet meets an SLO.

use std::time::Duration;

use indicatif::ProgressBar;
use stress_controller::{
    Builder, Endpoint, Observer,
    policies::OpenLoop,
    print::{Count, Nanos},
    report::Interval,
};
use stress_launch::{Failure, Status};
use stress_report::{Probe, Search, SearchSettings, WriteErrors, files::claim_folder};
use stress_trace::Laps;

use crate::{
    console,
    flags::{search::SearchFlags, traffic, unusable_output},
    interrupt, lone_request, run, terminal,
};

/// A pass on a slow server can take hours.
const TIME_LIMIT_ON_SERVERS: Duration = Duration::from_secs(15 * 60);
/// Where there is no progress bar.
const PROGRESS_EVERY: Duration = Duration::from_secs(15);

/// A trace, and the names of its models.
type Replay = (Laps, Vec<String>);

pub fn run(mut flags: SearchFlags) -> Result<Status, Failure> {
    let mut plan = flags.settings()?;
    let (workers, _embedded) = run::workers_or_embedded(&mut flags.fleet)?;
    let replay = resolve(&mut flags, &workers, &mut plan)?;
    if let Some(folder) = &flags.out {
        let claimed = claim_folder(folder, &Search::FILES, flags.overwrite);
        claimed.map_err(|error| unusable_output("--out", error))?;
    }
    let (interrupt, errors) = (interrupt::install()?, WriteErrors::default());
    plan.lone_request =
        lone_request::measure(&flags.fleet, &flags.load, &workers, &interrupt)?.takes;
    if let Some(time) = plan.lone_request {
        terminal::say(format!("one request takes {}", Nanos(time.as_nanos() as f64)));
    }
    let mut search = flags.search(&plan)?;
    let settings = serde_json::to_value(&flags).map_err(Failure::bad_input)?;
    let save = |search: &mut Search| {
        flags.out.iter().for_each(|folder| errors.keep(search.save(folder, &settings)))
    };

    let (progress, mut heading) = (console::progress_bar(None), Some(search.table_lines()));
    let mut broken_off = None;
    // Each probe is a run of its own, which drains before the next connects.
    while let Some(probe) = search.next_probe() {
        progress.set_message(format!("offering {}/s", probe.rate()));
        let ran =
            prepare(&flags, &workers, replay.as_ref(), &probe).and_then(|(builder, policy)| {
                let controller = builder.observer(Progress::new(&progress, &probe)).build()?;
                probe.stop_with(controller.stopper());
                run::execute(controller, policy, &interrupt)
            });
        let summary = match ran {
            Err(failure) if heading.is_some() => return Err(failure),
            Ok((summary, _)) if !interrupt.is_cancelled() => summary,
            ended => {
                broken_off = ended.err();
                break;
            }
        };
        search.record(probe, &summary);
        progress.suspend(|| {
            if let Some(heading) = heading.take() {
                summary.notes.iter().for_each(|note| terminal::say(format!("note: {note}")));
                terminal::print(heading);
            }
            terminal::print(search.table_lines());
        });
        save(&mut search);
    }
    progress.finish_and_clear();
    save(&mut search);
    terminal::print(format!("\n{search}"));
    broken_off.map_or(run::status(search.verdict(), errors), Err)
}

/// Finds what [`run()`] would refuse, without connecting or writing.
pub fn check(mut flags: SearchFlags) -> Result<(), Failure> {
    let (mut plan, workers) = (flags.settings()?, flags.fleet.resolve_workers()?);
    resolve(&mut flags, &workers, &mut plan).map(drop)
}

/// Completes the flags and the plan, reads any trace, and refuses what no probe could run with.
fn resolve(
    flags: &mut SearchFlags,
    workers: &[Endpoint],
    plan: &mut SearchSettings,
) -> Result<Option<Replay>, Failure> {
    flags.load.resolve(workers)?;
    flags.traffic.slos.check(flags.fleet.timeout, &mut flags.load)?;
    plan.servers = workers.len();
    if flags.time_limit.is_none() && workers.iter().any(Endpoint::is_server) {
        plan.time_limit = Some(TIME_LIMIT_ON_SERVERS);
    }
    let mut replay = None;
    if let Some(path) = &flags.trace {
        let (mut trace, prompts) = flags.columns.read(path, &flags.traffic, &mut flags.load)?;
        terminal::say(traffic::describe(&trace, None));
        let names = std::mem::take(&mut trace.model_names);
        let laps = Laps::new(trace, prompts).map_err(|error| traffic::unfit_trace(path, error))?;
        plan.trace = Some((laps.requests(), laps.per_second()));
        replay = Some((laps, names));
    }
    if let Some(probe) = flags.search(plan)?.next_probe() {
        drop(prepare(flags, workers, replay.as_ref(), &probe)?.0.build()?);
    }
    Ok(replay)
}

fn prepare(
    flags: &SearchFlags,
    workers: &[Endpoint],
    replay: Option<&Replay>,
    probe: &Probe,
) -> Result<(Builder, OpenLoop), Failure> {
    let policy = match replay {
        Some((laps, names)) => {
            OpenLoop::replaying(laps.arrivals(probe.rate())).model_names(names.clone())
        }
        None => OpenLoop::at_rate(probe.rate()),
    };
    let policy = flags.traffic.apply(policy, &flags.load).preload(true).build()?;
    let builder = flags.load.apply(flags.fleet.builder().workers(workers.to_vec()));
    let builder = flags.verdict.apply(builder.warmup(flags.warmup.0), workers.len())?;
    Ok((probe.attach(builder), policy))
}

/// Says how far a probe has come.
struct Progress {
    bar: ProgressBar,
    rate: f64,
    needed: u64,
    ended: u64,
    missed: u64,
    next_line: Duration,
}

impl Progress {
    fn new(bar: &ProgressBar, probe: &Probe) -> Self {
        let (bar, rate, needed) = (bar.clone(), probe.rate(), probe.fewest_to_pass());
        Self { bar, rate, needed, ended: 0, missed: 0, next_line: PROGRESS_EVERY }
    }
}

impl Observer for Progress {
    fn interval(&mut self, interval: &Interval) {
        if let Some(requests) = &interval.requests {
            self.ended += requests.offered;
            self.missed += requests.offered - requests.met;
        }
        let [missed, ended, needed] = [self.missed, self.ended, self.needed].map(Count);
        let line = format!(
            "offering {:.3}/s: {missed} of {ended} requests missed; a pass takes {needed} or more",
            self.rate
        );
        if !self.bar.is_hidden() {
            self.bar.set_message(line);
        } else if Duration::from_nanos(interval.end_ns) >= self.next_line {
            self.next_line += PROGRESS_EVERY;
            terminal::say(line);
        }
    }

    fn is_expendable(&self) -> bool {
        true
    }
}
