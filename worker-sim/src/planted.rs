//! Decides when a worker's faults strike.

use clockwork_proto::ActionKind;
use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus};

use crate::fault::{Kind, Settings};

pub(crate) struct Planted {
    /// `count` is what each has left.
    faults: Vec<Settings>,
    /// When the first connection came, from which the faults' times count.
    origin_ns: Option<u64>,
    pub random: Xoshiro256PlusPlus,
}

/// A fault that struck.
#[derive(Clone, Copy)]
pub(crate) struct Strike {
    pub kind: Kind,
    pub by: f64,
    pub time_ns: i64,
    pub status: clockwork_proto::Status,
    /// How long the fault has been active.
    pub age_ns: u64,
}

impl Planted {
    pub fn new(faults: impl Iterator<Item = Settings>, seed: u64) -> Self {
        Self {
            faults: faults.collect(),
            origin_ns: None,
            random: Xoshiro256PlusPlus::seed_from_u64(seed),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.faults.is_empty()
    }

    pub fn start_clock(&mut self, now_ns: u64) {
        self.origin_ns.get_or_insert(now_ns);
    }

    pub fn of_kind(&self, kind: Kind) -> impl Iterator<Item = &Settings> {
        self.faults.iter().filter(move |fault| fault.kind == kind)
    }

    /// The faults of a kind that are in their period, on this GPU.
    pub fn active(&self, kind: Kind, gpu: u32, now_ns: u64) -> impl Iterator<Item = &Settings> {
        self.of_kind(kind).filter(move |fault| age_ns(fault, self.origin_ns, gpu, now_ns).is_some())
    }

    pub fn is_active(&self, kind: Kind, gpu: u32, now_ns: u64) -> bool {
        self.active(kind, gpu, now_ns).next().is_some()
    }

    /// For how long the oldest fault of a kind has been active on this GPU; 0 if none is.
    pub fn longest_active_ns(&self, kind: Kind, gpu: u32, now_ns: u64) -> u64 {
        let ages = self.of_kind(kind).filter_map(|it| age_ns(it, self.origin_ns, gpu, now_ns));
        ages.max().unwrap_or(0)
    }

    /// When faults of a kind begin and end.
    pub fn periods(&self, kind: Kind) -> impl Iterator<Item = (u64, u64)> {
        self.of_kind(kind).filter_map(|fault| {
            let begin_ns = self.origin_ns? + fault.from_ns;
            Some((begin_ns, begin_ns.saturating_add(fault.for_ns)))
        })
    }

    /// Gives each fault of these kinds its chance at one action.
    pub fn strikes(
        &mut self,
        kinds: &[Kind],
        gpu: u32,
        action: ActionKind,
        now_ns: u64,
    ) -> Vec<Strike> {
        self.strikes_where(gpu, now_ns, |fault| {
            kinds.contains(&fault.kind) && fault.action.is_none_or(|only| only == action)
        })
    }

    pub fn strikes_where(
        &mut self,
        gpu: u32,
        now_ns: u64,
        applies: impl Fn(&Settings) -> bool,
    ) -> Vec<Strike> {
        let mut strikes = Vec::new();
        for fault in self.faults.iter_mut().filter(|fault| applies(fault)) {
            if let Some(age_ns) = age_ns(fault, self.origin_ns, gpu, now_ns)
                && fault.count > 0
                && self.random.random_bool(fault.rate)
            {
                fault.count -= 1;
                strikes.push(Strike {
                    kind: fault.kind,
                    by: fault.by,
                    time_ns: fault.time_ns,
                    status: fault.status,
                    age_ns,
                });
            }
        }
        strikes
    }
}

fn age_ns(fault: &Settings, origin_ns: Option<u64>, gpu: u32, now_ns: u64) -> Option<u64> {
    let age_ns = now_ns.checked_sub(origin_ns? + fault.from_ns)?;
    (age_ns < fault.for_ns && fault.gpu.is_none_or(|only| only == gpu)).then_some(age_ns)
}
