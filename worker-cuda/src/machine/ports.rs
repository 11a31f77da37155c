//! The machine's InfiniBand and RoCE ports, as the kernel's `sysfs-class-infiniband` describes them.

use std::{
    fs,
    path::{Path, PathBuf},
};

use gpu_health::{
    Facts,
    facts::{GpuDirect, Iommu, MAX_PORTS, Port, PortState},
};

use super::{device, link, path, read};

/// Those that a bad cable raises. Discards and waits come from congestion too.
const ERROR_COUNTERS: [&str; 5] = [
    "symbol_error",
    "port_rcv_errors",
    "link_error_recovery",
    "local_link_integrity_errors",
    "excessive_buffer_overrun_errors",
];
/// Where NCCL looks for NVIDIA's module.
const PEERMEM: [&str; 3] = [
    "sys/module/nvidia_peermem/version",
    "sys/kernel/mm/memory_peers/nv_mem/version",
    "sys/kernel/mm/memory_peers/nv_mem_nc/version",
];
/// The first that can register a DMA-BUF with an adapter.
const DMA_BUF_KERNEL: [u32; 2] = [5, 12];

/// What the first card says for the whole machine. Reading a counter asks the adapter, and may wait.
pub fn node_facts(pci_address: Option<&str>) -> Facts {
    let mut adapters = entries(&path("sys/class/infiniband"));
    // A virtual function shares its adapter's port, and is all that a container may be shown.
    let is_physical = |adapter: &PathBuf| !adapter.join("device/physfn").exists();
    if adapters.iter().any(is_physical) {
        adapters.retain(is_physical);
    }
    let ports = adapters.iter().flat_map(|adapter| {
        let ports = entries(&adapter.join("ports"));
        let has_several = ports.len() > 1;
        ports.into_iter().filter_map(move |port| {
            let [name, number] =
                [adapter, &port].map(|it| it.file_name().unwrap_or_default().display());
            let name = if has_several { format!("{name}:{number}") } else { name.to_string() };
            Some((name, read_port(adapter, &port)?))
        })
    });
    let mut facts = Facts { ports: ports.take(MAX_PORTS).collect(), ..Default::default() };
    // Without sysfs, nothing says that there are none.
    facts.rdma_ports = path("sys").exists().then_some(facts.ports.len() as u64);
    facts.iommu = pci_address.and_then(iommu);
    facts.gpudirect = gpudirect();
    facts
}

fn entries(folder: &Path) -> Vec<PathBuf> {
    let mut paths =
        Vec::from_iter(fs::read_dir(folder).into_iter().flatten().flatten().map(|it| it.path()));
    paths.sort();
    paths
}

fn read_port(adapter: &Path, port: &Path) -> Option<Port> {
    // Such as `4: ACTIVE`. 5 is `ACTIVE_DEFER`, in which a link recovers.
    let state = match read(port, "state")?.split(':').next()? {
        "4" | "5" => PortState::Active,
        "3" => PortState::Armed,
        "2" => PortState::Init,
        _ => PortState::Down,
    };
    // A counter that the adapter lacks reads `N/A (no PMA)`.
    let counter = |name| read(&port.join("counters"), name)?.parse::<u64>().ok();
    let device = adapter.join("device");
    let ids = read(&device, "vendor").zip(read(&device, "device"));
    Some(Port {
        state: Some(state),
        // Such as `400 Gb/sec (4X NDR)`.
        gbit_s: read(port, "rate").and_then(|rate| rate.split_once(" Gb/sec")?.0.parse().ok()),
        adapter: ids.map(|(vendor, device)| format!("{vendor}:{device}").replace("0x", "")),
        pcie: link(&device, "current"),
        errors: ERROR_COUNTERS.into_iter().filter_map(counter).reduce(u64::saturating_add),
        downs: counter("link_downed"),
    })
}

fn iommu(pci_address: &str) -> Option<Iommu> {
    let group = device(pci_address)?.join("iommu_group");
    if !group.exists() {
        return Some(Iommu::Off);
    }
    match &*read(&group, "type")? {
        "identity" => Some(Iommu::Passthrough),
        kind => kind.starts_with("DMA").then_some(Iommu::Translated),
    }
}

fn gpudirect() -> Option<GpuDirect> {
    if PEERMEM.iter().any(|file| path(file).exists()) {
        return Some(GpuDirect::Peermem);
    }
    let is_open = read(&path("proc/driver/nvidia"), "version")?.contains("Open Kernel Module");
    let release = read(&path("proc/sys/kernel"), "osrelease")?;
    let release = Vec::from_iter(release.split(['.', '-']).take(2).flat_map(str::parse::<u32>));
    Some(if is_open && release[..] >= DMA_BUF_KERNEL[..] {
        GpuDirect::DmaBuf
    } else {
        GpuDirect::Unavailable
    })
}
