//! One repeat of `sweep cpu`. It runs in a process of its own, so that the CPU time and the peak
//! memory are its alone.

use std::{
    collections::VecDeque,
    io,
    os::unix::process::CommandExt,
    process::{Command, Stdio},
    time::Duration,
};

use clap::Args;
use serde::{Deserialize, Serialize};
use stress_controller::{
    Action, ActionKind, Completion, Context, Endpoint, GpuId, ModelId, Policy, Refused,
};
use stress_launch::Failure;
use tokio_util::sync::CancellationToken;

use super::steps::{failure, require_pass};
use crate::{
    flags::{FleetFlags, values::Span},
    interrupt,
    run::execute,
    terminal,
};

#[derive(Args, Clone, Debug)]
pub struct Flags {
    #[arg(long)]
    actions: u32,
    #[arg(long)]
    exec: Span,
    #[command(flatten)]
    fleet: FleetFlags,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Cost {
    pub user_s: f64,
    pub system_s: f64,
    pub rss_bytes: u64,
    pub wall_s: f64,
}

/// Runs one repeat in a child, which stops when its standard input closes.
pub fn measure(
    fleet: &FleetFlags,
    workers: &[Endpoint],
    actions: u32,
    exec: Duration,
    interrupt: &CancellationToken,
) -> Result<Cost, Failure> {
    let cannot = |error: io::Error| {
        Failure::could_not_start(format!("cannot run a repeat in its own process: {error}"))
    };
    let mut command = Command::new(std::env::current_exe().map_err(cannot)?);
    command.args(["sweep", "cpu-point"]);
    command.args(workers.iter().map(|worker| format!("--workers={worker}")));
    command.args([format!("--actions={actions}"), format!("--exec={}", Span(exec))]);
    command.args(fleet.access());
    command.args(fleet.gpus.map(|gpus| format!("--gpus={gpus}")));
    for (flag, time) in [
        ("timeout", Span(fleet.timeout.0 + exec)),
        ("load-timeout", fleet.load_timeout),
        ("connect-timeout", fleet.connect_timeout),
    ] {
        command.arg(format!("--{flag}={time}"));
    }
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).process_group(0);
    let mut child = command.spawn().map_err(cannot)?;
    while child.try_wait().map_err(cannot)?.is_none() && !interrupt.is_cancelled() {
        std::thread::sleep(Duration::from_millis(50));
    }
    let output = child.wait_with_output().map_err(cannot)?;
    match serde_json::from_slice::<Result<Cost, String>>(&output.stdout) {
        // Even if its last Infers ended in the drain, its wall time did not.
        _ if interrupt.is_cancelled() => Err(super::interrupted()),
        Ok(Ok(cost)) => Ok(cost),
        Ok(Err(message)) => Err(Failure::failed(message)),
        Err(_) => Err(Failure::failed(format!("a repeat's process ended with {}", output.status))),
    }
}

/// The child's side of [`measure`].
pub fn run(flags: Flags) -> Result<(), Failure> {
    let outcome = run_queue(flags).map_err(|failure| failure.message);
    serde_json::to_writer(terminal::Stdout, &outcome).map_err(Failure::failed)
}

fn run_queue(mut flags: Flags) -> Result<Cost, Failure> {
    let interrupt = interrupt::install()?;
    let on_close = interrupt.clone();
    std::thread::spawn(move || {
        let _ = io::copy(&mut io::stdin(), &mut io::sink());
        on_close.cancel();
    });
    let builder = flags.fleet.builder().workers(flags.fleet.resolve_workers()?);
    let builder = builder.model(format!("sleep_{}ns", flags.exec.0.as_nanos()), 1);
    let queue = Queue { unfinished: flags.actions, waiting: VecDeque::new(), failure: None };
    let (summary, queue) = execute(builder.build()?, queue, &interrupt)?;
    queue.failure.map_or_else(|| require_pass(&summary), |cause| Err(Failure::failed(cause)))?;
    let usage = summary.controller.filter(|_| queue.unfinished == 0);
    let usage = usage.ok_or_else(|| Failure::failed("the repeat was cut short"))?;
    let [user_s, system_s, wall_s] =
        [usage.cpu_user_ns, usage.cpu_system_ns, summary.measured_ns].map(|ns| ns as f64 / 1e9);
    Ok(Cost { user_s, system_s, rss_bytes: usage.max_rss_bytes, wall_s })
}

/// Queues every task at the start, and keeps one out on each GPU.
struct Queue {
    waiting: VecDeque<(u32, ModelId)>,
    unfinished: u32,
    failure: Option<String>,
}

impl Policy for Queue {
    fn started(&mut self, cx: &mut Context<'_, Self>) -> Result<(), Refused> {
        let model = cx.models().next().ok_or(Refused::UnknownId)?;
        self.waiting.extend((0..self.unfinished).map(|task| (task, model)));
        cx.gpus().try_for_each(|gpu| cx.submit(gpu, Action::load(model)))
    }

    fn completed(&mut self, cx: &mut Context<'_, Self>, done: Completion) -> Result<(), Refused> {
        self.failure = self.failure.take().or_else(|| failure(cx, &done));
        self.unfinished -= u32::from(done.is_ok() && done.kind() == ActionKind::Infer);
        if self.unfinished == 0 || self.failure.is_some() {
            cx.finish();
        }
        self.waiting.pop_front().map_or(Ok(()), |(task, model)| {
            cx.submit(done.gpu(), Action::infer(model).tag(task.into()))
        })
    }

    fn gpu_lost(&mut self, cx: &mut Context<'_, Self>, gpu: GpuId) -> Result<(), Refused> {
        self.failure.get_or_insert_with(|| format!("{} lost its connection", cx.gpu(gpu).worker()));
        cx.finish();
        Ok(())
    }
}
