//! Scripts written for release e5a89c3 still work. `fixtures/released` was made from that release's
//! programs: when a test here fails, mend the program and leave the fixtures alone.

#[allow(dead_code)]
#[path = "cli/support.rs"]
mod support;

use std::{
    collections::BTreeSet,
    fs,
    io::{self, BufRead, BufReader, Read, Write},
    net::{TcpListener, TcpStream},
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    thread,
};

use regex_lite::Regex;
use serde::Deserialize;
use serde_json::Value;
use support::{PATIENCE, read_json, stressctl, worker};

fn released(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/released").join(name)
}

/// A row of `flags.csv`. Its lists are split at spaces.
#[derive(Deserialize)]
struct Flag {
    command: String,
    operands: String,
    spellings: String,
    /// Some that it took; none for a switch.
    values: String,
    /// Only where `--help` gave a value and not a description.
    default: String,
    repeats: bool,
}

/// `--help` comes last, so the words before it are parsed but nothing is run.
fn help_after(line: &str) -> String {
    let mut words = line.split_whitespace();
    let program = Path::new(env!("CARGO_BIN_EXE_stressctl")).with_file_name(words.next().unwrap());
    let mut command = assert_cmd::Command::new(program);
    let accepted = command.args(words).arg("--help").timeout(PATIENCE).assert().success();
    String::from_utf8(accepted.get_output().stdout.clone()).unwrap()
}

/// Holds the flags of the commands that begin with `released_as` to the program `today`.
fn assert_flags_are_kept(released_as: &str, today: &str) {
    let mut rows = csv::Reader::from_path(released("flags.csv")).unwrap();
    let mut flags: Vec<Flag> = rows.deserialize().map(Result::unwrap).collect();
    flags.retain(|flag| flag.command.starts_with(released_as));
    assert!(!flags.is_empty());
    let entry_start = Regex::new(r"\n {1,6}(-\w, )?--").unwrap();

    for Flag { command, operands, spellings, values, default, repeats } in flags {
        let command = command.replacen(released_as, today, 1);
        for flag in spellings.split(' ') {
            let uses = values.split_whitespace().flat_map(|value| {
                let again = if repeats { format!("{flag} {value}") } else { String::new() };
                [format!("{flag} {value}"), format!("{flag}={value} {again}")]
            });
            for words in uses.chain(values.is_empty().then(|| flag.to_owned())) {
                // The operands follow, so that a flag cannot begin to take them for its value.
                help_after(&format!("{command} {words} {operands}"));
            }
        }
        if !default.is_empty() {
            let name = spellings.rsplit("--").next().unwrap();
            let default = regex_lite::escape(&default);
            let entry = Regex::new(&format!(r"(?s)^{name}[ =\[].*default:\s+{default}[\];,\s]"));
            let (entry, help) = (entry.unwrap(), help_after(&command));
            let is_kept = entry_start.split(&help).any(|text| entry.is_match(text));
            assert!(is_kept, "{command} --{name} had the default {default}:\n{help}");
        }
    }
}

#[test]
fn stressctl_takes_every_released_flag() {
    assert_flags_are_kept("stressctl", "stressctl");
}

#[test]
#[ignore = "needs the other crates' programs, which `cargo test --workspace` builds"]
fn the_workers_take_every_released_flag() {
    assert_flags_are_kept("stressctl worker-sim", "worker-sim");
    assert_flags_are_kept("worker-cuda", "worker-cuda");
    help_after("worker-sim -V");
    help_after("worker-sim --version");
}

#[test]
fn a_run_has_the_released_defaults() {
    let folder = tempfile::tempdir().unwrap();
    stressctl(folder.path(), "--duration 100ms --out run");
    let today = &read_json(folder.path().join("run/summary.json"))["settings"];
    for (key, value) in read_json(released("default-settings.json")).as_object().unwrap() {
        assert_eq!(&today[key], value, "--{key}");
    }
}

#[test]
fn exit_statuses_mean_what_they_did() {
    let folder = tempfile::tempdir().unwrap();
    let (sick, silent) =
        (worker(1, &["errors:count=1"]), TcpListener::bind("127.0.0.1:0").unwrap());
    let (sick, silent) = (sick.address(), silent.local_addr().unwrap());
    // It ends when its work is done, however long that takes.
    let brief = "--warmup 0s --copies 4 --cycles 5";
    for (status, line, printed) in [
        (0, format!("{brief} --out healthy"), "verdict: PASS"),
        (0, "find".into(), "smoke"),
        (0, "start smoke --dry-run".into(), ""),
        (0, "worker-sim --port 0 --until-stdin-closes".into(), "listening on 127.0.0.1:"),
        (1, format!("{brief} --workers {sick} --out sick"), "verdict: FAIL"),
        (1, format!("{brief} --require infer.exec.mean<1ms"), "verdict: FAIL"),
        (1, "compare healthy sick".into(), ""),
        (2, "--no-such-flag".into(), ""),
        (2, "--duration 5".into(), ""),
        (2, "--config missing.toml".into(), ""),
        (2, format!("{brief} --out healthy"), ""),
        (2, "start missing".into(), ""),
        (2, "worker-sim --port 0 --gpus 0 --until-stdin-closes".into(), ""),
        (3, format!("--workers {silent} --connect-timeout 100ms --timeout 100ms"), ""),
        (3, format!("worker-sim --listen {silent} --until-stdin-closes"), ""),
    ] {
        let ran = stressctl(folder.path(), &line);
        assert_eq!(ran.code, Some(status), "{line}\n{}{}", ran.stdout, ran.stderr);
        assert!(ran.stdout.contains(printed), "{line}\n{}", ran.stdout);
    }
}

/// Adds the path of every key under `json`, such as `summary.json.gpus[].load.count`.
fn collect_keys(path: String, json: &Value, keys: &mut BTreeSet<String>) {
    for (key, value) in json.as_object().into_iter().flatten() {
        collect_keys(format!("{path}.{key}"), value, keys);
    }
    for item in json.as_array().into_iter().flatten() {
        collect_keys(format!("{path}[]"), item, keys);
    }
    keys.insert(path);
}

/// A run's JSON keys, and its tables' columns with their places.
fn stored_names(run: &Path) -> BTreeSet<String> {
    let (mut names, read) = (BTreeSet::new(), |file| fs::read_to_string(run.join(file)).unwrap());
    collect_keys("summary.json".into(), &read_json(run.join("summary.json")), &mut names);
    for (index, line) in read("intervals.jsonl").lines().enumerate() {
        let path = if index == 0 { "intervals.jsonl[first]" } else { "intervals.jsonl[later]" };
        collect_keys(path.into(), &serde_json::from_str(line).unwrap(), &mut names);
    }
    for (file, separator) in [("gpus.csv", ','), ("actions.tsv", '\t')] {
        let table = read(file);
        let columns = table.lines().next().unwrap().split(separator).zip(1..);
        names.extend(columns.map(|(name, place)| format!("{file} column {place}: {name}")));
    }
    names
}

/// What the run `fixture` stored and a run with these flags does not.
fn no_longer_stored(fixture: &str, flags: &str) -> Vec<String> {
    let folder = tempfile::tempdir().unwrap();
    let line = format!("{flags} --warmup 0s --out run --log-actions run/actions.tsv");
    let ran = stressctl(folder.path(), &line);
    assert!(matches!(ran.code, Some(0 | 1)), "{line}\n{}", ran.stderr);
    let today = stored_names(&folder.path().join("run"));
    stored_names(&released(fixture)).difference(&today).cloned().collect()
}

#[test]
fn a_failing_run_stores_all_that_it_did() {
    let worker = worker(2, &["errors:gpu=1,count=1"]);
    let flags = format!("--workers {} --copies 4 --cycles 5 --verify", worker.address());
    assert_eq!(no_longer_stored("failing", &flags), [""; 0]);
}

#[test]
fn an_open_loop_run_stores_all_that_it_did() {
    let mut missing = Vec::new();
    // A figure with no samples has no keys, so a slow machine gets longer.
    for duration in ["500ms", "3s", "20s"] {
        let flags =
            format!("--rate 200 --slo 5s --copies 4 --max-resident 2 --duration {duration}");
        missing = no_longer_stored("open-loop", &flags);
        if missing.is_empty() {
            break;
        }
    }
    assert_eq!(missing, [""; 0]);
}

/// Answers as an inference server with one model, `m`.
fn serve(stream: TcpStream, is_loaded: &AtomicBool) -> io::Result<()> {
    let mut stream = BufReader::new(stream);
    loop {
        let lines = (&mut stream).lines().map_while(Result::ok);
        let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
        let Some(path) = head.first().and_then(|line| line.split(' ').nth(1)) else {
            return Ok(());
        };
        let length = head.iter().find_map(|line| line.strip_prefix("content-length: "));
        stream.read_exact(&mut vec![0; length.map_or(0, |length| length.parse().unwrap())])?;
        let body = match path.rsplit('/').next().unwrap() {
            "index" if is_loaded.load(SeqCst) => r#"[{"name": "m", "state": "READY"}]"#,
            "index" => r#"[{"name": "m", "state": "UNAVAILABLE"}]"#,
            "m" => r#"{"inputs": [{"name": "x", "datatype": "INT8", "shape": [1]}]}"#,
            "infer" => r#"{"outputs": []}"#,
            change @ ("load" | "unload") => {
                is_loaded.store(change == "load", SeqCst);
                "{}"
            }
            _ => r#"{"name": "server"}"#,
        };
        let answer = format!("HTTP/1.1 200 OK\r\ncontent-length: {}\r\n\r\n{body}", body.len());
        stream.get_mut().write_all(answer.as_bytes())?;
    }
}

#[test]
fn a_run_that_watches_a_servers_memory_stores_all_that_it_did() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let (address, pid) = (listener.local_addr().unwrap(), std::process::id());
    thread::spawn(move || {
        let is_loaded = Arc::new(AtomicBool::new(false));
        for stream in listener.incoming().flatten() {
            let is_loaded = is_loaded.clone();
            thread::spawn(move || serve(stream, &is_loaded));
        }
    });
    let flags = format!("--workers http://{address} --model m --cycles 6 --pid {pid}");
    assert_eq!(no_longer_stored("server", &flags), [""; 0]);
}

/// `cli/stored.rs` has passing runs on Clockwork workers.
#[test]
fn a_released_failure_and_a_servers_run_still_open() {
    let folder = tempfile::tempdir().unwrap();
    for (name, shown) in [("failing", "action-errors"), ("server", "process-tree")] {
        let run = folder.path().join(name);
        fs::create_dir(&run).unwrap();
        for file in ["summary.json", "intervals.jsonl"] {
            fs::copy(released(name).join(file), run.join(file)).unwrap();
        }
        stressctl(folder.path(), &format!("report {name}")).expect(0);
        assert!(fs::read_to_string(run.join("report.html")).unwrap().contains(shown), "{name}");
    }
    for name in ["failing", "open-loop", "server"] {
        stressctl(&released(""), &format!("compare {name} {name}")).expect(0);
    }
}
