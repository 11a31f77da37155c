//! The protobuf form of each header.
//!
//! prost does not check `required`, so each such field is declared optional, always written, and
//! checked on the way in.

mod in_order;

use std::ops::RangeInclusive;

use bytes::Bytes;
use prost::Message as _;

use self::in_order::InOrder;
pub(crate) use self::in_order::{HEADER_ROOM, Writer};
use crate::{Action, FrameError, Reply, Status};

/// The private half of [`Message`](crate::Message).
pub trait Codec: Sized {
    const TYPES: RangeInclusive<u64>;
    const TYPE_WITH_BODY: u64;

    /// Appends the header and returns the message type.
    fn encode_header(&self, out: &mut Vec<u8>) -> u64;
    /// The same but faster, for most loads, evicts and Infers, and their results.
    fn encode_usual_header(&self, fields: &mut Writer<'_>) -> Option<u64>;
    fn decode_header(message_type: u64, header: &[u8]) -> Result<Self, FrameError>;
    fn body(&self) -> Option<&Bytes>;
    fn set_body(&mut self, body: Bytes);
}

/// A public type and the form in which prost holds it.
trait Convert<W>: Sized {
    fn to_wire(&self) -> W;
    fn from_wire(wire: W) -> Result<Self, FrameError>;
}

macro_rules! same_on_the_wire {
    ($($type:ty),*) => {$(
        impl Convert<$type> for $type {
            #[inline]
            fn to_wire(&self) -> $type {
                *self
            }
            #[inline]
            fn from_wire(wire: $type) -> Result<Self, FrameError> {
                Ok(wire)
            }
        }
    )*};
}
same_on_the_wire!(i32, u32, u64);

impl Convert<i32> for Status {
    fn to_wire(&self) -> i32 {
        self.0
    }
    fn from_wire(wire: i32) -> Result<Self, FrameError> {
        Ok(Self(wire))
    }
}

// A proto2 string need not be UTF-8, and an error message in Latin-1 is no reason to hang up.
impl Convert<Vec<u8>> for String {
    fn to_wire(&self) -> Vec<u8> {
        self.clone().into_bytes()
    }
    fn from_wire(wire: Vec<u8>) -> Result<Self, FrameError> {
        Ok(String::from_utf8_lossy(&wire).into_owned())
    }
}

/// Declares a message's wire form and its conversions from a table of its fields.
macro_rules! message {
    (
        $name:ident {
            $($tag:tt $field:ident: $encoding:ident $type:ty,)*
        }
        $(repeated { $($list_tag:tt $list:ident: $list_encoding:ident $item:ty $(| packed = $packed:tt)?,)* })?
        $(body $body:ident)?
    ) => {
        #[derive(prost::Message)]
        struct $name {
            $(#[prost($encoding, optional, tag = $tag)] $field: Option<$type>,)*
            $($(#[prost($list_encoding, repeated, $(packed = $packed,)? tag = $list_tag)] $list: Vec<$item>,)*)?
        }

        impl InOrder for $name {
            #[inline(always)]
            fn write_in_order(&self, fields: &mut Writer<'_>) -> Option<()> {
                $(fields.$encoding($tag, self.$field.as_ref()?)?;)*
                (true $($(&& self.$list.is_empty())*)?).then_some(())
            }
        }

        impl Convert<$name> for crate::$name {
            #[inline(always)]
            fn to_wire(&self) -> $name {
                $name {
                    $($field: Some(self.$field.to_wire()),)*
                    $($($list: self.$list.iter().map(Convert::to_wire).collect(),)*)?
                }
            }

            #[inline]
            fn from_wire(wire: $name) -> Result<Self, FrameError> {
                Ok(Self {
                    $($field: match wire.$field {
                        Some(value) => Convert::from_wire(value)?,
                        None => {
                            let name = concat!(stringify!($name), ".", stringify!($field));
                            return Err(FrameError::MissingField(name));
                        }
                    },)*
                    $($($list: wire.$list.into_iter().map(Convert::from_wire).collect::<Result<_, _>>()?,)*)?
                    $($body: Bytes::new(),)?
                })
            }
        }
    };
}

message! {
    LoadModelFromDisk {
        1 action_id: int32 i32,
        2 model_id: int32 i32,
        3 model_path: bytes Vec<u8>,
        4 earliest: fixed64 u64,
        5 latest: fixed64 u64,
        6 no_of_copies: int32 i32,
        7 max_batch_size: uint32 u32,
        8 max_exec_duration: uint64 u64,
    }
}

message! {
    LoadWeights {
        1 action_id: int32 i32,
        2 model_id: int32 i32,
        3 gpu_id: uint32 u32,
        4 earliest: fixed64 u64,
        5 latest: fixed64 u64,
        6 expected_duration: uint64 u64,
    }
}

message! {
    Infer {
        1 action_id: int32 i32,
        2 model_id: int32 i32,
        3 gpu_id: uint32 u32,
        4 earliest: fixed64 u64,
        5 latest: fixed64 u64,
        6 expected_duration: uint64 u64,
        7 batch_size: uint32 u32,
    }
    repeated {
        8 input_sizes: uint32 u32 | packed = "false",
    }
    body input
}

message! {
    EvictWeights {
        1 action_id: int32 i32,
        2 model_id: int32 i32,
        3 gpu_id: uint32 u32,
        4 earliest: fixed64 u64,
        5 latest: fixed64 u64,
    }
}

message! {
    ClearCache {
        1 action_id: int32 i32,
    }
}

message! {
    GetWorkerState {
        1 action_id: int32 i32,
    }
}

message! {
    ErrorResult {
        1 action_id: int32 i32,
        2 action_type: int32 i32,
        3 status: int32 i32,
        4 message: bytes Vec<u8>,
        5 action_received: fixed64 u64,
        6 result_sent: fixed64 u64,
    }
}

message! {
    LoadModelResult {
        1 action_id: int32 i32,
        2 timing: message Timing,
        3 input_size: uint64 u64,
        4 output_size: uint64 u64,
        6 weights_size_in_cache: uint64 u64,
        7 num_weights_pages: uint32 u32,
        8 weights_load_time_nanos: uint64 u64,
        10 copies_created: int32 i32,
        11 action_received: fixed64 u64,
        12 result_sent: fixed64 u64,
    }
    repeated {
        5 supported_batch_sizes: uint32 u32 | packed = "false",
        9 batch_size_exec_times_nanos: uint64 u64 | packed = "false",
    }
}

message! {
    WeightsResult {
        1 action_id: int32 i32,
        2 timing: message Timing,
        3 action_received: fixed64 u64,
        4 result_sent: fixed64 u64,
    }
}

message! {
    InferResult {
        1 action_id: int32 i32,
        2 copy_input_timing: message Timing,
        3 exec_timing: message Timing,
        4 copy_output_timing: message Timing,
        5 gpu_id: uint32 u32,
        6 gpu_clock_before: uint32 u32,
        7 gpu_clock: uint32 u32,
        8 action_received: fixed64 u64,
        9 result_sent: fixed64 u64,
    }
    body output
}

message! {
    ClearCacheResult {
        1 action_id: int32 i32,
        2 action_received: uint64 u64,
        3 result_sent: uint64 u64,
    }
}

message! {
    WorkerStateResult {
        1 action_id: int32 i32,
        2 worker_memory_info: message MemoryInfo,
        3 action_received: uint64 u64,
        4 result_sent: uint64 u64,
    }
}

message! {
    Timing {
        1 begin: fixed64 u64,
        2 end: fixed64 u64,
        3 duration: fixed64 u64,
    }
}

message! {
    MemoryInfo {
        1 page_size: uint64 u64,
        2 host_weights_cache_size: uint64 u64,
        3 host_io_pool_size: uint64 u64,
    }
    repeated {
        4 gpus: message GpuInfo,
        5 models: message ModelInfo,
    }
}

message! {
    GpuInfo {
        1 id: int32 i32,
        2 weights_cache_size: uint64 u64,
        3 weights_cache_total_pages: int32 i32,
        5 io_pool_size: uint64 u64,
        6 workspace_pool_size: uint64 u64,
    }
    repeated {
        4 models: uint32 u32 | packed = "false",
        15 facts: message Fact,
    }
}

message! {
    Fact {
        1 key: bytes Vec<u8>,
        2 value: bytes Vec<u8>,
    }
}

message! {
    ModelInfo {
        1 id: int32 i32,
        2 source: bytes Vec<u8>,
        3 input_size: uint64 u64,
        4 output_size: uint64 u64,
        6 weights_size: uint64 u64,
        7 num_weights_pages: uint32 u32,
        8 weights_load_time_nanos: uint64 u64,
    }
    repeated {
        5 supported_batch_sizes: uint32 u32 | packed = "false",
        9 batch_size_exec_times_nanos: uint64 u64 | packed = "false",
    }
}

#[inline]
fn decode<W: prost::Message + Default, T: Convert<W>>(header: &[u8]) -> Result<T, FrameError> {
    T::from_wire(W::decode(header).map_err(|error| FrameError::Malformed(error.to_string()))?)
}

/// Implements [`Codec`] for one direction from its table of message types.
macro_rules! direction {
    ($enum:ident, $types:expr, body $body_type:literal $body:ident, { $($number:literal $variant:ident $wire:ident,)* }) => {
        impl Codec for $enum {
            const TYPES: RangeInclusive<u64> = $types;
            const TYPE_WITH_BODY: u64 = $body_type;

            #[inline(always)]
            fn encode_usual_header(&self, fields: &mut Writer<'_>) -> Option<u64> {
                match self {
                    $(Self::$variant(message) if matches!($number % 100, 2..=4) => {
                        message.to_wire().write_in_order(fields).map(|()| $number)
                    })*
                    _ => None,
                }
            }

            fn encode_header(&self, out: &mut Vec<u8>) -> u64 {
                match self {
                    $(Self::$variant(message) => {
                        // `encode` would measure the message first, only to see that a Vec has room.
                        message.to_wire().encode_raw(out);
                        $number
                    })*
                }
            }

            #[inline]
            fn decode_header(message_type: u64, header: &[u8]) -> Result<Self, FrameError> {
                match message_type {
                    $($number => decode::<$wire, _>(header).map(Self::$variant),)*
                    other => Err(FrameError::UnknownType(other)),
                }
            }

            #[inline]
            fn body(&self) -> Option<&Bytes> {
                match self {
                    Self::Infer(message) => Some(&message.$body),
                    _ => None,
                }
            }

            fn set_body(&mut self, body: Bytes) {
                if let Self::Infer(message) = self {
                    message.$body = body;
                }
            }
        }
    };
}

direction!(Action, 1..=6, body 3 input, {
    1 LoadModelFromDisk LoadModelFromDisk,
    2 LoadWeights LoadWeights,
    3 Infer Infer,
    4 EvictWeights EvictWeights,
    5 ClearCache ClearCache,
    6 GetWorkerState GetWorkerState,
});

direction!(Reply, 100..=106, body 103 output, {
    100 Error ErrorResult,
    101 LoadModelFromDisk LoadModelResult,
    102 LoadWeights WeightsResult,
    103 Infer InferResult,
    104 EvictWeights WeightsResult,
    105 ClearCache ClearCacheResult,
    106 GetWorkerState WorkerStateResult,
});
