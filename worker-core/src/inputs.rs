//! Checks an Infer's body and expands it if it is compressed.

use bytes::Bytes;
use clockwork_proto::{Infer, Status};

use crate::Failure;

/// A body whose lengths fit its batch. Only expanding a block shows whether it is sound.
#[derive(Clone, Copy, Debug)]
pub struct Inputs<'a> {
    infer: &'a Infer,
    input_bytes: usize,
}

impl<'a> Inputs<'a> {
    /// The caller has checked that there is a body, and that the whole batch may be allocated.
    pub fn new(infer: &'a Infer, input_bytes: usize) -> Result<Self, Failure> {
        let (body, batch_size) = (infer.input.len(), infer.batch_size as usize);
        let (expected, blocks) = (batch_size * input_bytes, infer.input_sizes.len());
        if blocks == 0 && body != expected {
            let message = format!("the body has {body} bytes, and this batch takes {expected}");
            return Err(Failure::new(Status::WRONG_INPUT_SIZE, message));
        }
        let listed: u64 = infer.input_sizes.iter().copied().map(u64::from).sum();
        if blocks > batch_size || listed > body as u64 {
            let message = format!(
                "input_sizes lists {blocks} blocks of {listed} bytes in all, for a batch of \
                 {batch_size} and a body of {body} bytes"
            );
            return Err(Failure::new(Status::BAD_INPUT_SIZES, message));
        }
        Ok(Self { infer, input_bytes })
    }

    /// How many there are.
    pub fn batch_size(self) -> usize {
        self.infer.batch_size as usize
    }

    /// All of them end to end, unless they are compressed.
    pub fn plain(self) -> Option<&'a Bytes> {
        self.infer.input_sizes.is_empty().then_some(&self.infer.input)
    }

    /// The compressed ones. Any that the batch has beyond these are all zeros.
    pub fn blocks(self) -> impl Iterator<Item = Block> {
        let mut start = 0;
        self.infer.input_sizes.iter().enumerate().map(move |(index, &size)| {
            let bytes = self.infer.input.slice(start..start + size as usize);
            start += size as usize;
            Block { bytes, index }
        })
    }

    /// All of them end to end.
    pub fn expand(self) -> Result<Bytes, Failure> {
        if let Some(plain) = self.plain() {
            return Ok(plain.clone());
        }
        let mut inputs = vec![0; self.batch_size() * self.input_bytes];
        for block in self.blocks() {
            block.expand_into(&mut inputs[block.index * self.input_bytes..][..self.input_bytes])?;
        }
        Ok(inputs.into())
    }
}

/// One input, as raw LZ4.
#[derive(Debug)]
pub struct Block {
    /// As they came.
    pub bytes: Bytes,
    index: usize,
}

impl Block {
    /// Fails unless it fills `input` exactly.
    pub fn expand_into(&self, input: &mut [u8]) -> Result<(), Failure> {
        let (index, wanted) = (self.index, input.len());
        if lz4_flex::block::decompress_into(&self.bytes, input).ok() != Some(wanted) {
            let message = format!("block {index} does not expand to one input of {wanted} bytes");
            return Err(Failure::new(Status::BAD_LZ4, message));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blocks_expand_in_order_and_missing_ones_are_zeros() {
        let blocks = [b"abcd", b"efgh"].map(|input| lz4_flex::block::compress(input));
        let infer = Infer {
            batch_size: 3,
            input_sizes: blocks.iter().map(|block| block.len() as u32).collect(),
            input: blocks.concat().into(),
            ..Default::default()
        };
        let expand = |input_bytes| Inputs::new(&infer, input_bytes).unwrap().expand();
        assert_eq!(expand(4).unwrap(), "abcdefgh\0\0\0\0");
        assert_eq!(expand(5).unwrap_err().status, Status::BAD_LZ4);
    }
}
