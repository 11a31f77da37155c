//! `config-mismatch`: a card's driver, VBIOS or ECC mode is not that of most like cards.

use std::collections::BTreeMap;

use super::{
    checker::{Checker, Conclusion, News, slot},
    facts::Facts,
    records::{GpuRecord, Records},
    share::Card,
};
use crate::report::{Summary, finding::Finding, kind::Kind};

const COMPARED: [(&str, &str); 3] =
    [("driver", "driver"), ("vbios", "VBIOS"), ("ecc_mode", "ECC mode")];

pub(super) type Setup = [Option<String>; COMPARED.len()];

#[derive(Default)]
pub(super) struct UnlikePeers {
    /// By GPU.
    setups: Vec<Setup>,
    /// By make: how many cards, and of each fact the commonest value with its count.
    usual: BTreeMap<usize, (usize, [(usize, String); COMPARED.len()])>,
}

impl Checker for UnlikePeers {
    fn kind(&self) -> Kind {
        Kind::ConfigMismatch
    }

    fn judges_facts(&self) -> bool {
        true
    }

    fn hear(&mut self, news: &News<'_>, run: &mut Records) {
        let News::Facts(gpu, facts) = news else { return };
        for (known, (key, _)) in slot(&mut self.setups, gpu.index()).iter_mut().zip(COMPARED) {
            if let Some(value) = Facts(facts).text(key).filter(|&it| known.as_deref() != Some(it)) {
                (*known, run.has_news) = (Some(value.into()), true);
            }
        }
    }

    fn sum_up(&mut self, run: &Records, _: Option<&mut Summary>) -> Vec<Finding> {
        self.usual.clear();
        let mut counts = BTreeMap::<_, usize>::new();
        for (gpu, setup) in run.gpus.iter().zip(&self.setups) {
            self.usual.entry(gpu.make).or_default().0 += 1;
            for (fact, value) in setup.iter().enumerate() {
                value.iter().for_each(|it| *counts.entry((gpu.make, fact, it)).or_default() += 1);
            }
        }
        // A tie goes to the last in order, which is `on` or, as a rule, the newer version.
        for ((make, fact, value), count) in counts {
            let usual = &mut self.usual.entry(make).or_default().1[fact];
            if count >= usual.0 {
                *usual = (count, value.clone());
            }
        }
        Vec::new()
    }

    fn conclude(&self, gpu: &GpuRecord, run: &Records) -> Conclusion {
        let (setup, (cards @ 2.., usual)) = (&self.setups[gpu.index], &self.usual[&gpu.make])
        else {
            return Conclusion::NotApplicable;
        };
        let facts = COMPARED.into_iter().zip(setup).zip(usual);
        let findings = facts.filter_map(|(((key, name), own), (count, usual))| {
            let own = own.as_ref().filter(|&own| own != usual)?;
            let message =
                format!("its {name} is {own}, against {usual} on {count} of {cards} like GPUs");
            let finding = run.finding(Kind::ConfigMismatch, Some(gpu.place), message);
            Some(
                finding
                    .text("cause", key.replace('_', "-"))
                    .text("value", own)
                    .text("usual", usual),
            )
        });
        let why_not = "the driver, VBIOS or ECC mode could not be read";
        Conclusion::of(findings, setup.iter().all(Option::is_some), why_not)
    }

    fn spans_fleet(&self, _: &Records) -> bool {
        true
    }

    fn save(&self, gpu: &GpuRecord, card: &mut Card) {
        card.setup.clone_from(&self.setups[gpu.index]);
    }

    fn restore(&mut self, gpu: &mut GpuRecord, card: &Card) {
        slot(&mut self.setups, gpu.index).clone_from(&card.setup);
    }
}
