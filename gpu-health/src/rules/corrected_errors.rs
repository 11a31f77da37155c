//! `ecc`: a card's memory is wearing out, though every error so far was corrected.

use super::{Needs, Rule};
use crate::{Conclusion, Evidence, Finding, Kind, NextAction, text::Count};

pub(super) const RULE: Rule = Rule::new(Kind::Ecc, Needs::Facts, |case| case.each(judge));

/// The limit in Azure's node checks.
const MOST_CORRECTED: u64 = 20_000_000;
/// A sound card has a few in a month. A flood is at least this many, and comes at least this fast.
const FLOOD: u64 = 1000;
const FLOOD_PER_SECOND: f64 = 10.0;
/// DCGM's limit. The card can retire 64.
const MOST_RETIRED: u64 = 63;

/// It clears no GPU: that is for the count of uncorrected errors.
fn judge(Evidence { facts, read_ns, .. }: &Evidence) -> Conclusion {
    let (rise, &total) = (facts.ecc_corrected.rise(), facts.ecc_corrected.highest().unwrap_or(&0));
    let seconds = read_ns.map_or(0.0, |[first, last]| last.saturating_sub(first) as f64 / 1e9);
    let corrected = if rise >= FLOOD && rise as f64 >= FLOOD_PER_SECOND * seconds {
        Some((rise, format!("in {seconds:.1} s")))
    } else {
        (total >= MOST_CORRECTED).then(|| (total, "since its driver was loaded".into()))
    };
    let corrected = corrected.map(|(count, period)| {
        Finding::new(format!("it corrected {} ECC errors {period}", Count(count)))
            .text("cause", "corrected-errors")
            .count("count", count)
    });
    let retired =
        facts.retired_pages.highest().filter(|&&pages| pages >= MOST_RETIRED).map(|&pages| {
            Finding::new(format!(
                "it has retired {pages} pages of its memory, and can retire no more than 64"
            ))
            .remedy("Take the card out of service, and send this report to its vendor.")
            .action(NextAction::Replace)
            .text("cause", "retired-pages")
            .count("retired_pages", pages)
        });
    let pending = (facts.retirement_pending.highest() == Some(&true)).then(|| {
        Finding::new("a bad page of its memory waits to be retired")
            .remedy("Reset the card (nvidia-smi -r), which retires the page, and run again.")
            .text("cause", "retirement-pending")
    });
    Conclusion::found_or(
        [retired, pending, corrected].into_iter().flatten(),
        Conclusion::NotApplicable,
    )
}
