use std::fmt;

/// Why an action failed. Numbers without a name here are kept as they are.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Status(pub i32);

macro_rules! statuses {
    ($($code:literal $constant:ident $name:literal,)*) => {
        impl Status {
            $(
                #[doc = concat!("Status ", $code, ": ", $name, ".")]
                pub const $constant: Self = Self($code);
            )*

            /// What the status means, if the protocol defines it.
            pub fn name(self) -> Option<&'static str> {
                match self.0 {
                    $($code => Some($name),)*
                    _ => None,
                }
            }
        }
    };
}

statuses! {
    1 CANCELLED "cancelled",
    2 RUNTIME_ERROR "runtime error",
    3 SHUTTING_DOWN "shutting down",
    10 NO_MEASUREMENTS "no measurements",
    11 REGISTER_TOO_LATE "too late to register",
    12 INVALID_ACTION "invalid action",
    13 INVALID_GPU "invalid GPU",
    40 MODEL_ID_EXISTS "model id exists",
    41 BAD_MODEL_PATH "bad model path",
    50 LOAD_TOO_EARLY "too early to load",
    51 LOAD_TOO_LATE "too late to load",
    52 LOAD_UNKNOWN_MODEL "unknown model to load",
    53 CACHE_FULL "cache full",
    54 LOAD_WEIGHTS_CHANGED "weights changed during the copy",
    60 EVICT_TOO_EARLY "too early to evict",
    61 EVICT_TOO_LATE "too late to evict",
    62 EVICT_UNKNOWN_MODEL "unknown model to evict",
    63 NOT_RESIDENT "not resident",
    70 INPUT_TOO_EARLY "too early to copy the input",
    71 INPUT_TOO_LATE "too late to copy the input",
    72 INFER_UNKNOWN_MODEL "unknown model to run",
    73 BAD_BATCH_SIZE "bad batch size",
    74 INPUT_NO_HOST_MEMORY "no host memory for the input",
    75 WRONG_INPUT_SIZE "wrong input size",
    76 NO_DEVICE_IO_MEMORY "no device I/O memory",
    77 BAD_INPUT_SIZES "bad input sizes",
    78 BAD_LZ4 "bad LZ4",
    80 EXEC_TOO_EARLY "too early to execute",
    81 EXEC_TOO_LATE "too late to execute",
    82 WEIGHTS_MISSING "weights missing",
    83 NO_WORKSPACE "no workspace",
    84 EXEC_WEIGHTS_CHANGED "weights changed during execution",
    90 OUTPUT_TOO_EARLY "too early to copy the output",
    91 OUTPUT_TOO_LATE "too late to copy the output",
    92 OUTPUT_NO_HOST_MEMORY "no host memory for the output",
}

impl Status {
    /// Whether the action could not start by its `latest`.
    pub fn is_too_late(self) -> bool {
        matches!(
            self,
            Self::REGISTER_TOO_LATE
                | Self::LOAD_TOO_LATE
                | Self::EVICT_TOO_LATE
                | Self::INPUT_TOO_LATE
                | Self::EXEC_TOO_LATE
                | Self::OUTPUT_TOO_LATE
        )
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "status {} ({})", self.0, self.name().unwrap_or("not in the protocol"))
    }
}
