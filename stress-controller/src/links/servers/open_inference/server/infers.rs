//! Sends an Infer.

use std::{
    hash::{BuildHasher, RandomState},
    sync::{Arc, atomic::Ordering::Relaxed},
};

use super::Server;
use crate::{
    links::servers::{
        http::client::{Body, HttpError},
        open_inference::{
            api::Encoding,
            model::Model,
            request::Request,
            tensors::{Built, Recipe, refresh},
        },
    },
    types::{Ending, Extras, Job, Observation},
};

/// Triton's `--http-max-input-size`.
const USUAL_LIMIT_BYTES: usize = 64 << 20;

impl Server {
    fn encoding(&self) -> Encoding {
        self.repository.api.encoding(self.has_binary_tensors.load(Relaxed))
    }

    pub(super) async fn requests(
        &self,
        model: &Model,
        batch: u32,
    ) -> Result<Arc<[Built]>, HttpError> {
        if !model.is_described().await {
            self.repository.read_parts(&model.target().name).await?;
            model.describe(&self.repository).await?;
        }
        let recipe = Recipe {
            shape: Default::default(),
            samples: self.samples_of(model).to_vec(),
            encoding: self.encoding(),
            batch,
            dim_size: self.options.dim_size,
            seed: self.settings.seed,
        };
        model.requests(recipe, &self.cache).await
    }

    fn samples_of(&self, model: &Model) -> &[bytes::Bytes] {
        let samples = &self.options.samples;
        let is_named = samples.by_model.contains_key(&model.name);
        samples.of(if is_named { &model.name } else { &model.target().name })
    }

    /// Also says which of the model's inputs it is, if the same will be run again.
    async fn next_request(
        &self,
        model: &Model,
        job: &Job,
    ) -> Result<(Option<u8>, Body), HttpError> {
        if let Some(input) = &job.input {
            return Ok(match self.encoding() {
                Encoding::Json | Encoding::Binary => (None, Body::json(input.clone())),
                encoding => (None, encoding.encode(&Request::from_json(input)?)?),
            });
        }
        let requests = match model.built_requests(job.batch) {
            Some(requests) => requests,
            None => Box::pin(self.requests(model, job.batch)).await?,
        };
        let turn = model.turn(requests.len());
        let mut request: Request = match &requests[turn] {
            Built::Encoded(body) => return Ok((u8::try_from(turn).ok(), body.clone())),
            Built::Varying(request) => Request::clone(request),
        };
        // Not from the run's seed, since the server's cache outlives a run.
        let (quirks, number) = (model.quirks(), RandomState::new().hash_one(()));
        quirks.sequences.into_iter().for_each(|kind| request.make_a_sequence(kind, number));
        if quirks.is_cached && self.samples_of(model).is_empty() {
            refresh(&mut request, number);
        }
        let turn = u8::try_from(turn).ok().filter(|_| !quirks.is_cached);
        Ok((turn, self.encoding().encode(&request)?))
    }

    pub(super) async fn infer(
        &self,
        model: &Model,
        job: &Job,
        extras: &mut Option<Box<Extras>>,
    ) -> Result<Ending, HttpError> {
        self.has_sent_infers.store(true, Relaxed);
        let (turn, request) = self.next_request(model, job).await?;
        let (api, size) = (&self.repository.api, request.bytes.len());
        let _connection = self.connections.acquire().await;
        model.has_served.store(true, Relaxed);
        let response = api.infer(model.route(api)?, request).await;
        let response = response.inspect_err(|error| self.advise(model, job, size, error))?;
        model.has_changes.store(true, Relaxed);
        self.refusals.served();
        let outputs = api.outputs(&response)?;
        if let (Some(turn), Some(verify)) = (turn, &self.settings.verify) {
            let digest = outputs.digest(turn, verify.tolerance.is_some(), &model.outputs.lock())?;
            extras.get_or_insert_default().digest = Some(digest);
        }
        Ok(Ending::Done(Observation { output: Some(response.bytes), ..Default::default() }))
    }

    #[cold]
    fn advise(&self, model: &Model, job: &Job, size: usize, error: &HttpError) {
        let name = &model.name;
        if size > USUAL_LIMIT_BYTES && !error.is_shedding() {
            self.note(format!(
                "a request for {name:?} takes {} MiB, and over HTTP Triton refuses more than 64 MiB unless --http-max-input-size is raised; a lower --batch or --dim-size makes it smaller",
                size.div_ceil(1 << 20)
            ));
        } else if error.may_be_the_inputs()
            && job.input.is_none()
            && self.samples_of(model).is_empty()
        {
            self.note(format!(
                "if {name:?} rejects random data, give it real requests with --input"
            ));
        }
    }
}
