//! Rows that add up other rows, and so would count their requests twice.

use super::names::plain;

const TOTALS: [&str; 5] = ["total", "totals", "grandtotal", "grandtotals", "subtotal"];
/// These might be a function's name, so the row must add up too.
const MAYBE_TOTALS: [&str; 10] =
    ["", "sum", "all", "overall", "result", "summe", "gesamt", "gesamtergebnis", "总计", "合计"];
const LONGEST_LABEL: usize = 40;

fn label(cell: &[u8]) -> Option<String> {
    (cell.len() <= LONGEST_LABEL).then(|| plain(&String::from_utf8_lossy(cell)))
}

pub fn is_label(cell: &[u8]) -> bool {
    matches!(cell.first().map(u8::to_ascii_lowercase), Some(b't' | b'g' | b's'))
        && label(cell).is_some_and(|label| TOTALS.contains(&&*label))
}

/// Whether a row's first label says that it is a total. A pivot table ends each group with its name
/// and `Total`, and leaves the other labels empty.
pub fn labels_say_so<'a>(labels: impl ExactSizeIterator<Item = &'a [u8]>) -> bool {
    let has_groups = labels.len() > 1;
    let mut labels = labels.filter(|label| !label.is_empty());
    labels.next().is_some_and(|first| {
        is_label(first) || (has_groups && first.ends_with(b" Total") && labels.next().is_none())
    })
}

/// Whether a row with these labels is a total if it is the sum of the others.
pub fn labels_allow_it<'a>(mut labels: impl Iterator<Item = &'a [u8]> + Clone) -> bool {
    let is_vague = |label: String| MAYBE_TOTALS.contains(&&*label) || label.starts_with("total");
    labels.clone().any(is_label) || labels.all(|cell| label(cell).is_some_and(is_vague))
}

/// Those that were left out.
#[derive(Default)]
pub struct Totals {
    rows: u64,
    last_line: u64,
}

impl Totals {
    pub fn leave_out(&mut self, line: u64) {
        (self.rows, self.last_line) = (self.rows + 1, line);
    }

    pub fn clause(&self) -> Option<String> {
        match self.rows {
            0 => None,
            1 => Some(format!("the total on line {} left out", self.last_line)),
            rows => {
                Some(format!("{rows} rows of totals left out, the last on line {}", self.last_line))
            }
        }
    }
}
