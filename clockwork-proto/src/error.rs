use crate::{MAX_BODY_BYTES, MAX_HEADER_BYTES};

/// A frame that breaks the protocol. A stream cannot be read past one.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum FrameError {
    /// The message type does not exist, or belongs to the other direction.
    #[error("unknown message type {0}")]
    UnknownType(u64),
    /// The header's length is over [`MAX_HEADER_BYTES`].
    #[error("a header of {0} bytes is over the limit of {MAX_HEADER_BYTES}")]
    HeaderTooLarge(u64),
    /// The body's length is over [`MAX_BODY_BYTES`].
    #[error("a body of {0} bytes is over the limit of {MAX_BODY_BYTES}")]
    BodyTooLarge(u64),
    /// This message type carries no body, and the frame has one.
    #[error("message type {0} cannot have a body")]
    UnexpectedBody(u64),
    /// The header lacks a required field, named as `Message.field`.
    #[error("the required field {0} is missing")]
    MissingField(&'static str),
    /// The header is not a protobuf message of its type.
    #[error("malformed header: {0}")]
    Malformed(String),
    /// The stream ended this many bytes into a frame.
    #[error("the stream ended {0} bytes into a frame")]
    Truncated(usize),
}
