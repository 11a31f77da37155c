//! What is read of the machine, and which cards are left alone.

use std::{fs, io::Write, os::unix::fs::symlink, path::Path, process::Command};

use tempfile::TempDir;

use crate::harness::{Worker, command, infer, load};

/// A machine whose cards each hang on a Gen5 x16 port, behind an IOMMU of that type.
fn machine(cards: u32, iommu: &str) -> TempDir {
    let root = TempDir::new().unwrap();
    let write = |path: &Path, text: &str| {
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, format!("{text}\n")).unwrap();
    };
    let devices = root.path().join("sys/bus/pci/devices");
    fs::create_dir_all(&devices).unwrap();
    for bus in 1..=cards {
        let (port, address) =
            (root.path().join(format!("sys/devices/port{bus}")), format!("0000:{bus:02x}:00.0"));
        write(&port.join("max_link_speed"), "32.0 GT/s PCIe");
        write(&port.join("max_link_width"), "16");
        for (name, text) in
            [("vendor", "0x10de"), ("class", "0x030200"), ("iommu_group/type", iommu)]
        {
            write(&port.join(&address).join(name), text);
        }
        symlink(port.join(&address), devices.join(address)).unwrap();
    }
    write(&root.path().join("dev/kmsg"), "6,1,0,-;Linux version 6.8");
    root
}

fn on(machine: &TempDir, flags: &[&str]) -> Command {
    let mut command = command(flags);
    command.env("WORKER_CUDA_ROOT", machine.path());
    command
}

#[test]
fn a_slot_counts_only_on_bare_metal() {
    let root = machine(2, "identity");
    let mut worker =
        Worker::start_with(2, on(&root, &["--passive"]), &[(1, "virtualization", "1")]);
    let (bare, passed_through) = (worker.facts(0), worker.facts(1));
    assert_eq!((&*bare["pcie_slot"], &*bare["iommu_translates"]), ("Gen5 x16", "0"));
    assert_eq!(passed_through.get("pcie_slot"), None);
}

#[test]
fn a_view_is_partial_only_if_cards_were_chosen_and_the_bus_has_others() {
    for (on_bus, variable, list, is_partial) in [
        (4, "CUDA_VISIBLE_DEVICES", "0,1,2", true),
        (4, "CUDA_VISIBLE_DEVICES", "0,1,2,3", false),
        (4, "NVIDIA_VISIBLE_DEVICES", "void", true),
        (4, "NVIDIA_VISIBLE_DEVICES", "all", false),
        (3, "NVIDIA_VISIBLE_DEVICES", "0,1,2", false),
    ] {
        let root = machine(on_bus, "identity");
        let mut command = on(&root, &["--passive"]);
        command.env(variable, list);
        assert_eq!(
            Worker::start(3, command).facts(0).contains_key("partial_view"),
            is_partial,
            "{list}"
        );
    }
}

#[test]
fn xids_go_to_the_card_that_the_log_or_the_event_names() {
    let root = machine(2, "identity");
    let mut log = fs::File::options().append(true).open(root.path().join("dev/kmsg")).unwrap();
    let mut say = |message: &str| writeln!(log, "4,2,9,-;NVRM: {message}").unwrap();
    say("Xid (PCI:0000:01:00): 79, pid=1, name=a, GPU has fallen off the bus.");
    say("loading NVIDIA UNIX Open Kernel Module for x86_64  570.1");
    say("Xid (PCI:0000:02:00): 48, pid=7, name=python, An uncorrectable double bit error");
    say("Xid (PCI:0000:02:00): 145, RLW_REMAP Nonfatal XC0 i0 Link 00");
    let planted = [(0, "xid-names", "1"), (0, "xid", "13")];
    let mut worker = Worker::start_with(2, on(&root, &["--passive"]), &planted);
    say("Xid (PCI:0000:02:00): 149, NETIR_LINK_EVT Fatal XC0 i0 Link 03");
    worker.await_fact(1, "fatal_xids", "149");
    worker.await_fact(1, "xids", "13");
    let xids = |facts: std::collections::BTreeMap<_, String>| {
        ["xids", "earlier_xids", "fatal_xids"].map(|key| facts[&key.to_owned()].clone())
    };
    assert_eq!(xids(worker.facts(0)), ["none"; 3]);
    assert_eq!(xids(worker.facts(1)), ["13", "48,145", "149"]);
}

#[test]
fn the_newer_readings_have_their_units_on_old_drivers_and_new() {
    let readings = [
        ("sw-thermal-ns", "2000000", "thermal_slowdown_us", "5000"),
        ("hw-thermal-ns", "3000000", "thermal_slowdown_us", "5000"),
        ("power-brake-ns", "7000", "power_brake_us", "7"),
        ("temperature-margin", "47", "temperature_limit_c", "87"),
        ("retired-single", "60", "retired_pages", "63"),
        ("retired-double", "3", "retired_pages", "63"),
        ("retirement-pending", "1", "retirement_pending", "1"),
        ("nvlinks", "36", "nvlinks_up", "36"),
        ("nvlink-replays", "2", "nvlink_errors", "72"),
        ("fabric-state", "3", "fabric_state", "failed"),
        ("fabric-status", "10", "fabric_state", "failed"),
        ("recovery-action", "11", "recovery_action", "11"),
        ("processes", "1", "programs", "1073741824 python"),
    ];
    for driver in ["570.86.15", "580.95.05"] {
        let mut planted = readings.map(|(file, contents, ..)| (0, file, contents)).to_vec();
        planted.push((0, "driver", driver));
        let facts = Worker::start_with(1, command(&["--passive"]), &planted).facts(0);
        for (_, _, key, value) in readings {
            assert_eq!(facts[key], value, "{key}");
        }
    }
}

#[test]
fn pcie_peers_are_not_copied_under_a_translating_iommu() {
    let root = machine(2, "DMA-FQ");
    let flags = ["--max-batch", "1", "--cache-pages", "1"];
    let mut worker = Worker::start_with(2, on(&root, &flags), &[(1, "nvlinks-up", "0")]);
    worker.register("burn/nvlink", 0);
    assert!(worker.facts(1)["test_nvlink"].contains("iommu=pt"));
    assert!(worker.facts(0)["test_nvlink"].parse::<u64>().is_ok());
}

#[test]
fn cards_that_others_hold_are_left_alone_and_not_lost() {
    let planted = [(0, "processes", "1"), (1, "exclusive", ""), (2, "mig", "1"), (3, "hidden", "")];
    let mut worker =
        Worker::start_with(4, command(&["--max-batch", "1", "--leave-busy"]), &planted);
    worker.register("resnet18", 0);
    assert_eq!(worker.children().len(), 1);
    for (gpu, why) in [(0, "--include-busy"), (1, "exclusive mode"), (3, "MIG")] {
        let facts = worker.facts(gpu);
        assert!(facts["left_alone"].contains(why) && !facts.contains_key("lost"), "{facts:?}");
        assert!(worker.fails(load(gpu as u32, 0)).message.contains(why));
    }
    worker.succeeds(load(2, 0));
    worker.succeeds(infer(2, 0, &[]));

    let mut worker = Worker::start_with(1, command(&["--leave-busy"]), &planted[..1]);
    worker.register("resnet50_v2", 0);
    assert!(worker.children().is_empty());
}

#[test]
fn a_card_that_cuda_leaves_out_is_lost_and_its_neighbour_keeps_its_facts() {
    for fault in ["hidden", "off-the-bus"] {
        let planted = [(1, "hidden", ""), (1, fault, "")];
        let mut worker = Worker::start_with(2, command(&["--max-batch", "1"]), &planted);
        assert_eq!(worker.facts(0)["temperature_c"], "40");
        assert!(worker.facts(1).contains_key("lost"));
    }
}

#[test]
fn a_quarter_of_the_hosts_memory_stays_free() {
    let mut command = command(&["--max-batch", "1"]);
    command.env("STAND_IN_MEMORY_MIB", "20480").env("STAND_IN_INTEGRATED", "1");
    let mut worker = Worker::start(1, command);
    worker.register("burn/memory", 0);
    let tested: u64 = worker.facts(0)["memory_tested_mib"].parse().unwrap();
    assert!((14_000..15_360).contains(&tested), "{tested}");
}

#[test]
fn the_toolkits_stub_is_not_loaded() {
    let (stubs, mut command) = (TempDir::new().unwrap(), command(&["--max-batch", "1"]));
    let folder =
        command.get_envs().find(|(name, _)| *name == "LD_LIBRARY_PATH").unwrap().1.unwrap();
    // Any library that lacks the driver's functions will do.
    fs::copy(Path::new(folder).join("libnvidia-ml.so.1"), stubs.path().join("libcuda.so")).unwrap();
    let path = std::env::join_paths([stubs.path().as_os_str(), folder]).unwrap();
    command.env("LD_LIBRARY_PATH", path);
    assert_eq!(Worker::start(1, command).facts(0)["sm_count"], "4");
}

#[test]
fn the_first_card_reports_the_machines_ports() {
    let root = machine(2, "DMA-FQ");
    let write = |path: &str, text: &str| {
        let path = root.path().join(path.replace('~', "sys/class/infiniband"));
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, format!("{text}\n")).unwrap();
    };
    for (path, text) in [
        ("~/mlx5_0/ports/1/state", "4: ACTIVE"),
        ("~/mlx5_0/ports/1/rate", "400 Gb/sec (4X NDR)"),
        ("~/mlx5_0/ports/1/counters/symbol_error", "3"),
        ("~/mlx5_0/ports/1/counters/port_rcv_errors", "4"),
        ("~/mlx5_0/ports/1/counters/port_xmit_discards", "900"),
        ("~/mlx5_0/ports/1/counters/link_downed", "2"),
        ("~/mlx5_0/device/vendor", "0x15b3"),
        ("~/mlx5_0/device/device", "0x1021"),
        ("~/mlx5_0/device/current_link_speed", "32.0 GT/s PCIe"),
        ("~/mlx5_0/device/current_link_width", "16"),
        ("~/mlx4_0/ports/1/state", "2: INIT"),
        ("~/mlx4_0/ports/2/state", "1: DOWN"),
        ("~/mlx4_0/ports/2/rate", "2.5 Gb/sec (1X SDR)"),
        ("~/mlx4_0/ports/2/counters/link_downed", "N/A (no PMA)"),
        ("~/mlx5_9/ports/1/state", "4: ACTIVE"),
        ("~/mlx5_9/device/physfn", ""),
        ("proc/driver/nvidia/version", "NVRM version: NVIDIA UNIX Open Kernel Module for x86_64"),
        ("proc/sys/kernel/osrelease", "5.15.0-91-generic"),
    ] {
        write(path, text);
    }
    let mut worker = Worker::start(2, on(&root, &["--passive"]));
    let facts = worker.facts(0);
    for (key, value) in [
        ("rdma_ports", "3"),
        ("port_mlx5_0", "state=active,gbit_s=400,adapter=15b3:1021,pcie=Gen5 x16,errors=7,downs=2"),
        ("port_mlx4_0:1", "state=init"),
        ("port_mlx4_0:2", "state=down,gbit_s=2.5"),
        ("iommu", "translated"),
        ("gpudirect", "dma-buf"),
    ] {
        assert_eq!(facts[key], value, "{key}");
    }
    assert!(!worker.facts(1).contains_key("rdma_ports"));
    write("proc/sys/kernel/osrelease", "5.4.0");
    worker.await_fact(0, "gpudirect", "unavailable");
}
