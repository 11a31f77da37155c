//! Asks the fixed prompts of `--verify`, one at a time and with no Infer under way.

use std::collections::BTreeMap;

use twox_hash::XxHash3_64;

use super::{Server, stream::NoReply};
use crate::{
    links::servers::http::client::HttpError,
    types::{FIXED_PROMPTS, Notice, Probed, Replies},
};

/// Answers that are new count as repeating once they have come this often.
const PASSES: usize = 3;

#[derive(Default)]
pub(super) struct Quizzed {
    /// By model: how often it has been probed, and its latest replies.
    models: BTreeMap<u32, (u32, Option<Replies>)>,
    base: Option<Replies>,
}

impl Quizzed {
    pub fn count(&self, entry: u32) -> u32 {
        self.models.get(&entry).map_or(0, |&(count, _)| count)
    }
}

impl Server {
    pub(super) async fn probe_all(&self) -> Result<(), HttpError> {
        if self.settings().verify.is_some() {
            for entry in self.resident().await? {
                self.probe(entry as u32).await;
            }
        }
        Ok(())
    }

    pub(super) async fn probe(&self, entry: u32) {
        if self.settings().verify.is_none() {
            return;
        }
        let (plan, _quiet) = (self.plan(), self.quiet.write().await);
        let target = &plan.targets[entry as usize];
        let lacks_base = target.adapter_path.is_some() && self.quizzed.lock().base.is_none();
        if let Some(base) = plan.base.as_ref().filter(|_| lacks_base) {
            let replies = self.replies(base, None).await;
            self.quizzed.lock().base = replies;
        }
        let (count, last) = self.quizzed.lock().models.get(&entry).copied().unwrap_or_default();
        let replies = self.replies(&target.asked_as, last).await;
        let mut quizzed = self.quizzed.lock();
        quizzed.models.insert(entry, (count.saturating_add(1), replies));
        let adapter = target.adapter_path.clone().map(|path| (path, quizzed.base));
        self.notices.lock().push(Notice::Probed(Probed { entry, replies, adapter }));
    }

    async fn replies(&self, model: &str, last: Option<Replies>) -> Option<Replies> {
        // So that a cache holds the same before each pass, whatever the server did last.
        self.reply(model, FIXED_PROMPTS - 1).await?;
        let hashes = self.pass(model).await?;
        if let Some(last) = last.filter(|last| last.hashes == hashes || !last.do_repeat) {
            return Some(Replies { hashes, ..last });
        }
        for _ in 1..PASSES {
            if self.pass(model).await? != hashes {
                return Some(Replies { hashes, do_repeat: false });
            }
        }
        Some(Replies { hashes, do_repeat: true })
    }

    async fn pass(&self, model: &str) -> Option<[u64; FIXED_PROMPTS]> {
        let mut hashes = [0; FIXED_PROMPTS];
        for (which, hash) in hashes.iter_mut().enumerate() {
            *hash = self.reply(model, which).await?;
        }
        Some(hashes)
    }

    async fn reply(&self, model: &str, which: usize) -> Option<u64> {
        let request =
            self.options().llm().fixed_request(model, which, self.catalog.identity().flavour);
        let problem = match self.ask(request, [self.now(); 2], true).await {
            Ok(reply) => {
                return Some(XxHash3_64::oneshot(
                    reply.chunks.sequences[0].text.as_ref()?.as_bytes(),
                ));
            }
            Err(NoReply::Error(error)) => error.to_string(),
            Err(_) => "it timed out".into(),
        };
        self.note(format!("{model:?} did not answer a fixed prompt: {problem}"));
        None
    }
}
