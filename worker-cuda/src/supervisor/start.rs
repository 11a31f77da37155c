//! Starts a process for every GPU that the driver shows, or says in one message why not.

use std::{sync::Arc, time::Duration};

use clockwork_io::Clock;
use worker_core::PAGE_BYTES;

use super::{
    health::{self, Health, Monitor},
    process::Process,
};
use crate::messages::{Assignment, Refusal, Room, SharedClock};

/// For a card to make its context and compile the kernels.
const TIMEOUT: Duration = Duration::from_secs(120);

pub struct Started {
    pub health: Arc<Health>,
    pub cache_pages: u32,
    /// Or why the card is lost already.
    pub process: Result<Process, String>,
}

/// A card that is broken stays listed, as lost, so that a run never passes without it. One that is
/// short of memory stops them all, since that is no fault to send it back for.
pub fn start_all(monitors: Vec<Arc<dyn Monitor>>, clock: Clock) -> Result<Vec<Started>, String> {
    let all = monitors.into_iter().map(Health::new);
    let (lost, healths): (Vec<_>, Vec<_>) = all.partition(|health| health.facts().lost.is_some());
    let spawn = |(health, id): (&Arc<Health>, u32)| {
        let uuid = health.facts().uuid.unwrap_or_default();
        let assignment = Assignment { id, uuid, clock: SharedClock::of(clock) };
        Process::spawn(&assignment, &health.monitor.nearest_cpus())
            .map_err(|error| format!("cannot start a process for GPU {id}: {error}"))
    };
    let mut processes = healths.iter().zip(0..).map(spawn).collect::<Result<Vec<_>, _>>()?;
    let rooms = processes.iter_mut().map(answer::<Room>).collect::<Result<Vec<_>, _>>()?;

    let mut cards = Vec::new();
    for ((health, mut process), room) in healths.into_iter().zip(processes).zip(&rooms) {
        // Clockwork's scheduler needs the same count on every GPU, so like cards take the least.
        let is_alike = |other: &&Room| {
            room.as_ref().ok().is_none_or(|own| own.total_bytes == other.total_bytes)
        };
        let alike = rooms.iter().flatten().filter(is_alike);
        let cache_pages = alike.map(|room| room.cache_pages).min().unwrap_or(0);
        let mut started = room.clone().map(drop);
        if started.is_ok() {
            process.send(&cache_pages);
            started = answer(&mut process)?;
        }
        cards.push(Started { health, cache_pages, process: started.map(|()| process) });
    }
    if cards.iter().all(|card| card.process.is_err())
        && let Some(Err(why)) = cards.first().map(|card| &card.process)
    {
        return Err(format!("GPU 0 {why}"));
    }

    for (card, id) in cards.iter().zip(0..).filter(|(card, _)| card.process.is_ok()) {
        let (name, pages) = (card.health.facts().name.unwrap_or_default(), card.cache_pages);
        tracing::info!(
            "GPU {id}: {name}, {pages} pages ({} MiB)",
            (u64::from(pages) * PAGE_BYTES) >> 20
        );
    }
    let cache_pages = cards.first().map_or(0, |card| card.cache_pages);
    for health in lost {
        let why = health.facts().lost.unwrap_or_default();
        cards.push(Started { health, cache_pages, process: Err(why) });
    }
    health::watch(
        cards.iter().map(|card| (&card.health, card.process.as_ref().ok().map(Process::id))),
    );
    Ok(cards)
}

/// The outer error stops the worker, and the inner one loses the card.
fn answer<T: borsh::BorshDeserialize>(process: &mut Process) -> Result<Result<T, String>, String> {
    match process.receive::<Result<T, Refusal>>(TIMEOUT) {
        Ok(Ok(answer)) => Ok(Ok(answer)),
        Ok(Err(Refusal::TooLittleMemory(message))) => Err(message),
        Ok(Err(Refusal::Broken(why))) | Err(why) => Ok(Err(format!("cannot start: {why}"))),
    }
}
