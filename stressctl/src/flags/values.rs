//! Flag values with units. Each prints, and is stored, in a form that parses again.

use std::{fmt, str::FromStr, time::Duration};

use serde::{Serialize, Serializer};
use stress_controller::findings::Kind;

/// A duration with its unit: `500us`, `1.5s`, `1h 30m`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span(pub Duration);

impl FromStr for Span {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        humantime::parse_duration(text.trim())
            .map(Self)
            .map_err(|_| "expected a duration with its unit, such as 500us, 15ms, 2s or 1h".into())
    }
}

impl fmt::Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        humantime::format_duration(self.0).fmt(f)
    }
}

/// A [`Span`], or `forever`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RunLength(pub Option<Duration>);

impl FromStr for RunLength {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.trim() {
            word if word.eq_ignore_ascii_case("forever") => Ok(Self(None)),
            span => Ok(Self(Some(span.parse::<Span>().map_err(|why| why + ", or forever")?.0))),
        }
    }
}

impl fmt::Display for RunLength {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            Some(length) => Span(length).fmt(f),
            None => f.write_str("forever"),
        }
    }
}

/// `10%` or `0.1`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Share(pub f64);

impl FromStr for Share {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        // A bare 10 would be 1,000%, which silences a check that its user meant to set to 10%.
        let (number, whole, most) =
            text.trim().strip_suffix('%').map_or((text, 1.0, 1.0), |number| (number, 100.0, 1e6));
        let number =
            number.trim().parse::<f64>().ok().filter(|number| (0.0..most).contains(number));
        number.map(|number| Self(number / whole)).ok_or_else(|| {
            "expected a percentage such as 10%, or a fraction under 1 such as 0.1".into()
        })
    }
}

impl fmt::Display for Share {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // As an f32, so that 7% does not print as 7.000000000000001%.
        write!(f, "{}%", (self.0 * 100.0) as f32)
    }
}

/// Any value that is stored as it is spelled.
#[derive(Clone, Debug, PartialEq)]
pub struct Spelled<T>(pub T);

impl<T: FromStr> FromStr for Spelled<T> {
    type Err = T::Err;

    fn from_str(text: &str) -> Result<Self, T::Err> {
        text.parse().map(Self)
    }
}

impl<T: fmt::Display> Serialize for Spelled<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&self.0)
    }
}

macro_rules! stored_as_spelled {
    ($($type:ty),*) => {$(
        impl Serialize for $type {
            fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }
    )*};
}
stored_as_spelled!(Span, RunLength, Share);

/// A kind of finding, or with `warning`, any that is a warning.
#[derive(Clone, Copy, Debug)]
pub struct FailOn(pub Option<Kind>);

impl FromStr for FailOn {
    type Err = gpu_health::ParseError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let is_any = matches!(&*text.trim().to_lowercase(), "warning" | "warnings");
        (!is_any).then(|| text.parse()).transpose().map(Self)
    }
}

impl Serialize for FailOn {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&self.0.map_or("warning".into(), |kind| kind.to_string()))
    }
}

/// What is stored in place of text that may be a secret.
pub const WITHHELD: &str = "(withheld)";

/// Stores a JSON flag with its names, numbers and switches, and without its strings.
pub fn without_strings<S: serde::Serializer>(
    json: &Option<String>,
    serializer: S,
) -> Result<S::Ok, S::Error> {
    fn withhold(value: &mut serde_json::Value) {
        match value {
            serde_json::Value::String(text) => *text = WITHHELD.into(),
            serde_json::Value::Array(all) => all.iter_mut().for_each(withhold),
            serde_json::Value::Object(all) => all.values_mut().for_each(withhold),
            _ => {}
        }
    }
    let withheld = json.as_ref().map(|json| {
        let mut value = serde_json::from_str(json).unwrap_or(WITHHELD.into());
        withhold(&mut value);
        value.to_string()
    });
    withheld.serialize(serializer)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_number_without_its_unit_is_refused() {
        assert!(
            "10".parse::<Span>().is_err()
                && "10".parse::<Share>().is_err()
                && "NaN%".parse::<Share>().is_err()
        );
        assert_eq!("1.5s".parse(), Ok(Span(Duration::from_millis(1500))));
        assert_eq!(
            ("0.07".parse::<Share>().unwrap().to_string(), "forever".parse()),
            ("7%".into(), Ok(RunLength(None)))
        );
    }

    #[test]
    fn a_choice_is_taken_in_any_case() {
        assert_eq!("Forever".parse(), Ok(RunLength(None)));
        let kind = |text: &str| text.parse::<FailOn>().unwrap().0.map(|kind| kind.to_string());
        assert_eq!((kind("ECC"), kind("Warning")), (Some("ecc".into()), None));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn what_is_stored_parses_again(ns: u64, percent in 0.0..1e5f64) {
            let span = Span(Duration::from_nanos(ns));
            prop_assert_eq!(span.to_string().parse(), Ok(span));
            let share: Share = Share(percent / 100.0).to_string().parse().unwrap();
            prop_assert!((share.0 * 100.0 - percent).abs() <= percent * 1e-6);
        }
    }
}
