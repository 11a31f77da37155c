//! What one worker takes on. Past a limit an action gets an error result; `docs/worker-sim.md`
//! lists them for users.

/// Open connections. Further ones are closed at once.
pub const CONNECTIONS: usize = 64;
/// Actions that are queued or running, over all lanes and connections.
pub const QUEUED_ACTIONS: usize = 1 << 20;
/// The inputs and outputs of the Infers that are queued or running.
pub const IO_BYTES: u64 = 4 << 30;
/// Registered model ids, all copies counted.
pub const MODELS: usize = 1 << 16;
/// The length of a model's path.
pub const PATH_BYTES: usize = 4096;
/// What the registered models may add to a state result, which must fit a 10 MiB header.
pub const MODEL_LISTING_BYTES: usize = 8 << 20;
/// A connection is not read while this much waits to be sent to it.
pub const UNSENT_BYTES: usize = 64 << 20;
