//! Loads and unloads the run's models, and puts back all that this disturbed.

use std::{sync::atomic::Ordering::Relaxed, time::Duration};

use clockwork_proto::ActionKind;
use tokio::time::timeout;

use super::Server;
use crate::{
    links::servers::{
        http::client::HttpError,
        openai::catalog::{Flavour, Listed, Listing, Mover},
    },
    types::{Ending, Extras, Notice, Observation, printable},
};

impl Server {
    pub(super) async fn make_move(
        &self,
        kind: ActionKind,
        entry: u32,
        extras: &mut Extras,
    ) -> Result<Ending, HttpError> {
        let (target, is_load) =
            (&self.plan().targets[entry as usize], kind == ActionKind::LoadWeights);
        let name = &target.name;
        let mover =
            target.mover.as_ref().ok_or_else(|| HttpError::Unfit("it stays loaded".into()))?;
        let began = self.now();
        // Or a model that is loaded only once would have nothing to be compared with.
        if !is_load && self.quizzed.lock().count(entry) < 2 {
            self.probe(entry).await;
        }
        let shows_leaks = !is_load && self.begin_unload(mover);
        let memory_before = if shows_leaks { self.read_memory().await } else { None };
        let may_push_out = is_load && matches!(mover, Mover::Router | Mover::Ollama { .. });
        let held_before = if may_push_out { self.catalog.states().await? } else { Listing::new() };
        self.touched.lock().insert(name.clone(), mover.clone());
        match is_load {
            true => self.dismissed.lock().remove(name),
            false => self.dismissed.lock().insert(name.clone()),
        };

        let (time_limit, asked) = (self.settings().load_timeout, self.now());
        self.activity.lock().move_began();
        let moved = match is_load {
            true => timeout(time_limit, self.catalog.load(name, mover)).await,
            false => timeout(time_limit, self.catalog.unload(name, mover)).await,
        };
        let ended = self.now();
        self.activity.lock().move_ended(ended);
        if may_push_out {
            self.find_pushed_out(name, mover, held_before).await;
        }
        let Ok(moved) = moved else {
            let (what, name) = (if is_load { "load" } else { "unload" }, printable(name, 100));
            return Ok(Ending::TimedOut(format!(
                "the {what} of {name:?} did not end within {time_limit:?}"
            )));
        };
        moved?;

        if is_load {
            self.probe(entry).await;
        } else if let Some((before, after)) = memory_before.zip(self.read_memory().await) {
            extras.memory = Some(before.and_then(|before| Ok([before, after?])));
        }
        extras.overhead = (asked - began) + (self.now() - ended);
        Ok(Ending::Done(Observation::default()))
    }

    /// Returns whether memory that grows from now on is a leak. vLLM only strikes an adapter from
    /// its list, and its engine keeps a copy for each load until its cache of them is full.
    fn begin_unload(&self, mover: &Mover) -> bool {
        let identity = self.catalog.identity();
        if identity.flavour != Flavour::Vllm || !matches!(mover, Mover::Adapter { .. }) {
            return true;
        }
        let unloaded = self.unloaded_adapters.fetch_add(1, Relaxed);
        if unloaded == 0 {
            self.notices.lock().push(Notice::UnloadsFreeNothing);
            let memory = match identity.cached_adapters {
                _ if self.options().pids.is_empty() => String::new(),
                Some(count) => format!(", and memory is judged only once {count} have filled its cache"),
                None => ", and memory is not judged, since it tells the size of its cache only with VLLM_SERVER_DEV_MODE=1".into(),
            };
            self.note(format!(
                "vLLM frees nothing when it unloads an adapter, so unloads are not timed{memory}"
            ));
        }
        identity.cached_adapters.is_some_and(|count| unloaded >= count)
    }

    /// A server that is short of room unloads other models by itself.
    async fn find_pushed_out(&self, loaded: &str, mover: &Mover, mut before: Listing) {
        let Ok(after) = self.catalog.states().await else { return };
        before.retain(|name, it| it.is_loaded() && !after.get(name).is_some_and(Listed::is_loaded));
        for name in before.into_keys().filter(|name| !self.dismissed.lock().contains(name)) {
            self.note(format!(
                "the server unloaded {name:?} while {loaded:?} loaded; if that was for room, pass --max-loads 1 and a lower --max-resident, which in a closed loop is one fewer than the server can hold, and may be 0"
            ));
            if self.plan().found.get(&name).is_some_and(Listed::is_loaded) {
                self.touched.lock().insert(name, mover.clone());
            }
        }
    }

    /// Returns what could not be put back. Unloads come first, to make room.
    pub(super) async fn put_all_back(&self, time_limit: Duration) -> Vec<String> {
        let found = |name: &String| self.plan().found.get(name).cloned().unwrap_or_default();
        let (mut touched, mut problems) = (Vec::from_iter(self.touched.lock().clone()), Vec::new());
        touched.sort_by_key(|(name, _)| found(name).is_loaded());
        for (name, mover) in touched {
            let found = found(&name);
            let problem =
                match timeout(time_limit, self.catalog.put_back(&name, &mover, &found)).await {
                    Ok(Ok(())) => continue,
                    Ok(Err(error)) => error.to_string(),
                    Err(_) => "it took too long".into(),
                };
            let state = if found.is_loaded() { "loaded as it was" } else { "unloaded" };
            problems.push(format!("model {name:?} could not be left {state}: {problem}"));
        }
        problems
    }
}
