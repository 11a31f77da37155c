//! The Open Inference Protocol, as Triton, MLServer and KServe speak it over HTTP or gRPC.

mod api;
mod config;
mod discovery;
mod model;
mod outputs;
mod repository;
mod request;
mod server;
mod tensors;

use std::sync::Arc;

use clockwork_io::reserve_open_files;

use self::{api::Api, discovery::common_models, repository::Repository, server::Server};
use super::http::{Backend, Servers, client::Client, connections::connector};
use crate::{
    settings::{ModelSpec, Settings},
    types::{Endpoint, StartError},
};

/// Infers to one server beyond this many wait for a connection.
pub(super) const MAX_CONNECTIONS: usize = 4096;

/// Fills in the settings' models if there are none, and then may have things to note.
pub(crate) async fn open_servers(
    workers: &[Endpoint],
    options: &Servers,
    settings: &mut Settings,
) -> Result<(Vec<impl Backend + use<>>, Vec<String>), StartError> {
    // Few runs come near the limit, so a system that allows fewer files is no reason to refuse.
    let _ = [MAX_CONNECTIONS, MAX_CONNECTIONS / 8, 8]
        .into_iter()
        .find(|each| reserve_open_files(each * workers.len()).is_ok());
    let needs_tls = workers.iter().chain(&options.metrics).any(Endpoint::is_secure);
    let connecting = connector(needs_tls, b"http/1.1").map_err(StartError::System)?;
    let multiplexing = connector(workers.iter().any(|it| it.is_grpc() && it.is_secure()), b"h2")
        .map_err(StartError::System)?;
    let named: Vec<_> = settings.models.iter().map(|spec| spec.path.clone()).collect();
    let repository = |worker: &Endpoint| {
        let client = Client::new(&connecting, worker, options.all_headers());
        let api = Api {
            channel: (worker.is_grpc())
                .then(|| super::http::grpc::Channel::new(&multiplexing, worker, &client)),
            client,
        };
        Arc::new(Repository::new(api, named.clone(), options.can_reload))
    };
    let repositories: Vec<_> = workers.iter().map(repository).collect();
    let mut notes = Vec::new();
    if named.is_empty() {
        let names;
        (names, notes) = common_models(workers, &repositories, settings, options.may_load).await?;
        settings.models = names.into_iter().map(|path| ModelSpec { path, copies: 1 }).collect();
    }

    let (settings, cache) = (Arc::new(settings.clone()), Arc::default());
    let server = |(index, repository): (usize, Arc<Repository>)| {
        let gauges = options.gauges(index, &workers[index], &connecting);
        Server::new(repository, gauges, settings.clone(), options.clone(), Arc::clone(&cache))
    };
    Ok((repositories.into_iter().enumerate().map(server).collect(), notes))
}
