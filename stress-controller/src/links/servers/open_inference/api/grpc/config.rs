//! Triton's model configuration, in full: gRPC gives it as protobuf, and takes it back only as JSON.
//!
//! Enumerations are plain numbers, which Triton's JSON also takes.

use std::collections::BTreeMap;

messages! {
    Config {
        1 name: String [string],
        2 platform: String [string],
        3 version_policy: Option<VersionPolicy> [message, optional],
        4 max_batch_size: i32 [int32],
        5 input: Vec<Input> [message, repeated],
        6 output: Vec<Output> [message, repeated],
        7 instance_group: Vec<InstanceGroup> [message, repeated],
        8 default_model_filename: String [string],
        9 cc_model_filenames: BTreeMap<String, String> [btree_map = "string, string"],
        10 metric_tags: BTreeMap<String, String> [btree_map = "string, string"],
        11 dynamic_batching: Option<DynamicBatching> [message, optional],
        12 optimization: Option<Optimization> [message, optional],
        13 sequence_batching: Option<SequenceBatching> [message, optional],
        14 parameters: BTreeMap<String, Parameter> [btree_map = "string, message"],
        15 ensemble_scheduling: Option<Ensemble> [message, optional],
        16 model_warmup: Vec<Warmup> [message, repeated],
        17 backend: String [string],
        18 model_operations: Option<Operations> [message, optional],
        19 model_transaction_policy: Option<TransactionPolicy> [message, optional],
        20 batch_input: Vec<BatchInput> [message, repeated],
        21 batch_output: Vec<BatchOutput> [message, repeated],
        23 model_repository_agents: Option<Agents> [message, optional],
        24 response_cache: Option<Switch> [message, optional],
        25 runtime: String [string],
    }
    VersionPolicy {
        1 latest: Option<Latest> [message, optional],
        2 all: Option<All> [message, optional],
        3 specific: Option<Specific> [message, optional],
    }
    Latest { 1 num_versions: u32 [uint32], }
    All {}
    Specific { 1 versions: Vec<i64> [int64, repeated], }
    Input {
        1 name: String [string],
        2 data_type: i32 [int32],
        3 format: i32 [int32],
        4 dims: Vec<i64> [int64, repeated],
        5 reshape: Option<Reshape> [message, optional],
        6 is_shape_tensor: bool [bool],
        7 allow_ragged_batch: bool [bool],
        8 optional: bool [bool],
        9 is_non_linear_format_io: bool [bool],
    }
    Output {
        1 name: String [string],
        2 data_type: i32 [int32],
        3 dims: Vec<i64> [int64, repeated],
        4 label_filename: String [string],
        5 reshape: Option<Reshape> [message, optional],
        6 is_shape_tensor: bool [bool],
        7 is_non_linear_format_io: bool [bool],
    }
    Reshape { 1 shape: Vec<i64> [int64, repeated], }
    InstanceGroup {
        1 name: String [string],
        2 count: i32 [int32],
        3 gpus: Vec<i32> [int32, repeated],
        4 kind: i32 [int32],
        5 profile: Vec<String> [string, repeated],
        6 rate_limiter: Option<RateLimiter> [message, optional],
        7 passive: bool [bool],
        8 secondary_devices: Vec<SecondaryDevice> [message, repeated],
        9 host_policy: String [string],
    }
    RateLimiter {
        1 resources: Vec<Resource> [message, repeated],
        2 priority: u32 [uint32],
    }
    Resource {
        1 name: String [string],
        2 global: bool [bool],
        3 count: u32 [uint32],
    }
    SecondaryDevice {
        1 kind: i32 [int32],
        2 device_id: i64 [int64],
    }
    DynamicBatching {
        1 preferred_batch_size: Vec<i32> [int32, repeated],
        2 max_queue_delay_microseconds: u64 [uint64],
        3 preserve_ordering: bool [bool],
        4 priority_levels: u64 [uint64],
        5 default_priority_level: u64 [uint64],
        6 default_queue_policy: Option<QueuePolicy> [message, optional],
        7 priority_queue_policy: BTreeMap<u64, QueuePolicy> [btree_map = "uint64, message"],
    }
    QueuePolicy {
        1 timeout_action: i32 [int32],
        2 default_timeout_microseconds: u64 [uint64],
        3 allow_timeout_override: bool [bool],
        4 max_queue_size: u32 [uint32],
    }
    Optimization {
        1 graph: Option<Graph> [message, optional],
        2 priority: i32 [int32],
        3 cuda: Option<Cuda> [message, optional],
        4 execution_accelerators: Option<Accelerators> [message, optional],
        5 input_pinned_memory: Option<Switch> [message, optional],
        6 output_pinned_memory: Option<Switch> [message, optional],
        7 gather_kernel_buffer_threshold: u32 [uint32],
        8 eager_batching: bool [bool],
    }
    Graph { 1 level: i32 [int32], }
    Cuda {
        1 graphs: bool [bool],
        2 busy_wait_events: bool [bool],
        3 graph_spec: Vec<GraphSpec> [message, repeated],
        4 output_copy_stream: bool [bool],
    }
    GraphSpec {
        1 batch_size: i32 [int32],
        2 input: BTreeMap<String, Shape> [btree_map = "string, message"],
        3 graph_lower_bound: Option<LowerBound> [message, optional],
    }
    LowerBound {
        1 batch_size: i32 [int32],
        2 input: BTreeMap<String, Shape> [btree_map = "string, message"],
    }
    Shape { 1 dim: Vec<i64> [int64, repeated], }
    Accelerators {
        1 gpu_execution_accelerator: Vec<Plugin> [message, repeated],
        2 cpu_execution_accelerator: Vec<Plugin> [message, repeated],
    }
    Plugin {
        1 name: String [string],
        2 parameters: BTreeMap<String, String> [btree_map = "string, string"],
    }
    Switch { 1 enable: bool [bool], }
    SequenceBatching {
        1 max_sequence_idle_microseconds: u64 [uint64],
        2 control_input: Vec<ControlInput> [message, repeated],
        3 direct: Option<Direct> [message, optional],
        4 oldest: Option<Oldest> [message, optional],
        5 state: Vec<State> [message, repeated],
        6 iterative_sequence: bool [bool],
    }
    ControlInput {
        1 name: String [string],
        2 control: Vec<Control> [message, repeated],
    }
    Control {
        1 kind: i32 [int32],
        2 int32_false_true: Vec<i32> [int32, repeated],
        3 fp32_false_true: Vec<f32> [float, repeated],
        4 data_type: i32 [int32],
        5 bool_false_true: Vec<bool> [bool, repeated],
    }
    Direct {
        1 max_queue_delay_microseconds: u64 [uint64],
        2 minimum_slot_utilization: f32 [float],
    }
    Oldest {
        1 max_candidate_sequences: i32 [int32],
        2 preferred_batch_size: Vec<i32> [int32, repeated],
        3 max_queue_delay_microseconds: u64 [uint64],
        4 preserve_ordering: bool [bool],
    }
    State {
        1 input_name: String [string],
        2 output_name: String [string],
        3 data_type: i32 [int32],
        4 dims: Vec<i64> [int64, repeated],
        5 initial_state: Vec<InitialState> [message, repeated],
        6 use_same_buffer_for_input_output: bool [bool],
        7 use_growable_memory: bool [bool],
    }
    InitialState {
        1 data_type: i32 [int32],
        2 dims: Vec<i64> [int64, repeated],
        3 zero_data: Option<bool> [bool, optional],
        4 data_file: Option<String> [string, optional],
        5 name: String [string],
    }
    Parameter { 1 string_value: String [string], }
    Ensemble { 1 step: Vec<Step> [message, repeated], }
    Step {
        1 model_name: String [string],
        2 model_version: i64 [int64],
        3 input_map: BTreeMap<String, String> [btree_map = "string, string"],
        4 output_map: BTreeMap<String, String> [btree_map = "string, string"],
        5 model_namespace: String [string],
    }
    Warmup {
        1 name: String [string],
        2 batch_size: u32 [uint32],
        3 inputs: BTreeMap<String, WarmupInput> [btree_map = "string, message"],
        4 count: u32 [uint32],
    }
    WarmupInput {
        1 data_type: i32 [int32],
        2 dims: Vec<i64> [int64, repeated],
        3 zero_data: Option<bool> [bool, optional],
        4 random_data: Option<bool> [bool, optional],
        5 input_data_file: Option<String> [string, optional],
    }
    Operations { 1 op_library_filename: Vec<String> [string, repeated], }
    TransactionPolicy { 1 decoupled: bool [bool], }
    BatchInput {
        1 kind: i32 [int32],
        2 target_name: Vec<String> [string, repeated],
        3 data_type: i32 [int32],
        4 source_input: Vec<String> [string, repeated],
    }
    BatchOutput {
        1 target_name: Vec<String> [string, repeated],
        2 kind: i32 [int32],
        3 source_input: Vec<String> [string, repeated],
    }
    Agents { 1 agents: Vec<Plugin> [message, repeated], }
}
