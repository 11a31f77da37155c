use super::context::Context;
use crate::types::{Completion, GpuId, ModelId, Refused};

/// Decides what to send. The controller keeps the records, the statistics and the findings.
///
/// Hooks run one at a time on the controller's task and must not block. Every hook has a default
/// that does nothing.
///
/// A hook can pass a refusal on with `?`. [`Refused::GpuGone`] and [`Refused::Stopping`] are then
/// ignored, since [`gpu_lost`](Self::gpu_lost) and [`stopping`](Self::stopping) tell of them. Any
/// other ends the run with an `incomplete` finding.
#[allow(unused_variables)]
pub trait Policy: Sized + Send + 'static {
    /// The largest batch that it will send, if that is not left to
    /// [`Builder::largest_batch`](crate::Builder::largest_batch). Asked once, before the run.
    fn largest_batch(&self) -> u32 {
        1
    }

    /// Opts in to [`Builder::threads`](crate::Builder::threads), by giving a policy for one more
    /// thread. Asked before the run. Each policy then has some of the workers, and sees only their
    /// GPUs, under ids of its own.
    fn fork(&mut self) -> Option<Self> {
        None
    }

    /// After the run, takes back what [`fork`](Self::fork) gave.
    fn join(&mut self, fork: Self) {}

    /// Every worker is ready, and the warm-up begins. [`gpu_ready`](Self::gpu_ready) follows for
    /// each GPU.
    fn started(&mut self, cx: &mut Context<'_, Self>) -> Result<(), Refused> {
        Ok(())
    }

    /// A GPU takes actions: at the start, after its worker has reconnected, or when its worker
    /// joins late. It has nothing outstanding, and may hold models already.
    fn gpu_ready(&mut self, cx: &mut Context<'_, Self>, gpu: GpuId) -> Result<(), Refused> {
        Ok(())
    }

    /// A GPU's connection ended. Its outstanding actions have just completed as lost.
    fn gpu_lost(&mut self, cx: &mut Context<'_, Self>, gpu: GpuId) -> Result<(), Refused> {
        Ok(())
    }

    /// An action from [`Context::submit`] ended.
    fn completed(&mut self, cx: &mut Context<'_, Self>, done: Completion) -> Result<(), Refused> {
        Ok(())
    }

    /// A model's residency changed, and not by the end of its load or evict: it fell into doubt,
    /// or the worker settled the doubt.
    fn residency_changed(
        &mut self,
        cx: &mut Context<'_, Self>,
        gpu: GpuId,
        model: ModelId,
    ) -> Result<(), Refused> {
        Ok(())
    }

    /// A timer from [`Context::set_timer`] is due.
    fn timer(&mut self, cx: &mut Context<'_, Self>, token: u64) -> Result<(), Refused> {
        Ok(())
    }

    /// After [`Context::notify_when_flushed`]: all that was submitted is with the sockets.
    fn flushed(&mut self, cx: &mut Context<'_, Self>) -> Result<(), Refused> {
        Ok(())
    }

    /// The run is ending. Outstanding actions still complete, and new ones are refused but for
    /// [`Context::submit_while_draining`].
    fn stopping(&mut self, cx: &mut Context<'_, Self>) {}

    /// Every action has completed. This is the last chance to record requests.
    fn finished(&mut self, cx: &mut Context<'_, Self>) {}
}
