//! The NVML calls that nvml-wrapper lacks.

#![allow(unsafe_code)]

use gpu_health::facts::FabricState;
use nvml_wrapper::{Device, error::nvml_try, struct_wrappers::device::FieldValueSample};
use nvml_wrapper_sys::bindings::{
    self as sys, nvmlEccSramErrorStatus_v1_t as SramStatus, nvmlFieldValue_t as Field,
    nvmlGpuFabricInfo_t as FabricInfo, nvmlMarginTemperature_v1_t as Margin,
};

#[derive(Clone, Copy)]
pub struct Remaps {
    pub rows: u64,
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
    nvml_try(status).ok().map(|()| Remaps {
        rows: u64::from(corrected) + u64::from(uncorrected),
        is_pending: pending != 0,
        has_failed: failed != 0,
    })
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

/// By their handles, since a card that is lost answers nothing.
pub fn is_same(first: &Device<'_>, second: &Device<'_>) -> bool {
    // SAFETY: the handles are only compared.
    unsafe { first.handle() == second.handle() }
}

/// The degrees that are left to its highest operating temperature.
pub fn temperature_margin(device: &Device<'_>) -> Option<i32> {
    let get = device.nvml().lib().nvmlDeviceGetMarginTemperature.as_ref().ok()?;
    let mut margin = Margin { version: size_of::<Margin>() as u32 | 1 << 24, marginTemperature: 0 };
    // SAFETY: the handle lives as long as `device`, and `version` tells NVML the struct's size.
    let status = unsafe { get(device.handle(), &mut margin) };
    nvml_try(status).ok().map(|()| margin.marginTemperature)
}

pub fn fabric_state(device: &Device<'_>) -> Option<FabricState> {
    let get = device.nvml().lib().nvmlDeviceGetGpuFabricInfo.as_ref().ok()?;
    let mut info = FabricInfo { clusterUuid: [0; 16], status: 0, cliqueId: 0, state: 0 };
    // SAFETY: the handle lives as long as `device`, and it writes only `info`.
    nvml_try(unsafe { get(device.handle(), &mut info) }).ok()?;
    match info.state.into() {
        sys::NVML_GPU_FABRIC_STATE_NOT_STARTED => Some(FabricState::NotStarted),
        sys::NVML_GPU_FABRIC_STATE_IN_PROGRESS => Some(FabricState::InProgress),
        sys::NVML_GPU_FABRIC_STATE_COMPLETED if nvml_try(info.status).is_ok() => {
            Some(FabricState::Completed)
        }
        // A virtual machine with its links off may be told that the fabric is not supported.
        sys::NVML_GPU_FABRIC_STATE_COMPLETED
            if info.status != sys::nvmlReturn_enum_NVML_ERROR_NOT_SUPPORTED =>
        {
            Some(FabricState::Failed)
        }
        _ => None,
    }
}

/// A field of one NVLink.
pub fn link_field(device: &Device<'_>, id: u32, link: u32) -> Option<FieldValueSample> {
    let get = device.nvml().lib().nvmlDeviceGetFieldValues.as_ref().ok()?;
    // SAFETY: it is all numbers.
    let mut field = Field { fieldId: id, scopeId: link, ..unsafe { std::mem::zeroed() } };
    // SAFETY: the handle lives as long as `device`, and it writes the one field that it is given.
    nvml_try(unsafe { get(device.handle(), 1, &mut field) }).ok()?;
    field.try_into().ok()
}
