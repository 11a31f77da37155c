//! Facts and clocks.

use std::{
    collections::BTreeMap,
    thread,
    time::{Duration, Instant},
};

use crate::harness::{PATIENCE, Worker, command, load};

fn facts(worker: &mut Worker, gpu: usize) -> BTreeMap<String, String> {
    worker.gpus().remove(gpu).facts.into_iter().map(|fact| (fact.key, fact.value)).collect()
}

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
        let began = Instant::now();
        while facts(&mut worker, 1).get("ecc_corrected").is_none_or(|read| read != count) {
            assert!(began.elapsed() < PATIENCE);
            thread::sleep(Duration::from_millis(20));
        }
    }

    let (sound, sick) = (facts(&mut worker, 0), facts(&mut worker, 1));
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
    assert!(facts(&mut worker, 0).keys().eq(["host", "name", "pci_address", "uuid"]));
    assert_eq!(clock_mhz(&mut worker, 0), (1000, 1000));
}
