//! Finds the weights that a path names, and keeps them in pinned memory.

use std::{collections::HashMap, fs::File, io::Read, path::Path};

use clockwork_proto::Status;
use gpu_health::Test;
use twox_hash::XxHash3_128;
use worker_core::ModelDir;

use super::{
    ResNet,
    network::Network,
    weights::{self, Packed},
};
use crate::{gpu::Gpu, messages::Fault, workload::Weights};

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

/// The networks that have been asked for.
pub struct Library {
    folder: Option<ModelDir>,
    by_contents: HashMap<u128, &'static ResNet>,
}

impl Library {
    pub fn new(folder: Option<ModelDir>) -> Self {
        Self { folder, by_contents: HashMap::new() }
    }

    pub fn open(&mut self, path: &str, gpu: &'static Gpu) -> Result<&'static ResNet, Fault> {
        let (Packed { network, floats }, origin) =
            self.find(path).map_err(|cause| Fault::new(Status::BAD_MODEL_PATH, cause))?;
        tracing::info!("GPU {}: {path:?} is {network} with {origin}", gpu.card.id);
        let contents = XxHash3_128::oneshot(bytemuck::cast_slice(&floats));
        if let Some(model) = self.by_contents.get(&contents) {
            return Ok(model);
        }
        if self.by_contents.len() >= MAX_DISTINCT_MODELS {
            let message = format!("the limit of {MAX_DISTINCT_MODELS} distinct models is reached");
            return Err(Fault::new(Status::RUNTIME_ERROR, message));
        }
        let weights = Weights::pin(&gpu.card, &floats)?;
        let model = Box::leak(Box::new(ResNet { gpu, network, weights }));
        self.by_contents.insert(contents, model);
        Ok(model)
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
        let tests = Vec::from_iter(Test::ALL.iter().map(|test| test.model())).join(", ");
        Err(format!("no model {path:?}: {why}, and the built-in models are {names}, {tests}"))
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
