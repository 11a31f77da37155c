//! `link-degraded`: some of a card's NVLinks are down.

use std::collections::BTreeSet;

use super::{
    checker::{Checker, Conclusion, News, slot},
    facts::Facts,
    records::{GpuRecord, Records},
};
use crate::report::kind::Kind;

#[derive(Default)]
pub(super) struct NvLinks {
    /// By GPU: the fewest that were up, and how many it has.
    fewest: Vec<Option<(u64, u64)>>,
    /// The workers and makes of which some card has had one up.
    linked: BTreeSet<(u32, usize)>,
}

impl Checker for NvLinks {
    fn kind(&self) -> Kind {
        Kind::LinkDegraded
    }

    fn judges_facts(&self) -> bool {
        true
    }

    fn hear(&mut self, news: &News<'_>, run: &mut Records) {
        let News::Facts(gpu, facts) = news else { return };
        let (fewest, facts) = (slot(&mut self.fewest, gpu.index()), Facts(facts));
        let links = facts.count("nvlinks");
        let up = facts.count("nvlinks_up").or(links.filter(|&links| links == 0));
        let Some((up, links)) = up.zip(links) else { return };
        if up > 0 {
            let gpu = &run.gpus[gpu.index()];
            self.linked.insert((gpu.place.worker, gpu.make));
        }
        if fewest.is_none_or(|(before, _)| up < before) {
            *fewest = Some((up, links));
            run.has_news |= up < links;
        }
    }

    fn conclude(&self, gpu: &GpuRecord, run: &Records) -> Conclusion {
        match self.fewest[gpu.index] {
            None => Conclusion::NotTested("NVLinks could not be read".into()),
            Some((_, 0)) => Conclusion::NotApplicable,
            Some((up, links)) if up >= links => Conclusion::Passed,
            Some(_) if !self.linked.contains(&(gpu.place.worker, gpu.make)) => {
                Conclusion::NotTested(
                    "no NVLink of its worker is up, which is right only if none is fitted".into(),
                )
            }
            Some((up, links)) => {
                let message = format!("only {up} of its {links} NVLinks were up");
                let finding = (run.finding(Kind::LinkDegraded, Some(gpu.place), message))
                    .remedy("Check nvidia-smi nvlink -s, the fabric manager's log, and the card's seating or bridges.")
                    .text("cause", "nvlinks-down")
                    .count("nvlinks_up", up)
                    .count("nvlinks", links);
                Conclusion::Found(vec![finding])
            }
        }
    }
}
