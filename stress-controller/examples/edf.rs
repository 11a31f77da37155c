//! An earliest-deadline-first scheduler with its own arrivals, timers and metrics.
//!
//! `cargo run --features sim --example edf` runs a minute in virtual time, and
//! `cargo run --features sim --example edf -- HOST:PORT` runs the same policy for 5 s over TCP.

use std::{cmp::Reverse, collections::BinaryHeap, error::Error, time::Duration};

use stress_controller::{
    Action, Completion, Context, Controller, GpuId, ModelId, Policy, Refused, Request, Residency,
    Time,
};

const ARRIVALS_PER_SECOND: f64 = 600.0;
const SLOS: [Duration; 2] = [Duration::from_millis(10), Duration::from_millis(50)];

/// Ordered by its deadline.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Job {
    deadline: Time,
    due: Time,
    class: usize,
    model: ModelId,
}

#[derive(Default)]
struct Edf {
    next_arrival: Time,
    waiting: BinaryHeap<Reverse<Job>>,
    /// For each SLO: met, and missed.
    tally: [[u32; 2]; 2],
}

impl Edf {
    /// Gives each idle GPU the most urgent job that can still make it.
    fn dispatch(&mut self, cx: &mut Context<Self>) -> Result<(), Refused> {
        while let Some(Reverse(job)) = self.waiting.peek() {
            let can_run = |&gpu: &GpuId| {
                cx.gpu(gpu).infers_outstanding() == 0
                    && cx.gpu(gpu).residency(job.model) == Residency::Resident
            };
            let gpu = cx.gpus().find(can_run);
            let exec = gpu.and_then(|gpu| cx.gpu(gpu).profile(job.model).exec_time(1));
            let latest = job.deadline - exec.unwrap_or_default();
            if gpu.is_none() && cx.now() <= latest {
                break;
            }
            let Some(Reverse(job)) = self.waiting.pop() else { break };
            let Some(gpu) = gpu.filter(|_| cx.now() <= latest) else {
                self.end(cx, &job, false);
                continue;
            };
            cx.submit_then(
                gpu,
                Action::infer(job.model).latest(latest).may_be_late(),
                move |me, cx, done| {
                    me.end(cx, &job, done.is_ok());
                    me.dispatch(cx)
                },
            )?;
        }
        Ok(())
    }

    fn end(&mut self, cx: &mut Context<Self>, job: &Job, was_served: bool) {
        let is_met = was_served && cx.now() <= job.deadline;
        self.tally[job.class][usize::from(!is_met)] += 1;
        cx.record(match (is_met, was_served) {
            (true, _) => Request::met(job.due),
            (_, true) => Request::late(job.due),
            _ => Request::shed(job.due),
        });
    }
}

impl Policy for Edf {
    fn started(&mut self, cx: &mut Context<Self>) -> Result<(), Refused> {
        self.next_arrival = cx.measured_from();
        cx.set_timer(self.next_arrival, 0)
    }

    fn gpu_ready(&mut self, cx: &mut Context<Self>, gpu: GpuId) -> Result<(), Refused> {
        cx.models().try_for_each(|model| cx.submit(gpu, Action::load(model)))
    }

    fn completed(&mut self, cx: &mut Context<Self>, _load: Completion) -> Result<(), Refused> {
        self.dispatch(cx)
    }

    fn timer(&mut self, cx: &mut Context<Self>, _: u64) -> Result<(), Refused> {
        // Leaves the last jobs time to end before the run does.
        let last_arrival = cx.measured_until() - SLOS[1];
        while self.next_arrival <= cx.now().min(last_arrival) {
            let (due, class) = (self.next_arrival, cx.random_u64() as usize % SLOS.len());
            let model = cx.models().nth(cx.random_u64() as usize % cx.models().len());
            self.waiting.extend(
                model.map(|model| Reverse(Job { deadline: due + SLOS[class], due, class, model })),
            );
            self.next_arrival =
                due + Duration::from_secs_f64(-(1.0 - cx.random_f64()).ln() / ARRIVALS_PER_SECOND);
        }
        if self.next_arrival <= last_arrival {
            cx.set_timer(self.next_arrival, 0)?;
        }
        self.dispatch(cx)
    }

    fn stopping(&mut self, cx: &mut Context<Self>) {
        for Reverse(job) in std::mem::take(&mut self.waiting) {
            self.end(cx, &job, false);
        }
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn Error>> {
    let builder = Controller::builder().model("resnet50_v2", 8).warmup(Duration::from_millis(200));
    let (summary, edf) = match std::env::args().nth(1) {
        Some(worker) => {
            builder
                .worker(worker.parse()?)
                .duration(Duration::from_secs(5))
                .build()?
                .run(Edf::default())
                .await?
        }
        None => {
            let worker = worker_sim::Simulator::builder().gpus(2).build()?;
            builder.duration(Duration::from_secs(60)).simulation([worker])?.run(Edf::default())?
        }
    };
    println!("{summary}\n");
    for (slo, [met, missed]) in SLOS.iter().zip(edf.tally) {
        println!("SLO {slo:?}: {met} met, {missed} missed");
    }
    Ok(())
}
