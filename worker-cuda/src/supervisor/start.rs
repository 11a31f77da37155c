//! Starts a process for every GPU that the driver shows, or says in one message why not.

use std::{sync::Arc, time::Duration};

use clockwork_io::Clock;
use worker_core::PAGE_BYTES;

use super::process::Process;
use crate::{
    driver::{Device, Driver},
    health::{self, Health},
    kernels::OLDEST_CUDA,
    messages::{Assignment, Refusal, Room, SharedClock},
};

/// For a card to make its context and compile the kernels.
const PATIENCE: Duration = Duration::from_secs(120);

pub struct Started {
    pub health: Arc<Health>,
    pub cache_pages: u32,
    /// Or why the card is lost already.
    pub process: Result<Process, String>,
}

/// A card that is broken stays listed, as lost, so that a run never passes without it. One that is
/// short of memory stops them all, since that is no fault to send it back for.
pub fn start_all(clock: Clock) -> Result<Vec<Started>, String> {
    let healths: Vec<_> = start_driver()?.into_iter().map(Health::of_cuda_device).collect();
    let spawn = |(health, id): (&Arc<Health>, u32)| {
        health.watch_xids();
        let uuid = health.fact("uuid").unwrap_or_default();
        let assignment = Assignment { id, uuid, clock: SharedClock::of(clock) };
        Process::spawn(&assignment, &health.nearest_cpus())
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
            process.tell(&cache_pages);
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
        let (name, pages) = (card.health.fact("name").unwrap_or_default(), card.cache_pages);
        tracing::info!(
            "GPU {id}: {name}, {pages} pages ({} MiB)",
            (u64::from(pages) * PAGE_BYTES) >> 20
        );
        if let Err(cause) = card.health.nvml_device() {
            tracing::warn!("GPU {id}: no clock, ECC or other readings from NVML: {cause}");
        }
    }
    // CUDA does not list these at all. Where cards were chosen, they may be somebody else's.
    if std::env::var_os("CUDA_VISIBLE_DEVICES").is_none() {
        let cache_pages = cards[0].cache_pages;
        for health in health::all_cards().unwrap_or_default() {
            let lost = |why| Started { health: health.clone(), cache_pages, process: Err(why) };
            cards.extend(health.fact("lost").map(lost));
        }
    }
    let ours: Vec<_> =
        cards.iter().map(|card| card.process.as_ref().ok().map(Process::id)).collect();
    for (card, &own) in cards.iter().zip(&ours) {
        card.health.set_processes(own, ours.iter().flatten().copied().collect());
    }
    health::watch(cards.iter().map(|card| &card.health));
    Ok(cards)
}

/// The outer error stops the worker, and the inner one loses the card.
fn answer<T: borsh::BorshDeserialize>(process: &mut Process) -> Result<Result<T, String>, String> {
    match process.hear::<Result<T, Refusal>>(PATIENCE) {
        Ok(Ok(answer)) => Ok(Ok(answer)),
        Ok(Err(Refusal::TooLittleMemory(message))) => Err(message),
        Ok(Err(Refusal::Broken(why))) | Err(why) => Ok(Err(format!("cannot start: {why}"))),
    }
}

fn start_driver() -> Result<Vec<Device>, String> {
    let driver = Driver::find().ok_or(
        "no NVIDIA driver: libcuda.so.1 cannot be loaded. Install the driver or pass it into the \
         container; worker-sim needs no GPU",
    )?;
    let unusable = |error| format!("the NVIDIA driver does not work: {error}");
    let version = driver.version().map_err(unusable)?;
    if version < OLDEST_CUDA {
        let [found, needed] =
            [version, OLDEST_CUDA].map(|(major, minor)| format!("{major}.{minor}"));
        return Err(format!(
            "the NVIDIA driver is for CUDA {found}, and {needed} or later is needed"
        ));
    }
    match driver.start() {
        Ok(devices) if !devices.is_empty() => Ok(devices),
        Err(error) if !error.is_no_device() => Err(unusable(error)),
        _ => Err(match std::env::var_os("CUDA_VISIBLE_DEVICES") {
            Some(list) => {
                format!("no GPU: the driver sees none with CUDA_VISIBLE_DEVICES={list:?}")
            }
            None => "no GPU: the NVIDIA driver sees none".into(),
        }),
    }
}
