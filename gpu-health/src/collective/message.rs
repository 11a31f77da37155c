//! The input and the output of an Infer of `burn/allreduce` or `burn/network`.
//!
//! One Infer speaks for a whole node. Each message is JSON, padded with spaces to the one size that
//! the protocol allows a model.

use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::text::printable;

/// The size of every input and output.
pub const MESSAGE_BYTES: usize = 2048;
/// The most cards of one node that take part.
pub const MAX_CARDS: usize = 256;
/// NCCL's name for its transport over TCP.
pub const SOCKETS: &str = "Socket";
const LONGEST_MS: u64 = 3_600_000;
const MAX_RANKS: u32 = 1 << 20;

/// What a node is to do. It must have answered within `limit_ms`.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[allow(missing_docs)]
pub enum Order {
    /// Gets these cards ready, and ends whatever an earlier order left. One node of a group also
    /// makes the id by which the others find it.
    Prepare { gpus: Vec<u32>, makes_id: bool, limit_ms: u64 },
    /// Gives those cards consecutive ranks, and has them sum for `measure_ms`.
    Run { id: Vec<u8>, first_rank: u32, ranks: u32, measure_ms: u64, limit_ms: u64 },
}

impl Order {
    /// NCCL's id has this size.
    pub const MAX_ID_BYTES: usize = 128;

    /// Reads one, and checks it against a worker with that many cards.
    pub fn read(input: &[u8], cards: usize) -> Result<Self, String> {
        let order = Self::decode(input).map_err(|error| {
            format!("this model takes the orders of `stressctl check`: {error}")
        })?;
        let (is_valid, limit_ms) = match &order {
            Self::Prepare { gpus, limit_ms, .. } => {
                let is_listed = gpus.last().is_some_and(|&last| (last as usize) < cards);
                (is_listed && gpus.is_sorted_by(|a, b| a < b) && gpus.len() <= MAX_CARDS, limit_ms)
            }
            Self::Run { first_rank, ranks, measure_ms, limit_ms, .. } => (
                first_rank < ranks && (2..=MAX_RANKS).contains(ranks) && measure_ms <= limit_ms,
                limit_ms,
            ),
        };
        match is_valid && *limit_ms <= LONGEST_MS {
            true => Ok(order),
            false => Err("the order's GPUs, ranks or times are out of range".into()),
        }
    }

    /// The limit for a time that may be longer than an order allows.
    pub fn limit_ms(time: std::time::Duration) -> u64 {
        time.as_millis().min(LONGEST_MS.into()) as u64
    }
}

/// What came of an order.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Reply {
    /// It is prepared. The id is empty unless it was to make one.
    Ready(Vec<u8>),
    /// It cannot take part, and may be sound.
    Unable(String),
    /// It failed or hung, and has been ended.
    Failed(String),
    /// It came to its end.
    Measured(Measured),
}

/// What one node saw of an all-reduce.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Measured {
    /// Bus bandwidth, as nccl-tests defines it.
    pub gb_s: f64,
    /// The time for 8 bytes.
    pub latency_ns: u64,
    /// One of the wrong sums, if there were any.
    pub wrong: Option<String>,
    /// The cards that saw them.
    pub wrong_on: Vec<u32>,
    /// What NCCL chose.
    pub transport: Option<String>,
    /// The user's settings left it no other choice.
    pub is_forced: bool,
    /// The ports that it used, where NCCL says.
    pub ports: Vec<String>,
}

/// An [`Order`] or a [`Reply`].
pub trait Message: Serialize + DeserializeOwned {
    /// As it is sent. One that is too long is cut, and is then refused by its reader.
    fn encode(&self) -> Vec<u8> {
        let mut bytes = serde_json::to_vec(self).unwrap_or_default();
        bytes.resize(MESSAGE_BYTES, b' ');
        bytes
    }

    /// The error is fit to print.
    fn decode(bytes: &[u8]) -> Result<Self, String> {
        match bytes.len() {
            MESSAGE_BYTES => {
                serde_json::from_slice(bytes).map_err(|error| printable(&error.to_string(), 200))
            }
            other => Err(format!("it has {other} bytes instead of {MESSAGE_BYTES}")),
        }
    }
}

impl Message for Order {}
impl Message for Reply {}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_order_is_checked_against_the_worker() {
        let prepare = |gpus: Vec<u32>| Order::Prepare { gpus, makes_id: true, limit_ms: 1 };
        let run = |first_rank, ranks, limit_ms| Order::Run {
            id: vec![255; 128],
            first_rank,
            ranks,
            measure_ms: 1,
            limit_ms,
        };
        let reads = |order: Order| Order::read(&order.encode(), 4096).is_ok();
        assert!(reads(prepare((3840..4096).collect())) && reads(run(1, 2, 1)));
        let bad = [vec![], vec![4096], vec![1, 1]].map(prepare);
        let worse = [run(2, 2, 1), run(0, 1, 1), run(0, 2, 0), run(0, 2, u64::MAX)];
        assert!(!bad.into_iter().chain(worse).any(reads));
        assert!(Order::read(b"", 1).is_err() && Order::read(&[0xff; MESSAGE_BYTES], 1).is_err());
    }
}
