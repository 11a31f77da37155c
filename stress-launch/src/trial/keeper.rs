//! Runs one worker, publishes its address and its end, and takes it down when told to.

use std::{
    fs::File,
    io::{self, BufRead, BufReader, Read, Write},
    net::SocketAddr,
    process::{Child, ChildStdout, Command, Stdio},
    sync::mpsc::{self, Receiver},
    thread,
    time::{Duration, Instant},
};

use nix::sys::signal::Signal;

use super::{
    network::{self, Host},
    process::{self, Process, TICK},
    slurm,
    store::{self, ENDED, Ended, Mode, READY, Ready, Trial},
    worker_command,
};
use crate::{Failure, Status, signals::SignalFlag, text::shell_line};

/// Between SIGTERM and SIGKILL.
pub const GRACE: Duration = Duration::from_secs(5);
const CONTROLLER_CHECK: Duration = Duration::from_secs(15);
const LONGEST_LINE: u64 = 4096;
/// A thousand keepers on one machine should not disturb what is being measured.
const IDLE_TICK: Duration = Duration::from_millis(250);

struct Keeper<'a> {
    trial: &'a Trial,
    group: usize,
    index: u32,
    host: Host,
    log: File,
    stop: SignalFlag,
}

pub fn run(trial: &Trial, group: usize, first_index: u32) -> Result<Status, Failure> {
    let stop = SignalFlag::listen(&[Signal::SIGTERM, Signal::SIGINT, Signal::SIGHUP])?;
    let task = std::env::var("SLURM_ARRAY_TASK_ID").ok().filter(|_| trial.plan.mode == Mode::Slurm);
    let index = first_index.saturating_add(task.and_then(|task| task.parse().ok()).unwrap_or(0));
    if !trial.workers().any(|worker| worker == (group, index)) {
        let problem = format!("the trial has no worker {index} in group {group}");
        return Err(Failure::bad_input(problem));
    }
    let path = trial.worker_log(group, index);
    let log = process::append_to(&path).map_err(|error| store::cannot("write", &path, error))?;
    let keeper = Keeper { trial, group, index, host: Host::own(trial.plan.mode), log, stop };

    let cause = keeper.keep().unwrap_or_else(|failure| failure.message);
    let _ = writeln!(&keeper.log, "stressctl: the worker {cause}");
    let ended = Ended { trial: trial.plan.id.clone(), cause };
    store::write(&trial.worker_record(group, index, ENDED), &ended)?;
    Ok(if keeper.stop.get() { Status::Passed } else { Status::Failed })
}

impl Keeper<'_> {
    /// Returns how the worker ended.
    fn keep(&self) -> Result<String, Failure> {
        let cannot = |problem| Failure::could_not_start(format!("could not start: {problem}"));
        let port = self.port().map_err(cannot)?;
        let mut worker = self.spawn(port.unwrap_or(0)).map_err(cannot)?;
        let output = worker.stdout.take().map(|stdout| self.copy_output(stdout));
        let outcome = self.watch(&mut worker, port, output.as_ref());

        process::signal_group(worker.id(), Signal::SIGTERM);
        process::wait_until(GRACE, TICK, || !matches!(worker.try_wait(), Ok(None)));
        process::signal_group(worker.id(), Signal::SIGKILL);
        let _ = worker.wait();
        // The channel closes once the worker's last words are in the log.
        while output.as_ref().is_some_and(|output| output.recv_timeout(IDLE_TICK).is_ok()) {}
        outcome
    }

    /// `None` if the worker picks its own.
    fn port(&self) -> io::Result<Option<u16>> {
        let group = &self.trial.plan.experiment.groups[self.group];
        match group.port {
            // Whatever holds it would be taken for this worker.
            Some(port) if network::is_listening(port) => {
                Err(io::Error::other(format!("port {port} is in use")))
            }
            None if worker_command::is_given_a_port(group) => self
                .host
                .free_port()
                .map(Some)
                .map_err(|error| io::Error::other(format!("no free port: {error}"))),
            port => Ok(port),
        }
    }

    fn spawn(&self, port: u16) -> io::Result<Child> {
        let plan = &self.trial.plan;
        let group = &plan.experiment.groups[self.group];
        let fill = |word: &String| {
            word.replace("{address}", &SocketAddr::new(self.host.ip, port).to_string())
                .replace("{host}", &self.host.ip.to_string())
                .replace("{port}", &port.to_string())
                .replace("{index}", &self.index.to_string())
        };
        let words: Vec<_> = worker_command::template(plan, group).iter().map(fill).collect();
        let _ =
            writeln!(&self.log, "stressctl: on {}: {}", process::host_name(), shell_line(&words));

        let (program, args) = words.split_first().ok_or(io::Error::other("it has no command"))?;
        let mut command = Command::new(program);
        command.args(args).current_dir(&plan.working_folder).stdout(Stdio::piped());
        command.envs(worker_command::local_devices(plan, self.group, self.index)).envs(&group.env);
        process::isolate(&mut command, Some(Signal::SIGKILL));
        let spawned = self.log.try_clone().and_then(|log| command.stderr(log).spawn());
        spawned.map_err(|error| io::Error::other(format!("{program:?}: {error}")))
    }

    /// Copies to the log, and passes on the address from a `listening on` line.
    fn copy_output(&self, stdout: ChildStdout) -> Receiver<String> {
        let (sender, receiver) = mpsc::sync_channel(1);
        let mut log = self.log.try_clone().ok();
        let _ = thread::Builder::new().spawn(move || {
            let (mut reader, mut line) = (BufReader::new(stdout), Vec::new());
            while let Ok(1..) = reader.by_ref().take(LONGEST_LINE).read_until(b'\n', &mut line) {
                let _ = log.as_mut().map(|log| log.write_all(&line));
                if let Some(address) = line.strip_prefix(b"listening on ") {
                    let _ = sender.try_send(String::from_utf8_lossy(address).trim().into());
                }
                line.clear();
            }
        });
        receiver
    }

    fn watch(
        &self,
        worker: &mut Child,
        port: Option<u16>,
        output: Option<&Receiver<String>>,
    ) -> Result<String, Failure> {
        let (mut is_published, mut checked) = (false, Instant::now());
        while !self.stop.get() {
            if let Some(status) = worker.try_wait().map_err(Failure::failed)? {
                // Slurm signals the worker and its keeper in no fixed order.
                if process::wait_until(TICK, TICK, || self.stop.get()) {
                    break;
                }
                return Ok(process::describe_exit(status));
            }
            let address = match port {
                _ if is_published => None,
                Some(port) => network::is_listening(port).then(|| self.host.address(port)),
                None => output.and_then(|o| o.try_recv().ok()).map(|at| self.host.public_form(&at)),
            };
            if let Some(address) = address {
                self.publish(address, worker.id())?;
                is_published = true;
            }
            if checked.elapsed() >= CONTROLLER_CHECK {
                self.stop_all_if_orphaned();
                checked = Instant::now();
            }
            thread::sleep(if is_published { IDLE_TICK } else { TICK });
        }
        Ok("was told to stop".into())
    }

    fn publish(&self, mut address: String, pid: u32) -> Result<(), Failure> {
        if self.trial.plan.experiment.groups[self.group].http && !address.contains("://") {
            address.insert_str(0, "http://");
        }
        if let Err(error) = address.parse::<stress_controller::Endpoint>() {
            return Err(Failure::failed(format!("announced a bad address: {error}")));
        }
        let keeper = Process::of(std::process::id())
            .ok_or_else(|| Failure::failed("cannot be tracked without /proc"))?;
        let ready = Ready { trial: self.trial.plan.id.clone(), address, pid, keeper };
        store::write(&self.trial.worker_record(self.group, self.index, READY), &ready)
    }

    /// A controller whose node failed cancels nothing. Only a few workers ask, to spare Slurm.
    fn stop_all_if_orphaned(&self) {
        if self.trial.plan.mode == Mode::Slurm
            && self.index % 100 < 2
            && let Ok(queue) = slurm::Queue::read(self.trial)
            && !queue.has_controller()
        {
            let _ = writeln!(&self.log, "stressctl: the controller's job has ended");
            let _ = slurm::cancel(queue.jobs.iter());
        }
    }
}
