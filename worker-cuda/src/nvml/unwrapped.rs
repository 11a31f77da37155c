//! The NVML calls that nvml-wrapper lacks.

#![allow(unsafe_code)]

use nvml_wrapper::{Device, error::nvml_try};
use nvml_wrapper_sys::bindings::nvmlEccSramErrorStatus_v1_t as SramStatus;

#[derive(Clone, Copy)]
pub struct Remaps {
    pub is_pending: bool,
    pub has_failed: bool,
}

pub fn remaps(device: &Device<'_>) -> Option<Remaps> {
    let get = device.nvml().lib().nvmlDeviceGetRemappedRows.as_ref().ok()?;
    let (mut corrected, mut uncorrected, mut pending, mut failed) = (0, 0, 0, 0);
    // SAFETY: the handle lives as long as `device`, and each pointer is to a live integer.
    let status = unsafe {
        get(device.handle(), &mut corrected, &mut uncorrected, &mut pending, &mut failed)
    };
    nvml_try(status).ok().map(|()| Remaps { is_pending: pending != 0, has_failed: failed != 0 })
}

pub fn sram_threshold_exceeded(device: &Device<'_>) -> Option<bool> {
    let get = device.nvml().lib().nvmlDeviceGetSramEccErrorStatus.as_ref().ok()?;
    // SAFETY: it is all integers.
    let mut sram: SramStatus = unsafe { std::mem::zeroed() };
    sram.version = size_of::<SramStatus>() as u32 | 1 << 24;
    // SAFETY: the handle lives as long as `device`, and `version` tells NVML the struct's size.
    let status = unsafe { get(device.handle(), &mut sram) };
    nvml_try(status).ok().map(|()| sram.bThresholdExceeded != 0)
}
