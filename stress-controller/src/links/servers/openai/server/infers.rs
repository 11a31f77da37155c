//! Sends an Infer, once the server may be disturbed and a connection is free.

use std::sync::Arc;

use super::{
    Server,
    stream::{NoReply, Reply},
};
use crate::{
    links::servers::{
        http::client::HttpError,
        openai::{catalog::Flavour, plan::Target},
    },
    types::{Answered, Count, Ending, Extras, Job, Observation},
};

impl Server {
    pub(super) async fn infer(
        &self,
        target: &Target,
        job: &Job,
        extras: &mut Extras,
    ) -> Result<Ending, HttpError> {
        let (due, submitted) = (job.ask.as_ref().and_then(|ask| ask.due), self.now());
        if due.is_some() && self.quiet.try_read().is_err() {
            self.note("requests waited while --verify had a server quiet after a load, and that is in their TTFT");
        }
        let _sharing = self.quiet.read().await;
        let began = self.now();
        extras.overhead = began - submitted;
        if self.streams.available_permits() == 0 {
            self.note(format!(
                "requests waited here, since at most {} may be open to a server; under 16,384, that is for the limit on open files",
                Count(self.most_streams as u64)
            ));
        }
        let _connection = self.streams.acquire().await;

        let (llm, earlier) = (self.options().llm(), self.conversations.lock().take(job.model));
        let mut request = llm.request(&target.asked_as, job, self.settings().seed, earlier)?;
        let turn = request.conversation.as_ref().map(|conversation| conversation.turn);
        extras.turn = turn;
        // An answer that fails or is dropped ends its conversation.
        let going_on = request.conversation.take().filter(|it| it.has_more(llm.most_turns()));
        if request.is_repeat {
            self.note("the prompts came round again, so a prefix cache may shorten TTFT");
        }
        let is_held = request.is_held && self.catalog.identity().flavour != Flavour::Ollama;
        let (asked, sent) = (request.asked, self.now());
        match self.ask(request, [due.unwrap_or(began), sent], going_on.is_some()).await {
            Ok(Reply { chunks, stream }) => {
                self.refusals.served();
                let first = &chunks.sequences[0];
                if let Some(conversation) = going_on {
                    self.conversations.lock().add(job.model, *conversation, &first.reply());
                }
                extras.tokens = Some(Arc::new(Answered {
                    due,
                    asked,
                    counted: chunks.counted(),
                    cached: chunks.usage.cached(),
                    turn,
                    finish_reason: first.finish_reason,
                    stream,
                    is_short: asked.output.is_some_and(|count| chunks.falls_short_of(count)),
                    is_held,
                }));
                Ok(Ending::Done(Observation::default()))
            }
            Err(NoReply::Error(error)) => Err(error),
            Err(NoReply::Abandoned) => Ok(Ending::Abandoned),
            Err(NoReply::Silent { has_begun }) => {
                let is_queued =
                    !has_begun && self.activity.lock().is_queued(sent, self.now() - sent);
                // An open loop may offer more than a sound server can take.
                if is_queued && due.is_some() {
                    self.note("requests were still in a busy server's queue at --timeout; they are missed, and are no errors");
                    return Ok(Ending::StillQueued);
                }
                if is_queued {
                    self.note("requests timed out in a server's queue: lower --max-infers, or raise --timeout");
                }
                Ok(Ending::TimedOut(String::new()))
            }
        }
    }
}
