//! Reads a card's facts. One that is missing or malformed is `None`, and never taken for sound.

use std::collections::BTreeMap;

#[derive(Clone, Copy)]
pub(super) struct Facts<'a>(pub &'a BTreeMap<String, String>);

impl<'a> Facts<'a> {
    pub fn text(self, key: &str) -> Option<&'a str> {
        self.0.get(key).map(|value| value.trim()).filter(|value| !value.is_empty())
    }

    pub fn count(self, key: &str) -> Option<u64> {
        self.text(key)?.parse().ok()
    }

    pub fn number(self, key: &str) -> Option<f64> {
        self.text(key)?.parse().ok().filter(|number| (0.0..1e12).contains(number))
    }

    /// Spelled like `Gen5 x16`.
    pub fn link(self, key: &str) -> Option<Link> {
        let (generation, width) = self.text(key)?.strip_prefix("Gen")?.split_once(" x")?;
        let link = Link { generation: generation.parse().ok()?, width: width.parse().ok()? };
        (link.generation > 0 && link.width > 0).then_some(link)
    }
}

/// A PCIe link.
#[derive(Clone, Copy, Debug)]
pub(super) struct Link {
    pub generation: u8,
    pub width: u8,
}

impl Link {
    /// Its raw bits in a nanosecond, one way.
    pub fn gigabits(self) -> f64 {
        let by_generation = [2.5, 5.0, 8.0, 16.0, 32.0, 64.0];
        by_generation[usize::from(self.generation).min(by_generation.len()) - 1]
            * f64::from(self.width)
    }
}

impl std::fmt::Display for Link {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Gen{} x{}", self.generation, self.width)
    }
}
