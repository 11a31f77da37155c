//! A table of machines, sound and sick, each with what a check must say of it.

use gpu_health::{
    Evidence, Facts, Fleet, Host, Judgement, Level, Stage, Standard, Test, Verdict,
    evidence::{Moment, TestEvidence, TestTimes},
    judge,
};

const CARD: &str = "driver=570; vbios=1; ecc_mode=on; ecc_uncorrected=0; remap_pending=0; \
    remap_failed=0; xids=none; recovery_action=none; throttle_reasons=none; temperature_c=40; \
    power_limit_w=300; power_limit_default_w=300; pcie_replays=0; pcie_link=Gen4 x16; \
    pcie_link_max=Gen4 x16";
const H100: &str = "name=NVIDIA H100 80GB HBM3; memory_mib=81559; nvlinks=18; nvlinks_up=18";
const A100: &str = "name=NVIDIA A100-SXM4-80GB; nvlinks=18; nvlinks_up=12";
const NVL: &str = "name=NVIDIA H100 NVL; nvlinks=18; nvlinks_up=12";
const L40S: &str = "name=NVIDIA L40S";

/// Its cards' model, how many there are, what all of them say, and what only the first says. In
/// those, `bf16=700` is a test's rate.
type Machine = (&'static str, u32, &'static str, &'static str);

fn fleet(machines: &[Machine]) -> Fleet {
    let mut fleet = Fleet { has_worked: true, ..Default::default() };
    for (&(model, count, of_all, of_first), place) in machines.iter().zip(0..) {
        let mut host = Host { worker: format!("node{place}"), ..Default::default() };
        host.lists(&Vec::from_iter(0..count));
        for gpu in 0..count {
            let texts = [CARD, model, of_all, if gpu == 0 { of_first } else { "" }];
            let pairs =
                texts.iter().flat_map(|it| it.split("; ")).filter_map(|it| it.split_once('='));
            let (worker, machine_gpus) = (host.worker.clone(), count as usize);
            let mut card = Evidence { worker, gpu, machine_gpus, ..Default::default() };
            for (test, rate) in
                pairs.clone().filter_map(|(key, it)| Some((key.parse::<Test>().ok()?, it)))
            {
                let work = rate.parse::<f64>().unwrap() * test.unit().1 * 1e6;
                let all = TestTimes { count: 1, device_ns: 1e6 };
                card.tests.insert(
                    test,
                    TestEvidence { work: Some(work as u64), all, alone: all, ..Default::default() },
                );
                card.lanes.infer.successes += 1;
            }
            for at_ns in [0, 1_000_000_000] {
                let moment =
                    Moment { at_ns, is_measured: true, has_worked: true, ..Default::default() };
                card.read(Facts::from_iter(pairs.clone()), moment);
            }
            fleet.cards.push(card);
        }
        fleet.hosts.push(host);
    }
    fleet
}

fn check(fleet: &Fleet) -> Judgement {
    let models = Vec::from_iter(fleet.cards[0].tests.keys().map(|test| test.model().to_owned()));
    let level = Some(if models.is_empty() { Level::Passive } else { Level::Quick });
    let standard = Standard {
        level,
        models,
        slow_threshold: 0.1,
        throttle_threshold: 0.15,
        ..Default::default()
    };
    judge(fleet, &standard, Stage::End, Vec::new())
}

#[test]
fn sound_machines_pass_with_no_finding_and_no_gap() {
    let all: &[&[Machine]] = &[
        &[(H100, 8, "fabric_state=completed", "")],
        &[(H100, 8, "", ""), (H100, 4, "", "")],
        &[(L40S, 1, "pcie_link=Gen4 x8", "")],
        &[(L40S, 4, "pcie_link=Gen4 x8; pcie_slot=Gen4 x8", "")],
        &[(L40S, 3, "", "")],
        &[(NVL, 2, "", "")],
        &[(NVL, 2, "nvlinks_up=0", "")],
        &[(NVL, 3, "", "nvlinks_up=0")],
        &[(A100, 8, "", "")],
        // Virtual machines, and a container.
        &[(H100, 1, "nvlinks_up=0; fabric_state=not-started", "")],
        &[(H100, 2, "nvlinks_up=0", "")],
        &[(H100, 3, "partial_view=1", ""), (H100, 8, "", "")],
        &[(H100, 8, "", "xids=145")],
        &[(H100, 8, "", "earlier_xids=13,31")],
        &[(H100, 8, "", "temperature_c=86; ecc_corrected=40")],
        &[(H100, 4, "nvlink=130; peer_link=nvlink", "")],
        &[(H100, 8, "pcie=14", ""), (H100, 8, "pcie=14", "")],
        &[(
            H100,
            1,
            "mig_mode=on; partial_view=1; memory_mib=9000; name=H100 MIG 1g.10gb; pcie=50",
            "",
        )],
    ];
    for machines in all {
        let Judgement { verdict, findings, cards, .. } = check(&fleet(machines));
        assert!(verdict == Verdict::Pass && findings.is_empty(), "{machines:?}: {findings:?}");
        assert!(cards.iter().all(|it| it.not_tested.is_empty()), "{machines:?}: {cards:?}");
    }
}

#[test]
fn sick_machines_fail_with_the_cause_and_the_action() {
    let all: &[(&[Machine], usize, &str)] = &[
        (&[(H100, 8, "nvlinks_up=0", "")], 8, "link-degraded inspect: only 0 of its 18"),
        (&[(H100, 4, "", "nvlinks_up=17")], 1, "link-degraded inspect: only 17 of its 18"),
        (&[(NVL, 2, "nvlinks_up=8", "")], 2, "link-degraded inspect: only 8 of its 12"),
        (
            &[(H100, 8, "fabric_state=in-progress", "")],
            8,
            "link-degraded fix-software: its NVLink fabric",
        ),
        (
            &[(H100, 7, "", "")],
            1,
            "missing-gpu reboot: the worker lists 7 GPUs, and its board has 8",
        ),
        (&[(L40S, 7, "", ""), (L40S, 8, "", "")], 1, "missing-gpu reboot: the worker lists 7"),
        (&[(H100, 1, "memory_mib=40779", "")], 1, "below-spec replace: it has 40,779 MiB"),
        (
            &[(L40S, 4, "", "pcie_link=Gen4 x8; pcie_link_max=Gen4 x8")],
            1,
            "link-degraded inspect: its PCIe link is Gen4 x8, against",
        ),
        (
            &[(L40S, 1, "pcie_link=Gen4 x8; pcie_slot=Gen5 x16", "")],
            1,
            "link-degraded inspect: its PCIe link has 8 of its 16",
        ),
        (
            &[(H100, 1, "pcie_link=Gen4 x8", "")],
            1,
            "link-degraded inspect: its PCIe link has 8 of its 16",
        ),
        (
            &[(H100, 1, "temperature_c=104", "")],
            1,
            "overheating inspect: it reached 104 °C, over its limit of 87",
        ),
        (
            &[(L40S, 1, "temperature_c=84; temperature_limit_c=80", "")],
            1,
            "overheating inspect: it reached 84",
        ),
        (
            &[(H100, 1, "memory_temperature_c=115", "")],
            1,
            "overheating inspect: its memory reached 115",
        ),
        (&[(H100, 1, "ecc_corrected=20000000", "")], 1, "ecc reset-gpu: it corrected 20,000,000"),
        (&[(L40S, 1, "retired_pages=63", "")], 1, "ecc replace: it has retired 63"),
        (&[(L40S, 1, "retirement_pending=1", "")], 1, "ecc reset-gpu: a bad page"),
        (&[(H100, 1, "recovery_action=bus-reset", "")], 1, "xid reset-gpu"),
        (&[(H100, 1, "recovery_action=8", "")], 1, "xid retest"),
        (&[(H100, 1, "earlier_xids=79", "")], 1, "xid reboot"),
        (&[(H100, 1, "xids=149; fatal_xids=149", "")], 1, "xid reset-gpu"),
        (
            &[(H100, 8, "nvlink=130; peer_link=nvlink", "")],
            8,
            "below-spec retest: nvlink reached 130",
        ),
        (
            &[(H100, 8, "pcie=50", "pcie=14")],
            1,
            "below-spec inspect: pcie reached 14.0 GB/s, against 50",
        ),
        (&[(H100, 1, "mig_mode=on; pcie=50", "")], 1, "incomplete retest"),
        (&[(H100, 1, "ecc_uncorrected=?", "")], 1, "incomplete retest: ecc"),
        (&[(H100, 1, "xids=", "")], 1, "incomplete retest: xid"),
        (&[(H100, 1, "throttle_reasons=", "")], 1, "incomplete retest: throttled"),
    ];
    for (machines, count, says) in all {
        let Judgement { verdict, findings, .. } = check(&fleet(machines));
        let said = Vec::from_iter(
            findings.iter().map(|it| format!("{} {}: {}", it.kind, it.action.unwrap(), it.message)),
        );
        assert!(verdict == Verdict::Fail && said.len() == *count, "{machines:?}: {said:?}");
        assert!(said.iter().all(|it| it.starts_with(says)), "{machines:?}: {said:?}");
    }
}

#[test]
fn a_baseline_tells_what_one_machine_cannot() {
    for (good, doubtful) in [
        ((L40S, 1, "", ""), (L40S, 1, "pcie_link=Gen4 x8", "")),
        ((NVL, 2, "", ""), (NVL, 2, "nvlinks_up=0", "")),
        ((L40S, 8, "", ""), (L40S, 7, "", "")),
        ((H100, 1, "pcie=50", ""), (H100, 1, "pcie=14", "")),
        ((H100, 1, "bf16=790", ""), (H100, 1, "bf16=600", "")),
    ] {
        let mut fleet_of_one = fleet(&[doubtful]);
        assert_eq!(check(&fleet_of_one).verdict, Verdict::Pass, "{doubtful:?}");
        fleet_of_one.baseline = fleet(&[good]).cards;
        assert_eq!(check(&fleet_of_one).verdict, Verdict::Fail, "{doubtful:?}");
    }
}

#[test]
fn a_floor_suits_the_card_and_the_way_it_was_tested() {
    for (machine, floor) in [
        ((H100, 1, "bf16=1", ""), Some(494.0)),
        ((H100, 1, "bf16=1; tensor_path=mma; compute_capability=9.0", ""), Some(296.4)),
        ((H100, 1, "bf16=1; mig_mode=on", ""), None),
        ((H100, 2, "nvlink=1; peer_link=pcie", ""), None),
        ((H100, 1, "pcie=1; pcie_link_max=Gen3 x8", ""), None),
        (("name=New", 1, "bf16=1", ""), None),
        (("name=New", 1, "memory=1; memory_clock_mhz=1000; memory_bus_bits=4000", ""), Some(400.0)),
        (("name=New", 1, "fp32=1; sm_count=100; clock_max_mhz=1000", ""), Some(5.12)),
    ] {
        let (fleet, standard) = (fleet(&[machine]), Standard::default());
        let rates = gpu_health::rates(&gpu_health::Case::new(&fleet, &standard, Stage::End));
        assert_eq!(rates[0].values().next().unwrap().floor, floor, "{machine:?}");
    }
}
