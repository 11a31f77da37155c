//! What Linux says of the machine's cards. None of it needs root, but the kernel's log may.

mod ports;

use std::{
    collections::BTreeSet,
    env,
    fs::{self, File},
    io::{BufRead, BufReader, ErrorKind},
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
};

use gpu_health::{Facts, facts::Link};

pub use self::ports::node_facts;

/// Tests set this to a folder that stands for the machine.
const ROOT_VARIABLE: &str = "WORKER_CUDA_ROOT";
const DEVICES: &str = "sys/bus/pci/devices";
/// In GT/s, from Gen1 on.
const SPEEDS: [f64; 7] = [2.5, 5.0, 8.0, 16.0, 32.0, 64.0, 128.0];
/// As many as fit a fact.
pub const MAX_XIDS: usize = 40;

fn path(path: &str) -> PathBuf {
    PathBuf::from(env::var_os(ROOT_VARIABLE).unwrap_or("/".into())).join(path)
}

fn read(folder: &Path, name: &str) -> Option<String> {
    fs::read_to_string(folder.join(name)).ok().map(|text| text.trim().into())
}

fn device(pci_address: &str) -> Option<PathBuf> {
    path(DEVICES).join(pci_address.to_lowercase()).canonicalize().ok()
}

/// The best link of the port that the card is plugged into. A virtual machine's ports are made up.
pub fn slot(pci_address: &str) -> Option<Link> {
    link(device(pci_address)?.parent()?, "max")
}

/// A PCI device's `current` or `max` link.
fn link(device: &Path, which: &str) -> Option<Link> {
    let speed: f64 =
        read(device, &format!("{which}_link_speed"))?.split(' ').next()?.parse().ok()?;
    let generation = SPEEDS.iter().position(|&known| known == speed)? as u32 + 1;
    let width = read(device, &format!("{which}_link_width"))?
        .parse()
        .ok()
        .filter(|width| (1..=32).contains(width))?;
    Some(Link { generation, width })
}

pub fn iommu_translates(pci_address: &str) -> Option<bool> {
    let group = device(pci_address)?.join("iommu_group");
    if group.exists() {
        read(&group, "type").map(|kind| kind.starts_with("DMA"))
    } else {
        Some(false)
    }
}

/// Whether the `listed` cards may be only those that a container or a job was given.
pub fn is_partial_view(listed: usize, was_refused_any: bool) -> bool {
    let chosen = |variable| env::var(variable).ok().filter(|list| list != "all");
    let is_confined = was_refused_any
        || chosen("CUDA_VISIBLE_DEVICES").is_some_and(|list| list.split(',').count() == listed)
        || chosen("NVIDIA_VISIBLE_DEVICES").is_some()
        || [".dockerenv", "run/.containerenv"].iter().any(|marker| path(marker).exists());
    let is_card = |device: &PathBuf| {
        read(device, "vendor").is_some_and(|vendor| vendor == "0x10de")
            && read(device, "class").is_some_and(|class| class.starts_with("0x03"))
    };
    let devices = fs::read_dir(path(DEVICES)).into_iter().flatten().flatten();
    is_confined && devices.map(|entry| entry.path()).filter(is_card).count() != listed
}

/// One card's Xids in the kernel's log, since the driver was last loaded.
pub struct KernelLog {
    records: BufReader<File>,
    /// How the driver begins a line about that card.
    prefix: String,
    all: BTreeSet<u32>,
    fatal: BTreeSet<u32>,
}

impl KernelLog {
    pub fn open(pci_address: &str) -> Option<Self> {
        let file =
            File::options().read(true).custom_flags(nix::libc::O_NONBLOCK).open(path("dev/kmsg"));
        let prefix = format!("NVRM: Xid (PCI:{}", pci_address.rsplit_once('.')?.0.to_lowercase());
        Some(Self { records: BufReader::new(file.ok()?), prefix, all: [].into(), fatal: [].into() })
    }

    /// Takes in the records that are new. Those that were there at the first call are the earlier ones.
    pub fn read(&mut self, facts: &mut Facts) {
        loop {
            let mut record = String::new();
            match self.records.read_line(&mut record) {
                Ok(1..) => self.note(&record),
                // The first means that some were overwritten before they were read.
                Err(error)
                    if matches!(error.kind(), ErrorKind::BrokenPipe | ErrorKind::InvalidData) => {}
                _ => break,
            }
        }
        let listed = |codes: &BTreeSet<u32>| codes.iter().copied().take(MAX_XIDS).collect();
        facts.earlier_xids.get_or_insert_with(|| listed(&self.all));
        facts.fatal_xids = Some(listed(&self.fatal));
    }

    /// Such as `4,902,17,-;NVRM: Xid (PCI:0000:5f:00): 145, RLW_REMAP Nonfatal XC0 i0 Link 00`.
    fn note(&mut self, record: &str) {
        let Some((_, message)) = record.split_once(';') else { return };
        if message.starts_with("NVRM: loading NVIDIA") {
            (self.all, self.fatal) = Default::default();
        }
        let Some((_, rest)) =
            message.strip_prefix(&self.prefix).and_then(|it| it.split_once("): "))
        else {
            return;
        };
        let Some(code) = rest.split(',').next().and_then(|code| code.trim().parse().ok()) else {
            return;
        };
        self.all.insert(code);
        if (144..=150).contains(&code) && rest.split_whitespace().any(|word| word == "Fatal") {
            self.fatal.insert(code);
        }
    }
}
