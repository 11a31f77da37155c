use serde::{Deserialize, Serialize};

use crate::Kind;

/// What to do about a finding, from the mildest to the most drastic.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, strum::Display,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
#[non_exhaustive]
pub enum NextAction {
    /// Run it again: the card may be sound.
    Retest,
    /// Change a program, a driver or a setting.
    FixSoftware,
    /// Look at the card's seating, cooling, power or cables.
    Inspect,
    /// Reset the card.
    ResetGpu,
    /// Restart the machine.
    Reboot,
    /// Take the card out of service.
    Replace,
}

impl NextAction {
    /// For a finding whose check knows no better.
    pub(crate) fn usual_for(kind: Kind) -> Self {
        use Kind::*;
        match kind {
            CorruptOutput => Self::Replace,
            MissingGpu => Self::Reboot,
            Ecc | Xid => Self::ResetGpu,
            MissingWorker | Throttled | SlowGpu | LinkDegraded | BelowSpec | Overheating => {
                Self::Inspect
            }
            Protocol | MemoryGrowth | Interference | CapacityShrink | ControllerBound
            | ConfigMismatch => Self::FixSoftware,
            _ => Self::Retest,
        }
    }
}
