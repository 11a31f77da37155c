//! Checks an Infer's body and expands it if it is compressed.

use bytes::Bytes;
use clockwork_proto::{Infer, Status};

use crate::Failure;

/// `batch_size` plain inputs of `input_bytes` each, or nothing if the body is empty.
/// The caller has checked that so many bytes may be allocated.
pub(crate) fn plain_inputs(infer: Infer, input_bytes: usize) -> Result<Bytes, Failure> {
    let (body, batch_size) = (infer.input, infer.batch_size as usize);
    let expected = batch_size * input_bytes;
    if body.is_empty() {
        return Ok(body);
    }
    if infer.input_sizes.is_empty() {
        if body.len() != expected {
            let message =
                format!("the body has {} bytes, and this batch takes {expected}", body.len());
            return Err(Failure::new(Status::WRONG_INPUT_SIZE, message));
        }
        return Ok(body);
    }

    let blocks = infer.input_sizes.len();
    let listed: u64 = infer.input_sizes.iter().copied().map(u64::from).sum();
    if blocks > batch_size || listed > body.len() as u64 {
        let message = format!(
            "input_sizes lists {blocks} blocks of {listed} bytes in all, for a batch of {batch_size} \
             and a body of {} bytes",
            body.len()
        );
        return Err(Failure::new(Status::BAD_INPUT_SIZES, message));
    }
    let mut inputs = vec![0; expected];
    let mut rest = &body[..];
    for (index, &size) in infer.input_sizes.iter().enumerate() {
        let block;
        (block, rest) = rest.split_at(size as usize);
        let input = &mut inputs[index * input_bytes..][..input_bytes];
        if lz4_flex::block::decompress_into(block, input).ok() != Some(input_bytes) {
            let message =
                format!("block {index} does not expand to one input of {input_bytes} bytes");
            return Err(Failure::new(Status::BAD_LZ4, message));
        }
    }
    Ok(inputs.into())
}
