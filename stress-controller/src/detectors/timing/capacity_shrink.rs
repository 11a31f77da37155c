//! `capacity-shrink`. Lost pages show only once the run needs them, so it must fill the cache.

use gpu_health::{Conclusion, Kind, Standard};

use crate::{
    detectors::{
        checker::Checker,
        incidents::Incident,
        records::{GpuRecord, Records},
    },
    types::Capabilities,
};

pub(super) struct CapacityShrink;

impl Checker for CapacityShrink {
    fn kind(&self) -> Kind {
        Kind::CapacityShrink
    }

    fn obstacle(&self, standard: &Standard, _: &Capabilities) -> Option<&'static str> {
        standard.workers.is_server().then_some("an inference server has no cache of pages")
    }

    fn conclude(&self, gpu: &GpuRecord, run: &Records) -> Conclusion {
        let halfway = run.measured_from + (run.now - run.measured_from) / 2;
        let has_shrunk = run.incidents.has(gpu.place, Incident::Shrink);
        let is_tested = has_shrunk || gpu.cache_full_at >= Some(halfway);
        if run.capabilities.is_server() {
            return Conclusion::NotApplicable;
        }
        let why_not = match gpu.cache_pages {
            0 => "the worker does not give the size of its cache",
            _ => "the cache was not kept full: raise --copies and --max-resident",
        };
        Conclusion::of(None, is_tested, why_not)
    }
}
