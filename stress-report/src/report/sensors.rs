//! Cards' clocks, power and temperatures over a run, with a check's steps marked.

use maud::{Markup, html};
use stress_controller::report::{GpuSummary, Reading, Step};

use super::page::figure;
use crate::chart::{Axis, Series, line_chart};

pub(super) fn charts(gpus: &[(String, &GpuSummary)], steps: &[Step]) -> Markup {
    let readings = || gpus.iter().flat_map(|(_, gpu)| &gpu.readings);
    let is_long = readings().any(|reading| reading.at_ns > 300_000_000_000);
    let (unit, unit_ns) = if is_long { ("minutes", 60e9) } else { ("seconds", 1e9) };
    let marks = steps.iter().map(|step| (step.from_ns as f64 / unit_ns, step.name.clone()));
    let time = Axis::new(unit).marks(marks);
    let chart = |title, label, pick: fn(&Reading) -> Option<f64>| {
        let point = |it: &Reading| (it.at_ns as f64 / unit_ns, pick(it).unwrap_or(f64::NAN));
        let lines =
            gpus.iter().map(|(name, gpu)| Series::new(name, gpu.readings.iter().map(point)));
        html! {
            @if readings().any(|reading| pick(reading).is_some()) {
                (figure(line_chart(title, &time, &Axis::new(label), &Vec::from_iter(lines))))
            }
        }
    };
    html! {
        @if gpus.iter().any(|(_, gpu)| gpu.readings.len() > 2) {
            div.sensors {
                (chart("Clock", "MHz", |reading| reading.clock_mhz))
                (chart("Power", "W", |reading| reading.power_w))
                (chart("Temperature", "°C", |reading| reading.temperature_c))
            }
            p.aside {
                "Where a point covers several readings, it has the lowest clock and the highest power and temperature. A clock that falls at the power limit is normal."
            }
        }
    }
}
