//! What each of the run's models is on one server, and whether it may come and go.

use super::{
    catalog::{Catalog, Flavour, Listed, Listing, Mover, State},
    link_failure,
};
use crate::{
    links::servers::http::{Servers, discovery::unknown},
    settings::Settings,
    types::LinkFailure,
};

pub(super) struct Target {
    /// As the server lists it.
    pub name: String,
    /// As a request must name it.
    pub asked_as: String,
    /// `None` if it stays loaded.
    pub mover: Option<Mover>,
    /// For an adapter: where its weights are.
    pub adapter_path: Option<String>,
}

pub(super) struct Plan {
    pub targets: Vec<Target>,
    /// What adapters adapt.
    pub base: Option<String>,
    pub found: Listing,
    pub notes: Vec<String>,
}

impl Plan {
    pub async fn new(
        catalog: &Catalog,
        found: Listing,
        settings: &Settings,
        options: &Servers,
    ) -> Result<Self, LinkFailure> {
        let (identity, llm) = (catalog.identity(), options.llm());
        let bases = || found.iter().filter(|(_, listed)| !listed.is_adapter());
        let base = bases().next().map(|(name, _)| name.clone());
        let mut targets = Vec::<Target>::new();
        for spelled in settings.models.iter().map(|model| &model.path) {
            let (listed, given) = (find(spelled, &found), llm.adapters.get(spelled));
            let root = listed
                .filter(|(_, it)| it.is_adapter())
                .and_then(|(_, it)| it.card["root"].as_str());
            let name = listed.map_or(spelled, |(name, _)| name).clone();
            let problem = match (listed, given) {
                (None, None) => Some(unknown(spelled, found.keys())),
                (Some(_), Some(path)) if root != Some(path) => Some(format!(
                    "has a model {spelled:?} already, which is not the adapter at {path:?}"
                )),
                _ => (targets.iter().any(|other| other.name == name))
                    .then(|| format!("has one model, {name:?}, for two of the run's")),
            };
            problem.map_or(Ok(()), |problem| Err(LinkFailure::Refused(problem)))?;
            let adapter_path = given.cloned().or(root.map(Into::into));
            let asked_as = match (&adapter_path, &base, identity.flavour) {
                // SGLang answers a bare adapter's name with its base model.
                (Some(_), Some(base), Flavour::Sglang) => format!("{base}:{name}"),
                _ => name.clone(),
            };
            targets.push(Target { name, asked_as, mover: None, adapter_path });
        }

        let has_adapters = targets.iter().any(|target| target.adapter_path.is_some());
        let mut refusal = None;
        if options.may_load {
            let moves_adapters = has_adapters
                && catalog.moves_adapters().await.map_err(|error| link_failure(&error))?;
            // Sleep would take the run's other models with it.
            let may_sleep = identity.sleep.is_some() && targets.len() == 1;
            for target in &mut targets {
                target.mover = match (&target.adapter_path, identity.flavour) {
                    (Some(path), _) => {
                        moves_adapters.then(|| Mover::Adapter { path: path.clone() })
                    }
                    (None, Flavour::LlamaRouter) => Some(Mover::Router),
                    (None, Flavour::Ollama) => Some(Mover::Ollama { embeds: !llm.streams() }),
                    (None, _) => may_sleep.then_some(Mover::Sleep),
                };
            }
            let is_fixed = targets.iter().all(|target| target.mover.is_none());
            refusal = is_fixed.then(|| why_fixed(identity.flavour, has_adapters));
        }
        for Target { name, mover, .. } in &targets {
            let state = found.get(name).map_or(State::Gone, |listed| listed.state);
            if state != State::Loaded && mover.is_none() {
                let why = refusal.unwrap_or("loading is not allowed, or it is asleep");
                let problem =
                    format!("has not loaded model {name:?}, and cannot be made to: {why}");
                return Err(LinkFailure::Refused(problem));
            }
        }
        if has_adapters && !bases().all(|(_, listed)| listed.is_loaded()) {
            return Err(LinkFailure::Refused("is asleep, so its adapters cannot serve".into()));
        }
        let note = |why| format!("a server gets Infers only, with no load or unload: {why}");
        let mut notes = Vec::from_iter(refusal.map(note));
        if identity.is_sleep_in_doubt && targets.iter().any(|it| it.mover == Some(Mover::Sleep)) {
            notes.push("a vLLM does not say whether it has --enable-sleep-mode; without that, its sleep frees nothing and the times of its loads mean nothing".into());
        }
        Ok(Self { targets, base, found, notes })
    }

    pub fn can_load(&self) -> bool {
        self.targets.iter().any(|target| target.mover.is_some())
    }
}

fn find<'a>(spelled: &str, listing: &'a Listing) -> Option<(&'a String, &'a Listed)> {
    let has_alias = |(_, listed): &(&String, &Listed)| {
        listed.card["aliases"].as_array().is_some_and(|all| all.iter().any(|it| it == spelled))
    };
    (listing.get_key_value(spelled))
        .or_else(|| listing.get_key_value(&format!("{spelled}:latest")))
        .or_else(|| listing.iter().find(has_alias))
}

fn why_fixed(flavour: Flavour, has_adapters: bool) -> &'static str {
    match flavour {
        _ if has_adapters => {
            "it has no route to load adapters (vLLM needs VLLM_ALLOW_RUNTIME_LORA_UPDATING=1)"
        }
        Flavour::LlamaCpp => "llama.cpp loads and unloads only as a router",
        Flavour::Vllm => {
            "name an adapter, or for sleep and wake one model of a vLLM that has --enable-sleep-mode and VLLM_SERVER_DEV_MODE=1"
        }
        Flavour::Sglang => {
            "name an adapter, or for sleep and wake the model of an SGLang 1.0 or later that has --enable-memory-saver"
        }
        _ => "it is none of llama.cpp's router, Ollama, vLLM and SGLang",
    }
}
