//! Facts and clocks.

use clockwork_proto::Status;

use crate::harness::{Worker, command, infer, load, register};

fn clock_mhz(worker: &mut Worker, gpu: u32) -> (u32, u32) {
    worker.register("resnet18", 0);
    worker.succeeds(load(gpu, 0));
    let result = worker.run(gpu, 0, &[]);
    (result.gpu_clock_before, result.gpu_clock)
}

#[test]
fn each_card_reports_its_own_identity_and_health() {
    let mut worker = Worker::start(2, command(&["--max-batch", "1"]));
    worker.plant(1, "clock", "900");
    worker.plant(1, "power", "unsupported");
    worker.plant(1, "throttle", "68");
    worker.plant(1, "ecc-uncorrected", "3");
    // The second rise is read in a later round than everything above.
    for count in ["1", "2"] {
        worker.plant(1, "ecc-corrected", count);
        worker.await_fact(1, "ecc_corrected", count);
    }

    let (sound, sick) = (worker.facts(0), worker.facts(1));
    for (key, of_sound, of_sick) in [
        ("name", "CPU stand-in", "CPU stand-in"),
        ("serial", "STAND-IN-0", "STAND-IN-1"),
        ("pci_address", "0000:01:00.0", "0000:02:00.0"),
        ("pcie_link", "Gen4 x16", "Gen4 x16"),
        ("temperature_c", "40", "40"),
        ("throttle_reasons", "none", "sw_power_cap,hw_thermal_slowdown"),
        ("ecc_uncorrected", "0", "3"),
    ] {
        assert_eq!((&*sound[key], &*sick[key]), (of_sound, of_sick));
    }
    assert_eq!(sick["uuid"], "GPU-abababab-abab-abab-abab-ababababab01");
    assert_eq!((&*sound["power_w"], sick.get("power_w")), ("70.5", None));
    assert_eq!(clock_mhz(&mut worker, 1), (900, 900));
}

#[test]
fn without_nvml_there_is_an_identity_and_a_nominal_clock() {
    let mut command = command(&["--max-batch", "1"]);
    command.env("STAND_IN_NO_NVML", "1");
    let mut worker = Worker::start(1, command);
    let from_cuda = ["compute_capability", "host", "name", "pci_address", "sm_count", "uuid"];
    assert!(worker.facts(0).keys().eq(from_cuda));
    assert_eq!(clock_mhz(&mut worker, 0), (1000, 1000));
}

#[test]
fn a_passive_worker_gives_every_fact_and_does_no_work() {
    let faults = [
        ("remap-pending", "1", "remap_pending", "0", "1"),
        ("remap-failed", "1", "remap_failed", "0", "1"),
        ("sram-threshold", "1", "sram_threshold_exceeded", "0", "1"),
        ("recovery-action", "4", "recovery_action", "none", "drain-and-reset"),
        ("link-generation-max", "5", "pcie_link_max", "Gen4 x16", "Gen5 x16"),
        ("replays", "9", "pcie_replays", "0", "9"),
        ("nvlinks-up", "3", "nvlinks_up", "4", "3"),
        ("power-limit", "300000", "power_limit_w", "700", "300"),
        ("memory-temperature", "90", "memory_temperature_c", "50", "90"),
        ("ecc-mode", "0", "ecc_mode", "on", "off"),
        ("clock", "900", "clock_mhz", "1500", "900"),
        ("utilization", "80", "utilization_pct", "0", "80"),
        ("processes", "2", "other_processes", "0", "2"),
    ];
    let mut planted = faults.map(|(fault, contents, ..)| (1, fault, contents)).to_vec();
    planted.extend([(1, "no-events", ""), (2, "off-the-bus", "")]);
    let mut worker = Worker::start_with(3, command(&["--passive"]), &planted);
    worker.await_fact(0, "pcie_replays", "0");
    worker.await_fact(1, "pcie_replays", "9");

    let (sound, sick) = (worker.facts(0), worker.facts(1));
    for (_, _, key, of_sound, of_sick) in faults {
        assert_eq!((&*sound[key], &*sick[key]), (of_sound, of_sick), "{key}");
    }
    for (key, value) in [
        ("uuid", "GPU-abababab-abab-abab-abab-ababababab01"),
        ("pci_address", "0000:02:00.0"),
        ("driver", "530.30.02"),
        ("vbios", "96.00.00.00.01"),
        ("compute_capability", "9.0"),
        ("clock_max_mhz", "1980"),
        ("memory_clock_mhz", "1000"),
        ("memory_bus_bits", "64"),
        ("memory_mib", "4096"),
        ("nvlinks", "4"),
        ("power_limit_default_w", "700"),
    ] {
        assert_eq!(sick[key], value);
    }
    assert_eq!((&*sound["xids"], sick.get("xids")), ("none", None));
    assert!(worker.facts(2).contains_key("lost"));

    assert_eq!(worker.register("burn/bf16", 0).batch_size_exec_times_nanos, [0]);
    assert_eq!(worker.gpus()[0].weights_cache_total_pages, 0);
    assert_eq!(worker.fails(load(0, 0)).status, Status::CACHE_FULL);
    assert_eq!(worker.fails(infer(0, 0, &[])).status, Status::WEIGHTS_MISSING);
    assert_eq!(worker.fails(register("resnet18", 10)).status, Status::BAD_MODEL_PATH);
    let libraries = std::fs::read_to_string(format!("/proc/{}/maps", worker.process.id())).unwrap();
    assert!(libraries.contains("libnvidia-ml.so") && !libraries.contains("libcuda.so"));
    assert!(worker.children().is_empty());
}

#[test]
fn xids_add_up_on_their_own_card_and_our_own_process_is_not_another() {
    let planted = [(0, "processes", "1"), (1, "processes", "3"), (1, "xid", "79")];
    let mut worker = Worker::start_with(2, command(&["--max-batch", "1"]), &planted);
    worker.await_fact(1, "xids", "79");
    worker.plant(1, "xid", "8");
    worker.await_fact(1, "xids", "8,79");
    worker.await_fact(0, "other_processes", "0");
    worker.await_fact(1, "other_processes", "2");
    assert_eq!(worker.facts(0)["xids"], "none");
}
