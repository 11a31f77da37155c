use gpu_health::WorkerKind;
use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus};

use super::{drift::Points, interference::Latency, times::MS};
use crate::settings::Thresholds;

/// Twelve stays on a busy host: each has its own level, and a fifth of the Infers are held up.
fn noisy(seed: u64, ms: impl Fn(u32, bool) -> f64) -> (Points, Latency) {
    let (mut random, mut latency) = (Xoshiro256PlusPlus::seed_from_u64(seed), Latency::default());
    let mut by_stay = Points::default();
    for stay in 0..12 {
        let level = random.random_range(1.0..1.6);
        for index in 0..100 {
            let held_up = random.random_range(-40.0..10.0f64).max(0.0);
            let ns = ((ms(stay, index < 30) * level + held_up) * MS) as u64;
            latency.infer(ns, index < 30);
            by_stay.e2e.add(ns);
        }
        by_stay.end_point();
    }
    (by_stay, latency)
}

#[test]
fn noise_and_a_single_step_are_neither_drift_nor_interference() {
    for seed in 0..500 {
        for (by_stay, latency) in
            [noisy(seed, |_, _| 1.0), noisy(seed, |stay, _| (1 + 9 * (stay / 6)).into())]
        {
            assert!(by_stay.drift(0.05, WorkerKind::InferenceServer).is_none(), "{seed}");
            assert!(latency.interference(0.1).is_none(), "{seed}");
        }
    }
}

/// Five turns alone and five beside a load, each given as end-to-end and device milliseconds.
fn with_device_time(alone: (f64, f64), beside: (f64, f64)) -> Latency {
    let mut latency = Latency::default();
    for (is_beside, (e2e_ms, device_ms)) in [(false, alone), (true, beside)].repeat(5) {
        (0..10).for_each(|_| latency.infer((e2e_ms * MS) as u64, is_beside));
        latency.device_mean(device_ms * MS);
    }
    latency
}

#[test]
fn device_time_tells_a_model_that_runs_slower_from_one_that_only_waits() {
    for (device_ms, is_slower) in [(3.0, false), (9.0, true)] {
        let latency = with_device_time((4.0, 3.0), (90.0, device_ms));
        assert_eq!(latency.device_interference(0.1).is_some(), is_slower);
        assert!(latency.note_of_waits("m", &Thresholds::default()).is_some());
    }
}

#[test]
fn a_tiny_model_must_slow_by_a_whole_request() {
    // The first is what a sound model on Triton's Python backend gets on two cores.
    for (beside, is_slower) in [((1.25, 0.5), false), ((1.4, 0.9), true)] {
        let latency = with_device_time((0.6, 0.16), beside);
        assert_eq!(latency.device_interference(0.1).is_some(), is_slower);
    }
}

#[test]
fn a_rise_with_each_stay_is_drift_and_a_slowdown_beside_loads_is_interference() {
    let (by_stay, slowing) = noisy(1, |stay, _| f64::from(1 + stay).powi(2));
    assert!(
        by_stay.drift(0.05, WorkerKind::InferenceServer).is_some()
            && slowing.interference(0.1).is_none()
    );
    let (_, disturbed) = noisy(1, |_, beside_load| if beside_load { 20.0 } else { 1.0 });
    assert_eq!(disturbed.interference(0.1).unwrap().1, "median");

    let (_, mut stalled) = noisy(1, |_, _| 1.0);
    (0..3).for_each(|_| stalled.infer(900_000_000, true));
    assert_eq!(stalled.interference(0.1).unwrap().1, "third worst");
}

#[test]
fn one_stay_that_the_host_held_up_hides_no_drift() {
    for (held_up, by_ms) in (0..7).flat_map(|stay| [(stay, 3.5), (stay, 12.0)]) {
        let mut by_stay = Points::default();
        for stay in 0..7 {
            let ms = f64::from(10 + 4 * stay) + if stay == held_up { by_ms } else { 0.0 };
            (0..4).for_each(|_| by_stay.e2e.add((ms * MS) as u64));
            by_stay.end_point();
        }
        assert!(by_stay.drift(0.05, WorkerKind::InferenceServer).is_some(), "{held_up}, {by_ms}");
    }
}
