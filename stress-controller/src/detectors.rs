//! Judges a run: a file for each cause. It knows no protocol and no policy, and sends nothing.

mod below_spec;
mod burn;
mod capacity_shrink;
mod causes;
mod checker;
mod conclusion;
mod controller_bound;
mod corrupt_output;
mod custom;
mod drift;
mod ecc;
mod facts;
mod floor;
mod incidents;
mod interference;
mod judge;
mod lost_card;
mod merged;
mod missing_gpu;
mod no_progress;
mod nvlinks;
mod pcie_link;
mod pcie_replays;
mod peers;
mod power_limit;
mod records;
mod requirements;
mod row_remap;
mod rules;
mod sensors;
mod series;
mod servers;
mod share;
mod slow_burn;
mod slow_gpu;
mod slow_pairs;
mod throttled;
mod trend;
mod unlike_peers;
mod verifier;
mod work_done;
mod xid;

use self::{
    below_spec::BelowSpec,
    capacity_shrink::CapacityShrink,
    checker::Checker,
    controller_bound::ControllerBound,
    corrupt_output::CorruptOutput,
    drift::Drift,
    ecc::Ecc,
    incidents::Reported,
    interference::Interference,
    missing_gpu::MissingGpu,
    no_progress::NoProgress,
    nvlinks::NvLinks,
    pcie_link::PcieLink,
    pcie_replays::PcieReplays,
    power_limit::PowerLimit,
    requirements::{CutShort, Requirements},
    row_remap::RowRemap,
    servers::{
        drift::ServerDrift, interference::ServerInterference, memory::MemoryGrowth,
        slow::SlowServer, stall::ServerStall, unrun::UnrunModel,
    },
    slow_burn::SlowBurn,
    slow_gpu::SlowGpu,
    throttled::Throttled,
    unlike_peers::UnlikePeers,
    work_done::WorkDone,
    xid::Xids,
};
#[cfg_attr(not(feature = "http"), allow(unused_imports))]
pub(crate) use self::{
    burn::RECOVERY,
    checker::{News, Period, Served, Unload, WINDOW},
    controller_bound::ControllerTime,
    incidents::{Incident, Place},
    judge::{Judge, check_testable},
    merged::conclude_merged,
    records::{Pause, Records, Stage},
    share::Share,
    verifier::{EMPTY, float_flaw},
};
pub use self::{checker::Conclusion, custom::Detector};
use crate::report::kind::Kind;

/// Every built-in check. Where several have one kind, a GPU passes only if none left it untested.
fn checkers() -> Vec<Box<dyn Checker>> {
    vec![
        Box::new(Reported(Kind::MissingWorker)),
        Box::new(Reported(Kind::Disconnect)),
        Box::new(Reported(Kind::Protocol)),
        Box::new(Reported(Kind::ActionErrors)),
        Box::new(Reported(Kind::Timeout)),
        Box::new(MissingGpu::default()),
        Box::new(CorruptOutput),
        Box::new(Ecc::default()),
        Box::new(RowRemap::default()),
        Box::new(Xids::default()),
        Box::new(PcieLink::default()),
        Box::new(PcieReplays::default()),
        Box::new(NvLinks::default()),
        Box::new(PowerLimit::default()),
        Box::new(UnlikePeers::default()),
        Box::new(BelowSpec::default()),
        Box::new(SlowBurn::default()),
        Box::new(NoProgress),
        Box::new(WorkDone::no_progress()),
        Box::new(CutShort),
        Box::new(Requirements),
        Box::new(Throttled::default()),
        Box::new(Drift::default()),
        Box::new(Interference::default()),
        Box::new(SlowGpu::default()),
        Box::new(WorkDone::slow_gpu()),
        Box::new(CapacityShrink),
        Box::new(ControllerBound::default()),
        Box::new(MemoryGrowth::default()),
        Box::new(ServerStall::default()),
        Box::new(ServerDrift::default()),
        Box::new(ServerInterference::default()),
        Box::new(SlowServer::default()),
        Box::new(UnrunModel::default()),
    ]
}
