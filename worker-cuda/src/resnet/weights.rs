//! Arranges a network's tensors as the kernels read them, with batch norm folded in.

use std::collections::BTreeSet;

use half::{bf16, f16};
use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus};
use safetensors::{Dtype, SafeTensorError, SafeTensors};
use twox_hash::XxHash3_64;

use crate::{
    kernels::{TILE_COLUMNS, TILE_DEPTH},
    resnet::network::{Conv, Network},
};

/// PyTorch's default, which timm's ResNets keep.
const NORM_EPSILON: f64 = 1e-5;

/// A model, ready to be cut into pages.
#[derive(Debug)]
pub struct Packed {
    pub network: Network,
    pub floats: Vec<f32>,
}

/// Gives the tensor of this name and shape, or says what is wrong with it.
type Source<'a> = dyn FnMut(&str, &[usize]) -> Result<Vec<f32>, String> + 'a;

/// Weights that are the same on every machine, and scaled so that the input still shows in the
/// output.
pub fn seeded(network: Network) -> Result<Packed, String> {
    pack(network, &mut |name, shape| {
        let range = match shape {
            [_, inputs @ ..] if !inputs.is_empty() => {
                let bound = (4.0 / inputs.iter().product::<usize>() as f32).sqrt();
                -bound..bound
            }
            _ if name.ends_with("weight") || name.ends_with("running_var") => 0.75..1.25,
            _ => -0.05..0.05,
        };
        Ok(uniform(name, range, shape.iter().product()))
    })
}

/// Values that depend only on the arguments.
pub fn uniform(name: &str, range: std::ops::Range<f32>, count: usize) -> Vec<f32> {
    let mut random = Xoshiro256PlusPlus::seed_from_u64(XxHash3_64::oneshot(name.as_bytes()));
    (0..count).map(|_| range.start + (range.end - range.start) * random.random::<f32>()).collect()
}

/// Reads a timm ResNet-18 or ResNet-50.
pub fn from_safetensors(file: &[u8]) -> Result<Packed, String> {
    let tensors = SafeTensors::deserialize(file).map_err(|error| unreadable(file, &error))?;
    let mut unused: BTreeSet<_> = tensors.names().into_iter().collect();
    let is_deep = unused.contains("layer1.0.conv3.weight");
    let network = if is_deep { Network::ResNet50 } else { Network::ResNet18 };
    let another = |why: String| format!("it is not timm's resnet18 or resnet50: {why}");

    let packed = pack(network, &mut |name, shape| {
        let tensor =
            tensors.tensor(name).map_err(|_| another(format!("it has no tensor {name}")))?;
        if tensor.shape() != shape {
            return Err(another(format!("{name} has shape {:?}, not {shape:?}", tensor.shape())));
        }
        unused.remove(name);
        let (halves, words) =
            (tensor.data().as_chunks().0.iter(), tensor.data().as_chunks().0.iter());
        Ok(match tensor.dtype() {
            Dtype::F32 => words.map(|&bytes| f32::from_le_bytes(bytes)).collect(),
            Dtype::F16 => halves.map(|&bytes| f16::from_le_bytes(bytes).into()).collect(),
            Dtype::BF16 => halves.map(|&bytes| bf16::from_le_bytes(bytes).into()).collect(),
            other => return Err(format!("{name} is {other}, and only F32, F16 and BF16 are read")),
        })
    })?;
    // A ResNet-34 has every tensor of a ResNet-18.
    match unused.iter().find(|name| !name.ends_with("num_batches_tracked")) {
        Some(name) => Err(another(format!("{network} has no tensor {name:?}"))),
        None => Ok(packed),
    }
}

fn unreadable(file: &[u8], error: &SafeTensorError) -> String {
    let has_header = file.get(8) == Some(&b'{');
    match error {
        _ if file.is_empty() => "the file is empty".into(),
        _ if file.starts_with(b"version https://git-lfs") => {
            "it is a Git LFS pointer; fetch the weights with `git lfs pull`".into()
        }
        _ if file.starts_with(b"PK\x03\x04") => {
            "it is a zip archive, as torch.save writes; use the model's .safetensors file".into()
        }
        SafeTensorError::InvalidHeaderLength | SafeTensorError::MetadataIncompleteBuffer
            if has_header =>
        {
            format!("it is truncated or damaged: its header does not describe {} bytes", file.len())
        }
        _ => format!("it is not a safetensors file: {}", error.to_string().escape_debug()),
    }
}

fn pack(network: Network, source: &mut Source<'_>) -> Result<Packed, String> {
    let mut floats = vec![0.0; network.layout().floats as usize];
    for conv in network.layout().convs() {
        let (columns, channels) = (conv.output.channels as usize, conv.input.channels as usize);
        let side = conv.kernel_side as usize;
        let shape = [columns, channels, side, side];
        let shape = if conv.norm.is_some() { &shape[..] } else { &shape[..2] };
        let kernels = source(&format!("{}.weight", conv.name), shape)?;
        let affine = scales_and_biases(conv, source)?;

        let (width, taps) = (TILE_COLUMNS as usize, side * side);
        let (depth, stored_channels) =
            ((conv.steps() * TILE_DEPTH) as usize, conv.stored_channels() as usize);
        for (column, kernel) in kernels.chunks(channels * taps).enumerate() {
            let (scale, bias) = affine[column];
            let top = conv.weights_at as usize + column / width * depth * width + column % width;
            for (channel, weights) in kernel.chunks(taps).enumerate() {
                for (tap, &weight) in weights.iter().enumerate() {
                    floats[top + (tap * stored_channels + channel) * width] =
                        (f64::from(weight) * scale) as f32;
                }
            }
            floats[conv.bias_at() as usize + column] = bias as f32;
        }
        let written = &floats[conv.weights_at as usize..conv.bias_at() as usize + columns];
        if !written.iter().all(|value| value.is_finite()) {
            return Err(format!("layer {} has weights that are not finite", conv.name));
        }
    }
    Ok(Packed { network, floats })
}

/// What each output channel is multiplied by, and what is then added.
fn scales_and_biases(conv: &Conv, source: &mut Source<'_>) -> Result<Vec<(f64, f64)>, String> {
    let columns = conv.output.channels as usize;
    let mut vector = |layer: &str, part| -> Result<Vec<f64>, String> {
        Ok(source(&format!("{layer}.{part}"), &[columns])?.into_iter().map(f64::from).collect())
    };
    let Some(norm) = &conv.norm else {
        return Ok(vector(&conv.name, "bias")?.into_iter().map(|bias| (1.0, bias)).collect());
    };
    let (gain, bias) = (vector(norm, "weight")?, vector(norm, "bias")?);
    let (mean, variance) = (vector(norm, "running_mean")?, vector(norm, "running_var")?);
    let fold = |i: usize| {
        let scale = gain[i] / (variance[i] + NORM_EPSILON).sqrt();
        (scale, bias[i] - mean[i] * scale)
    };
    Ok((0..columns).map(fold).collect())
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use safetensors::tensor::TensorView;

    use super::*;

    type Tensors = BTreeMap<String, (Vec<usize>, Vec<f32>)>;

    /// A ResNet-18 whose values every float type holds exactly.
    fn tensors() -> Tensors {
        let mut tensors = Tensors::new();
        let mut record = |name: &str, shape: &[usize]| {
            let values: Vec<_> =
                (0..shape.iter().product()).map(|i| (i % 7) as f32 / 4.0).collect();
            tensors.insert(name.into(), (shape.into(), values.clone()));
            Ok(values)
        };
        pack(Network::ResNet18, &mut record).unwrap();
        tensors
    }

    fn file(tensors: &Tensors, dtype: Dtype) -> Vec<u8> {
        let encode = |values: &[f32]| -> Vec<u8> {
            match dtype {
                Dtype::F16 => values.iter().flat_map(|&v| f16::from_f32(v).to_le_bytes()).collect(),
                Dtype::BF16 => {
                    values.iter().flat_map(|&v| bf16::from_f32(v).to_le_bytes()).collect()
                }
                _ => bytemuck::cast_slice(values).to_vec(),
            }
        };
        let data: Vec<_> = tensors.values().map(|(_, values)| encode(values)).collect();
        let views = tensors.iter().zip(&data).map(|((name, (shape, _)), data)| {
            (name, TensorView::new(dtype, shape.clone(), data).unwrap())
        });
        safetensors::serialize(views, None).unwrap()
    }

    fn refusal(file: &[u8]) -> String {
        from_safetensors(file).map(|packed| packed.network).unwrap_err()
    }

    #[test]
    fn half_precision_files_read_like_full_ones() {
        let tensors = tensors();
        let read = |dtype| from_safetensors(&file(&tensors, dtype)).unwrap().floats;
        let full = read(Dtype::F32);
        assert!(read(Dtype::F16) == full && read(Dtype::BF16) == full);
        assert!(refusal(&file(&tensors, Dtype::I32)).contains("conv1.weight is I32"));
    }

    #[test]
    fn files_that_are_not_whole_are_named_as_such() {
        let whole = file(&tensors(), Dtype::F32);
        for length in [100, whole.len() / 2, whole.len() - 1] {
            assert!(refusal(&whole[..length]).contains("truncated"), "{length}");
        }
        assert!(refusal(b"").contains("empty"));
        assert!(refusal(b"version https://git-lfs.github.com/spec/v1\n").contains("Git LFS"));
        assert!(refusal(b"PK\x03\x04\0\0\x08\x08\0\0").contains("torch.save"));
        assert!(refusal(b"<html>Not found</html>").contains("not a safetensors file"));
    }

    #[test]
    fn other_networks_and_bad_values_are_refused() {
        let refusal_after = |change: fn(&mut Tensors)| {
            let mut tensors = tensors();
            change(&mut tensors);
            refusal(&file(&tensors, Dtype::F32))
        };
        let deeper =
            refusal_after(|t| drop(t.insert("layer1.2.bn1.bias".into(), (vec![1], vec![0.0]))));
        assert!(deeper.contains("ResNet-18 has no tensor \"layer1.2.bn1.bias\""), "{deeper}");
        assert!(refusal_after(|t| drop(t.remove("fc.bias"))).contains("it has no tensor fc.bias"));
        let reshaped = refusal_after(|t| t.get_mut("fc.weight").unwrap().0.reverse());
        assert!(reshaped.contains("fc.weight has shape [512, 1000]"), "{reshaped}");
        let negative = refusal_after(|t| t.get_mut("bn1.running_var").unwrap().1[5] = -1.0);
        assert!(negative.contains("conv1 has weights that are not finite"), "{negative}");
    }
}
