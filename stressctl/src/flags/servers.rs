//! The flags for Triton and other inference servers.

use std::path::{Path, PathBuf};

use clap::Args;
use serde::Serialize;
use stress_controller::http::{Api, Servers};
use stress_launch::Failure;

use super::{llm::LlmFlags, values::Spelled};

const TOKEN_VARIABLE: &str = "STRESSCTL_TOKEN";
const MAX_FILE_MIB: u64 = 256;

#[derive(Args, Clone, Debug, Serialize)]
#[command(next_help_heading = "Inference servers (--workers http://... or grpc://...)")]
#[serde(rename_all = "kebab-case")]
pub struct ServerFlags {
    /// auto, open-inference or openai [default: auto, which asks the server]
    #[arg(long, value_name = "API")]
    pub api: Option<Spelled<Api>>,
    /// Load and unload every model that the server lists [default: with no --model, only send
    /// Infers to what is loaded]
    #[arg(long, conflicts_with = "model")]
    pub all_models: bool,
    /// Unload models even on a server that has no repository index, since it can load them again
    #[arg(long)]
    pub can_reload: bool,
    /// Watch memory, and an LLM server's queue, on this Prometheus page; one for each worker
    #[arg(long, value_name = "URL", value_delimiter = ',')]
    pub metrics: Vec<String>,
    /// Watch the memory of this local process and its descendants; one for each worker
    #[arg(long, value_name = "PID", value_delimiter = ',')]
    pub pid: Vec<u32>,
    /// The size of the inputs' variable dimensions, other than the batch [default: 16]
    #[arg(long, value_name = "N")]
    pub dim_size: Option<u32>,
    /// Send the JSON requests in this file instead of seeded inputs
    #[arg(long, value_name = "FILE")]
    pub input: Option<PathBuf>,
    /// Read a bearer token from this file [default: $STRESSCTL_TOKEN, if it is set]
    #[arg(long, value_name = "FILE")]
    #[serde(skip)]
    pub token_file: Option<PathBuf>,
    /// Send 'Name: value' with every request; may be repeated. @FILE has one a line, and keeps
    /// secrets off the command line
    #[arg(long, value_name = "HEADER")]
    #[serde(skip)]
    pub header: Vec<String>,
    #[command(flatten)]
    #[serde(flatten)]
    pub llm: LlmFlags,
}

impl ServerFlags {
    pub fn servers(&self, names_models: bool) -> Result<Servers, Failure> {
        let mut servers = Servers::default().load_and_unload(names_models || self.all_models);
        servers = servers.can_reload(self.can_reload).with_llm(self.llm.llm()?);
        servers = servers.api(self.api_for(&self.llm.given())?);
        let with_given = |servers, given: &String| with_headers(servers, given);
        let with_all = self.header.iter().try_fold(servers, with_given);
        servers = with_all.map_err(|failure| failure.about("--header"))?;
        servers = self.dim_size.into_iter().fold(servers, Servers::dim_size);
        servers = self.pid.iter().copied().fold(servers, Servers::pid);
        servers = self.metrics.iter().try_fold(servers, |servers, url| servers.metrics(url))?;
        if let Some(path) = &self.input {
            let about = |failure: Failure| failure.about(format!("--input: {path:?}"));
            let requests = servers.sample_requests(&read(path).map_err(about)?);
            servers = requests.map_err(Failure::bad_input).map_err(about)?;
        }
        // Its name is not repeated, in case it is the token itself that was given.
        let unreadable = |failure: Failure| failure.about("--token-file");
        let token = match &self.token_file {
            Some(path) => Some(read(path).map_err(unreadable)?),
            None => std::env::var(TOKEN_VARIABLE).ok().filter(|token| !token.is_empty()),
        };
        Ok(token.iter().map(|token| token.trim()).fold(servers, Servers::bearer_token))
    }

    /// A flag that is for LLM servers says what the servers are, as `--api` does.
    pub fn api_for(&self, llm_flags: &[(&str, bool)]) -> Result<Api, Failure> {
        match self.api.as_ref().map(|api| api.0).unwrap_or_default() {
            api if llm_flags.iter().all(|&(_, is_given)| !is_given) => Ok(api),
            Api::OpenInference => {
                super::refuse_given(llm_flags, "LLM servers, and not --api open-inference")?;
                Ok(Api::OpenInference)
            }
            _ => Ok(Api::OpenAi),
        }
    }

    pub fn refuse_strays(&self) -> Result<(), Failure> {
        let given = [
            ("api", self.api.is_some()),
            ("all-models", self.all_models),
            ("can-reload", self.can_reload),
            ("header", !self.header.is_empty()),
            ("metrics", !self.metrics.is_empty()),
            ("pid", !self.pid.is_empty()),
            ("dim-size", self.dim_size.is_some()),
            ("input", self.input.is_some()),
            ("token-file", self.token_file.is_some()),
        ];
        let given = [&given[..], &self.llm.given()].concat();
        super::refuse_given(&given, "inference servers, as in --workers http://host:8000")
    }
}

/// No error repeats what was given, since any part of it may be a secret.
fn with_headers(servers: Servers, given: &str) -> Result<Servers, Failure> {
    let add = |servers: Servers, line: &str| {
        let (name, value) = (line.split_once(':')).ok_or_else(|| {
            Failure::bad_input("expected 'Name: value', or @FILE with one a line")
        })?;
        servers.header(name.trim(), value.trim()).map_err(Failure::bad_input)
    };
    match given.strip_prefix('@') {
        Some(path) => read(path.as_ref())?
            .lines()
            .filter(|line| !line.trim().is_empty())
            .try_fold(servers, add),
        None => add(servers, given),
    }
}

fn read(path: &Path) -> Result<String, Failure> {
    read_up_to(path, MAX_FILE_MIB)
}

pub(super) fn read_up_to(path: &Path, max_mib: u64) -> Result<String, Failure> {
    let text = clockwork_io::text::read(path, max_mib).map_err(Failure::bad_input)?;
    let is_text = !text.contains(char::REPLACEMENT_CHARACTER);
    is_text.then_some(text).ok_or_else(|| Failure::bad_input("it is not UTF-8 text"))
}
