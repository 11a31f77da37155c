//! Reads a server's queue and KV cache from its Prometheus page.

use crate::{links::servers::http::gauges::values, types::QueueReading};

const WAITING: [&str; 3] =
    ["vllm:num_requests_waiting", "sglang:num_queue_reqs", "llamacpp:requests_deferred"];
const KV_CACHE: [&str; 4] = [
    "vllm:kv_cache_usage_perc",
    "vllm:gpu_cache_usage_perc",
    "sglang:token_usage",
    "llamacpp:kv_cache_usage_ratio",
];
const PREEMPTIONS: [&str; 2] =
    ["vllm:num_preemptions_total", "sglang:num_retracted_requests_total"];

/// Over all its engines: counts are added up, and the fullest cache stands for all.
pub(super) fn queue_reading(page: &str) -> QueueReading {
    let read = |names: &[&str], join: fn(f64, f64) -> f64| {
        names.iter().find_map(|name| values(page, name).reduce(join))
    };
    QueueReading {
        waiting: read(&WAITING, |a, b| a + b),
        kv_cache: read(&KV_CACHE, f64::max),
        preemptions: read(&PREEMPTIONS, |a, b| a + b),
    }
}
