//! A seed picks the fleet, the settings and the faults. The faults stop, and then all must be well.
//!
//! `SEEDS=0..100000 cargo test --release -p system-tests seeded` runs more, and names each that fails.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus};
use stress_controller::{
    ActionKind, Controller, Outcome, Status, Time, policies::Stress, report::ActionRecord,
};
use worker_sim::{Fault, Simulator};

use crate::support::*;

const USUAL_SEEDS: std::ops::Range<u64> = 0..30;
/// Faults end by 2.5 s. A timeout, a silent probe, a reconnect and a backoff can each take 1 s more.
const HEALED: Duration = Duration::from_secs(7);
const END: Duration = Duration::from_secs(13);
const FAULTS: [&str; 16] = [
    "errors:rate=0.3",
    "errors:rate=1,status=53",
    "errors:rate=0.2,status=82",
    "errors:rate=0.5,status=63,action=infer",
    "hang",
    "drop:rate=0.2",
    "delay:rate=0.2,time=1200ms",
    "garbage",
    "duplicate:rate=0.1",
    "unknown-id",
    "wrong-type:rate=0.1",
    "wrong-size",
    "slow:by=300%",
    "disconnect",
    "freeze",
    "stop-reading",
];

struct Plan {
    copies: u32,
    max_loads: u32,
    max_infers: u32,
    gpus: usize,
    has_faults: bool,
}

fn run(seed: u64) -> (Plan, Vec<ActionRecord>) {
    let mut random = Xoshiro256PlusPlus::seed_from_u64(seed);
    let mut pick = |least: u32, most: u32| random.random_range(least..=most);
    let mut plan = Plan {
        copies: pick(1, 6),
        max_loads: pick(1, 3),
        max_infers: pick(1, 4),
        gpus: 0,
        has_faults: false,
    };
    let mut workers = Vec::new();
    for _ in 0..pick(1, 2) {
        let gpus = pick(1, 2);
        // 20 pages a copy, and slow enough that a run is a few thousand actions.
        let mut worker = Simulator::builder()
            .gpus(gpus)
            .cache_pages(pick(20, 140))
            .seed(seed)
            .fault(Fault::jitter(0.2))
            .fault(Fault::shuffle_equals());
        for _ in 0..pick(0, 3) {
            let fault = FAULTS[pick(0, FAULTS.len() as u32 - 1) as usize];
            let spec = format!(
                "{fault}{}from={}ms,for={}ms",
                if fault.contains(':') { ',' } else { ':' },
                pick(1, 1000),
                pick(1, 1500)
            );
            (worker, plan.has_faults) = (worker.fault(spec.parse().unwrap()), true);
        }
        plan.gpus += gpus as usize;
        workers.push(worker);
    }
    let policy = Stress::builder()
        .max_loads(plan.max_loads)
        .max_infers(plan.max_infers)
        .max_resident(pick(0, 6))
        .batch(pick(2, 16));
    let (tape, warmup) = (Tape::default(), Duration::from_millis(pick(0, 1000).into()));
    let builder = Controller::builder()
        .model("resnext101_64x4d", plan.copies)
        .warmup(warmup)
        .duration(END - warmup);
    let builder = builder
        .timeout(Duration::from_millis(pick(600, 1000).into()))
        .seed(seed)
        .observer(tape.clone());
    let (summary, _) = simulate(builder, workers, policy.build().unwrap());
    let records = tape.records();
    assert_eq!(summary.actions.sent, records.len() as u64, "every action completes");
    assert!(plan.has_faults || summary.actions.sent == summary.actions.succeeded, "{summary}");
    (plan, records)
}

/// The most of these that were outstanding at once.
fn most_outstanding<'a>(records: impl Iterator<Item = &'a &'a ActionRecord>) -> u32 {
    let mut changes: Vec<_> =
        records.flat_map(|record| [(record.submitted, 1), (record.completed, -1)]).collect();
    changes.sort_unstable();
    let totals = changes.iter().scan(0, |total, (_, change)| {
        *total += change;
        Some(*total)
    });
    totals.max().unwrap_or(0) as u32
}

fn check(plan: &Plan, records: &[ActionRecord]) {
    assert_eq!(
        records.iter().map(|record| record.id).collect::<BTreeSet<_>>().len(),
        records.len(),
        "an action completed twice"
    );
    let mut by_gpu = BTreeMap::<_, Vec<_>>::new();
    records
        .iter()
        .filter(|record| record.gpu.is_some())
        .for_each(|record| by_gpu.entry((record.worker, record.gpu)).or_default().push(record));
    assert_eq!(by_gpu.len(), plan.gpus);

    for records in by_gpu.values() {
        let of_kind = |kind| records.iter().filter(move |record| record.kind == kind);
        assert!(
            most_outstanding(of_kind(ActionKind::LoadWeights)) <= plan.max_loads,
            "too many loads"
        );
        assert!(most_outstanding(of_kind(ActionKind::Infer)) <= plan.max_infers, "too many Infers");
        let mut uses: Vec<_> =
            records.iter().filter(|record| record.kind != ActionKind::LoadWeights).collect();
        uses.sort_by_key(|record| (record.model, record.submitted));
        for uses in uses.chunk_by(|a, b| a.model == b.model) {
            // Until when an Infer is outstanding, and until when an evict is.
            let mut busy_until = [Time::ZERO; 2];
            for record in uses {
                let own = usize::from(record.kind == ActionKind::EvictWeights);
                assert!(
                    record.submitted >= busy_until[1 - own],
                    "an evict overlapped an Infer: {record:?}"
                );
                busy_until[own] = busy_until[own].max(record.completed);
            }
        }

        let healed: Vec<_> =
            records.iter().filter(|record| record.submitted >= Time::ZERO + HEALED).collect();
        let failure = healed.iter().find(|record| record.outcome != Outcome::Succeeded);
        assert!(failure.is_none(), "an action failed after the faults: {failure:?}");
        assert!(
            healed.iter().any(|record| record.kind == ActionKind::Infer),
            "Infers did not resume"
        );
        for model in 0..plan.copies as usize {
            let moves = healed.iter().filter(|record| {
                record.kind != ActionKind::Infer && record.model.unwrap().index() == model
            });
            let kinds: Vec<_> = moves.map(|record| record.kind).collect();
            assert!(kinds.len() >= 2, "model {model} was lost from the queues");
            assert!(
                kinds.windows(2).all(|pair| pair[0] != pair[1]),
                "model {model} was doubled in the queues"
            );
        }
    }
}

#[test]
fn every_seed_keeps_the_invariants() {
    let seeds = std::env::var("SEEDS").map_or(USUAL_SEEDS, |range| {
        let (first, end) = range.split_once("..").expect("SEEDS is FIRST..END");
        first.parse().unwrap()..end.parse().unwrap()
    });
    let passes = |seed| {
        let outcome = std::panic::catch_unwind(|| {
            let (plan, records) = run(seed);
            check(&plan, &records);
        });
        outcome.is_ok()
    };
    let failed: Vec<_> = seeds.filter(|&seed| !passes(seed)).collect();
    assert!(failed.is_empty(), "these seeds failed: {failed:?}");
}

/// The traces that a controller with each bug would leave.
#[test]
fn the_checks_catch_planted_bugs() {
    fn last(records: &[ActionRecord], kind: ActionKind) -> ActionRecord {
        records.iter().rfind(|record| record.kind == kind).unwrap().clone()
    }
    fn again(mut record: ActionRecord) -> ActionRecord {
        record.id = u32::MAX;
        record
    }
    type Bug = fn(&mut Vec<ActionRecord>);
    let bugs: [(&str, Bug); 5] = [
        ("completed twice", |records| records.push(last(records, ActionKind::Infer))),
        ("too many Infers", |records| records.push(again(last(records, ActionKind::Infer)))),
        ("doubled", |records| records.push(again(last(records, ActionKind::EvictWeights)))),
        ("lost from", |records| {
            records.retain(|record| {
                record.kind == ActionKind::Infer || record.submitted < Time::ZERO + HEALED
            })
        }),
        ("failed after", |records| {
            records.last_mut().unwrap().outcome = Outcome::Failed(Status::WEIGHTS_MISSING)
        }),
    ];
    let (plan, sound) = run(0);
    for (expected, bug) in bugs {
        let mut records = sound.clone();
        records.retain(|record| record.gpu.is_some());
        bug(&mut records);
        let panic = std::panic::catch_unwind(|| check(&plan, &records)).unwrap_err();
        let message = panic
            .downcast_ref::<String>()
            .map(String::as_str)
            .or(panic.downcast_ref::<&str>().copied())
            .unwrap();
        assert!(message.contains(expected), "{expected}: {message}");
    }
}
