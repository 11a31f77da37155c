//! How long a request to an LLM is, where a trace says.

use std::num::NonZeroU32;

use stress_controller::{MAX_TOKENS, policies::Arrival};

use super::{TraceError, counts::parse_count, quoted, rows::Rows};

/// As their flags name them: `--prompt-column` and `--output-column`.
pub const ROLES: [&str; 2] = ["prompt", "output"];

/// Tokens by role, and which prompt has them.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Lengths {
    tokens: [Option<NonZeroU32>; 2],
    /// Among the trace's prompts.
    pub prompt_number: Option<u32>,
}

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
        Ok(Self { tokens: [read(0)?, read(1)?], prompt_number: None })
    }

    /// The prompt's length, which becomes `count` if the row gave none.
    pub fn prompt_or(&mut self, count: u32) -> u32 {
        self.tokens[0].get_or_insert(NonZeroU32::new(count).unwrap_or(NonZeroU32::MIN)).get()
    }

    /// `first_prompt` is added to the prompt's number.
    pub fn apply(self, arrival: Arrival, first_prompt: u32) -> Arrival {
        let number = self.prompt_number.map(|number| number.wrapping_add(first_prompt));
        let arrival = number.into_iter().fold(arrival, Arrival::prompt);
        let [prompt, output] = self.tokens.map(|count| count.map(NonZeroU32::get));
        let arrival = prompt.into_iter().fold(arrival, Arrival::prompt_tokens);
        output.into_iter().fold(arrival, Arrival::output_tokens)
    }
}
