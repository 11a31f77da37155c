//! Opens the links to inference servers, in whichever API they speak.

pub(crate) mod http;
mod open_inference;
pub(crate) mod openai;

use std::ops::Range;

use clockwork_io::Clock;
use futures_util::{StreamExt, stream::FuturesUnordered};
use serde_json::Value;
use tokio::time::Instant;

use self::http::{
    Api, HttpLinks, Servers,
    client::{Client, HttpError},
    connections::connector,
    discovery::{patiently, reached},
};
use super::Links;
use crate::{
    detectors::check_testable,
    settings::Settings,
    types::{Capabilities, Endpoint, LinkFailure, StartError},
};

/// Servers may be asked for their models, which then join the settings, with notes.
pub(crate) async fn open(
    workers: &[Endpoint],
    shares: &[Range<usize>],
    options: &Servers,
    settings: &mut Settings,
    clock: Clock,
) -> Result<(Vec<Box<dyn Links>>, Vec<String>), StartError> {
    let api = match options.known_api() {
        Some(api) => api,
        None if workers.iter().any(Endpoint::is_grpc) => Api::OpenInference,
        None => find_api(workers, options, settings).await?,
    };
    if api == Api::OpenAi {
        let (servers, notes) = openai::open_servers(workers, options, settings, clock).await?;
        return Ok((HttpLinks::shared(servers, shares, settings, clock), notes));
    }
    settings.watches_memory |= !options.metrics.is_empty();
    check_testable(settings, &Capabilities { can_load: options.may_load, ..Capabilities::SERVER })
        .map_err(|error| StartError::Refused {
            worker: workers[0].to_string(),
            reason: format!("is no LLM server, so {error}"),
        })?;
    let (servers, notes) = open_inference::open_servers(workers, options, settings).await?;
    Ok((HttpLinks::shared(servers, shares, settings, clock), notes))
}

/// The first server to answer decides. One that speaks another API is refused later.
async fn find_api(
    workers: &[Endpoint],
    options: &Servers,
    settings: &Settings,
) -> Result<Api, StartError> {
    let needs_tls = workers.iter().any(Endpoint::is_secure);
    let connecting = connector(needs_tls, b"http/1.1").map_err(StartError::System)?;
    let (deadline, mut asking) =
        (Instant::now() + settings.connect_timeout, FuturesUnordered::new());
    for (index, worker) in workers.iter().enumerate() {
        let clients = [worker, &worker.before_v1()]
            .map(|endpoint| Client::new(&connecting, endpoint, options.all_headers()));
        asking.push(async move { (index, patiently(deadline, || api_of(&clients)).await) });
    }
    let mut failures = Vec::new();
    while let Some((index, answer)) = asking.next().await {
        match answer {
            Ok(api) => return Ok(api),
            Err(_) => failures.push((index, answer)),
        }
    }
    failures.sort_by_key(|&(index, _)| index);
    reached(workers, failures.into_iter().map(|(_, failure)| failure), settings).map(|apis| apis[0])
}

async fn api_of([open_inference, openai]: &[Client; 2]) -> Result<Api, LinkFailure> {
    let json = |bytes: &[u8]| serde_json::from_slice::<Value>(bytes).unwrap_or_default();
    let first = match open_inference.get("/v2").await {
        Ok(about) if json(&about).is_object() => return Ok(Api::OpenInference),
        Ok(_) => HttpError::Malformed("its answer to /v2 is no JSON object".into()),
        Err(HttpError::Transport(cause)) => return Err(LinkFailure::Closed(cause)),
        Err(error) => error,
    };
    let is_absent = first.is_unsupported() || matches!(first, HttpError::Malformed(_));
    match openai.get("/v1/models").await {
        Ok(list) if json(&list).get("data").is_some() => Ok(Api::OpenAi),
        // Either backend then says what it wants.
        _ if first.is_denied() => Ok(Api::OpenInference),
        Err(error) if error.is_denied() && is_absent => Ok(Api::OpenAi),
        _ if !is_absent => Err(LinkFailure::Closed(first.to_string())),
        Err(error) if !error.is_unsupported() => Err(LinkFailure::Closed(error.to_string())),
        _ => Err(LinkFailure::Refused(format!(
            "does not speak the Open Inference Protocol, nor OpenAI's API: {first}"
        ))),
    }
}
