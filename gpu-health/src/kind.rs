use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

use crate::{ParseError, Severity};

macro_rules! kinds {
    ($(#[doc = $doc:literal] $variant:ident $name:literal $severity:ident $remedy:literal,)*) => {
        /// A kind of finding. It parses from and prints as its name, such as `slow-gpu`.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[non_exhaustive]
        pub enum Kind {
            $(#[doc = $doc] #[serde(rename = $name)] $variant,)*
        }

        impl Kind {
            const ALL: &[Self] = &[$(Self::$variant),*];

            /// What a finding of this kind says, in one sentence.
            pub fn meaning(self) -> &'static str {
                match self {
                    $(Self::$variant => $doc.trim_start(),)*
                }
            }

            fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }

            /// Its severity, unless the run sets another.
            pub fn default_severity(self) -> Severity {
                match self {
                    $(Self::$variant => Severity::$severity,)*
                }
            }

            pub(crate) fn remedy(self) -> &'static str {
                match self {
                    $(Self::$variant => $remedy,)*
                }
            }
        }
    };
}

kinds! {
    /// A worker never answered.
    MissingWorker "missing-worker" Failure "Check that the machine is up and can be reached, and that its worker can start.",
    /// A worker has fewer GPUs than expected or than its peers, or lost one.
    MissingGpu "missing-gpu" Failure "Check nvidia-smi, the kernel log (Xid 79) and CUDA_VISIBLE_DEVICES on that host.",
    /// A connection ended.
    Disconnect "disconnect" Failure "Read the worker's log and its host's kernel log for a crash or an out-of-memory kill.",
    /// A worker broke the protocol.
    Protocol "protocol" Failure "Read the worker's log, and any proxy's. Check that no other controller is using it.",
    /// A burn-in test got a wrong result, or outputs differ for the same input or are NaN, empty or zeros.
    CorruptOutput "corrupt-output" Failure "Take the GPU out of service and test its memory. For unlike cards, set a tolerance.",
    /// A card has uncorrected ECC errors, a flood of corrected ones, or bad memory that is still in use.
    Ecc "ecc" Failure "Take the GPU out of service, reset it, and check its retired or remapped pages. If the errors come back, replace it.",
    /// An inference server's memory goes on growing as models are loaded and unloaded.
    MemoryGrowth "memory-growth" Failure "Run that model alone for more cycles, then with no Infers, to see whether loading or serving leaks.",
    /// Actions got error results.
    ActionErrors "action-errors" Failure "Read the worker's log around the time of the first error.",
    /// Actions got no result in time.
    Timeout "timeout" Failure "Check whether the GPU or the worker hung. If it is only slow, raise the timeout.",
    /// A GPU that was given work stood still, or did next to none of it.
    NoProgress "no-progress" Failure "See the other findings for the cause. With none, measure for longer.",
    /// The run was cut short, or could not make a check that was asked for.
    Incomplete "incomplete" Failure "Run it again to its end.",
    /// A requirement did not hold.
    Requirement "requirement" Failure "See the other findings, and where the time goes, for the cause.",
    /// A GPU's hardware holds its clock down, or it stays well below its settled value or its peers'.
    Throttled "throttled" Warning "Check the card's cooling and power limit (nvidia-smi -q -d PERFORMANCE).",
    /// Device time rises through the run.
    Drift "drift" Warning "Run for longer, and watch the card's temperature and the worker's memory.",
    /// Infers run slower while a load is under way.
    Interference "interference" Warning "Check that the worker loads from pinned memory on a stream of its own, or allow for it.",
    /// A GPU is slower than like GPUs, or than its profile.
    SlowGpu "slow-gpu" Warning "Look for other processes on the GPU. For slow loads, check its PCIe link and NUMA node.",
    /// The cache is full while it should have room.
    CapacityShrink "capacity-shrink" Warning "Look for a leak in the worker, or for another controller that is using it.",
    /// The controller, not the workers, limited the load.
    ControllerBound "controller-bound" Warning "The figures understate the fleet. Keep more actions outstanding, or give the controller cores of its own near the workers, and more --threads.",
    /// A detector of your own found something.
    Custom "custom" Failure "See the message.",
    /// The driver reported an error on a card, or asks for its recovery.
    Xid "xid" Failure "Reset the card (nvidia-smi -r) and run again. If it comes back, send this report to its vendor.",
    /// A PCIe link is narrow, slow under load or replaying, or NVLinks are down.
    LinkDegraded "link-degraded" Warning "Reseat the card, and check its riser and the slot's settings in the firmware.",
    /// A burn-in test's rate is under its floor, or a card has less memory than its model should.
    BelowSpec "below-spec" Warning "Check the card's cooling, power limit and links, and compare it with a like card.",
    /// A power limit is lowered, or a driver, VBIOS or ECC mode is unlike that of like cards.
    ConfigMismatch "config-mismatch" Warning "Unless that is meant, set it up like the others.",
    /// A card or its memory is hotter than it is meant to run.
    Overheating "overheating" Warning "Check the machine's fans, air flow or coolant, and the card's heat sink.",
}

impl Kind {
    /// The kinds that every run checks for: all but [`Kind::Custom`].
    pub fn built_in() -> impl Iterator<Item = Self> {
        Self::ALL.iter().copied().filter(|&kind| kind != Self::Custom)
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Kind {
    type Err = ParseError;

    fn from_str(name: &str) -> Result<Self, ParseError> {
        let is_named = |kind: &Self| kind.name().eq_ignore_ascii_case(name.trim());
        Self::ALL.iter().copied().find(is_named).ok_or_else(|| {
            let names: Vec<_> = Self::built_in().map(Self::name).collect();
            let nearest =
                names.iter().min_by_key(|known| strsim::levenshtein(known, name)).unwrap_or(&"");
            ParseError(format!(
                "there is no kind {name:?}; the nearest is {nearest:?}, of: {}",
                names.join(", ")
            ))
        })
    }
}
