//! Figures and outside text, as people read them.

use std::fmt;

/// Text from outside, cut short and with nothing that a terminal would act on.
pub fn printable(text: &str, max_chars: usize) -> String {
    let is_reordering = |c| matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}' | '\u{2028}' | '\u{2029}');
    let mut shown = String::new();
    for (index, c) in text.chars().enumerate() {
        match c {
            _ if index == max_chars => return shown + "...",
            _ if c.is_control() || is_reordering(c) => shown.extend(c.escape_default()),
            _ => shown.push(c),
        }
    }
    shown
}

/// A time in nanoseconds, shown to three digits with its unit.
#[derive(Clone, Copy, Debug)]
pub struct Nanos(pub f64);

impl fmt::Display for Nanos {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let units = [(1.0, "ns"), (1e3, "us"), (1e6, "ms")];
        let (size, unit) =
            units.into_iter().find(|(size, _)| self.0 / size < 999.5).unwrap_or((1e9, "s"));
        let value = self.0 / size;
        let decimals =
            if size == 1.0 { 0 } else { usize::from(value < 99.95) + usize::from(value < 9.995) };
        f.pad(&format!("{value:.decimals$} {unit}"))
    }
}

/// A whole number with its thousands set apart.
#[derive(Clone, Copy, Debug)]
pub struct Count(pub u64);

impl fmt::Display for Count {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut digits = self.0.to_string();
        for index in (1..digits.len()).rev().skip(2).step_by(3) {
            digits.insert(index, ',');
        }
        f.pad(&digits)
    }
}

/// A count with its noun: "1 GPU", "2 GPUs".
pub fn counting(count: u64, noun: &str) -> String {
    format!("{} {noun}{}", Count(count), if count == 1 { "" } else { "s" })
}

/// A figure, or a dash where there is none.
pub fn or_dash(figure: Option<impl fmt::Display>) -> String {
    figure.map_or_else(|| "-".into(), |figure| figure.to_string())
}

/// A rate, with one decimal or with its thousands set apart.
pub fn per_second(per_second: f64) -> String {
    if per_second < 1e4 {
        format!("{per_second:.1}")
    } else {
        Count(per_second.round() as u64).to_string()
    }
}

/// A number of bytes, shown with its unit.
#[derive(Clone, Copy, Debug)]
pub struct Size(pub f64);

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let units = [(1024.0, "KiB"), (1048576.0, "MiB")];
        let fits = |(size, _): &(f64, &str)| self.0.abs() / size < 1024.0;
        let (size, unit) = units.into_iter().find(fits).unwrap_or((1073741824.0, "GiB"));
        f.pad(&format!("{:.1} {unit}", self.0 / size))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn figures_round_into_the_right_unit() {
        let shown = [1.0, 999.6, 2_730_000.0, 9_996_000.0, 99_960_000.0, 43_200e9]
            .map(|ns| Nanos(ns).to_string());
        assert_eq!(shown, ["1 ns", "1.00 us", "2.73 ms", "10.0 ms", "100 ms", "43200 s"]);
        assert_eq!(
            [0, 999, 1_000, 12_345_678].map(|n| Count(n).to_string()),
            ["0", "999", "1,000", "12,345,678"]
        );
    }
}
