//! What the tests of trials share.

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
    process::{Child, Command},
    time::{Duration, Instant},
};

use nix::sys::signal::Signal;
use serde_json::Value;
use tempfile::TempDir;

use crate::support::{PATIENCE, Ran, read_json, send, stressctl};

pub const PROGRAM: &str = env!("CARGO_BIN_EXE_stressctl");
pub const BRIEF_CASE: &str = "[[cases]]\nwarmup = '0s'\nduration = '1s'\ncopies = 4\n";
/// Longer than any test waits, so it ends only by being cut short.
pub const LONG_CASE: &str = "[[cases]]\nwarmup = '0s'\nduration = '1h'\ninterval = '100ms'\n";
/// Shell that becomes a simulated worker on the address in `$1`.
pub const BECOME_WORKER: &str = "exec \"$0\" worker-sim --listen \"$1\"";

pub fn simulated(count: u32) -> String {
    format!("[[workers]]\nname = 'w'\nkind = 'simulated'\ncount = {count}\n")
}

/// A group that runs `script` with this program, the address and the index as `$0`, `$1` and `$2`.
pub fn scripted(count: u32, script: &str) -> String {
    let command = serde_json::json!(["sh", "-c", script, PROGRAM, "{address}", "{index}"]);
    format!("[[workers]]\nname = 'w'\nkind = 'command'\ncount = {count}\ncommand = {command}\n")
}

#[track_caller]
pub fn wait_for(what: &str, mut has_happened: impl FnMut() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !has_happened() {
        assert!(Instant::now() < deadline, "gave up waiting for {what}");
        std::thread::sleep(Duration::from_millis(50));
    }
}

#[track_caller]
pub fn assert_has(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "{part:?} is not in:\n{text}");
    }
}

pub fn is_alive(pid: u32) -> bool {
    fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z "))
}

pub fn pid(value: &Value) -> u32 {
    value.as_u64().unwrap() as u32
}

/// A file of a test node's own, such as `gpu1/gpu0.xid`. It fails outside the scripts' clusters.
pub fn node_file(path: &str) -> PathBuf {
    Path::new(&std::env::var_os("TEST_NODES").unwrap()).join(path)
}

fn pairs(rows: &Value, keys: [&str; 2]) -> String {
    let pair = |row: &Value| keys.map(|key| row[key].as_str().unwrap_or("-")).join(" ");
    Vec::from_iter(rows.as_array().unwrap().iter().map(pair)).join(", ")
}

/// Each GPU's worker and status.
pub fn statuses(summary: &Value) -> String {
    pairs(&summary["gpus"], ["worker", "status"])
}

/// Each finding's kind and worker.
pub fn blamed(summary: &Value) -> String {
    pairs(&summary["findings"], ["kind", "worker"])
}

/// A folder with experiment `e`, whose trial `t` is stopped when this is dropped.
pub struct Lab(TempDir);

impl Lab {
    pub fn new(parts: &[&str]) -> Self {
        let lab = Self(tempfile::tempdir().unwrap());
        let limit = if parts[0].contains("time-limit") { "" } else { "time-limit = '5m'\n" };
        fs::create_dir(lab.path().join("experiments")).unwrap();
        let text = format!("format = 1\n{limit}{}", parts.concat());
        fs::write(lab.path().join("experiments/e.toml"), text).unwrap();
        lab
    }

    pub fn path(&self) -> &Path {
        self.0.path()
    }

    pub fn file(&self, name: &str) -> PathBuf {
        self.path().join("runs/e/t").join(name)
    }

    pub fn json(&self, name: &str) -> Value {
        read_json(self.file(name))
    }

    /// Runs `stressctl COMMAND e --trial t FLAGS`.
    pub fn run(&self, command: &str, flags: &str) -> Ran {
        stressctl(self.path(), &format!("{command} e --trial t {flags}"))
    }

    /// Starts the trial with a launcher in the foreground.
    pub fn launch(&self, flags: &str) -> Launcher {
        self.spawn(&format!("start e --trial t {flags}"))
    }

    pub fn spawn(&self, arguments: &str) -> Launcher {
        let [stdout, stderr] = ["stdout", "stderr"].map(|name| self.path().join(name));
        let mut command = Command::new(PROGRAM);
        command.args(arguments.split_whitespace());
        command.stdout(File::create(&stdout).unwrap()).stderr(File::create(&stderr).unwrap());
        Launcher { child: command.current_dir(self.path()).spawn().unwrap(), stdout, stderr }
    }

    pub fn await_first_interval(&self) {
        self.await_interval_in("results/0-run");
    }

    pub fn await_shares(&self, count: u32) {
        (0..count).for_each(|it| self.await_interval_in(&format!("results/0-run/shares/{it}")));
    }

    fn await_interval_in(&self, run: &str) {
        let intervals = self.file(run).join("intervals.jsonl");
        wait_for("an interval", || {
            fs::read_to_string(&intervals).is_ok_and(|text| text.lines().count() > 1)
        });
    }

    pub fn worker_pid(&self, index: u32) -> u32 {
        pid(&self.json(&format!("workers/w/{index}.ready.json"))["pid"])
    }

    /// The processes that run in this folder or name it: keepers, workers, controller and case.
    pub fn processes(&self) -> Vec<u32> {
        let is_ours = |pid: &u32| {
            let folder = fs::read_link(format!("/proc/{pid}/cwd"));
            folder.is_ok_and(|folder| folder.starts_with(self.path().canonicalize().unwrap()))
        };
        let entries = fs::read_dir("/proc").unwrap().flatten();
        entries
            .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
            .filter(is_ours)
            .collect()
    }

    /// A case that was drained accounts for every action, and lost none to its workers' going.
    #[track_caller]
    pub fn assert_drained(&self) {
        let summary = self.json("results/0-run/summary.json");
        assert_eq!(summary["actions"]["sent"], summary["actions"]["succeeded"]);
        assert_eq!(summary["checks"]["disconnect"], "passed");
    }
}

impl Drop for Lab {
    fn drop(&mut self) {
        self.run("stop", "");
    }
}

pub struct Launcher {
    child: Child,
    stdout: PathBuf,
    stderr: PathBuf,
}

impl Launcher {
    pub fn send(&self, signal: Signal) {
        send(self.child.id(), signal);
    }

    pub fn stderr(&self) -> String {
        fs::read_to_string(&self.stderr).unwrap()
    }

    pub fn finish(mut self) -> Ran {
        wait_for("the launcher", || self.child.try_wait().unwrap().is_some());
        let code = self.child.wait().unwrap().code();
        Ran { code, stdout: fs::read_to_string(&self.stdout).unwrap(), stderr: self.stderr() }
    }
}

impl Drop for Launcher {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

/// Runs `stressctl` with these very words, and with `folder` first on the PATH.
pub fn stressctl_words(folder: &Path, words: &[&str]) -> Ran {
    let path = format!("{}:{}", folder.display(), std::env::var("PATH").unwrap());
    let mut command = assert_cmd::Command::new(PROGRAM);
    let output =
        command.current_dir(folder).env("PATH", path).args(words).timeout(PATIENCE).output();
    let (output, text) = (output.unwrap(), |bytes| String::from_utf8(bytes).unwrap());
    Ran { code: output.status.code(), stdout: text(output.stdout), stderr: text(output.stderr) }
}

/// Starts a trial whose every name and value means something to a shell or to `sbatch`.
pub fn assert_text_stays_text(mode: &str, out: &str) {
    const AWKWARD: &str = "a b,%j '\"$(touch ran)`touch ran`;*";
    let name = serde_json::json!(AWKWARD);
    let value = format!("{AWKWARD}\n#SBATCH --hold\r\n\\");
    let group = scripted(1, &format!("printf %s \"$VALUE\" > seen; {BECOME_WORKER}"));
    let group = group.replace("'w'", &name.to_string());
    let rest = format!("env.VALUE = {}\n{BRIEF_CASE}name = {name}\n", serde_json::json!(value));
    let lab = Lab::new(&[&group, &rest]);
    let file = format!("{AWKWARD}.toml");
    fs::rename(lab.path().join("experiments/e.toml"), lab.path().join(&file)).unwrap();

    let words = ["start", &file, "--mode", mode, "--trial", AWKWARD, "--out", out];
    let ran = stressctl_words(lab.path(), &words).expect(0);
    assert_eq!(fs::read_to_string(lab.path().join("seen")).unwrap(), value);

    let hint = ran.stdout.lines().find_map(|line| line.strip_prefix("to check")).unwrap();
    let script = format!("stressctl() {{ \"$0\" \"$@\"; }}; {hint}");
    let status = Command::new("sh").args(["-c", &script, PROGRAM]).current_dir(lab.path()).output();
    assert_has(&String::from_utf8(status.unwrap().stdout).unwrap(), &["trial verdict: PASS"]);
    let trial = lab.path().join(out).join(AWKWARD).join(AWKWARD);
    assert!(trial.is_dir() && !trial.join("ran").exists() && !lab.path().join("ran").exists());
}
