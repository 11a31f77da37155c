//! What a retest keeps of the network's trials, and of the partners that it borrowed for them.

use std::collections::{BTreeSet, HashSet};

use gpu_health::{Evidence, Finding, Test, collective::bad_pairs};

use super::RunEvidence;
use crate::report::Summary;

impl RunEvidence<'_> {
    /// Takes out the workers that were only partners, so that their first results stand.
    pub fn leave_out(&mut self, partners: &BTreeSet<String>, summary: &mut Summary) {
        let is_own =
            |it: &Finding| it.worker.as_ref().is_none_or(|worker| !partners.contains(worker));
        self.keep_cards(|worker, _| !partners.contains(worker));
        let fleet = self.fleet.to_mut();
        fleet.hosts.retain(|host| !partners.contains(&host.worker));
        fleet.findings.retain(is_own);
        summary.findings.retain(is_own);
        summary.gpus.retain(|row| !partners.contains(&row.worker));
    }
}

/// `kept` and `again` are the cards that stay from the first run and from the retest.
pub(super) fn carry_over(first: &RunEvidence, kept: &mut [Evidence], again: &mut [Evidence]) {
    let bad = bad_pairs(&first.fleet, &first.standard);
    for test in Test::ALL.iter().copied().filter(|test| test.is_collective()) {
        let tried = again.iter().filter(|card| !card.trials(test).is_empty());
        let tried = HashSet::<_>::from_iter(tried.map(|card| card.worker.clone()));
        kept.iter_mut().filter(|card| tried.contains(&card.worker)).for_each(|card| {
            card.collectives.remove(&test);
        });
        // A bad node stays bad until it has been tried again.
        for card in again.iter_mut().filter(|card| !tried.contains(&card.worker)) {
            card.collectives.remove(&test);
        }
        for old in first
            .fleet
            .cards
            .iter()
            .filter(|it| !it.trials(test).is_empty() && !tried.contains(&it.worker))
        {
            let is_same = |card: &&mut Evidence| (card.gpu, &card.worker) == (old.gpu, &old.worker);
            if let Some(card) = again.iter_mut().find(is_same) {
                card.collectives.insert(test, old.collectives[&test].clone());
            }
        }
        // What went wrong with a node that has been mended since is no doubt about its partners.
        for Evidence { worker, collectives, .. } in kept.iter_mut().chain(again.iter_mut()) {
            let Some(seen) = collectives.get_mut(&test).filter(|_| !tried.contains(worker)) else {
                continue;
            };
            let is_stale = |it: &str| tried.contains(it) && bad.contains(&(worker.as_str(), it));
            seen.trials.retain(|trial| !trial.partner().is_some_and(is_stale));
        }
    }
}
