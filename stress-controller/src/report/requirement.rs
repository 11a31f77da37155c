//! Conditions on the summary's figures.

use std::{fmt, str::FromStr};

use gpu_health::{Test, facts::key};
use serde::Serialize;

use super::{Finding, GpuSummary, ModelSummary, Summary};
use crate::types::{ConfigError, Count, Nanos};

const PERCENTILES: [&str; 8] = ["min", "mean", "p50", "p90", "p95", "p99", "p999", "max"];
const EXTREMES: [&str; 3] = ["min", "mean", "max"];
type Comparison = (&'static str, fn(&f64, &f64) -> bool);
/// Longer signs first, so that `<=` is not read as `<`.
const COMPARISONS: [Comparison; 7] = [
    ("<=", f64::le),
    (">=", f64::ge),
    ("==", f64::eq),
    ("!=", f64::ne),
    ("<", f64::lt),
    (">", f64::gt),
    ("=", f64::eq),
];

/// A condition on one of the summary's figures, such as `infer.e2e.p99<15ms`.
///
/// A figure is named by its path in the summary, without `_ns`. With `gpu.` or `model.` in front,
/// the condition must hold for every GPU or every model singly. Times need a unit. A count with
/// `%` is taken as its share of its total, as in `requests.met>=99%`. A policy's own figures are
/// `figures.NAME`. A figure with no samples fails.
#[derive(Clone, Debug, PartialEq)]
pub struct Requirement {
    spelled: String,
    figure: String,
    is_time: bool,
    /// The figures beside this one that add up to its total, if its share of that is meant.
    total: &'static [&'static str],
    comparison: usize,
    bound: f64,
}

/// Every figure's name, and whether it is a time.
fn figures() -> Vec<(String, bool)> {
    let mut figures = vec![("measured".to_owned(), true)];
    let mut add = |prefix: &str, names: &[&str], is_time| {
        figures.extend(names.iter().map(|name| (format!("{prefix}.{name}"), is_time)))
    };
    for stats in ["load", "infer", "evict", "gpu.load", "gpu.infer", "model.load", "model.infer"] {
        add(stats, &["count", "errors", "per_second", "efficiency"], false);
        add(stats, &["profiled"], true);
        for times in ["exec", "e2e"] {
            add(
                &format!("{stats}.{times}"),
                if stats == "gpu.load" { &EXTREMES } else { &PERCENTILES },
                true,
            );
        }
    }
    add("gpu", &["outputs_checked", "peak_temperature_c", "peak_power_w"], false);
    add("gpu.facts", key::ALL, false);
    for test in Test::ALL {
        add(&format!("gpu.rates.{test}"), &["value", "lowest", "floor", "power_w"], false);
        if test.is_collective() {
            add(&format!("gpu.rates.{test}"), &["latency"], true);
        }
    }
    add("actions", &["sent", "succeeded", "failed", "timed_out", "lost", "late", "shed"], false);
    for stats in ["infer", "gpu.infer", "model.infer"] {
        add(stats, &["cache_hit_rate"], false);
    }
    add("requests", &["offered", "met", "missed", "dropped", "served", "cold_starts"], false);
    add("requests", &["offered_per_second", "achieved_per_second", "goodput_per_second"], false);
    for tokens in ["tokens", "gpu.tokens", "model.tokens"] {
        add(tokens, &["answers", "abandoned", "short", "unmeasured", "input", "output"], false);
        add(tokens, &["input_per_second", "output_per_second"], false);
        for times in ["ttft", "itl", "tpot"] {
            add(&format!("{tokens}.{times}"), &PERCENTILES, true);
        }
    }
    add("gpu.pressure", &["queue_max", "queue_mean", "kv_cache_max", "preemptions"], false);
    add("requests.latency", &PERCENTILES, true);
    add("requests.lag", &PERCENTILES, true);
    add("breakdown.load", &["network", "queue", "exec"], true);
    add("breakdown.infer", &["network", "queue", "input_copy", "exec", "output_copy"], true);
    add("controller", &["cpu_user", "cpu_system"], true);
    add("controller", &["max_rss_bytes"], false);
    figures
}

/// What a percentage of this figure is a share of; nothing, if it is a share itself.
fn total_of(figure: &str) -> Option<&'static [&'static str]> {
    match figure.rsplit_once('.')? {
        ("figures", _) | (_, "offered" | "sent") => None,
        (_, name) if name.ends_with("per_second") => None,
        (_, "efficiency" | "cache_hit_rate" | "kv_cache_max") => Some(&[]),
        (_, "count" | "errors") => Some(&["count", "errors"]),
        (_, "short" | "unmeasured") => Some(&["answers"]),
        ("requests", _) => Some(&["offered"]),
        ("actions", _) => Some(&["sent"]),
        _ => None,
    }
}

/// Whether a policy may give a figure of its own this name.
pub(crate) fn is_figure_name(name: &str) -> bool {
    (1..=100).contains(&name.len())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte))
}

impl FromStr for Requirement {
    type Err = ConfigError;

    fn from_str(text: &str) -> Result<Self, ConfigError> {
        let bad = |problem: String| ConfigError::new("require", format!("{text:?}: {problem}"));
        let (figure, rest) = text.split_at(text.find(['<', '>', '=', '!']).unwrap_or(text.len()));
        let Some(comparison) = COMPARISONS.iter().position(|(sign, _)| rest.starts_with(sign))
        else {
            return Err(bad("expected a figure, one of < <= > >= == != and a value, such as 'infer.e2e.p99<15ms' (quoted, in a shell)".into()));
        };
        let (figure, value) = (figure.trim(), rest[COMPARISONS[comparison].0.len()..].trim());

        let mut figures = figures();
        // A worker may have facts of its own, but one that is nearly ours is a slip.
        let is_own_fact = figure.strip_prefix("gpu.facts.").is_some_and(|name| {
            is_figure_name(name) && key::ALL.iter().all(|it| strsim::levenshtein(it, name) > 2)
        });
        if is_own_fact || figure.strip_prefix("figures.").is_some_and(is_figure_name) {
            figures.push((figure.into(), false));
        }
        let Some(&(_, is_time)) = figures.iter().find(|(name, _)| name == figure) else {
            let nearest = figures.iter().min_by_key(|(name, _)| strsim::levenshtein(name, figure));
            return Err(bad(format!(
                "there is no figure {figure:?}; the nearest is {:?}",
                nearest.map_or("", |(name, _)| name)
            )));
        };
        let bound = if is_time {
            let time = humantime::parse_duration(value).map_err(|_| {
                bad(format!("{figure} is a time, so {value:?} needs a unit, as in 15ms"))
            })?;
            time.as_nanos() as f64
        } else {
            let (number, whole) =
                value.strip_suffix('%').map_or((value, 1.0), |number| (number, 100.0));
            let number = number.trim().parse::<f64>().ok().filter(|number| number.is_finite());
            number
                .ok_or_else(|| bad(format!("{figure} is a plain number, and {value:?} is not")))?
                / whole
        };
        let total = if value.ends_with('%') { total_of(figure) } else { Some(&[][..]) };
        let total = total.ok_or_else(|| {
            bad(format!("{figure} is no share of any total, so give a plain number"))
        })?;
        let spelled = format!(
            "{figure}{}{}",
            COMPARISONS[comparison].0,
            value.split_whitespace().collect::<String>()
        );
        Ok(Self { spelled, figure: figure.into(), is_time, total, comparison, bound })
    }
}

impl fmt::Display for Requirement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.spelled)
    }
}

impl Requirement {
    /// Whether it asks for an amount that only the whole fleet can be held to.
    pub(crate) fn needs_whole_fleet(&self) -> bool {
        let is_amount =
            !self.is_time && self.total.is_empty() && total_of(&self.figure) != Some(&[]);
        is_amount
            && !self.figure.starts_with("gpu.")
            && COMPARISONS[self.comparison].0.starts_with('>')
    }

    /// For each place where it does not hold, a finding that lacks its kind.
    pub(crate) fn breaches(&self, summary: &Summary) -> Vec<Finding> {
        if let Some(path) = self.figure.strip_prefix("gpu.").filter(|_| !summary.gpus.is_empty()) {
            let failed =
                |gpu: &GpuSummary| Some(self.check(gpu, path)?.at(&gpu.worker, Some(gpu.gpu)));
            summary.gpus.iter().filter_map(failed).collect()
        } else if let Some(path) = self.figure.strip_prefix("model.") {
            let failed = |model: &ModelSummary| Some(self.check(model, path)?.model(&model.name));
            summary.models.iter().filter_map(failed).collect()
        } else {
            self.check(summary, &self.figure).into_iter().collect()
        }
    }

    fn check(&self, figures: &impl Serialize, path: &str) -> Option<Finding> {
        let figures = serde_json::to_value(figures).unwrap_or_default();
        let read = |path: &str| {
            let value = path.split('.').try_fold(&figures, |node, name| {
                node.get(name).or_else(|| node.get(format!("{name}_ns")))
            });
            // Facts are text.
            value.and_then(|it| it.as_f64().or_else(|| it.as_str()?.parse().ok()))
        };
        // A rate has a lowest only where that differs.
        let read = |path: &str| {
            read(path).or_else(|| read(&format!("{}.value", path.strip_suffix(".lowest")?)))
        };
        let group = path.rsplit_once('.').map_or("", |(group, _)| group);
        let total: f64 =
            self.total.iter().filter_map(|name| read(&format!("{group}.{name}"))).sum();
        let (spelled, figure, is_share) = (&self.spelled, &self.figure, !self.total.is_empty());
        let finding = |why| {
            Finding::new(format!("{spelled} does not hold: {why}")).text("requirement", spelled)
        };
        let Some(number) = read(path).filter(|_| !is_share || total > 0.0) else {
            return Some(finding(format!("{figure} has no samples")));
        };
        let value = if is_share { number / total } else { number };
        (!COMPARISONS[self.comparison].1(&value, &self.bound)).then(|| {
            let shown = if self.is_time {
                Nanos(value).to_string()
            } else if is_share {
                let (part, whole) = (Count(number as u64), Count(total as u64));
                format!("{part} of {whole} ({:.3}%)", 100.0 * value)
            } else {
                ((value * 1e4).round() / 1e4).to_string()
            };
            finding(format!("it is {shown}"))
                .number(if self.is_time { "value_ns" } else { "value" }, value)
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn values_take_their_units() {
        for (text, bound, sign) in [
            ("infer.e2e.p99 <= 1.5ms", 1.5e6, "<="),
            ("load.efficiency>95%", 0.95, ">"),
            ("actions.lost=0", 0.0, "="),
        ] {
            let requirement: Requirement = text.parse().unwrap();
            assert_eq!((requirement.bound, COMPARISONS[requirement.comparison].0), (bound, sign));
        }
    }

    #[test]
    fn mistakes_are_named() {
        for (text, expected) in [
            ("infer.e2e.p99", "expected a figure"),
            ("infer.e2e_ns.p99<1ms", "the nearest is \"infer.e2e.p99\""),
            ("gpu.facts.ecc_corected<9", "the nearest is \"gpu.facts.ecc_corrected\""),
            ("gpu.rates.bf17.value>9", "the nearest is \"gpu.rates.bf16.value\""),
            ("infer.e2e.p99<15", "needs a unit"),
            ("infer.per_second>7ms", "a plain number"),
            ("infer.count!=NaN", "a plain number"),
            ("infer.per_second>90%", "no share of any total"),
            ("requests.offered>90%", "no share of any total"),
            ("gpu.outputs_checked>90%", "no share of any total"),
        ] {
            let error = text.parse::<Requirement>().unwrap_err().to_string();
            assert!(error.contains(expected), "{error}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), cases: 500, ..Default::default() })]

        #[test]
        fn what_parses_prints_back(text in "(measured|infer.count|\\PC{0,3}) ?[<>=!]{0,2} ?[-0-9.e]{0,21} ?(ms|%|years|\\PC)?") {
            if let Ok(requirement) = text.parse::<Requirement>() {
                prop_assert!(requirement.bound.is_finite());
                prop_assert_eq!(requirement.to_string().parse(), Ok(requirement));
            }
        }
    }
}
