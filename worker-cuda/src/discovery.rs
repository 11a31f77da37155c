//! Finds NVIDIA's cards, or says in one message why there are none.

mod nccl;

use std::sync::Arc;

use gpu_health::{
    Facts,
    facts::{Capability, Switch},
};

pub use self::nccl::find_nccl;
use crate::{
    driver::{Device, Driver},
    kernels::OLDEST_CUDA,
    machine,
    nvml::{self, NvmlCard},
    supervisor::Monitor,
};

/// Every card that NVML shows, without touching CUDA.
pub fn for_reading() -> Result<Vec<Arc<dyn Monitor>>, String> {
    match nvml::all_cards()? {
        (cards, _) if cards.is_empty() => Err("no GPU: the NVIDIA driver sees none".into()),
        (cards, was_refused_any) => Ok(watched(cards, was_refused_any)),
    }
}

/// The cards that CUDA shows, and then those that only NVML does, which cannot be given work.
pub fn for_work() -> Result<Vec<Arc<dyn Monitor>>, String> {
    let (mut others, was_refused_any) = nvml::all_cards().unwrap_or_default();
    let has_mig = others.iter().any(|card| card.facts().mig_mode == Some(Switch::On));
    let devices = match start_driver() {
        Err(why) if has_mig => return Err(why + "; MIG is on, so make a slice or turn it off"),
        devices => devices?,
    };
    let mut cards = Vec::new();
    for device in devices {
        // CUDA and NVML number the cards differently.
        let (known, clock_mhz) = describe(device);
        let place = others.iter().position(|card| card.facts().uuid == known.uuid);
        if place.is_none() {
            let uuid = known.uuid.as_deref().unwrap_or_default();
            tracing::warn!("{uuid}: no clock, ECC or other readings, since NVML does not list it");
        }
        cards.push(
            place
                .map_or_else(NvmlCard::default, |place| others.remove(place))
                .with(known)
                .at(clock_mhz),
        );
    }
    // Where cards were chosen, the others are somebody else's.
    if std::env::var_os("CUDA_VISIBLE_DEVICES").is_none() {
        cards.extend(others.into_iter().map(|card| {
            let why = match (card.facts().lost, has_mig) {
                (None, true) => {
                    Facts { left_alone: Some(HIDDEN_BY_MIG.into()), ..Default::default() }
                }
                (lost, _) => Facts { lost: lost.or(Some(HIDDEN.into())), ..Default::default() },
            };
            card.with(why)
        }));
    }
    Ok(watched(cards, was_refused_any))
}

const HIDDEN: &str = "NVML lists it, and CUDA does not";
const HIDDEN_BY_MIG: &str =
    "MIG is on in its machine, and CUDA then does not list this card: turn MIG off";

fn watched(cards: Vec<NvmlCard>, was_refused_any: bool) -> Vec<Arc<dyn Monitor>> {
    let partial_view = machine::is_partial_view(cards.len(), was_refused_any).then_some(true);
    let shared = |card: NvmlCard| Arc::new(card.with(Facts { partial_view, ..Default::default() }));
    let cards = Vec::from_iter(cards.into_iter().map(shared));
    nvml::watch_xids(&cards);
    cards.into_iter().map(|card| card as _).collect()
}

/// With its nominal clock.
fn describe(device: Device) -> (Facts, u32) {
    let attributes = device.attributes().ok();
    let facts = Facts {
        name: device.name().ok(),
        uuid: device.uuid().ok(),
        pci_address: device.pci_address().ok(),
        compute_capability: attributes
            .map(|it| Capability(it.compute_capability.0, it.compute_capability.1)),
        sm_count: attributes.map(|it| it.sm_count.into()),
        shares_host_memory: attributes.is_some_and(|it| it.is_integrated).then_some(true),
        ..Default::default()
    };
    (facts, attributes.map_or(1, |it| it.clock_mhz))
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
