//! The figures by which two runs are compared.

use stress_controller::report::Tokens;

use crate::{
    report::page::{rate, time},
    stored::timeline::{Period, mean, p99},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FigureKind {
    Mean,
    /// A high percentile.
    Tail,
    /// A share of rare events, which one event can double.
    Rare,
}

pub struct Figure {
    pub name: &'static str,
    pub read: fn(&Period) -> Option<f64>,
    pub show: fn(Option<f64>) -> String,
    pub kind: FigureKind,
    pub more_is_better: bool,
    /// In an open loop it follows the traffic, and says nothing of the fleet.
    pub needs_closed_loop: bool,
}

const fn lower(name: &'static str, kind: FigureKind, read: fn(&Period) -> Option<f64>) -> Figure {
    let show = if matches!(kind, FigureKind::Rare) { percent } else { time };
    Figure { name, read, show, kind, more_is_better: false, needs_closed_loop: false }
}

const fn throughput(name: &'static str, read: fn(&Period) -> Option<f64>) -> Figure {
    let kind = FigureKind::Mean;
    Figure { name, read, show: rate, kind, more_is_better: true, needs_closed_loop: true }
}

fn percent(share: Option<f64>) -> String {
    share.map_or("-".into(), |share| format!("{:.2}%", 100.0 * share))
}

/// The share of `bad` in the two together.
fn share(bad: f64, good: f64) -> Option<f64> {
    (bad + good > 0.0).then(|| bad / (bad + good))
}

fn of_answers(period: &Period, count: fn(&Tokens) -> Option<u64>) -> Option<f64> {
    let tokens = period.tokens.as_ref().filter(|tokens| tokens.answers > 0)?;
    Some(count(tokens)? as f64 / tokens.answers as f64)
}

pub const FIGURES: &[Figure] = &[
    Figure {
        needs_closed_loop: false,
        ..throughput("goodput", |of| of.requests.as_ref()?.goodput_per_second)
    },
    lower("missed or dropped", FigureKind::Rare, |of| {
        let requests = of.requests.as_ref()?;
        share(requests.missed as f64 + requests.dropped as f64, requests.met as f64)
    }),
    lower("request latency mean", FigureKind::Mean, |of| mean(&of.requests.as_ref()?.latency_ns)),
    lower("request latency p99", FigureKind::Tail, |of| p99(&of.requests.as_ref()?.latency_ns)),
    throughput("output tokens", |of| of.tokens.as_ref()?.output_per_second),
    lower("TTFT mean", FigureKind::Mean, |of| mean(&of.tokens.as_ref()?.ttft_ns)),
    lower("TTFT p99", FigureKind::Tail, |of| p99(&of.tokens.as_ref()?.ttft_ns)),
    lower("TPOT mean", FigureKind::Mean, |of| mean(&of.tokens.as_ref()?.tpot_ns)),
    lower("TPOT p99", FigureKind::Tail, |of| p99(&of.tokens.as_ref()?.tpot_ns)),
    lower("ITL p99", FigureKind::Tail, |of| p99(&of.tokens.as_ref()?.itl_ns)),
    lower("short answers", FigureKind::Rare, |of| of_answers(of, |tokens| tokens.short)),
    lower("unmeasured answers", FigureKind::Rare, |of| of_answers(of, |tokens| tokens.unmeasured)),
    throughput("Infers", |of| of.infer.per_second),
    lower("Infer device mean", FigureKind::Mean, |of| mean(&of.infer.exec_ns)),
    lower("Infer device p99", FigureKind::Tail, |of| p99(&of.infer.exec_ns)),
    lower("Infer e2e mean", FigureKind::Mean, |of| mean(&of.infer.e2e_ns)),
    lower("Infer e2e p99", FigureKind::Tail, |of| p99(&of.infer.e2e_ns)),
    throughput("loads", |of| of.load.per_second),
    lower("load device mean", FigureKind::Mean, |of| mean(&of.load.exec_ns)),
    Figure {
        needs_closed_loop: true,
        ..lower("load e2e mean", FigureKind::Mean, |of| mean(&of.load.e2e_ns))
    },
    lower("errors", FigureKind::Rare, |of| {
        let errors = of.load.errors as f64 + of.infer.errors as f64;
        share(errors, of.load.count as f64 + of.infer.count as f64)
    }),
];
