//! Reads a server's queue and KV cache from its metrics page.

use serde_json::Value;

use crate::{links::servers::http::gauges::values, types::QueueReading};

/// Dynamo's come last, since its workers' pages have their engines' own figures too.
const WAITING: [&str; 5] = [
    "vllm:num_requests_waiting",
    "sglang:num_queue_reqs",
    "llamacpp:requests_deferred",
    "trtllm_num_requests_waiting",
    "dynamo_frontend_queued_requests",
];
/// Each is from 0 to 1, whatever its name says.
const KV_CACHE: [&str; 7] = [
    "vllm:kv_cache_usage_perc",
    "vllm:gpu_cache_usage_perc",
    "sglang:token_usage",
    "llamacpp:kv_cache_usage_ratio",
    "trtllm_kv_cache_utilization",
    "dynamo_component_gpu_cache_usage_percent",
    "dynamo_component_kvstats_gpu_cache_usage_percent",
];
const PREEMPTIONS: [&str; 2] =
    ["vllm:num_preemptions_total", "sglang:num_retracted_requests_total"];
const PREFIXES: [&str; 5] = ["vllm:", "sglang:", "llamacpp:", "trtllm", "dynamo_"];

/// Whether it is an LLM server's page. Some have no figures until the first request.
pub(super) fn is_known(page: &str) -> bool {
    let is_theirs = |line: &str| {
        let name = line.trim_start_matches("# HELP ").trim_start_matches("# TYPE ");
        PREFIXES.iter().any(|prefix| name.starts_with(prefix))
    };
    iterations(page).is_some() || page.lines().any(is_theirs)
}

/// Over all its engines: counts are added up, and the fullest cache stands for all.
pub(super) fn queue_reading(page: &str) -> QueueReading {
    if let Some(iterations) = iterations(page) {
        let most =
            |of: fn(&Value) -> Option<f64>| iterations.iter().filter_map(of).reduce(f64::max);
        return QueueReading {
            waiting: most(|it| it["numQueuedRequests"].as_f64()),
            kv_cache: most(|it| {
                let blocks = |key| it["kvCacheStats"][key].as_f64();
                Some(blocks("usedNumBlocks")? / blocks("maxNumBlocks").filter(|&all| all > 0.0)?)
            }),
            preemptions: None,
        };
    }
    let read = |names: &[&str], join: fn(f64, f64) -> f64| {
        let totals = || page.lines().filter(|line| !is_of_one_priority(line));
        names.iter().find_map(|name| totals().flat_map(|line| values(line, name)).reduce(join))
    };
    QueueReading {
        waiting: read(&WAITING, |a, b| a + b),
        kv_cache: read(&KV_CACHE, f64::max),
        preemptions: read(&PREEMPTIONS, |a, b| a + b),
    }
}

/// `trtllm-serve` lists as JSON its iterations since it was last asked.
fn iterations(page: &str) -> Option<Vec<Value>> {
    serde_json::from_str(page).ok()
}

/// SGLang gives its queue under `priority=""`, and then again for each priority.
fn is_of_one_priority(line: &str) -> bool {
    line.starts_with("sglang:num_queue_reqs")
        && line.split_once("priority=\"").is_some_and(|(_, value)| !value.starts_with('"'))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_servers_page_gives_its_queue_once_and_its_cache() {
        for page in [
            "sglang:num_queue_reqs{priority=\"\"} 5\nsglang:num_queue_reqs{priority=\"0\"} 2\n\
             sglang:num_queue_reqs{priority=\"7\"} 3\nsglang:token_usage{priority=\"\"} 0.25",
            "trtllm_num_requests_waiting{model_name=\"m\"} 5\ntrtllm_kv_cache_utilization 0.25",
            r#"[{"numQueuedRequests": 5, "kvCacheStats": {"usedNumBlocks": 0, "maxNumBlocks": 0}},
                {"numQueuedRequests": 1, "kvCacheStats": {"usedNumBlocks": 2, "maxNumBlocks": 8}}]"#,
            "dynamo_frontend_queued_requests{model=\"m\"} 5\n\
             dynamo_component_gpu_cache_usage_percent{dp_rank=\"0\"} 0.25",
        ] {
            let QueueReading { waiting, kv_cache, .. } = queue_reading(page);
            assert_eq!(
                (is_known(page), waiting, kv_cache),
                (true, Some(5.0), Some(0.25)),
                "{page}"
            );
        }
    }

    #[test]
    fn a_page_is_known_before_its_first_request() {
        for (page, is_theirs) in [
            ("[]", true),
            ("# TYPE dynamo_frontend_disconnected_clients gauge", true),
            ("node_load1 3", false),
            ("<html>", false),
        ] {
            assert_eq!((is_known(page), queue_reading(page)), (is_theirs, QueueReading::default()));
        }
    }
}
