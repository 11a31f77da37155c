//! OpenAI's API, as vLLM, SGLang, llama.cpp and Ollama speak it, and each one's way to load models.

mod catalog;
mod chunks;
mod conversation;
mod embeddings;
mod events;
mod metrics;
mod options;
mod plan;
mod prompts;
mod request;
mod sequence;
mod server;
mod timing;
mod words;

use std::{collections::BTreeSet, sync::Arc};

use clockwork_io::{Clock, reserve_open_files};
use futures_util::future::join_all;
use tokio::time::Instant;

pub use self::options::{Llm, RequestKind};
use self::{catalog::Catalog, server::Server};
use super::http::{
    Backend, Servers,
    client::{Client, HttpError},
    connections::connector,
    discovery::{in_common, none_loaded, patiently, reached},
};
use crate::{
    settings::{ModelSpec, Settings},
    types::{Endpoint, LinkFailure, StartError},
};

/// Open streams to each server: the first of these that the limit on open files allows.
const STREAM_LIMITS: [usize; 6] = [16_384, 10_240, 3_900, 900, 128, 8];

/// Fills in the settings' models if there are none, and with `--verify` asks the fixed prompts.
pub(crate) async fn open_servers(
    workers: &[Endpoint],
    options: &Servers,
    settings: &mut Settings,
    clock: Clock,
) -> Result<(Vec<impl Backend + use<>>, Vec<String>), StartError> {
    if let Some(reason) = misfit(workers, options, settings) {
        return Err(StartError::Refused { worker: workers[0].to_string(), reason: reason.into() });
    }
    let is_allowed = |each: &usize| reserve_open_files(each * workers.len()).is_ok();
    let most_streams = STREAM_LIMITS.into_iter().find(is_allowed).unwrap_or(1);
    let needs_tls = workers.iter().chain(&options.metrics).any(Endpoint::is_secure);
    let connecting = connector(needs_tls, b"http/1.1").map_err(StartError::System)?;
    let client =
        |worker: &Endpoint| Client::new(&connecting, &worker.before_v1(), options.all_headers());
    let catalogs: Vec<_> = workers.iter().map(|it| Catalog::new(client(it), settings)).collect();

    let (deadline, mut notes) = (Instant::now() + settings.connect_timeout, options.llm().notes());
    if settings.models.is_empty() {
        let mut asking = Vec::new();
        for catalog in &catalogs {
            asking.push(patiently(deadline, || usable_models(catalog, options.may_load)));
        }
        let (names, note) =
            in_common(workers, &reached(workers, join_all(asking).await, settings)?)?;
        notes.extend(note);
        settings.models = names.into_iter().map(|path| ModelSpec { path, copies: 1 }).collect();
    }

    let (shared, mut servers) = (Arc::new((settings.clone(), options.clone())), Vec::new());
    for (index, (worker, catalog)) in workers.iter().zip(catalogs).enumerate() {
        let gauges = options.gauges(index, worker, &connecting);
        servers.push(Server::new(catalog, client(worker), gauges, most_streams, &shared, clock));
    }
    let mut preparing = Vec::new();
    for server in &servers {
        preparing.push(server.prepare(deadline));
    }
    reached(workers, join_all(preparing).await, settings)?;
    settings.watches_memory = !options.pids.is_empty();
    Ok((servers, notes))
}

fn misfit(workers: &[Endpoint], options: &Servers, settings: &Settings) -> Option<&'static str> {
    if workers.iter().any(Endpoint::is_grpc) {
        Some("cannot be an LLM server: those are reached over http:// or https://")
    } else if options.has_samples() {
        Some("is an LLM server, which takes --prompts in place of --input")
    } else {
        (settings.batch > 1 && options.llm().streams()).then_some(
            "is an LLM server, which makes its own batches: use --max-infers, not --batch",
        )
    }
}

async fn usable_models(catalog: &Catalog, may_load: bool) -> Result<BTreeSet<String>, LinkFailure> {
    let listing = catalog.survey().await.map_err(|error| link_failure(&error))?;
    let usable = listing.iter().filter(|(_, listed)| may_load || listed.is_loaded());
    let names: BTreeSet<_> = usable.map(|(name, _)| name.clone()).collect();
    if names.is_empty() { Err(LinkFailure::Refused(none_loaded(listing.len()))) } else { Ok(names) }
}

fn link_failure(error: &HttpError) -> LinkFailure {
    error.as_link_failure("OpenAI's API")
}
