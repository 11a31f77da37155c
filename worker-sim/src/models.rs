//! Finds the profile that a path names.

use std::path::Path;

use clockwork_proto::Status;
use worker_core::{Failure, ModelDir, ModelProfile};

use crate::measurements;

const MAX_FILE_MIB: u64 = 1;
const IMAGENET: (u64, u64) = (602_112, 4_000);

type Row = (&'static str, (u64, u64), u64, [u64; 6]);

/// Name, input and output bytes, weights in kB, then microseconds to load and to run batches of
/// 1, 2, 4, 8 and 16: the figures that Clockwork publishes for a V100.
#[rustfmt::skip]
const PUBLISHED: [Row; 5] = [
    ("resnet50_v2",           IMAGENET,     102_200, [ 8_310, 2_730,  4_050,  5_880,  9_930, 17_330]),
    ("resnet18_v2",           IMAGENET,      46_700, [ 3_810, 1_320,  1_810,  2_480,  4_420,  7_120]),
    ("resnet152_v2",          IMAGENET,     240_600, [19_560, 8_210, 11_660, 17_030, 27_600, 48_540]),
    ("resnext101_64x4d",      IMAGENET,     333_400, [27_180, 6_460, 10_240, 17_130, 30_420, 60_230]),
    ("cifar_wideresnet16_10", (12_288, 40),  68_500, [ 5_590, 1_270,  1_720,  2_610,  4_070,  7_620]),
];
const BATCH_SIZES: [u32; 5] = [1, 2, 4, 8, 16];

/// A measurements file wins over a built-in of the same name.
pub(crate) fn find(path: &str, folder: Option<&ModelDir>) -> Result<ModelProfile, Failure> {
    if let Some(file) = folder.and_then(|folder| folder.file(&format!("{path}.measurements"))) {
        let failure =
            |cause| Failure::new(Status::NO_MEASUREMENTS, format!("{path}.measurements: {cause}"));
        return read(&file).map_err(failure);
    }
    let name =
        path.strip_suffix("/model").and_then(|folder| folder.rsplit('/').next()).unwrap_or(path);
    built_in(name).ok_or_else(|| {
        let names = PUBLISHED.map(|(name, ..)| name).join(", ");
        let message = format!(
            "no model {path:?}: it has no .measurements file under --model-dir, and the built-in \
             models are {names}, zero, payload_64k, sleep_DURATION and burn/TEST"
        );
        Failure::new(Status::BAD_MODEL_PATH, message)
    })
}

fn read(file: &Path) -> Result<ModelProfile, String> {
    let text = clockwork_io::text::read(file, MAX_FILE_MIB).map_err(|error| error.to_string())?;
    measurements::parse(&text, published(PUBLISHED[0]))
}

fn built_in(name: &str) -> Option<ModelProfile> {
    let synthetic = |bytes, exec_ns| ModelProfile {
        input_bytes: bytes,
        output_bytes: bytes,
        weights_bytes: 1,
        load_ns: 1,
        exec_ns: BATCH_SIZES.map(|size| (size, exec_ns)).into(),
    };
    match name {
        "zero" => Some(synthetic(64, 1)),
        "payload_64k" => Some(synthetic(64 << 10, 1)),
        _ if name.starts_with("sleep_") => {
            let exec = humantime::parse_duration(&name["sleep_".len()..]).ok()?;
            Some(synthetic(64, u64::try_from(exec.as_nanos()).ok()?.max(1)))
        }
        _ => PUBLISHED.into_iter().find(|row| row.0 == name).map(published),
    }
}

fn published(
    (_, (input_bytes, output_bytes), weights_kb, [load_us, exec_us @ ..]): Row,
) -> ModelProfile {
    ModelProfile {
        input_bytes,
        output_bytes,
        weights_bytes: weights_kb * 1_000,
        load_ns: load_us * 1_000,
        exec_ns: BATCH_SIZES.into_iter().zip(exec_us.map(|us| us * 1_000)).collect(),
    }
}
