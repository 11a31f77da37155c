//! `cards/SERIAL.html`: a page for each bad card, which names no other, to go to its vendor.

use std::{
    collections::{HashMap, HashSet},
    fs,
    path::Path,
};

use gpu_health::{Test, facts::key};
use maud::{Markup, html};
use serde_json::Value;
use stress_controller::report::{GpuStatus, GpuSummary, Rate, Summary};

use super::{
    health,
    page::{self, text},
    sensors,
};
use crate::{
    Error,
    cards::{Card, kinds},
    files,
    stored::View,
};

const FOLDER: &str = "cards";
const SUBJECT: &str = "report of one card";
const MOST_PAGES: usize = 1000;
const NAME_CHARS: usize = 80;
/// What decides the work of a check and its verdict on one machine.
const REPEATED: [&str; 5] = ["level", "duration", "tests", "floors", "slow-threshold"];
/// It names users' programs, which are not the vendor's concern.
const PRIVATE_FACT: &str = key::PROGRAMS;

/// Each bad card's place in the list, with its page's path in the run's folder.
pub(super) fn names(cards: &[Card]) -> Vec<(usize, String)> {
    let mut bad = Vec::from_iter(
        cards.iter().enumerate().filter(|(_, card)| card.is_bad() && !card.is_only_in_bad_node()),
    );
    bad.sort_by_key(|(_, card)| card.gravity());
    let mut taken = HashSet::new();
    let name = |(index, card): (usize, &Card)| {
        let plain = |c: char| if c.is_ascii_alphanumeric() || c == '-' { c } else { '_' };
        let known = card.fact(key::SERIAL).or(card.fact(key::UUID))?;
        let stem = String::from_iter(known.chars().take(NAME_CHARS).map(plain));
        // The two GPUs of one board can share a serial.
        let mut stems = [stem.clone()].into_iter().chain((2..).map(|n| format!("{stem}_{n}")));
        let stem = stems.find(|stem| taken.insert(stem.to_lowercase()))?;
        Some((index, format!("{FOLDER}/{stem}.html")))
    };
    bad.into_iter().filter_map(name).take(MOST_PAGES).collect()
}

pub(crate) fn write(folder: &Path, run: View) -> Result<(), Error> {
    let Some(summary) = run.summary else { return Ok(()) };
    let cards = Card::all(summary);
    let sound = summary.gpus.iter().filter(|gpu| gpu.status == GpuStatus::Pass);
    // One in the same machine has the same cooling, and so is the fairest to set beside it.
    let peers: HashMap<_, _> = sound
        .flat_map(|gpu| [Some(&*gpu.worker), None].map(|at| ((gpu.facts.get(key::NAME), at), gpu)))
        .collect();
    for (index, name) in names(&cards) {
        let card = &cards[index];
        let Some(gpu) = card.gpu else { continue };
        let like = |at| peers.get(&(gpu.facts.get(key::NAME), at)).copied();
        let html = render(card, gpu, like(Some(card.worker)).or(like(None)), summary, run);
        fs::create_dir_all(folder.join(FOLDER)).map_err(Error::writing(folder))?;
        files::replace(&folder.join(name), html)?;
    }
    Ok(())
}

/// Removes an earlier run's pages, and leaves any other file.
pub(crate) fn remove(folder: &Path) -> Result<(), Error> {
    let (folder, title) = (folder.join(FOLDER), format!("<title>stressctl {SUBJECT}"));
    let paths = folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
    for path in paths.filter(|path| path.extension().is_some_and(|it| it == "html")) {
        if fs::read_to_string(&path).is_ok_and(|html| html.contains(&title)) {
            fs::remove_file(&path).map_err(Error::writing(&path))?;
        }
    }
    let _ = fs::remove_dir(folder);
    Ok(())
}

fn render(
    card: &Card,
    gpu: &GpuSummary,
    peer: Option<&GpuSummary>,
    summary: &Summary,
    run: View,
) -> String {
    let details = html! {
        (card.fact(key::NAME).map(text).unwrap_or_default()) (gpu.card_label())
        @if let Some(notice) = summary.simulation_notice() { br; b { (notice) } }
    };
    let charted = [("this card", Some(gpu)), ("a sound card of the same model", peer)];
    let charted =
        Vec::from_iter(charted.into_iter().filter_map(|(name, gpu)| Some((name.into(), gpu?))));
    let body = html! {
        section.finding.failure { (health::evidence(card, summary)) }
        h2 { "To repeat it" }
        p { "It was GPU " (gpu.gpu) " of its machine. " (repeat(card, run)) }
        @if card.findings.iter().any(|it| it.says("reference", "peers")) {
            p { "It was found beside sound cards. If that machine has none, add --baseline with a check of one that has." }
        }
        (rates(gpu, peer))
        (sensors::charts(&charted, &summary.steps))
        h2 { "Its counters and settings at the end" }
        dl.settings {
            @for (key, value) in gpu.facts.iter().filter(|(key, _)| *key != PRIVATE_FACT) {
                div { dt { (text(key)) } dd { (text(value)) } }
            }
        }
    };
    let failures = kinds(card.failures());
    page::document(SUBJECT, format!("FAIL: {failures}").trim_end_matches([':', ' ']), details, body)
}

fn repeat(card: &Card, run: View) -> Markup {
    let flag = |key: &&str| {
        let value = match &run.settings[key] {
            Value::Array(all) => Vec::from_iter(all.iter().filter_map(Value::as_str)).join(","),
            value => page::spelled(value)?,
        };
        let usual = format!("{}%", 100.0 * stress_controller::findings::Thresholds::default().slow);
        (*key != "slow-threshold" || value != usual).then(|| [format!("--{key}"), value])
    };
    let (lead, words) = match run.is_check() {
        true => (
            "Run this on that machine:",
            ["check".into()]
                .into_iter()
                .chain(REPEATED.iter().filter_map(flag).flatten())
                .collect(),
        ),
        false => (
            "Run this in the run's folder:",
            ["--config", "summary.json", "--workers", card.worker].map(String::from).to_vec(),
        ),
    };
    let words = Vec::from_iter(words.iter().map(|word| text(word)));
    let line = shlex::try_join(words.iter().map(String::as_str)).unwrap_or_default();
    html! { (lead) br; code { "stressctl " (line) } }
}

fn rates(gpu: &GpuSummary, peer: Option<&GpuSummary>) -> Markup {
    let spelled = |figure: Option<f64>| figure.map_or("-".into(), Rate::spell);
    html! {
        @if !gpu.rates.is_empty() {
            h2 { "Its rates" }
            table {
                tr { @for title in ["test", "unit", "this card", "floor", "a sound card", ""] { th { (title) } } }
                @for (test, rate) in Test::ALL.iter().filter_map(|test| Some((test.name(), gpu.rates.get(test.name())?))) {
                    tr {
                        td { (test) }
                        td { (text(&rate.unit)) }
                        td.tone[rate.is_low()].failure { (spelled(rate.reached())) }
                        td { (spelled(rate.floor)) }
                        td { (spelled(peer.and_then(|peer| peer.rates.get(test)?.value))) }
                        td.words { @if rate.is_low() { "LOW" } (rate.skipped.as_deref().map(text).unwrap_or_default()) }
                    }
                }
            }
        }
    }
}
