//! Says which card a `missing-gpu` is, since numbers can shift when one drops out.

use super::{
    checker::slot,
    facts::Facts,
    incidents::Incident,
    records::{GpuRecord, Records},
};
use crate::{
    report::{Summary, finding::Finding},
    types::GpuId,
};

const NAMES: [&str; 3] = ["uuid", "serial", "pci_address"];

/// By GPU.
#[derive(Default)]
pub(super) struct Cards(Vec<Card>);

#[derive(Default)]
struct Card {
    /// The names that its number first had.
    first: [Option<String>; NAMES.len()],
    /// The UUID that it has now, if that is another.
    successor: Option<String>,
}

impl Cards {
    pub fn read(&mut self, gpu: GpuId, facts: Facts<'_>, run: &mut Records) {
        let card = slot(&mut self.0, gpu.index());
        if card.first[0].is_none() {
            card.first = NAMES.map(|key| facts.text(key).map(String::from));
        }
        let uuid = facts.text("uuid");
        card.successor = uuid.filter(|_| uuid != card.first[0].as_deref()).map(String::from);
        if let Some(why) = facts.text("lost") {
            let place = run.gpus[gpu.index()].place;
            run.incident(place, Incident::MissingGpu, run.now, || format!("it dropped out: {why}"));
        }
    }

    /// Moves each finding to the card that is really gone, and names it.
    pub fn name(&self, findings: &mut [Finding], run: &Records, summary: Option<&mut Summary>) {
        if findings.is_empty() {
            return;
        }
        let by_place = run.by_place();
        for finding in findings {
            let place = finding.worker.as_deref().zip(finding.gpu);
            let Some(gpu) = place.and_then(|place| by_place.get(&place)) else { continue };
            let gpu = self.displaced_by(gpu, run);
            finding.gpu = gpu.place.gpu;
            let mut names = Vec::new();
            for (key, name) in NAMES.into_iter().zip(&self.0[gpu.index].first) {
                let Some(name) = name else { continue };
                names.push(format!("{} {name}", key.replace('_', " ")));
                *finding = finding.clone().text(key, name);
            }
            if !names.is_empty() {
                finding.message += &format!(" ({})", names.join(", "));
            }
        }
        // A row goes on naming the card that it began with.
        for (row, gpu) in run.rows(summary).filter(|it| self.0[it.1.index].successor.is_some()) {
            let first = NAMES.into_iter().zip(self.0[gpu.index].first.clone());
            row.facts.extend(first.filter_map(|(key, name)| Some((key.into(), name?))));
        }
    }

    /// If the card has only moved to another number, follows those that it pushed out.
    fn displaced_by<'a>(&self, gpu: &'a GpuRecord, run: &'a Records) -> &'a GpuRecord {
        let moved = || run.gpus.iter().zip(&self.0).filter(|(_, card)| card.successor.is_some());
        let next = |from: &&GpuRecord| {
            let uuid = &self.0[from.index].first[0];
            let mut same_worker = moved().filter(|it| it.0.place.worker == from.place.worker);
            same_worker.find(|(_, card)| card.successor == *uuid).map(|(gpu, _)| gpu)
        };
        // More than any machine has; a worker that makes up UUIDs could go round for ever.
        std::iter::successors(Some(gpu), next).take(64).last().unwrap_or(gpu)
    }
}
