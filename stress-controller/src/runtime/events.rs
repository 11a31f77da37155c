//! Tells async code what a policy's hooks would be told of GPUs.

use tokio::sync::broadcast;

use crate::{
    engine::{Context, Policy},
    types::{GpuId, ModelId, Refused},
};

/// Enough for every GPU of a large fleet to go and come back.
const MAX_UNREAD_EVENTS: usize = 1 << 14;

/// What happened to a GPU, from [`Handle::events`](crate::Handle::events).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum GpuEvent {
    /// As for [`Policy::gpu_ready`].
    Ready(GpuId),
    /// As for [`Policy::gpu_lost`].
    Lost(GpuId),
    /// As for [`Policy::residency_changed`].
    ResidencyChanged(GpuId, ModelId),
    /// This many were dropped, since 16,384 were waiting to be read.
    Missed(u64),
}

/// The events of a run, from when [`Handle::events`](crate::Handle::events) was called.
#[derive(Debug)]
pub struct GpuEvents(broadcast::Receiver<GpuEvent>);

impl GpuEvents {
    /// Waits for the next one. `None` once the run has ended.
    pub async fn next(&mut self) -> Option<GpuEvent> {
        match self.0.recv().await {
            Ok(event) => Some(event),
            Err(broadcast::error::RecvError::Lagged(count)) => Some(GpuEvent::Missed(count)),
            Err(broadcast::error::RecvError::Closed) => None,
        }
    }
}

/// Every action and timer has a callback, so its hooks only pass events on, once they are wanted.
#[derive(Default)]
pub(super) struct Relay(Option<broadcast::Sender<GpuEvent>>);

impl Relay {
    pub fn subscribe(&mut self, is_over: bool) -> GpuEvents {
        if is_over {
            return GpuEvents(broadcast::channel(1).1);
        }
        GpuEvents(
            self.0.get_or_insert_with(|| broadcast::Sender::new(MAX_UNREAD_EVENTS)).subscribe(),
        )
    }

    fn pass_on(&self, event: GpuEvent) -> Result<(), Refused> {
        // There may be no reader left.
        self.0.iter().for_each(|readers| drop(readers.send(event)));
        Ok(())
    }
}

impl Policy for Relay {
    fn gpu_ready(&mut self, _: &mut Context<'_, Self>, gpu: GpuId) -> Result<(), Refused> {
        self.pass_on(GpuEvent::Ready(gpu))
    }

    fn gpu_lost(&mut self, _: &mut Context<'_, Self>, gpu: GpuId) -> Result<(), Refused> {
        self.pass_on(GpuEvent::Lost(gpu))
    }

    fn residency_changed(
        &mut self,
        _: &mut Context<'_, Self>,
        gpu: GpuId,
        model: ModelId,
    ) -> Result<(), Refused> {
        self.pass_on(GpuEvent::ResidencyChanged(gpu, model))
    }

    fn finished(&mut self, _: &mut Context<'_, Self>) {
        self.0 = None;
    }
}
