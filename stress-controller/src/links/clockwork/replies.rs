//! Turns a worker's results into answers. On the wire, 0 stands for unknown.

use clockwork_proto::{ActionKind, MemoryInfo, Reply, Timing};

use crate::types::{Answer, Ending, Inventory, ListedGpu, ListedModel, Observation, Profile};

const ASKED_FOR: [ActionKind; 5] = [
    ActionKind::Infer,
    ActionKind::LoadWeights,
    ActionKind::EvictWeights,
    ActionKind::LoadModelFromDisk,
    ActionKind::GetWorkerState,
];

/// `page_bytes` is as the worker's last state gave it.
pub(super) fn answer_from(reply: Reply, page_bytes: &mut u64) -> Answer {
    let (id, received_ns) = (reply.id(), reply.action_received());
    let kind = ASKED_FOR.into_iter().find(|&kind| reply.answers(kind));
    let in_worker_ns = reply.result_sent().checked_sub(received_ns).filter(|_| received_ns != 0);
    let device_ns = |timing: Timing| Some(timing.duration).filter(|&ns| ns != 0);
    let ending = match reply {
        Reply::Infer(result) => Ending::Done(Observation {
            gpu: Some(result.gpu_id),
            device_ns: device_ns(result.exec_timing),
            in_worker_ns,
            copies_ns: Some((
                result.copy_input_timing.duration,
                result.copy_output_timing.duration,
            )),
            clock_mhz: Some(result.gpu_clock).filter(|&mhz| mhz != 0),
            output: Some(result.output),
        }),
        Reply::LoadWeights(result) | Reply::EvictWeights(result) => Ending::Done(Observation {
            device_ns: device_ns(result.timing),
            in_worker_ns,
            ..Default::default()
        }),
        Reply::ClearCache(_) => Ending::Done(Observation::default()),
        Reply::Error(error) => Ending::Failed(error.status, error.message),
        Reply::LoadModelFromDisk(result) => Ending::Registered(Box::new(Profile {
            input_bytes: result.input_size,
            output_bytes: result.output_size,
            pages: pages(result.num_weights_pages, result.weights_size_in_cache, *page_bytes),
            load_ns: result.weights_load_time_nanos,
            exec_ns: batches(&result.supported_batch_sizes, &result.batch_size_exec_times_nanos),
        })),
        Reply::GetWorkerState(result) => {
            *page_bytes = result.worker_memory_info.page_size;
            Ending::Described(inventory(result.worker_memory_info))
        }
    };
    Answer { id, kind, received_ns, ending, extras: None }
}

#[cold]
fn inventory(state: MemoryInfo) -> Box<Inventory> {
    let gpus = state.gpus.into_iter().filter_map(|gpu| {
        Some(ListedGpu {
            number: gpu.id.try_into().ok()?,
            cache_pages: gpu.weights_cache_total_pages.max(0) as u32,
            resident: gpu.models.into_iter().map(|id| id as i32).collect(),
            facts: gpu.facts.into_iter().map(|fact| (fact.key, fact.value)).collect(),
        })
    });
    let models = state.models.into_iter().map(|model| ListedModel {
        id: model.id,
        profile: Profile {
            input_bytes: model.input_size,
            output_bytes: model.output_size,
            pages: pages(model.num_weights_pages, model.weights_size, state.page_size),
            load_ns: model.weights_load_time_nanos,
            exec_ns: batches(&model.supported_batch_sizes, &model.batch_size_exec_times_nanos),
        },
        path: model.source,
    });
    Box::new(Inventory { gpus: gpus.collect(), models: models.collect() })
}

/// Clockwork's emulator puts the page size where the count belongs.
fn pages(reported: u32, weights_bytes: u64, page_bytes: u64) -> u32 {
    if reported != 0 && u64::from(reported) == page_bytes {
        weights_bytes.div_ceil(page_bytes).try_into().unwrap_or(u32::MAX)
    } else {
        reported
    }
}

fn batches(sizes: &[u32], times_ns: &[u64]) -> Vec<(u32, u64)> {
    let mut batches: Vec<_> =
        sizes.iter().copied().zip(times_ns.iter().copied().chain(std::iter::repeat(0))).collect();
    batches.sort_unstable();
    batches
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_emulators_page_count_is_worked_out_from_the_size() {
        assert_eq!(pages(7, 1, 1 << 24), 7);
        assert_eq!(pages(1 << 24, 83_886_080, 1 << 24), 5);
        assert_eq!(pages(0, 83_886_080, 0), 0);
    }
}
