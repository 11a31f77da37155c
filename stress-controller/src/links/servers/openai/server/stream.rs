//! Sends one request, and follows its answer to the end.

use std::{future::poll_fn, pin::pin, task::Poll, time::Duration};

use hyper::{StatusCode, Uri};
use tokio::time::{Instant, sleep, timeout};

use super::Server;
use crate::{
    links::servers::{
        http::{
            client::{Body, HttpError},
            connections::Arriving,
        },
        openai::{
            catalog::Flavour,
            chunks::{Chunks, Flaw},
            embeddings,
            events::{Event, Events},
            request::Request,
            sequence::Sequence,
            timing,
        },
    },
    types::{Stream, Time},
};

/// A stream may be this long, and this much more for each token that was asked for.
const MAX_STREAM_MIB: usize = 16;
const MAX_TOKEN_BYTES: usize = 4096;
/// After `[DONE]`, the end of the body is worth this wait to keep the connection.
const LINGER: Duration = Duration::from_millis(20);

pub(super) struct Reply {
    pub chunks: Chunks,
    pub stream: Option<Stream>,
}

pub(super) enum NoReply {
    Error(HttpError),
    /// Nothing came for the length of the timeout.
    Silent {
        has_begun: bool,
    },
    Abandoned,
}

/// One answer as it arrives.
struct Reading {
    events: Events,
    chunks: Chunks,
    /// When it was due, and when it was sent.
    times: [Time; 2],
    /// Over all its choices.
    max_tokens: u32,
    abandon_after: Option<u32>,
    bytes: usize,
    /// Only tokens that were asked for move it on, so that no stream lasts for ever.
    deadline: Time,
}

impl Server {
    pub(super) async fn ask(
        &self,
        request: Request,
        times @ [_, sent]: [Time; 2],
        wants_text: bool,
    ) -> Result<Reply, NoReply> {
        let (uri, time_limit) = (self.route().map_err(NoReply::Error)?, self.settings().timeout);
        let Request { body, max_tokens, abandon_after, inputs, choices, .. } = request;
        let silent = |_| NoReply::Silent { has_begun: false };
        let mut chunks = Chunks::new(choices, wants_text);
        if !self.options().llm().streams() {
            let sending =
                Box::pin(timeout(time_limit, self.answers.send(uri, Some(Body::json(body)))));
            let json = sending.await.map_err(silent)?.map_err(NoReply::Error)?.bytes;
            let (usage, vector) =
                embeddings::read(&json, inputs).map_err(|flaw| self.word(flaw))?;
            self.activity.lock().token(&mut None, times, self.now());
            (chunks.usage, chunks.sequences[0].text) = (usage, wants_text.then(|| vector.into()));
            return Ok(Reply { chunks, stream: None });
        }
        let beginning = Box::pin(timeout(time_limit, self.answers.begin(uri, Body::json(body))));
        let arriving = beginning.await.map_err(silent)?.map_err(NoReply::Error)?;
        let (events, deadline) = (Events::default(), sent + time_limit);
        let mut reading =
            Reading { events, chunks, times, max_tokens, abandon_after, bytes: 0, deadline };
        self.follow(arriving, &mut reading).await?;
        let mut chunks = reading.chunks;
        chunks.judge().map_err(|flaw| self.word(flaw))?;
        Ok(Reply { stream: timing::take_stream(&mut chunks), chunks })
    }

    fn route(&self) -> Result<Uri, HttpError> {
        let path = self.options().llm().kind.path();
        match self.catalog.identity().flavour {
            // Or the router would load a model that has gone, and hide that it had.
            Flavour::LlamaRouter => self.answers.uri(&format!("{path}?autoload=false")),
            _ => self.answers.uri(path),
        }
    }

    /// The timer is set again only when it fires, since doing so for each token costs more.
    async fn follow(
        &self,
        mut arriving: Arriving<'_>,
        reading: &mut Reading,
    ) -> Result<(), NoReply> {
        let (mut timer, mut set_for) =
            (pin!(sleep(reading.deadline - self.now())), reading.deadline);
        poll_fn(|cx| {
            while let Poll::Ready(arrived) = arriving.poll_data(cx) {
                match arrived {
                    Ok(Some(bytes)) => self.read(reading, Some(&bytes))?,
                    Ok(None) => return Poll::Ready(self.read(reading, None)),
                    Err(_) if reading.chunks.has_said_done => return Poll::Ready(Ok(())),
                    Err(cause) => {
                        // What came last may say why.
                        self.read(reading, None)?;
                        let flaw = Flaw::Failed("the stream broke off", cause.to_string().into());
                        return Poll::Ready(Err(self.word(flaw)));
                    }
                }
            }
            while reading.deadline < set_for || timer.as_mut().poll(cx).is_ready() {
                let left = reading.deadline - self.now();
                if left.is_zero() {
                    return Poll::Ready(self.time_up(reading));
                }
                set_for = reading.deadline;
                timer.as_mut().reset(Instant::now() + left);
            }
            Poll::Pending
        })
        .await
    }

    /// `None` is the end of the body.
    fn read(&self, reading: &mut Reading, bytes: Option<&[u8]>) -> Result<(), NoReply> {
        let Reading { events, chunks, deadline, max_tokens, .. } = reading;
        let now = self.now();
        // Each has its own limit, so that keep-alives use up none of the tokens' time.
        let progress = |chunks: &Chunks| {
            let blanks = chunks.total(|it| it.blanks.len() as u32);
            chunks.total(Sequence::filled).min(*max_tokens) + blanks.min(*max_tokens)
        };
        let progress_before = progress(chunks);
        let mut each = |event: Event<'_>| chunks.read(event);
        let outcome = match bytes {
            Some(bytes) => events.feed(bytes, &mut each),
            None => events.finish(&mut each),
        };
        outcome.map_err(|flaw| self.word(flaw))?;
        for Sequence { count, stream, finish_reason, finished, .. } in &mut chunks.sequences {
            for _ in stream.as_ref().map_or(0, |it| it.gaps.len() as u32 + 1)..*count {
                self.activity.lock().token(stream, reading.times, now);
            }
            *finished = finished.or(finish_reason.map(|_| now));
        }
        if chunks.has_said_done {
            *deadline = (*deadline).min(now + LINGER);
        } else if reading.abandon_after.is_some_and(|count| chunks.total(|it| it.count) >= count) {
            return Err(NoReply::Abandoned);
        } else if progress_before < progress(chunks) {
            *deadline = now + self.settings().timeout;
        }
        reading.bytes += bytes.map_or(0, <[u8]>::len);
        if reading.bytes > (MAX_STREAM_MIB << 20) + *max_tokens as usize * MAX_TOKEN_BYTES {
            return Err(self.word(Flaw::malformed(format!(
                "the stream is over the limit of {MAX_STREAM_MIB} MiB and {MAX_TOKEN_BYTES} bytes for each token that was asked for"
            ))));
        }
        Ok(())
    }

    #[cold]
    fn time_up(&self, Reading { chunks, max_tokens, .. }: &Reading) -> Result<(), NoReply> {
        match chunks.total(Sequence::filled) {
            _ if chunks.has_said_done => Ok(()),
            count if count > *max_tokens => Err(self.word(Flaw::malformed(format!(
                "the stream went on past the {max_tokens} tokens that were asked for, and the limit for that is the timeout of {:?}",
                self.settings().timeout
            )))),
            count => Err(NoReply::Silent { has_begun: count > 0 }),
        }
    }

    #[cold]
    fn word(&self, flaw: Flaw) -> NoReply {
        let quoting = |problem: &str, said: &[u8]| match said {
            [] => problem.to_owned(),
            _ => format!("{problem}: {}", self.answers.complaint(said)),
        };
        NoReply::Error(match flaw {
            Flaw::Failed(problem, said) => {
                HttpError::Status(StatusCode::OK, quoting(problem, &said))
            }
            Flaw::Malformed(problem, said) => HttpError::Malformed(quoting(&problem, &said)),
        })
    }
}
