//! `stressctl search`: the highest rate at which the fleet meets an SLO.

mod binomial;
mod flags;
mod ladder;
pub mod page;
mod probe;
pub mod results;
mod watch;

use std::{
    io::{self, Write},
    path::Path,
};

use stress_controller::{policies::OpenLoop, report::Summary};

pub use self::flags::SearchFlags;
use self::{
    ladder::Ladder,
    probe::{Outcome, Probe},
    results::{CHART, Results, SEARCH},
    watch::{Sightings, Watch},
};
use crate::{
    exit::{Failure, Status},
    interrupt::Interrupt,
    output::{
        WriteErrors,
        claim::{claim_folder, write_atomically},
        console,
    },
    report::REPORT,
    run::{drive, workers_or_embedded},
};

pub fn run(mut flags: SearchFlags) -> Result<Status, Failure> {
    console::start_logging(flags.log_level);
    let plan = flags.plan()?;
    let (workers, _embedded) = workers_or_embedded(&mut flags.fleet)?;
    flags.load.resolve(&workers)?;
    if let Some(folder) = &flags.out {
        claim_folder(folder, &[SEARCH, CHART, REPORT], flags.overwrite)?;
    }
    let (interrupt, errors) = (Interrupt::install()?, WriteErrors::default());

    // Each probe is a run of its own, which drains before the next connects.
    let offer = |rate: f64| -> Result<(Summary, Sightings), Failure> {
        let policy =
            flags.traffic.apply(OpenLoop::at_rate(rate), &flags.load).preload(true).build()?;
        let (watch, sightings, stopper) = Watch::new(plan, rate);
        let builder = flags.load.apply(flags.fleet.builder().workers(workers.clone()));
        let builder = builder.warmup(flags.warmup.0).interval(plan.interval()).observer(watch);
        let controller = flags.verdict.apply(builder)?.build()?;
        stopper.get_or_init(|| controller.stopper());
        let (summary, _) = drive(controller, policy, &interrupt)?;
        Ok((summary, sightings.get().cloned().unwrap_or_default()))
    };

    let mut results =
        Results::new(serde_json::to_value(&flags).map_err(Failure::bad_input)?, &plan);
    let (mut ladder, mut broken_off) = (Ladder::new(plan.rates), None);
    let progress = console::progress_bar(None);
    while let Some(rate) = ladder.next_rate() {
        progress.set_message(format!("offering {rate}/s"));
        let (summary, sightings) = match offer(rate) {
            Err(failure) if results.probes.is_empty() => return Err(failure),
            Err(failure) => {
                broken_off = Some(failure);
                break;
            }
            Ok(_) if interrupt.is_set() => break,
            Ok(seen) => seen,
        };
        let probe = Probe::judge(rate, &plan, &summary, &sightings);
        progress.suspend(|| {
            if results.probes.is_empty() {
                summary.notes.iter().for_each(|note| console::say(format!("note: {note}")));
                print(&results.table_header());
            }
            print(&probe.table_row());
        });
        ladder.record(rate, probe.outcome == Outcome::Pass);
        results.add(probe);
        flags.out.iter().for_each(|folder| save(folder, &results, &errors));
    }
    progress.finish_and_clear();

    if ladder.next_rate().is_none() {
        results.conclude();
    }
    flags.out.iter().for_each(|folder| save(folder, &results, &errors));
    print(&format!("\n{results}"));
    broken_off.map_or(errors.into_result(), Err)?;
    Ok(results.status())
}

/// Finds what [`run`] would refuse, without connecting or writing.
pub fn check(mut flags: SearchFlags) -> Result<(), Failure> {
    let (rate, workers) = (flags.plan()?.rates.start, flags.fleet.resolve_workers()?);
    flags.load.resolve(&workers)?;
    flags.traffic.apply(OpenLoop::at_rate(rate), &flags.load).build()?;
    let builder = flags.fleet.builder().workers(workers);
    Ok(flags.verdict.apply(flags.load.apply(builder).warmup(flags.warmup.0))?.build().map(drop)?)
}

fn print(line: &str) {
    let _ = writeln!(io::stdout(), "{line}");
}

fn save(folder: &Path, results: &Results, errors: &WriteErrors) {
    let write = |name: &str, text: io::Result<String>| {
        let path = folder.join(name);
        errors.check(&path, write_atomically(&path, |file| writeln!(file, "{}", text?.trim_end())));
    };
    write(SEARCH, serde_json::to_string_pretty(results).map_err(io::Error::from));
    write(CHART, Ok(page::latency_chart(results)));
    write(REPORT, Ok(page::render(results)));
}
