//! Starts a process for every GPU that the driver shows, or says in one message why not.

use std::{sync::Arc, time::Duration};

use clockwork_io::Clock;
use gpu_health::facts::PeerLink;
use worker_core::PAGE_BYTES;

use super::{
    health::{self, Health, Monitor},
    process::Process,
};
use crate::messages::{Assignment, Refusal, Room, SharedClock};

/// For a card to make its context and compile the kernels.
const TIMEOUT: Duration = Duration::from_secs(120);
const BUSY: &str = "another program is using it: end that program, or add --include-busy";
const UNAVAILABLE: &str =
    "CUDA says that it is busy or unavailable, as in exclusive mode: end the program that holds it";

pub struct Started {
    pub health: Arc<Health>,
    pub cache_pages: u32,
    pub process: Result<Process, Absence>,
}

/// Why a card has no process.
#[derive(Clone)]
pub enum Absence {
    Lost(String),
    /// It may be sound.
    LeftAlone(String),
}

/// A card that is broken stays listed, as lost, so that a run never passes without it. With
/// `leaves_busy`, one that another program uses or has filled is left alone. Otherwise a card that
/// is short of memory stops them all, since that is no fault to send it back for.
pub fn start_all(
    monitors: Vec<Arc<dyn Monitor>>,
    clock: Clock,
    leaves_busy: bool,
    has_nccl: bool,
) -> Result<Vec<Started>, String> {
    let healths = Vec::from_iter(monitors.into_iter().map(Health::new));
    let spawn = |(health, id): (&Arc<Health>, u32)| {
        let facts = health.facts();
        let busy = (leaves_busy && facts.lost.is_none() && health.monitor.is_in_use())
            .then(|| BUSY.into());
        if let Some(absence) =
            facts.lost.map(Absence::Lost).or(facts.left_alone.or(busy).map(Absence::LeftAlone))
        {
            return Ok(Err(absence));
        }
        let link = |peer: &Arc<Health>| {
            let uuid = peer.facts().uuid.filter(|_| !Arc::ptr_eq(peer, health))?;
            health.monitor.link_to(&uuid).map(|link| (uuid, link == PeerLink::Nvlink))
        };
        let assignment = Assignment {
            id,
            uuid: facts.uuid.unwrap_or_default(),
            clock: SharedClock::of(clock),
            links: healths.iter().filter_map(link).collect(),
            iommu_translates: facts.iommu_translates == Some(true),
            has_nccl,
        };
        let process = Process::spawn(&assignment, &health.monitor.nearest_cpus());
        process.map(Ok).map_err(|error| format!("cannot start a process for GPU {id}: {error}"))
    };
    let mut processes = healths.iter().zip(0..).map(spawn).collect::<Result<Vec<_>, _>>()?;
    let rooms = processes.iter_mut().map(|process| answer::<Room>(process, leaves_busy));
    let rooms = rooms.collect::<Result<Vec<_>, _>>()?;

    let mut cards = Vec::new();
    for ((health, mut process), room) in healths.into_iter().zip(processes).zip(&rooms) {
        // Clockwork's scheduler needs the same count on every GPU, so like cards take the least.
        let is_alike = |other: &&Room| room.is_none_or(|own| own.total_bytes == other.total_bytes);
        let alike = rooms.iter().flatten().filter(is_alike);
        let cache_pages = alike.map(|room| room.cache_pages).min().unwrap_or(0);
        process.iter().for_each(|process| process.send(&cache_pages));
        answer::<()>(&mut process, leaves_busy)?;
        cards.push(Started { health, cache_pages, process });
    }
    let is_of_use = |card: &Started| match card.process {
        Ok(_) => true,
        Err(Absence::LeftAlone(_)) => leaves_busy,
        Err(Absence::Lost(_)) => false,
    };
    if !cards.iter().any(is_of_use)
        && let Some(Err(Absence::Lost(why) | Absence::LeftAlone(why))) =
            cards.first().map(|card| &card.process)
    {
        return Err(format!("GPU 0: {why}"));
    }

    for (card, id) in cards.iter().zip(0..).filter(|(card, _)| card.process.is_ok()) {
        let (name, pages) = (card.health.facts().name.unwrap_or_default(), card.cache_pages);
        tracing::info!(
            "GPU {id}: {name}, {pages} pages ({} MiB)",
            (u64::from(pages) * PAGE_BYTES) >> 20
        );
    }
    health::watch(
        cards.iter().map(|card| (&card.health, card.process.as_ref().ok().map(Process::id))),
    );
    Ok(cards)
}

/// A process that refuses is ended, and its card is then absent. An error stops the worker.
fn answer<T: borsh::BorshDeserialize>(
    process: &mut Result<Process, Absence>,
    leaves_busy: bool,
) -> Result<Option<T>, String> {
    let Ok(running) = process else { return Ok(None) };
    let answer = running.receive::<Result<T, Refusal>>(TIMEOUT);
    if matches!(answer, Ok(Err(_))) {
        running.await_end();
    }
    *process = Err(match answer {
        Ok(Ok(answer)) => return Ok(Some(answer)),
        Ok(Err(Refusal::TooLittleMemory(why))) if leaves_busy => Absence::LeftAlone(why),
        Ok(Err(Refusal::TooLittleMemory(why))) => return Err(why),
        Ok(Err(Refusal::Unavailable)) => Absence::LeftAlone(UNAVAILABLE.into()),
        Ok(Err(Refusal::Broken(why))) | Err(why) => {
            Absence::Lost(format!("it cannot start: {why}"))
        }
    });
    Ok(None)
}
