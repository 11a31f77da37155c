//! Finds NVIDIA's cards, or says in one message why there are none.

use std::sync::Arc;

use gpu_health::{Facts, facts::Capability};

use crate::{
    driver::{Device, Driver},
    kernels::OLDEST_CUDA,
    nvml::{self, NvmlCard},
    supervisor::Monitor,
};

/// Every card that NVML shows, without touching CUDA.
pub fn for_reading() -> Result<Vec<Arc<dyn Monitor>>, String> {
    let cards = Vec::from_iter(nvml::all_cards()?.into_iter().map(watched));
    if cards.is_empty() { Err("no GPU: the NVIDIA driver sees none".into()) } else { Ok(cards) }
}

/// The cards that CUDA shows, and then those that NVML has lost, which CUDA does not list at all.
pub fn for_work() -> Result<Vec<Arc<dyn Monitor>>, String> {
    let mut cards = Vec::from_iter(start_driver()?.into_iter().map(of_cuda_device));
    // Where cards were chosen, the lost ones may be somebody else's.
    if std::env::var_os("CUDA_VISIBLE_DEVICES").is_none() {
        let all = nvml::all_cards().unwrap_or_default();
        cards.extend(all.into_iter().filter(|card| card.facts().lost.is_some()));
    }
    Ok(cards.into_iter().map(watched).collect())
}

fn watched(card: NvmlCard) -> Arc<dyn Monitor> {
    let card = Arc::new(card);
    card.watch_xids();
    card
}

fn of_cuda_device(device: Device) -> NvmlCard {
    let attributes = device.attributes().ok();
    let facts = Facts {
        name: device.name().ok(),
        uuid: device.uuid().ok(),
        pci_address: device.pci_address().ok(),
        compute_capability: attributes
            .map(|it| Capability(it.compute_capability.0, it.compute_capability.1)),
        sm_count: attributes.map(|it| it.sm_count.into()),
        ..Default::default()
    };
    NvmlCard::by_uuid(facts, attributes.map_or(1, |it| it.clock_mhz))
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
