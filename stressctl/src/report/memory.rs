//! Inference servers' memory from unload to unload.

use maud::{Markup, html};
use stress_controller::report::{Memory, MemorySample};

use super::page::{figure, text};
use crate::chart::{Axis, Series, line_chart};

const MAX_CHARTS: usize = 16;
const MAX_LINES: usize = 8;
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

/// Models differ in size, so each has its own markers on the one line.
fn chart(memory: &Memory) -> Markup {
    let point = |sample: &MemorySample| (sample.unload as f64, sample.bytes as f64 / MEBIBYTE);
    let mut series = vec![Series::new("held", memory.samples.iter().map(point))];
    let mut models: Vec<_> = memory.samples.iter().map(|sample| &sample.model).collect();
    models.sort_unstable();
    models.dedup();
    if (2..MAX_LINES).contains(&models.len()) {
        series.extend(models.into_iter().map(|model| {
            let samples = memory.samples.iter().filter(|sample| sample.model == *model);
            Series::new(format!("after {model}"), samples.map(point)).dots()
        }));
    }
    figure(line_chart(&text(&memory.source), &Axis::new("unloads"), &Axis::new("MiB"), &series))
}
