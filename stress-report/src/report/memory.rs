//! Inference servers' memory from unload to unload.

use maud::{Markup, html};
use stress_controller::report::{Memory, MemorySample};

use super::page::{figure, text};
use crate::chart::{Axis, Series, line_chart};

const MAX_CHARTS: usize = 16;
const MEBIBYTE: f64 = 1048576.0;

pub(super) fn section(memory: &[Memory]) -> Markup {
    let growth = |memory: &Memory| memory.bytes_per_reload.unwrap_or(f64::MIN);
    let mut shown: Vec<_> = memory.iter().collect();
    shown.sort_by(|a, b| growth(b).total_cmp(&growth(a)));
    html! {
        @if !shown.is_empty() {
            h2 { "Memory after each unload" }
            div.pair {
                @for memory in shown.iter().take(MAX_CHARTS) {
                    section {
                        (chart(memory))
                        p.aside {
                            (text(&memory.worker)) ": "
                            @match memory.bytes_per_reload {
                                Some(bytes) => (format!("{:+.2} MiB a reload of any model, over the later half of the cycles.", bytes / MEBIBYTE)),
                                None => "too few cycles to judge.",
                            }
                        }
                    }
                }
            }
            @if shown.len() > MAX_CHARTS {
                p.aside { "These are the " (MAX_CHARTS) " that grew most, of " (shown.len()) "." }
            }
        }
    }
}

/// Points do not name their model: what one leaks on loading shows after another's unload.
fn chart(memory: &Memory) -> Markup {
    let point = |sample: &MemorySample| (sample.unload as f64, sample.bytes as f64 / MEBIBYTE);
    let series = [Series::new("held by the server", memory.samples.iter().map(point))];
    figure(line_chart(&text(&memory.source), &Axis::new("unloads"), &Axis::new("MiB"), &series))
}
