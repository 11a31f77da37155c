//! The policy of `broadcast` and `fanout`: load one model on every GPU, then take steps of one
//! Infer on each, then evict it so that the next point starts cold.

use std::time::{Duration, Instant};

use bytes::Bytes;
use rand::{Rng, SeedableRng, rngs::Xoshiro256PlusPlus};
use stress_controller::{
    Action, ActionKind, Builder, Completion, Context, GpuId, ModelId, Outcome, Policy, Refused,
    Time, report::Summary,
};
use stress_launch::Failure;
use tokio_util::sync::CancellationToken;

use crate::{console::first_failure, run::execute};

const NAMED_WORKERS: usize = 20;

/// One step's phases.
#[derive(Clone, Copy, Debug)]
pub struct Step {
    pub generate: Duration,
    /// Until the last byte is handed to the sockets.
    pub dispatch: Duration,
    /// From then until the last result.
    pub wait: Duration,
}

/// Timed with `Instant`, since the controller's time stands still within a hook.
struct Underway {
    generate: Duration,
    began: Instant,
    flushed: Option<Instant>,
}

#[derive(Default)]
pub struct Steps {
    wanted: usize,
    sends_inputs: bool,
    outstanding: usize,
    underway: Option<Underway>,
    /// Each worker that failed the present round, and how.
    failures: Vec<String>,
    /// From the first connection attempt until the model was resident everywhere.
    pub connect: Duration,
    pub taken: Vec<Step>,
}

impl Steps {
    pub fn new(wanted: usize, sends_inputs: bool) -> Self {
        Self { wanted, sends_inputs, ..Self::default() }
    }

    /// Takes all the steps, or fails and says which workers are to blame.
    pub fn run(
        self,
        builder: Builder,
        interrupt: &CancellationToken,
    ) -> Result<(Summary, Self), Failure> {
        let (summary, steps) = execute(builder.build()?, self, interrupt)?;
        if interrupt.is_cancelled() {
            return Err(super::interrupted());
        }
        if steps.failures.is_empty() {
            require_pass(&summary)?;
            if steps.taken.len() == steps.wanted {
                return Ok((summary, steps));
            }
        }
        let mut causes: Vec<_> = steps.failures.iter().take(NAMED_WORKERS).cloned().collect();
        if steps.failures.len() > NAMED_WORKERS {
            causes.push(format!("and {} more", steps.failures.len() - NAMED_WORKERS));
        }
        let (taken, causes) = (steps.taken.len(), causes.join("\n  "));
        Err(Failure::failed(format!(
            "the sweep ends after {taken} steps of this point:\n  {causes}"
        )))
    }

    fn send_all(
        &mut self,
        cx: &mut Context<'_, Self>,
        action: impl FnOnce(ModelId) -> Action,
    ) -> Result<(), Refused> {
        let action = action(cx.models().next().ok_or(Refused::UnknownId)?);
        self.outstanding = cx.gpus().len();
        cx.gpus().try_for_each(|gpu| cx.submit(gpu, action.clone()))
    }

    fn begin_step(&mut self, cx: &mut Context<'_, Self>, last: &Completion) -> Result<(), Refused> {
        if self.taken.len() == self.wanted {
            return self.send_all(cx, Action::evict);
        }
        let before = Instant::now();
        let bytes = cx.gpu(last.gpu()).profile(last.model()).input_bytes();
        let input = self.generate(if self.sends_inputs { bytes as usize } else { 0 });
        let began = Instant::now();
        self.underway = Some(Underway { generate: began - before, began, flushed: None });
        cx.notify_when_flushed();
        self.send_all(cx, |model| Action::infer(model).input(input))
    }

    /// Random f32 from 1 to 2, two at a time.
    fn generate(&self, bytes: usize) -> Bytes {
        let mut random = Xoshiro256PlusPlus::seed_from_u64(self.taken.len() as u64);
        let pair =
            |_| (random.next_u64() & 0x007f_ffff_007f_ffff | 0x3f80_0000_3f80_0000).to_le_bytes();
        let floats: Vec<_> = (0..bytes.div_ceil(8)).map(pair).collect();
        Bytes::from(floats.into_flattened()).slice(..bytes)
    }
}

impl Policy for Steps {
    fn started(&mut self, cx: &mut Context<'_, Self>) -> Result<(), Refused> {
        self.send_all(cx, Action::load)
    }

    fn flushed(&mut self, _: &mut Context<'_, Self>) -> Result<(), Refused> {
        if let Some(step) = &mut self.underway {
            step.flushed = Some(Instant::now());
        }
        Ok(())
    }

    fn completed(&mut self, cx: &mut Context<'_, Self>, done: Completion) -> Result<(), Refused> {
        self.failures.extend(failure(cx, &done));
        self.outstanding -= 1;
        if self.outstanding > 0 {
            return Ok(());
        }
        if !self.failures.is_empty() || done.kind() == ActionKind::EvictWeights {
            cx.finish();
            return Ok(());
        }
        match self.underway.take() {
            Some(Underway { generate, began, flushed }) => {
                let ended = Instant::now();
                let flushed = flushed.unwrap_or(ended);
                let (dispatch, wait) = (flushed - began, ended - flushed);
                self.taken.push(Step { generate, dispatch, wait });
            }
            None => self.connect = cx.now() - Time::ZERO,
        }
        self.begin_step(cx, &done)
    }

    fn gpu_lost(&mut self, cx: &mut Context<'_, Self>, _: GpuId) -> Result<(), Refused> {
        cx.finish();
        Ok(())
    }
}

/// Figures from a run with a failure are not to be trusted.
pub fn require_pass(summary: &Summary) -> Result<(), Failure> {
    first_failure(summary)
        .map_or(Ok(()), |cause| Err(Failure::failed(cause).about("the sweep ends")))
}

/// Which worker let an action down, and how.
pub fn failure<P>(cx: &Context<'_, P>, done: &Completion) -> Option<String> {
    let what = match done.outcome() {
        Outcome::Succeeded => return None,
        Outcome::TimedOut => format!("did not answer within {:?}", cx.timeout()),
        Outcome::Lost => "lost its connection".into(),
        Outcome::Failed(status) => {
            format!("failed with {status}: {}", done.error_message().unwrap_or_default())
        }
        _ => format!("broke the protocol: {}", done.error_message().unwrap_or_default()),
    };
    Some(format!("{} {what}", cx.gpu(done.gpu()).worker()))
}

pub fn milliseconds(time: Duration) -> f64 {
    time.as_secs_f64() * 1e3
}
