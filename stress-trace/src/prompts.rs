//! The prompts that a trace gives: their text, or the blocks that they have in common.

use serde_json::Value;
use stress_controller::{MAX_TOKENS, policies::TracePrompt};

use super::{TraceError, lengths::Lengths, names, quoted, rows::Rows};

const MAX_BYTES: usize = 2 << 30;
/// Mooncake's blocks. Other traces have smaller ones.
const LARGEST_BLOCK: u32 = 512;

#[derive(Default)]
pub struct Prompts {
    all: Vec<TracePrompt>,
    bytes: usize,
    /// The most tokens that any row has for each of its ids.
    fullest_block: Option<u32>,
}

impl Prompts {
    /// Gives `lengths` the number of the row's prompt. An empty cell leaves the prompt to the run.
    pub fn read(
        &mut self,
        rows: &Rows,
        column: usize,
        lengths: &mut Lengths,
    ) -> Result<(), TraceError> {
        let cell = String::from_utf8_lossy(rows.row.get(column));
        if matches!(cell.trim(), "" | "[]") {
            return Ok(());
        }
        let prompt = if rows.name(column) == names::MOONCAKE {
            let ids: Vec<i128> = serde_json::from_str(&cell).map_err(|_| {
                rows.problem(format!(
                    "the hash_ids {} are no list of whole numbers",
                    quoted(&*cell)
                ))
            })?;
            let whole = (ids.len() as u32).saturating_mul(LARGEST_BLOCK).min(MAX_TOKENS);
            let each = lengths.prompt_or(whole).div_ceil(ids.len().max(1) as u32);
            self.fullest_block = self.fullest_block.max(Some(each));
            self.bytes += 8 * ids.len();
            TracePrompt::Blocks { ids: ids.into_iter().map(|id| id as u64).collect(), tokens: 0 }
        } else {
            self.bytes += cell.len();
            let list: Vec<Value> = serde_json::from_str(&cell).unwrap_or_default();
            let has_roles = list.iter().all(|message| message["role"].is_string());
            match list.iter().any(|message| message["role"] == "user") {
                true if has_roles => TracePrompt::Messages(cell.into()),
                _ if names::plain(rows.name(column)) == "messages" => {
                    return Err(rows.problem(
                        "its messages are no list in which each has a role, and one is the user's",
                    ));
                }
                _ => TracePrompt::Text(cell.into()),
            }
        };
        self.bytes += size_of::<TracePrompt>();
        if self.bytes > MAX_BYTES {
            return Err(rows.problem(
                "a trace's prompts can take 2 GiB; pass --text-column '' to leave them out",
            ));
        }
        lengths.prompt_number = Some(self.all.len() as u32);
        self.all.push(prompt);
        Ok(())
    }

    /// Also says how the column was read. Only a prompt's last block is short, so the fullest that
    /// any row shows is over half the size, which is a power of two.
    pub fn finish(mut self, name: &str) -> (Vec<TracePrompt>, String) {
        let Some(fullest) = self.fullest_block else {
            return (self.all, format!("prompts from {name} (--text-column)"));
        };
        let size = fullest.next_power_of_two().min(LARGEST_BLOCK);
        for prompt in &mut self.all {
            if let TracePrompt::Blocks { tokens, .. } = prompt {
                *tokens = size;
            }
        }
        (self.all, format!("shared prefixes from {name}, in blocks of {size} tokens"))
    }
}
