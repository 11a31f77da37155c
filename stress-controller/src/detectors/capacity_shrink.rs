//! `capacity-shrink`. Lost pages show only once the run needs them, so it must fill the cache.

use super::{
    checker::{Checker, Conclusion},
    incidents::Incident,
    records::{GpuRecord, Records},
};
use crate::{
    report::{Summary, finding::Finding, kind::Kind},
    settings::Settings,
    types::Capabilities,
};

pub(super) struct CapacityShrink;

impl Checker for CapacityShrink {
    fn kind(&self) -> Kind {
        Kind::CapacityShrink
    }

    fn obstacle(&self, _: &Settings, capabilities: &Capabilities) -> Option<&'static str> {
        (!capabilities.has_profile).then_some("an inference server has no cache of pages")
    }

    fn sum_up(&mut self, run: &Records, _: Option<&mut Summary>) -> Vec<Finding> {
        run.incidents.findings(Kind::CapacityShrink, run)
    }

    fn conclude(&self, gpu: &GpuRecord, run: &Records) -> Conclusion {
        if !run.capabilities.has_profile {
            return Conclusion::NotApplicable;
        }
        let why_not = match gpu.cache_pages {
            0 => "the worker does not give the size of its cache",
            _ => "the cache was not kept full: raise --copies and --max-resident",
        };
        let halfway = run.measured_from + (run.now - run.measured_from) / 2;
        let has_shrunk = run.incidents.has(gpu.place, Incident::Shrink);
        Conclusion::of(None, has_shrunk || gpu.cache_full_at >= Some(halfway), why_not)
    }
}
