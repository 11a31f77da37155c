//! How long a request to an LLM is, where a trace says.

use std::num::NonZeroU32;

use stress_controller::{MAX_TOKENS, policies::Arrival};

use super::{TraceError, counts::parse_count, quoted, rows::Rows};

/// As their flags name them: `--prompt-column` and `--output-column`.
pub const ROLES: [&str; 2] = ["prompt", "output"];

/// In tokens, by role.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Lengths([Option<NonZeroU32>; 2]);

impl Lengths {
    /// An empty cell leaves the length to the run. A request that failed has 0, and asks for 1.
    pub fn read(rows: &Rows, columns: [Option<usize>; 2]) -> Result<Self, TraceError> {
        let read = |role: usize| {
            let Some(column) = columns[role].filter(|&it| !rows.cell(it).is_empty()) else {
                return Ok(None);
            };
            let count = parse_count(rows.cell(column)).filter(|&count| count <= MAX_TOKENS);
            count.map(|count| NonZeroU32::new(count.max(1))).ok_or_else(|| {
                rows.problem(format!(
                    "the length {} is no whole number from 0 to {MAX_TOKENS} in plain digits; if {} does not count tokens, pass --{}-column ''",
                    quoted(rows.cell(column)),
                    rows.names(&[column]),
                    ROLES[role]
                ))
            })
        };
        Ok(Self([read(0)?, read(1)?]))
    }

    pub fn apply(self, arrival: Arrival) -> Arrival {
        let [prompt, output] = self.0.map(|count| count.map(NonZeroU32::get));
        let arrival = prompt.into_iter().fold(arrival, Arrival::prompt_tokens);
        output.into_iter().fold(arrival, Arrival::output_tokens)
    }
}
