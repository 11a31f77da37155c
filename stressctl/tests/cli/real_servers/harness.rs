//! Runs stressctl on a real server, and holds it to leaving that server as it was.

use std::{collections::BTreeMap, process::Command, time::Duration};

use serde_json::{Value, json};

use crate::support::read_json;

/// Which of a server's addresses a run is given.
pub const PROTOCOLS: [&str; 2] = ["URL", "GRPC"];

pub fn given(server: &str, what: &str) -> String {
    std::env::var(format!("{server}_{what}"))
        .expect("run this under scripts/servers/with-servers.sh")
}

/// A POST if there is a body.
pub fn ask(server: &str, path: &str, body: Option<Value>) -> Value {
    let url = format!("{}/v2/{path}", given(server, "URL"));
    let mut curl = Command::new("curl");
    curl.args(["-s", "--fail-with-body", "--noproxy", "*", &url]);
    curl.args(body.iter().flat_map(|body| ["--json".into(), body.to_string()]));
    let output = curl.output().unwrap();
    assert!(output.status.success(), "{url}: {}", String::from_utf8_lossy(&output.stdout));
    serde_json::from_slice(&output.stdout).unwrap_or_default()
}

/// By name and version, each model that is not gone, with its state and any configuration.
pub fn models(server: &str) -> BTreeMap<String, Value> {
    if server == "KSERVE" {
        return [("m".into(), ask(server, "models/m/ready", None))].into();
    }
    let index = ask(server, "repository/index", Some(json!({})));
    let is_held = |entry: &&Value| entry["state"].is_string() && entry["state"] != "UNAVAILABLE";
    let describe = |entry: &Value| {
        let name = entry["name"].as_str().unwrap();
        let config = (server.starts_with("TRITON") && entry["state"] == "READY")
            .then(|| ask(server, &format!("models/{name}/config"), None));
        let version = entry["version"].as_str().unwrap_or_default();
        (format!("{name}:{version}"), json!({"state": entry["state"], "config": config}))
    };
    index.as_array().unwrap().iter().filter(is_held).map(describe).collect()
}

/// A model that a test has loaded, until this is dropped.
pub struct Loaded(&'static str, &'static str);

impl Loaded {
    pub fn new(server: &'static str, name: &'static str) -> Self {
        ask(server, &format!("repository/models/{name}/load"), Some(json!({})));
        Self(server, name)
    }

    /// On Triton, with another `max_batch_size` than its repository's.
    pub fn overridden(name: &'static str) -> Self {
        let loaded = Self::new("TRITON", name);
        let mut config = ask("TRITON", &format!("models/{name}/config"), None);
        config["max_batch_size"] = 64.into();
        let body = json!({"parameters": {"config": config.to_string()}});
        ask("TRITON", &format!("repository/models/{name}/load"), Some(body));
        assert_eq!(ask("TRITON", &format!("models/{name}/config"), None)["max_batch_size"], 64);
        loaded
    }
}

impl Drop for Loaded {
    fn drop(&mut self) {
        let &mut Self(server, name) = self;
        ask(server, &format!("repository/models/{name}/unload"), Some(json!({})));
        // Triton answers before it has finished.
        let is_there = || {
            let index = ask(server, "repository/index", Some(json!({})));
            let is_it = |it: &Value| it["name"] == name && it["state"] != "UNAVAILABLE";
            index.as_array().unwrap().iter().any(is_it)
        };
        for _ in (0..3000).take_while(|_| is_there()) {
            std::thread::sleep(Duration::from_millis(20));
        }
    }
}

pub struct Ran {
    pub summary: Value,
    pub report: String,
    pub printed: String,
}

impl Ran {
    /// The findings that name a model, as `kind model`.
    pub fn named(&self) -> Vec<String> {
        let name = |finding: &Value| {
            Some(format!("{} {}", finding["kind"].as_str()?, finding["model"].as_str()?))
        };
        self.summary["findings"].as_array().unwrap().iter().filter_map(name).collect()
    }

    pub fn has_note(&self, part: &str) -> bool {
        let notes = self.summary["notes"].as_array().unwrap();
        notes.iter().any(|note| note.as_str().unwrap().contains(part))
    }

    pub fn count(&self, kind: &str) -> u64 {
        self.summary[kind]["count"].as_u64().unwrap()
    }
}

/// A run that must end with this exit status, and leave every model as it was.
#[track_caller]
pub fn stress(server: &str, protocol: &str, flags: &str, code: i32) -> Ran {
    let before = models(server);
    let ran = stress_unchecked(server, protocol, flags, code);
    assert_eq!(models(server), before, "{flags} over {protocol}");
    ran
}

#[track_caller]
pub fn stress_unchecked(server: &str, protocol: &str, flags: &str, code: i32) -> Ran {
    let folder = tempfile::tempdir().unwrap();
    let mut command = assert_cmd::Command::new(env!("CARGO_BIN_EXE_stressctl"));
    command.current_dir(&folder).args(["--out", ".", "--interval", "10s", "--workers"]);
    command.arg(given(server, protocol)).args(flags.split_whitespace());
    command.env_remove("SSL_CERT_DIR").env("SSL_CERT_FILE", given("TRITON_FIXED", "CERTIFICATE"));
    let ran = command.timeout(Duration::from_secs(900)).assert().code(code);
    let printed = [&ran.get_output().stdout[..], &ran.get_output().stderr].concat();
    let printed = String::from_utf8(printed).unwrap();
    println!("{printed}");
    if code > 1 {
        return Ran { summary: Value::Null, report: String::new(), printed };
    }
    let report = std::fs::read_to_string(folder.path().join("report.html")).unwrap();
    Ran { summary: read_json(folder.path().join("summary.json")), report, printed }
}
