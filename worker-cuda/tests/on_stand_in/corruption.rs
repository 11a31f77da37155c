//! `--checksums`. A ResNet-18 takes three pages.

use clockwork_proto::{Action, ClearCache, Status};

use crate::harness::{Worker, command, evict, infer, load};

fn worker(cache_pages: &str) -> Worker {
    let flags = ["--checksums", "--max-batch", "1", "--cache-pages", cache_pages];
    let mut worker = Worker::start(2, command(&flags));
    worker.register("resnet18", 0);
    worker
}

#[test]
fn a_bit_flipped_in_a_copy_fails_the_load_and_names_the_page() {
    let mut worker = worker("9");
    worker.succeeds(load(1, 0));
    worker.plant(1, "flip-in-copy", "");
    let error = worker.fails(load(1, 1));
    assert_eq!(error.status, Status::RUNTIME_ERROR);
    assert_eq!(error.message, "GPU 1: checksum mismatch in page 3 after a load");
    assert_eq!(worker.gpus()[1].models, [0]);
    worker.succeeds(load(1, 1));
}

#[test]
fn a_bit_flipped_at_rest_fails_the_next_action_on_that_gpu() {
    let mut worker = worker("9");
    for action in [load(0, 0), load(1, 0), load(1, 1)] {
        worker.succeeds(action);
    }
    worker.plant(1, "flip-at-rest", "");
    worker.succeeds(evict(1, 1));
    worker.succeeds(infer(0, 0, &[]));
    let error = worker.fails(infer(1, 0, &[]));
    assert_eq!(error.status, Status::RUNTIME_ERROR);
    assert!(error.message.starts_with("GPU 1: checksum mismatch in page 5 before an evict"));
    worker.succeeds(infer(1, 0, &[]));
}

#[test]
fn an_earlier_copy_does_not_pass_for_one_that_never_arrived() {
    let mut worker = worker("3");
    let clear = Action::ClearCache(ClearCache::default());
    for freeing in [Some(evict(0, 0)), Some(clear), None] {
        worker.succeeds(load(0, 0));
        freeing.map(|action| worker.succeeds(action));
        worker.plant(0, "lose-copy", "");
        assert!(worker.fails(load(0, 0)).message.contains("mismatch in page 0 after a load"));
    }
}

#[test]
fn a_mismatch_while_profiling_is_not_lost() {
    let mut worker = worker("9");
    worker.plant(1, "flip-in-copy", "");
    worker.register("resnet18", 10);
    worker.succeeds(load(0, 10));
    assert!(worker.fails(load(1, 10)).message.contains("mismatch in page 9"));
}
