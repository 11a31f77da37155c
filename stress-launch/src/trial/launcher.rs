//! Starts a planned trial, and follows it to its end.

use std::{
    sync::mpsc::{self, RecvTimeoutError},
    thread,
    time::{Duration, Instant},
};

use tokio_util::sync::CancellationToken;

use super::{
    inspect, local,
    logs::Follower,
    process::TICK,
    slurm::{Queue, Role, submit},
    stop,
    store::{Mode, Phase, RunStatus, State, Trial},
};
use crate::{
    Failure, Status,
    messages::{print, say},
    text::{columns, printable},
};

const FOLLOW_PAUSE: Duration = TICK.saturating_mul(2);
/// The queue is read often at first, and then less, to spare Slurm.
const FIRST_QUEUE_CHECK: Duration = Duration::from_secs(1);
const SLOWEST_QUEUE_CHECK: Duration = Duration::from_secs(15);

/// The user's first request to stop, and the second.
#[derive(Clone, Default)]
pub struct Interrupts {
    pub first: CancellationToken,
    pub repeated: CancellationToken,
}

pub fn launch(trial: &Trial, is_detached: bool, interrupts: Interrupts) -> Result<Status, Failure> {
    let Interrupts { first: interrupt, repeated } = interrupts;
    let started = match trial.plan.mode {
        // The controller ends the trial itself, so nothing here needs to wait on it.
        Mode::Local | Mode::Ssh => local::spawn_controller(trial, is_detached).map(|_| Vec::new()),
        Mode::Slurm => submit_all(trial, &interrupt),
    };
    let jobs = started.map_err(|mut failure| {
        if let Err(also) = abandon(trial, &failure) {
            failure.message += &format!("\nand then: {}", also.message);
        }
        failure
    })?;
    print(directions(trial, jobs));
    if is_detached && !interrupt.is_cancelled() {
        return Ok(Status::Passed);
    }

    // On a thread of its own, so that a reader who stalls cannot hold up Ctrl-C.
    let state = thread::scope(|scope| {
        let (following, ended) = mpsc::channel::<()>();
        scope.spawn(move || {
            let mut log = Follower { path: trial.controller_log(), offset: 0 };
            while ended.recv_timeout(FOLLOW_PAUSE) == Err(RecvTimeoutError::Timeout) {
                let _ = log.print_new_lines(false, || ());
            }
            let _ = log.print_new_lines(true, || ());
        });
        let state = attend(trial, &interrupt, &repeated);
        drop(following);
        state
    })?;
    print(inspect::outcome(trial, &state));
    if state.phase == Phase::Kept {
        let stop = trial.command_line("stop");
        print(format!("the workers are kept until the time limit, or: {stop}"));
    }
    match state.verdict.map_or(Status::Failed, RunStatus::status) {
        Status::Passed => Ok(Status::Passed),
        status => {
            let reason = state.reason.unwrap_or("a case did not pass".into());
            Err(Failure { status, message: printable(&format!("the trial failed: {reason}")) })
        }
    }
}

fn abandon(trial: &Trial, failure: &Failure) -> Result<(), Failure> {
    let mut state = stop::clean_up(trial, String::new())?;
    // A controller that had begun knows only that it was cancelled.
    (state.verdict, state.reason) = (Some(RunStatus::CouldNotStart), Some(failure.message.clone()));
    trial.save(&state)
}

/// The controller goes first, so that workers cannot take the last node from it.
fn submit_all(trial: &Trial, interrupt: &CancellationToken) -> Result<Vec<String>, Failure> {
    submit::write_script(trial)?;
    let roles = Role::all(trial).take_while(|_| !interrupt.is_cancelled());
    let mut jobs: Vec<String> = Vec::new();
    for role in roles {
        let controller = jobs.first().map(String::as_str);
        jobs.push(submit::submit(&submit::command(trial, role, controller, false)?)?);
    }
    Ok(jobs)
}

fn directions(trial: &Trial, jobs: Vec<String>) -> String {
    let row = |label: &str, text: String| vec![label.to_owned(), text];
    let mut rows = vec![row("trial", format!("{} of {}", trial.name(), trial.plan.name))];
    rows.extend((!jobs.is_empty()).then(|| row("Slurm jobs", jobs.join(", "))));
    rows.push(row("controller log", trial.controller_log().display().to_string()));
    for (number, group) in trial.plan.experiment.groups.iter().enumerate() {
        let logs = trial.group_logs(number).display().to_string();
        rows.push(row(&format!("{} logs", group.name), logs));
    }
    rows.push(row("results", trial.folder.join("results").display().to_string()));
    rows.extend(trial.secret_file().map(|file| row("secret", file.display().to_string())));
    rows.push(row("to check", trial.command_line("status")));
    rows.push(row("to stop", trial.command_line("stop")));
    columns(rows) + "\n"
}

/// Waits until the trial is over or kept, and then sees that nothing else is left.
fn attend(
    trial: &Trial,
    interrupt: &CancellationToken,
    repeated: &CancellationToken,
) -> Result<State, Failure> {
    let mut watch =
        QueueWatch { due: Instant::now(), pause: FIRST_QUEUE_CHECK, said: String::new() };
    loop {
        if interrupt.is_cancelled() {
            say("\nstopping once the case has drained; interrupt again to stop at once".into());
            stop::drain(trial, || repeated.is_cancelled())?;
            return stop::clean_up(trial, stop::STOPPED.into());
        }
        // A shared file system may fail a read while the file is being replaced.
        let state = trial.state().ok();
        let phase = state.as_ref().map(|state| state.phase);
        if let Some(state) = state.filter(|state| state.phase == Phase::Kept) {
            return Ok(state);
        }
        let has_controller = match trial.plan.mode {
            Mode::Local | Mode::Ssh => stop::has_controller(trial)?,
            Mode::Slurm => watch.has_controller(trial, phase == Some(Phase::Ended)),
        };
        if !has_controller {
            return stop::clean_up(trial, stop::unannounced_end(trial));
        }
        thread::sleep(FOLLOW_PAUSE);
    }
}

struct QueueWatch {
    due: Instant,
    pause: Duration,
    said: String,
}

impl QueueWatch {
    /// Also says why jobs wait, whenever that changes.
    fn has_controller(&mut self, trial: &Trial, is_ending: bool) -> bool {
        if is_ending && self.pause > FIRST_QUEUE_CHECK / 2 {
            (self.due, self.pause) = (Instant::now(), FIRST_QUEUE_CHECK / 2);
        }
        if Instant::now() < self.due {
            return true;
        }
        let queue = Queue::read(trial);
        self.due = Instant::now() + self.pause;
        if !is_ending {
            self.pause = (self.pause * 5 / 4).min(SLOWEST_QUEUE_CHECK);
        }
        let update =
            queue.as_ref().map_or_else(|failure| failure.message.clone(), inspect::waiting_jobs);
        if !update.is_empty() && update != self.said {
            say(printable(&format!("waiting for Slurm: {update}")));
        }
        self.said = update;
        queue.map_or(!is_ending, |queue| queue.has_controller())
    }
}
