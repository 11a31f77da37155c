//! Finds the weights that a path names, and keeps them in pinned memory.

use std::{collections::HashMap, fs::File, io::Read, ops::Range, path::Path, sync::Arc};

use clockwork_proto::Status;
use twox_hash::XxHash3_128;
use worker_core::{Failure, ModelDir, PAGE_BYTES};

use crate::{
    card::Card,
    driver::Pinned,
    kernels,
    network::Network,
    weights::{self, Packed},
};

const MAX_FILE_BYTES: u64 = 512 << 20;
/// Each stays pinned until the worker exits.
const MAX_DISTINCT_MODELS: usize = 128;

/// The `_v2` names are Clockwork's. They get the same networks, which are as large as its own.
const BUILT_IN: [(&str, Network); 4] = [
    ("resnet18", Network::ResNet18),
    ("resnet50", Network::ResNet50),
    ("resnet18_v2", Network::ResNet18),
    ("resnet50_v2", Network::ResNet50),
];

/// Weights on the host, shared by all copies and GPUs.
#[derive(Debug)]
pub struct Model {
    pub network: Network,
    pub weights: Pinned,
    /// One for each page.
    pub checksums: Vec<u64>,
}

impl Model {
    /// The bytes of `weights` that go in each page.
    pub fn parts(&self) -> impl Iterator<Item = Range<usize>> {
        let (bytes, page) = (self.weights.len(), PAGE_BYTES as usize);
        (0..bytes).step_by(page).map(move |start| start..bytes.min(start + page))
    }
}

/// The models that have been asked for.
pub struct Library {
    folder: Option<ModelDir>,
    by_contents: HashMap<u128, Arc<Model>>,
}

impl Library {
    pub fn new(folder: Option<ModelDir>) -> Self {
        Self { folder, by_contents: HashMap::new() }
    }

    /// The model, and where its weights came from.
    pub fn open<'a>(
        &mut self,
        path: &str,
        cards: impl Iterator<Item = &'a Card>,
    ) -> Result<(Arc<Model>, String), Failure> {
        let (Packed { network, floats }, origin) =
            self.find(path).map_err(|cause| Failure::new(Status::BAD_MODEL_PATH, cause))?;
        let bytes = bytemuck::cast_slice(&floats);
        let contents = XxHash3_128::oneshot(bytes);
        if let Some(model) = self.by_contents.get(&contents) {
            return Ok((model.clone(), origin));
        }
        if self.by_contents.len() >= MAX_DISTINCT_MODELS {
            let message = format!("the limit of {MAX_DISTINCT_MODELS} distinct models is reached");
            return Err(Failure::new(Status::RUNTIME_ERROR, message));
        }

        let weights = pin(bytes, cards)?;
        let checksums = floats.chunks(PAGE_BYTES as usize / 4).map(kernels::checksum).collect();
        let model = Arc::new(Model { network, weights, checksums });
        self.by_contents.insert(contents, model.clone());
        Ok((model, origin))
    }

    /// A file wins over a built-in of the same name.
    fn find(&self, path: &str) -> Result<(Packed, String), String> {
        let spellings =
            ["", ".safetensors", "/model.safetensors"].map(|end| format!("{path}{end}"));
        for spelling in &spellings {
            if let Some(file) = self.folder.as_ref().and_then(|folder| folder.file(spelling)) {
                let packed = read(&file).map_err(|cause| format!("{spelling:?}: {cause}"))?;
                return Ok((packed, format!("weights from {file:?}")));
            }
        }
        let name = path.strip_suffix("/model").and_then(|it| it.rsplit('/').next()).unwrap_or(path);
        if let Some(&(_, network)) = BUILT_IN.iter().find(|(built_in, _)| *built_in == name) {
            return Ok((weights::seeded(network)?, "seeded weights".into()));
        }
        let why = match self.folder {
            Some(_) => {
                "--model-dir has no such safetensors file (links out of it are not followed)"
            }
            None => "the worker has no --model-dir",
        };
        let names = BUILT_IN.map(|(name, _)| name).join(", ");
        Err(format!("no model {path:?}: {why}, and the built-in models are {names}"))
    }
}

fn read(path: &Path) -> Result<Packed, String> {
    let file = File::open(path).map_err(|error| error.to_string())?;
    let size = file.metadata().map_err(|error| error.to_string())?.len();
    if size > MAX_FILE_BYTES {
        return Err(format!("the file is over the limit of {} MiB", MAX_FILE_BYTES >> 20));
    }
    let mut bytes = Vec::with_capacity(size as usize);
    file.take(size).read_to_end(&mut bytes).map_err(|error| error.to_string())?;
    weights::from_safetensors(&bytes)
}

/// Pins through the first GPU that can, since a failed one refuses every call.
fn pin<'a>(bytes: &[u8], cards: impl Iterator<Item = &'a Card>) -> Result<Pinned, Failure> {
    let mut cause = String::new();
    for card in cards {
        match card.context.enter().and_then(|()| card.context.pin(bytes)) {
            Ok(pinned) => return Ok(pinned),
            Err(error) => cause = error.to_string(),
        }
    }
    let message = format!("cannot pin {} MiB of host memory: {cause}", bytes.len() >> 20);
    Err(Failure::new(Status::RUNTIME_ERROR, message))
}
