//! The registered models. Nothing unregisters one.

use clockwork_proto::{LoadModelFromDisk, LoadModelResult, ModelInfo, Status};

use crate::{Failure, ModelProfile, PAGE_BYTES, limits};

/// All the copies that one action registered.
#[derive(Debug)]
pub(crate) struct Registered<M> {
    pub model: M,
    pub profile: ModelProfile,
    path: String,
}

/// The ids of one entry of `registered`.
#[derive(Debug)]
struct Span {
    first_id: i32,
    last_id: i32,
    index: u32,
}

#[derive(Debug)]
pub(crate) struct Registry<M> {
    registered: Vec<Registered<M>>,
    /// Ascending.
    spans: Vec<Span>,
    ids: usize,
    listing_bytes: usize,
}

/// The most that one copy adds to a state result.
fn listed_bytes(path: &str, profile: &ModelProfile) -> usize {
    // The id, and the tags and lengths of the entry, its path and its two lists.
    const FRAMING: usize = 11 + 4 * 4;
    // A tag, and seven bits in each byte.
    let field = |number: u64| 2 + number.max(1).ilog2() as usize / 7;
    let ModelProfile { input_bytes, output_bytes, weights_bytes, load_ns, exec_ns } = profile;
    let sizes = [*input_bytes, *output_bytes, *weights_bytes, *load_ns, profile.pages().into()];
    let batches = exec_ns.iter().flat_map(|&(size, time_ns)| [size.into(), time_ns]);
    FRAMING + path.len() + sizes.into_iter().chain(batches).map(field).sum::<usize>()
}

impl<M> Registry<M> {
    pub fn new() -> Self {
        Self { registered: Vec::new(), spans: Vec::new(), ids: 0, listing_bytes: 0 }
    }

    pub fn get(&self, id: i32) -> Option<&Registered<M>> {
        self.overlapping(id, id)
    }

    /// The model, or a failure with the status that this kind of action has for an unknown one.
    pub fn require(&self, id: i32, unknown: Status) -> Result<&Registered<M>, Failure> {
        self.get(id).ok_or_else(|| Failure::new(unknown, format!("model {id} is not registered")))
    }

    fn overlapping(&self, first: i32, last: i32) -> Option<&Registered<M>> {
        let nearest = self.spans[..self.spans_from_or_below(last)].last()?;
        (nearest.last_id >= first).then(|| &self.registered[nearest.index as usize])
    }

    fn spans_from_or_below(&self, id: i32) -> usize {
        self.spans.partition_point(|span| span.first_id <= id)
    }

    /// Whether the action's ids are free and within the limits. Returns the last of them.
    pub fn check(&self, action: &LoadModelFromDisk) -> Result<i32, Failure> {
        let (first, copies) = (action.model_id, action.no_of_copies);
        let Some(last) = (copies > 0).then(|| first.checked_add(copies - 1)).flatten() else {
            let message = format!("{copies} copies from id {first} is not a range of ids");
            return Err(Failure::new(Status::INVALID_ACTION, message));
        };
        if self.overlapping(first, last).is_some() {
            let message = format!("an id from {first} to {last} is already registered");
            return Err(Failure::new(Status::MODEL_ID_EXISTS, message));
        }
        if action.model_path.len() > limits::PATH_BYTES {
            let message = format!("the path is over the limit of {} bytes", limits::PATH_BYTES);
            return Err(Failure::new(Status::BAD_MODEL_PATH, message));
        }
        if self.ids + copies as usize > limits::MODELS {
            let message =
                format!("{copies} more copies would pass the limit of {} models", limits::MODELS);
            return Err(Failure::new(Status::RUNTIME_ERROR, message));
        }
        Ok(last)
    }

    /// Registers the copies. The caller fills in the result's timestamps.
    pub fn insert(
        &mut self,
        action: LoadModelFromDisk,
        model: M,
        mut profile: ModelProfile,
    ) -> Result<LoadModelResult, Failure> {
        let last_id = self.check(&action)?;
        profile.exec_ns.retain(|&(size, time_ns)| {
            size == 1 || (size <= action.max_batch_size && time_ns <= action.max_exec_duration)
        });
        let entry_bytes = listed_bytes(&action.model_path, &profile);
        let listing_bytes = self.listing_bytes + entry_bytes * action.no_of_copies as usize;
        if listing_bytes > limits::MODEL_LISTING_BYTES {
            let message =
                "the list of models would no longer fit a state result; ask for fewer copies";
            return Err(Failure::new(Status::RUNTIME_ERROR, message));
        }
        self.listing_bytes = listing_bytes;
        self.ids += action.no_of_copies as usize;

        let (supported_batch_sizes, batch_size_exec_times_nanos) =
            profile.exec_ns.iter().copied().unzip();
        let result = LoadModelResult {
            action_id: action.action_id,
            input_size: profile.input_bytes,
            output_size: profile.output_bytes,
            supported_batch_sizes,
            weights_size_in_cache: u64::from(profile.pages()) * PAGE_BYTES,
            num_weights_pages: profile.pages(),
            weights_load_time_nanos: profile.load_ns,
            batch_size_exec_times_nanos,
            copies_created: action.no_of_copies,
            ..Default::default()
        };
        let span = Span { first_id: action.model_id, last_id, index: self.registered.len() as u32 };
        self.spans.insert(self.spans_from_or_below(action.model_id), span);
        self.registered.push(Registered { model, profile, path: action.model_path });
        Ok(result)
    }

    pub fn listing(&self) -> Vec<ModelInfo> {
        let mut models = Vec::with_capacity(self.ids);
        for &Span { first_id, last_id, index } in &self.spans {
            let Registered { profile, path, .. } = &self.registered[index as usize];
            models.extend((first_id..=last_id).map(|id| ModelInfo {
                id,
                source: path.clone(),
                input_size: profile.input_bytes,
                output_size: profile.output_bytes,
                supported_batch_sizes: profile.exec_ns.iter().map(|&(size, _)| size).collect(),
                weights_size: profile.weights_bytes,
                num_weights_pages: profile.pages(),
                weights_load_time_nanos: profile.load_ns,
                batch_size_exec_times_nanos:
                    profile.exec_ns.iter().map(|&(_, time_ns)| time_ns).collect(),
            }));
        }
        models
    }
}
