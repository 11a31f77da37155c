//! Migrates a `merge.json` of format 1.
//!
//! That kept the figures by which cards are compared, but only the conclusions of the checks of one
//! card's facts. Those conclusions stand, and the summary's last facts stand in for the readings.

use std::collections::BTreeMap;

use gpu_health::{Facts, Figure, Kind, Test, WorkerKind, evidence::Moment, facts::key};
use serde_json::{Value, json};

use super::RunEvidence;
use crate::report::{GpuSummary, Summary};

pub(super) fn read<'a>(json: &str, summary: &Summary) -> serde_json::Result<RunEvidence<'a>> {
    let mut old: serde_json::Map<String, Value> = serde_json::from_str(json)?;
    let [rules, gpus, standings, mut hosts, findings] =
        ["rules", "gpus", "standings", "workers", "findings"]
            .map(|key| old.remove(key).unwrap_or_default());
    let votes = Vec::from_iter(old.remove("votes").filter(|votes| !votes.is_null()));
    let (paths, copies): (Vec<_>, Vec<_>) =
        items(&rules["models"]).map(|it| (&it[0], &it[1])).unzip();
    let workers = match (rules["has_lanes"] == true, rules["is_llm"] == true) {
        (true, _) => WorkerKind::Clockwork,
        (_, true) => WorkerKind::LlmServer { streams: rules["streams"] == true },
        _ => WorkerKind::InferenceServer,
    };
    let duration_ns = Some(&rules["duration_ns"]).filter(|_| rules["level"] != "passive");
    let settings = with(
        &rules,
        json!({ "models": paths, "copies": copies, "workers": workers, "floors": {}, "duration_ns": duration_ns }),
    );
    for host in hosts.as_array_mut().into_iter().flatten() {
        let has_listed = items(&host["listed_gpus"]).next().is_some();
        *host = with(host, json!({ "fewest_gpus": has_listed.then_some(&host["listed_gpus"]) }));
    }
    let cards =
        items(&gpus).zip(&summary.gpus).map(|(old, row)| card(old, row, &standings, &paths));
    let answers = summary.tokens.as_ref().map_or(0, |tokens| tokens.answers);
    let fleet = json!({
        "hosts": hosts,
        "cards": Vec::from_iter(cards),
        "findings": findings,
        "has_worked": summary.load.count | summary.infer.count | answers > 0,
        "is_cut_short": false,
        "is_joined": false,
    });
    let new = with(
        &old.into(),
        json!({ "load": settings, "standard": settings, "fleet": fleet, "votes": votes }),
    );
    let mut new: RunEvidence = serde_json::from_value(new)?;

    let fleet = new.fleet.to_mut();
    let is_cut_short =
        fleet.findings.iter().any(|it| it.kind == Kind::Incomplete && it.worker.is_none());
    let counts =
        BTreeMap::from_iter(fleet.hosts.iter().map(|it| (it.worker.clone(), it.listed_gpus.len())));
    for ((card, old), row) in fleet.cards.iter_mut().zip(items(&gpus)).zip(&summary.gpus) {
        let mut facts = Facts::from_iter(&row.facts);
        facts.other_processes = Some((old["is_busy"] == true).into());
        facts.memory_passes = old["burns"]["memory_passes"].as_u64();
        facts.throttle_reasons =
            facts.throttle_reasons.filter(|_| old["clock"]["has_reasons"] == true);
        let slowdowns = card.slowdowns.clone();
        card.read(facts, Moment::default());
        (card.slowdowns, card.xids) = (slowdowns, Default::default());
        card.machine_gpus = counts.get(&row.worker).copied().unwrap_or(0);
        card.is_cut_short = is_cut_short;
        card.concluded.remove(&Kind::ConfigMismatch);
    }
    // Rules make these findings now, so what they saw goes back into the evidence.
    let is_ruled = |kind| matches!(kind, Kind::MissingGpu | Kind::ConfigMismatch);
    for finding in fleet.findings.extract_if(.., |it| is_ruled(it.kind)) {
        let Some((worker, gpu)) = finding.worker.as_ref().zip(finding.gpu) else { continue };
        let card = fleet.cards.iter_mut().find(|it| (&it.worker, it.gpu) == (worker, gpu));
        let host = fleet.hosts.iter_mut().find(|host| host.worker == *worker);
        match (finding.evidence.get(key::POWER_LIMIT_W), card, host) {
            (Some(&Figure::Number(watts)), Some(card), _) => {
                card.facts.power_limit_w.add(Some(watts))
            }
            (None, _, Some(host)) if host.listed_gpus.contains(&gpu) => {
                _ = host.dropped_gpus.insert(gpu)
            }
            _ => {}
        }
    }
    Ok(new)
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

/// An object with these keys added or replaced.
fn with(object: &Value, more: Value) -> Value {
    let pairs = [object, &more].into_iter().flat_map(Value::as_object).flatten();
    pairs.map(|(key, value)| (key.clone(), value.clone())).collect()
}

/// Serde reads a struct from a list of its fields, which is how format 1 stored several.
fn card(old: &Value, row: &GpuSummary, standings: &Value, models: &[&Value]) -> Value {
    let with_episode = |it: &Value| with(it, json!({ "episode": it["spell"] }));
    let tests = models.iter().zip(items(&old["burns"]["tests"])).filter_map(|(path, it)| {
        let more =
            json!({ "all": it["times"][0], "alone": it["times"][1], "stored_floor": it["floor"] });
        Some((Test::of_model(path.as_str()?)?, with(it, more)))
    });
    let lanes = [0, 1].map(|lane| {
        json!({
            "successes": old["successes"][lane],
            "longest_ns": old["longest_ns"][lane],
            "work": old["pace"]["work"][lane],
            "slow": old["pace"]["spells"]["slow-gpu"][lane],
            "stalled": old["pace"]["spells"]["no-progress"][lane],
        })
    });
    let capped = [u8::from(old["clock"]["was_capped"] == true), 1];
    json!({
        "worker": row.worker,
        "gpu": row.gpu,
        "slowdowns": with(&old["clock"], json!({ "capped": capped, "capped_when_low": capped })),
        "tests": BTreeMap::from_iter(tests),
        "peer_gb_s": old["peer_gb_s"],
        "lanes": lanes,
        "device_times": Vec::from_iter(items(&old["series"]).map(with_episode)),
        "clock": with_episode(&old["clock"]),
        "server_speeds": Vec::from_iter(items(&old["speeds"]).map(with_episode)),
        "outputs_checked": row.outputs_checked.unwrap_or(0),
        "concluded": old["standings"].as_u64().map(|index| &standings[index as usize]),
        "unrecorded": [Kind::Ecc, Kind::Xid, Kind::LinkDegraded, Kind::Overheating],
    })
}
