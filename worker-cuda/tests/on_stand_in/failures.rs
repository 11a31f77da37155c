//! What goes wrong after the worker has started.

use std::fs;

use clockwork_proto::Status;

use crate::harness::{Worker, command, evict, infer, load, register};

#[test]
fn a_cuda_error_fails_that_gpus_actions_and_the_other_goes_on() {
    let mut worker = Worker::start(2, command(&["--checksums", "--max-batch", "1"]));
    worker.register("resnet18", 0);
    worker.succeeds(load(0, 0));
    worker.plant(0, "crash", "");
    for action in [infer(0, 0, &[0]), infer(0, 0, &[]), load(0, 1)] {
        let error = worker.fails(action);
        assert_eq!(error.status, Status::RUNTIME_ERROR);
        assert!(error.message.starts_with("GPU 0: "), "{error:?}");
        assert!(error.message.contains("CUDA_ERROR_ILLEGAL_ADDRESS"), "{error:?}");
    }
    worker.succeeds(evict(0, 0));

    worker.register("resnet50", 10);
    worker.succeeds(load(1, 10));
    worker.succeeds(infer(1, 10, &[]));

    worker.plant(1, "crash", "");
    assert_eq!(worker.fails(register("resnet18", 20)).status, Status::RUNTIME_ERROR);
}

#[test]
fn a_bad_weights_file_is_refused_by_name_and_the_worker_goes_on() {
    let outer = tempfile::tempdir().unwrap();
    let folder = outer.path().join("models");
    fs::create_dir_all(folder.join("resnet50")).unwrap();
    fs::write(folder.join("resnet50/model.safetensors"), b"\xff\0\0\0\0\0\0\0{\"conv1").unwrap();
    fs::write(folder.join("empty.safetensors"), b"").unwrap();
    fs::write(outer.path().join("outside.safetensors"), b"").unwrap();
    fs::File::create(folder.join("huge")).unwrap().set_len(1 << 30).unwrap();

    let flags = ["--max-batch", "1", "--model-dir", folder.to_str().unwrap()];
    let mut worker = Worker::start(1, command(&flags));
    for (path, cause) in [
        ("resnet50", "\"resnet50/model.safetensors\": it is truncated"),
        ("empty", "\"empty.safetensors\": the file is empty"),
        ("huge", "over the limit of 512 MiB"),
        ("../outside.safetensors", "--model-dir has no such"),
        ("resnet152_v2", "the built-in models are resnet18, resnet50"),
    ] {
        let error = worker.fails(register(path, 0));
        assert_eq!(error.status, Status::BAD_MODEL_PATH);
        assert!(error.message.contains(cause), "{error:?}");
    }
    worker.register("resnet18", 0);
}
