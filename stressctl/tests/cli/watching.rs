//! `--prometheus` and `--format live`. The tests named `real_prometheus` need its programs in `PATH`.

use std::{
    fs::{self, File},
    io::{self, Read, Write},
    net::{TcpListener, TcpStream},
    path::Path,
    process::{Child, Command, Stdio},
    time::{SystemTime, UNIX_EPOCH},
};

use nix::sys::signal::Signal;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{
    llm_servers::mock::{Like, Mock},
    support::{PATIENCE, read_json, send, stressctl, worker},
    trial_support::{PROGRAM, assert_has, wait_for},
};

const MONITORING: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../monitoring");
const AS_PROMETHEUS: &str = "X-Prometheus-Scrape-Timeout-Seconds: 10\r\n";
const ENTER: &str = "\x1b[?1049h";
const LEAVE: &str = "\x1b[?1049l";

/// A program in a folder of its own, with its output in a file. It is killed when dropped.
struct Running(Child, TempDir);

impl Running {
    fn start(program: &str, arguments: &[&str]) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let log = File::create(folder.path().join("log")).unwrap();
        let mut command = Command::new(program);
        command.current_dir(&folder).args(arguments).env("TERM", "xterm").env("SHELL", "/bin/sh");
        command.stdin(Stdio::piped()).stdout(log.try_clone().unwrap()).stderr(log);
        Self(command.spawn().unwrap(), folder)
    }

    fn stressctl(line: &str) -> Self {
        Self::start(PROGRAM, &Vec::from_iter(line.split(' ')))
    }

    /// Its output begins with `pid` and its process id.
    fn in_a_terminal(line: &str) -> Self {
        let script =
            format!("stty rows 24 cols 100; ulimit -c 0; echo pid $$; exec '{PROGRAM}' {line}");
        Self::start("script", &["--quiet", "--return", "--command", &script, "/dev/null"])
    }

    fn output(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.1.path().join("log")).unwrap()).into()
    }

    /// Waits for a line with `before`, and gives the word that follows it.
    fn word_after(&self, before: &str) -> String {
        let rest = || Some(self.output().split_once(before)?.1.split_once('\n')?.0.to_owned());
        wait_for(before, || rest().is_some());
        rest().unwrap().split(['/', ' ', '\r']).next().unwrap().into()
    }

    fn exit_code(&mut self) -> Option<i32> {
        wait_for("the exit", || self.0.try_wait().unwrap().is_some());
        self.0.wait().unwrap().code()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

fn exchange(address: &str, request: &str) -> io::Result<String> {
    let (mut stream, mut response) = (TcpStream::connect(address)?, String::new());
    stream.set_read_timeout(Some(PATIENCE))?;
    stream.write_all(request.as_bytes())?;
    stream.read_to_string(&mut response).map(|_| response)
}

fn get(address: &str, path: &str, headers: &str) -> String {
    let response = exchange(address, &format!("GET {path} HTTP/1.0\r\n{headers}\r\n")).unwrap();
    response.split_once("\r\n\r\n").unwrap().1.into()
}

#[track_caller]
fn sample(page: &str, series: &str) -> f64 {
    let value = page.lines().find_map(|line| line.strip_prefix(&format!("stressctl_{series} ")));
    value.unwrap_or_else(|| panic!("no {series} in:\n{page}")).parse().unwrap()
}

#[test]
fn an_llm_servers_tokens_and_queue_are_on_the_page() {
    let mock = Mock::start(Like::Vllm, &["slow"]);
    let load = format!("--workers {0} --metrics {0}/metrics --output-tokens 3", mock.url);
    let run = Running::stressctl(&format!("{load} --duration forever --prometheus 0"));
    let address = run.word_after("metrics are at http://");
    let page = || get(&address, "/metrics", "");
    let has_tokens = |page: String| {
        page.contains("stressctl_server_queue_requests ")
            && sample(&page, "tpot_seconds_count") > 0.0
    };
    wait_for("tokens", || has_tokens(page()));
    let page = page();
    assert_eq!(sample(&page, "output_tokens_total"), 3.0 * sample(&page, "answers_total"));
    assert_eq!(sample(&page, "server_queue_requests"), 6.0);
}

/// The run waits for its worker, which is thawed only once the first scrape is done.
fn last_page_of(command: &str, faults: &str) -> (String, Value, String) {
    let worker = Running::stressctl(&format!("worker-sim --port 0 --gpus 2 {faults}"));
    let worker_address = worker.word_after("listening on ");
    send(worker.0.id(), Signal::SIGSTOP);
    let patience = "--connect-timeout 2m --prometheus 0 --out o";
    let mut run = Running::stressctl(&format!("{command} --workers {worker_address} {patience}"));
    let address = run.word_after("metrics are at http://");
    assert!(address.starts_with("127.0.0.1:"), "{address}");
    let first = get(&address, "/metrics", AS_PROMETHEUS);
    assert_eq!(sample(&first, "run_state{state=\"connecting\"}"), 1.0);
    send(worker.0.id(), Signal::SIGCONT);

    // It waits for the scraper, and for nobody else.
    wait_for("the verdict", || {
        sample(&get(&address, "/metrics", ""), "run_state{state=\"fail\"}") == 1.0
    });
    let page = get(&address, "/metrics", AS_PROMETHEUS);
    assert_eq!(run.exit_code(), Some(1));
    (page, read_json(run.1.path().join("o/summary.json")), worker_address)
}

#[test]
fn the_last_scrape_agrees_with_the_summary() {
    let command = "--warmup 0s --copies 4 --cycles 10 --interval 100ms";
    let (page, summary, worker) =
        last_page_of(command, "--fault errors:gpu=1,action=infer,rate=100%,count=3");
    for action in ["load", "infer"] {
        let (stats, of) =
            (&summary[action], |series: &str| sample(&page, &series.replace('A', action)));
        let count = stats["count"].as_f64().unwrap();
        assert!(count > 0.0);
        assert_eq!(of("actions_total{action=\"A\",outcome=\"succeeded\"}"), count);
        for (histogram, times) in [("duration", "e2e_ns"), ("device", "exec_ns")] {
            assert_eq!(of(&format!("action_{histogram}_seconds_count{{action=\"A\"}}")), count);
            let mean = of(&format!("action_{histogram}_seconds_sum{{action=\"A\"}}")) / count;
            assert!((1e9 * mean / stats[times]["mean"].as_f64().unwrap() - 1.0).abs() < 1e-6);
        }
    }
    // Every Infer takes 2.73 ms on the device.
    let within = |bound| {
        sample(&page, &format!("action_device_seconds_bucket{{action=\"infer\",le=\"{bound}\"}}"))
    };
    assert_eq!(
        [within("0.002"), within("0.003")],
        [0.0, summary["infer"]["count"].as_f64().unwrap()]
    );
    let at = |gpu| format!("worker=\"{worker}\",gpu=\"{gpu}\"");
    for (series, expected) in [
        ("actions_total{action=\"infer\",outcome=\"failed\"}".into(), 3.0),
        (format!("gpu_errors_total{{{}}}", at(1)), 3.0),
        (format!("findings{{kind=\"action-errors\",severity=\"failure\",{}}}", at(1)), 1.0),
        (format!("gpu_state{{{},state=\"pass\"}}", at(0)), 1.0),
        (format!("gpu_state{{{},state=\"fail\"}}", at(1)), 1.0),
    ] {
        assert_eq!(sample(&page, &series), expected, "{series}");
    }
}

#[test]
fn a_check_exports_its_cards_and_those_that_are_missing() {
    let (page, _, worker) =
        last_page_of("check --level passive --expect-gpus 3", "--fault xid:gpu=1");
    for state in ["pass", "fail", "missing"] {
        assert_eq!(sample(&page, &format!("gpus{{state=\"{state}\"}}")), 1.0);
    }
    let info = format!(
        "gpu_info{{worker=\"{worker}\",gpu=\"1\",name=\"Simulated V100\",serial=\"SIM-0-1\""
    );
    assert_has(&page, &[&info, "kind=\"xid\"", "gpu=\"2\",state=\"missing\"} 1"]);
}

#[test]
fn timeouts_are_counted_apart_and_other_clients_do_no_harm() {
    let worker = worker(1, &["drop:action=infer,rate=100%,count=1"]);
    let line =
        "--warmup 0s --duration forever --timeout 2s --interval 100ms --prometheus 127.0.0.1:0";
    let mut run = Running::stressctl(&format!("{line} --workers {}", worker.address()));
    let address = run.word_after("metrics are at http://");
    let _idle = TcpStream::connect(&address).unwrap();
    for (request, status) in
        [("GET / HTTP/1.0", " 404 "), ("PUT /metrics HTTP/1.0", " 405 "), ("hello", " 400 ")]
    {
        assert_has(&exchange(&address, &format!("{request}\r\n\r\n")).unwrap(), &[status]);
    }
    let infers = |outcome| {
        let page = get(&address, "/metrics", AS_PROMETHEUS);
        sample(&page, &format!("actions_total{{action=\"infer\",outcome=\"{outcome}\"}}"))
    };
    wait_for("the timeout", || infers("timed_out") >= 1.0);
    assert_eq!(infers("failed"), 0.0);
    // The first ends the run, and a later one the wait for a last scrape.
    wait_for("the exit", || {
        send(run.0.id(), Signal::SIGINT);
        run.0.try_wait().unwrap().is_some()
    });
    assert_eq!(run.exit_code(), Some(1));
}

#[test]
fn an_address_that_cannot_be_used_is_refused() {
    let (folder, taken) = (tempfile::tempdir().unwrap(), TcpListener::bind("127.0.0.1:0").unwrap());
    for (address, status, expected) in [
        ("localhost", 2, "expected a port"),
        ("127.0.0.1:65536", 2, "expected a port"),
        ("http://127.0.0.1:0", 2, "expected a port"),
        (&taken.local_addr().unwrap().to_string(), 3, "--prometheus: cannot listen on"),
    ] {
        let ran = stressctl(folder.path(), &format!("--prometheus {address}")).expect(status);
        assert_has(&ran.stderr, &[expected]);
    }
}

#[test]
fn without_a_terminal_the_live_view_is_a_table() {
    let ran = stressctl(".".as_ref(), "--format live --warmup 0s --copies 4 --cycles 5").expect(0);
    assert_has(&ran.stderr, &["--format live needs a terminal"]);
    assert!(ran.stdout.contains("all 2 GPUs") && !ran.stdout.contains('\x1b'), "{}", ran.stdout);
}

/// What was printed once the terminal was given back.
#[track_caller]
fn after_the_view(run: &Running) -> String {
    let output = run.output();
    assert_eq!([ENTER, LEAVE].map(|code| output.matches(code).count()), [1, 1], "{output:?}");
    output.split_once(LEAVE).unwrap().1.into()
}

#[test]
fn the_live_view_gives_the_terminal_back_when_a_run_ends_or_cannot_start() {
    let (sick, silent) = (worker(2, &["xid:gpu=1"]), TcpListener::bind("127.0.0.1:0").unwrap());
    for (line, status, expected) in [
        ("--warmup 0s --copies 4 --cycles 5".into(), 0, ["2 GPUs ready", "verdict: PASS"]),
        (
            format!("check --level passive --workers {}", sick.address()),
            1,
            ["SIM-0-1", "bad hosts"],
        ),
        (
            format!("--connect-timeout 1s --workers {}", silent.local_addr().unwrap()),
            3,
            ["cannot reach", "bad hosts"],
        ),
    ] {
        let mut run = Running::in_a_terminal(&format!("{line} --format live"));
        assert_eq!(run.exit_code(), Some(status), "{}", run.output());
        assert_has(&after_the_view(&run), &expected);
    }
}

#[test]
fn the_live_view_shows_a_failure_and_gives_the_terminal_back_on_a_signal() {
    for signal in [Signal::SIGINT, Signal::SIGTERM, Signal::SIGQUIT] {
        let worker = worker(2, &["errors:gpu=1,rate=100%,count=1"]);
        let line = "--format live --warmup 0s --duration 1h --interval 100ms";
        let mut run = Running::in_a_terminal(&format!("{line} --workers {}", worker.address()));
        wait_for("the finding", || run.output().contains("FAILURE action-errors"));
        assert_has(&run.output(), &["1 fail", " left ", "Infers"]);
        send(run.word_after("pid ").parse().unwrap(), signal);
        assert_ne!(run.exit_code(), Some(0));
        assert_eq!(after_the_view(&run).contains("verdict: FAIL"), signal != Signal::SIGQUIT);
    }
}

fn start_prometheus(folder: &Path, target: &str) -> (Running, String) {
    let config = json!({
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": [format!("{MONITORING}/alerts.yml")],
        "scrape_configs": [{"job_name": "stressctl", "static_configs": [{"targets": [target]}]}],
    });
    let file = folder.join("prometheus.yml");
    fs::write(&file, config.to_string()).unwrap();
    let config = format!("--config.file={}", file.display());
    let flags = [&config, "--storage.tsdb.path=data", "--web.listen-address=127.0.0.1:0"];
    let prometheus = Running::start("prometheus", &flags);
    prometheus.word_after("Server is ready");
    let address = prometheus.word_after("msg=\"Listening on\" address=");
    (prometheus, address)
}

fn now_s() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs()
}

/// The series that it gave at any time since `from_s`.
fn query(prometheus: &str, expression: &str, from_s: u64) -> Vec<Value> {
    let escaped: String = expression.bytes().map(|byte| format!("%{byte:02x}")).collect();
    let path =
        format!("/api/v1/query_range?query={escaped}&start={from_s}&end={}&step=0.25", now_s() + 1);
    let answer: Value = serde_json::from_str(&get(prometheus, &path, "")).unwrap();
    answer["data"]["result"].as_array().unwrap_or_else(|| panic!("{expression}: {answer}")).clone()
}

#[test]
#[ignore = "needs prometheus"]
fn real_prometheus_gets_the_verdict_answers_the_dashboard_and_fires_the_alerts() {
    let (folder, began_s) = (tempfile::tempdir().unwrap(), now_s());
    let target = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string();
    let (_prometheus, address) = start_prometheus(folder.path(), &target);
    let ask = |expression: &str| query(&address, expression, began_s);
    wait_for("a first scrape", || !ask("up").is_empty());

    let worker = worker(4, &["errors:gpu=1,action=infer", "slow:gpu=2,by=50%"]);
    let line = format!(
        "--rate 400 --copies 4 --duration 8s --expect-gpus 5 --prometheus {target} --out o"
    );
    stressctl(folder.path(), &format!("{line} --workers {}", worker.address())).expect(1);
    let count = &read_json(folder.path().join("o/summary.json"))["infer"]["count"];
    let last = format!("stressctl_actions_total{{action='infer', outcome='succeeded'}} == {count}");
    wait_for("the last count", || !ask(&last).is_empty());
    for alert in [
        "'StressctlRunFailed'",
        "'StressctlWorkerFailure', kind='action-errors'",
        "'StressctlWorkerFailure', kind='missing-gpu'",
        "'StressctlWorkerWarning', kind='slow-gpu'",
    ] {
        wait_for(alert, || {
            !ask(&format!("ALERTS{{alertstate='firing', alertname={alert}}}")).is_empty()
        });
    }
    assert!(ask("ALERTS{alertstate='firing', alertname=~'.*(Stalled|Vanished)'}").is_empty());

    let dashboard = read_json(format!("{MONITORING}/dashboard.json"));
    for panel in dashboard["panels"].as_array().unwrap() {
        for target in panel["targets"].as_array().unwrap() {
            let expression = target["expr"].as_str().unwrap().replace("$instance", ".*");
            let series = ask(&expression.replace("$__rate_interval", "4s"));
            let mut points = series.iter().flat_map(|it| it["values"].as_array().unwrap());
            assert!(points.any(|point| point[1] != "NaN" && point[1] != "0"), "{expression}");
        }
    }
}

#[test]
#[ignore = "needs promtool"]
fn real_prometheus_finds_no_fault_with_the_page() {
    let (page, ..) = last_page_of("--rate 100 --duration 1s --expect-gpus 3", "--fault xid:gpu=1");
    assert_cmd::Command::new("promtool")
        .args(["check", "metrics"])
        .write_stdin(page)
        .assert()
        .success();
}
