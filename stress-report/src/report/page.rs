//! What every page shares. `html!` escapes whatever it is given, so outside text stays text.

use maud::{DOCTYPE, Markup, PreEscaped, html};
use serde_json::Value;
use stress_controller::print::{Count, Nanos, printable};

pub const NO_WEAR: &str = "no card is wearing";
const TEXT_CHARS: usize = 600;
const SETTING_CHARS: usize = 2000;

/// Outside text, cut short and with its control characters spelled out.
pub fn text(outside: &str) -> String {
    printable(outside, TEXT_CHARS)
}

/// `1 GPU`, or `2 GPUs`.
pub fn counted(count: usize, noun: &str) -> String {
    format!("{} {noun}{}", Count(count as u64), if count == 1 { "" } else { "s" })
}

pub fn time(ns: Option<f64>) -> String {
    ns.map_or_else(|| "-".into(), |ns| Nanos(ns).to_string())
}

pub fn rate(per_second: Option<f64>) -> String {
    match per_second {
        None => "-".into(),
        Some(rate) if rate < 10.0 => format!("{rate:.2}/s"),
        Some(rate) if rate < 1000.0 => format!("{rate:.1}/s"),
        Some(rate) => format!("{}/s", Count(rate.round() as u64)),
    }
}

/// Rounded down, so that 100% means all.
pub fn share(part: u64, whole: u64) -> String {
    match whole {
        0 => "-".into(),
        _ => format!("{:.2}%", (1e4 * part as f64 / whole as f64).floor() / 1e2),
    }
}

/// A chart from [`line_chart`](crate::chart::line_chart), which has escaped its own text.
pub fn figure(svg: String) -> Markup {
    html! { figure { (PreEscaped(svg)) } }
}

/// A setting as it would be typed, or `None` if it is not set.
pub fn spelled(value: &Value) -> Option<String> {
    match value {
        Value::Null => None,
        Value::String(text) => Some(text.clone()),
        Value::Array(values) => {
            values.iter().filter_map(spelled).reduce(|all, one| all + ", " + &one)
        }
        other => Some(other.to_string()),
    }
}

pub fn settings(settings: &Value) -> Markup {
    html! {
        h2 { "Settings" }
        dl.settings {
            @for (key, value) in settings.as_object().into_iter().flatten() {
                @if let Some(value) = spelled(value) {
                    div.long[value.len() > 100] { dt { (text(key)) } dd { (printable(&value, SETTING_CHARS)) } }
                }
            }
        }
    }
}

/// The class that colours a verdict. Only a bare PASS is green.
pub fn tone(verdict: &str) -> &'static str {
    match verdict {
        "PASS" | NO_WEAR => "pass",
        _ if verdict.starts_with("FAIL") => "failure",
        _ => "warning",
    }
}

/// `verdict` is a [`headline`](stress_controller::report::Summary::headline).
pub fn document(subject: &str, verdict: &str, details: Markup, body: Markup) -> String {
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'";
                title { "stressctl " (subject) ": " (verdict) }
                style { (PreEscaped(include_str!("style.css"))) }
            }
            body {
                header {
                    h1 class=(tone(verdict)) { (verdict) }
                    div { b { "stressctl " (subject) } br; (details) }
                }
                (body)
                footer.aside { "Written by stressctl " (env!("CARGO_PKG_VERSION")) }
            }
        }
    };
    page.into_string()
}
