//! All that a simulated model needs of an input is its hash, so nothing else is kept of it.
//!
//! Expanding an image takes ten times as long as receiving it, and Clockwork's scheduler draws its
//! images from a fixed set. So each thread remembers what the blocks that it has seen came to.

use std::{cell::RefCell, collections::HashMap};

use bytes::Bytes;
use twox_hash::{XxHash3_64, XxHash3_128};
use worker_core::{Block, Failure, Inputs};

/// They take 2 MiB. With one more, all are forgotten.
const REMEMBERED_BLOCKS: usize = 50_000;
/// Room for a larger input is given back after each use.
const KEPT_ROOM_BYTES: usize = 16 << 20;

thread_local! {
    static REMEMBERED: RefCell<HashMap<Fingerprint, u64>> = RefCell::default();
    static ROOM: RefCell<Vec<u8>> = RefCell::default();
}

/// Stands for a block, and for the model that it is meant for.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Fingerprint(u128);

impl Fingerprint {
    pub fn recall(self) -> Option<u64> {
        REMEMBERED.with_borrow(|digests| digests.get(&self).copied())
    }

    pub fn remember(self, digest: u64) {
        REMEMBERED.with_borrow_mut(|digests| {
            if digests.len() == REMEMBERED_BLOCKS {
                digests.clear();
            }
            digests.insert(self, digest);
        });
    }
}

/// Hashes one model's inputs.
#[derive(Clone, Copy)]
pub(crate) struct Digester {
    pub model_key: u64,
    pub input_bytes: usize,
}

impl Digester {
    /// Eight bytes for each input. `known` has those of the blocks that were worked out already.
    pub fn of_batch(self, inputs: Inputs<'_>, known: &[Option<u64>]) -> Result<Bytes, Failure> {
        let mut digests = Vec::with_capacity(inputs.batch_size());
        if let Some(plain) = inputs.plain() {
            digests.extend(plain.chunks(self.input_bytes).map(|input| self.of_plain(input)));
        }
        for (index, block) in inputs.blocks().enumerate() {
            digests.push(match known.get(index) {
                Some(&Some(digest)) => digest,
                _ => self.of_block(&block)?,
            });
        }
        if digests.len() < inputs.batch_size() {
            digests.resize(inputs.batch_size(), self.of_plain(&vec![0; self.input_bytes]));
        }
        // A model that takes no input gives no output.
        let digests = digests.into_iter().filter(|_| self.input_bytes > 0);
        Ok(digests.map(u64::to_le_bytes).collect::<Vec<_>>().into_flattened().into())
    }

    pub fn fingerprint(self, block: &Block) -> Fingerprint {
        let seed = self.model_key ^ self.input_bytes as u64;
        Fingerprint(XxHash3_128::oneshot_with_seed(seed, &block.bytes))
    }

    /// The slow way, which is the only one that can refuse a block.
    pub fn expand(self, block: &Block) -> Result<u64, Failure> {
        ROOM.with_borrow_mut(|room| {
            room.resize(self.input_bytes, 0);
            let digest = block.expand_into(room).map(|()| self.of_plain(room));
            if room.len() > KEPT_ROOM_BYTES {
                *room = Vec::new();
            }
            digest
        })
    }

    fn of_block(self, block: &Block) -> Result<u64, Failure> {
        let fingerprint = self.fingerprint(block);
        match fingerprint.recall() {
            Some(digest) => Ok(digest),
            None => self.expand(block).inspect(|&digest| fingerprint.remember(digest)),
        }
    }

    fn of_plain(self, input: &[u8]) -> u64 {
        XxHash3_64::oneshot_with_seed(self.model_key, input)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_so_many_blocks_are_remembered() {
        (0..REMEMBERED_BLOCKS as u64).for_each(|n| Fingerprint(n.into()).remember(n));
        assert_eq!(Fingerprint(7).recall(), Some(7));
        Fingerprint(u128::MAX).remember(1);
        assert_eq!((Fingerprint(7).recall(), Fingerprint(u128::MAX).recall()), (None, Some(1)));
    }
}
