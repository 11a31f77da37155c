//! `stressctl search`: the highest rate at which the fleet meets an SLO.

use stress_controller::{Controller, Endpoint, policies::OpenLoop};
use stress_launch::{Failure, Status};
use stress_report::{Probe, Search, WriteErrors, files::claim_folder};

use crate::{
    console,
    flags::{search::SearchFlags, unusable_output},
    interrupt, run, terminal,
};

pub fn run(mut flags: SearchFlags) -> Result<Status, Failure> {
    let mut search = flags.search()?;
    let (workers, _embedded) = run::workers_or_embedded(&mut flags.fleet)?;
    flags.load.resolve(&workers)?;
    flags.load.need_tokens_for(&flags.traffic.token_slos())?;
    if let Some(folder) = &flags.out {
        let claimed = claim_folder(folder, &Search::FILES, flags.overwrite);
        claimed.map_err(|error| unusable_output("--out", error))?;
    }
    let (interrupt, errors) = (interrupt::install()?, WriteErrors::default());
    let settings = serde_json::to_value(&flags).map_err(Failure::bad_input)?;
    let save = |search: &mut Search| {
        flags.out.iter().for_each(|folder| errors.keep(search.save(folder, &settings)))
    };

    let (progress, mut heading) = (console::progress_bar(None), Some(search.table_lines()));
    let mut broken_off = None;
    // Each probe is a run of its own, which drains before the next connects.
    while let Some(probe) = search.next_probe() {
        progress.set_message(format!("offering {}/s", probe.rate()));
        let ran = prepare(&flags, &workers, &probe)
            .and_then(|(controller, policy)| run::execute(controller, policy, &interrupt));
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
    let (search, workers) = (flags.search()?, flags.fleet.resolve_workers()?);
    flags.load.resolve(&workers)?;
    flags.load.need_tokens_for(&flags.traffic.token_slos())?;
    search.next_probe().map_or(Ok(()), |probe| prepare(&flags, &workers, &probe).map(drop))
}

fn prepare(
    flags: &SearchFlags,
    workers: &[Endpoint],
    probe: &Probe,
) -> Result<(Controller, OpenLoop), Failure> {
    let policy = flags.traffic.apply(OpenLoop::at_rate(probe.rate()), &flags.load);
    let policy = policy.preload(true).build()?;
    let builder = flags.load.apply(flags.fleet.builder().workers(workers.to_vec()));
    let builder = flags.verdict.apply(builder.warmup(flags.warmup.0), workers.len())?;
    let controller = probe.attach(builder).build()?;
    probe.stop_with(controller.stopper());
    Ok((controller, policy))
}
