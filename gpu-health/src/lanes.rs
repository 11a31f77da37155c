//! A GPU has one lane for Infers, and one for loads and evicts.

use std::ops::{Index, IndexMut};

use clockwork_proto::ActionKind;
use serde::{Deserialize, Serialize};

/// A value for each of a GPU's lanes. Evicts share the lane of loads.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct ByLane<T> {
    pub infer: T,
    pub load: T,
}

/// The action that stands for each lane.
pub const LANES: [ActionKind; 2] = [ActionKind::Infer, ActionKind::LoadWeights];

impl<T> Index<ActionKind> for ByLane<T> {
    type Output = T;

    #[inline]
    fn index(&self, kind: ActionKind) -> &T {
        if kind == ActionKind::Infer { &self.infer } else { &self.load }
    }
}

impl<T> IndexMut<ActionKind> for ByLane<T> {
    #[inline]
    fn index_mut(&mut self, kind: ActionKind) -> &mut T {
        if kind == ActionKind::Infer { &mut self.infer } else { &mut self.load }
    }
}

/// As findings and their evidence spell it.
pub fn lane_name(kind: ActionKind) -> &'static str {
    if kind == ActionKind::Infer { "Infer" } else { "load" }
}
