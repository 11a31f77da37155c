//! Each reason not to start gives one message.

use std::process::Command;

use crate::harness::{Worker, command};

#[track_caller]
fn assert_refuses(command: &mut Command, status: i32, cause: &str) {
    let output = command.output().unwrap();
    let stderr = String::from_utf8(output.stderr).unwrap();
    assert_eq!(output.status.code(), Some(status), "{stderr}");
    assert!(stderr.starts_with("error: ") && stderr.contains(cause), "{stderr}");
    assert_eq!(stderr.matches("error: ").count(), 1, "{stderr}");
    assert!(output.stdout.is_empty());
}

/// An empty file comes before any real driver on the search path, and cannot be loaded.
#[test]
fn with_no_driver() {
    let folder = tempfile::tempdir().unwrap();
    for name in ["libcuda.so", "libcuda.so.1", "libnvidia-ml.so", "libnvidia-ml.so.1"] {
        std::fs::write(folder.path().join(name), "").unwrap();
    }
    for flags in [&[][..], &["--passive"]] {
        assert_refuses(command(flags).env("LD_LIBRARY_PATH", folder.path()), 3, "no NVIDIA driver");
    }
}

#[test]
fn the_supervisor_uses_nothing_of_cuda_or_nvml() {
    let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/src/supervisor");
    let mut paths = vec![std::path::PathBuf::from(folder)];
    while let Some(file) = paths.pop() {
        if let Ok(entries) = std::fs::read_dir(&file) {
            paths.extend(entries.map(|entry| entry.unwrap().path()));
            continue;
        }
        let source = std::fs::read_to_string(&file).unwrap();
        assert!(
            source.split("crate::").skip(1).all(|path| path.starts_with("messages")),
            "{file:?}"
        );
        assert!(!source.contains("cudarc") && !source.contains("nvml"), "{file:?}");
    }
}

#[test]
fn with_an_old_driver_or_no_gpu() {
    assert_refuses(command(&[]).env("STAND_IN_CUDA", "11080"), 3, "CUDA 11.8, and 12.1 or later");
    assert_refuses(command(&[]).env("STAND_IN_GPUS", "0"), 3, "no GPU");
    assert_refuses(command(&["--passive"]).env("STAND_IN_GPUS", "0"), 3, "no GPU");
    let mut hidden = command(&[]);
    hidden.env("STAND_IN_GPUS", "0").env("CUDA_VISIBLE_DEVICES", "7");
    assert_refuses(&mut hidden, 3, "CUDA_VISIBLE_DEVICES=\"7\"");
}

#[test]
fn with_too_little_memory() {
    for mib in ["20", "800"] {
        let mut small = command(&[]);
        small.env("STAND_IN_MEMORY_MIB", mib).env("STAND_IN_GPUS", "2");
        assert_refuses(&mut small, 3, "GPU 0 has too little free memory");
    }
    assert_refuses(&mut command(&["--cache-pages", "4294967295"]), 3, "asks for 4294967295");
}

#[test]
fn with_bad_flags_or_a_port_in_use() {
    assert_refuses(&mut command(&["--cache-pages", "0"]), 2, "--cache-pages");
    assert_refuses(&mut command(&["--max-batch", "3"]), 2, "1, 2, 4, 8 or 16");
    assert_refuses(&mut command(&["--model-dir", "no/such/folder"]), 2, "--model-dir");
    assert_refuses(&mut command(&["--listen", "127.0.0.1"]), 2, "cannot listen");
    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let address = taken.local_addr().unwrap().to_string();
    assert_refuses(&mut command(&["--listen", &address]), 3, "cannot listen");
}

#[test]
fn the_cache_takes_the_free_memory() {
    let pages = |mib: &str| {
        let mut command = command(&["--max-batch", "1"]);
        command.env("STAND_IN_MEMORY_MIB", mib);
        Worker::start(1, command).gpus()[0].weights_cache_total_pages
    };
    // 128 pages, less 32 of headroom, 8 for profiling and 1 for the buffers.
    assert_eq!(pages("2048"), 87);
    assert_eq!(pages("4096"), 87 + 128);
}
