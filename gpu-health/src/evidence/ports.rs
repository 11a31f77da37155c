//! A machine's ports over a run.

use serde::{Deserialize, Serialize};

use super::Evidence;
use crate::{
    Facts,
    facts::{Link, MAX_PORTS, Port, PortState, Track},
};

/// Every reading of one [`Port`].
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
#[allow(missing_docs)]
pub struct PortEvidence {
    pub state: Track<PortState>,
    /// Only while it was active, since a port that is down gives a nominal rate.
    pub gbit_s: Track<f64>,
    pub adapter: Track<String>,
    pub pcie: Track<Link>,
    pub errors: Track<u64>,
    pub downs: Track<u64>,
}

impl PortEvidence {
    pub(crate) fn is_active(&self) -> bool {
        self.state.current() == Some(&PortState::Active)
    }

    pub(crate) fn was_active(&self) -> bool {
        self.state.highest() == Some(&PortState::Active)
    }
}

impl Evidence {
    pub(super) fn read_ports(&mut self, facts: &Facts) {
        if facts.rdma_ports.is_none() {
            return;
        }
        for name in facts.ports.keys() {
            if self.ports.len() < MAX_PORTS && !self.ports.contains_key(name) {
                self.ports.insert(name.clone(), PortEvidence::default());
            }
        }
        for (name, seen) in &mut self.ports {
            let Port { state, gbit_s, adapter, pcie, errors, downs } =
                facts.ports.get(name).cloned().unwrap_or_default();
            seen.state.add(state);
            seen.gbit_s.add(gbit_s.filter(|_| state == Some(PortState::Active)));
            seen.adapter.add(adapter);
            seen.pcie.add(pcie);
            seen.errors.add(errors);
            seen.downs.add(downs);
        }
    }
}
