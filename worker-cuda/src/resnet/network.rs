//! The two networks as lists of layers, and where each layer's weights lie in a model.

use std::{fmt, sync::LazyLock};

use crate::kernels::{TILE_COLUMNS, TILE_DEPTH};

pub const IMAGE_SIDE: u32 = 224;
pub const INPUT_BYTES: u32 = 3 * IMAGE_SIDE * IMAGE_SIDE * 4;
const CLASSES: u32 = 1000;
pub const OUTPUT_BYTES: u32 = CLASSES * 4;
/// Layers take turns at this many buffers. The image starts in the first.
pub const BUFFERS: usize = 3;
/// The most that one image takes in a buffer: the first convolution's output.
pub const BUFFER_BYTES: u32 = 112 * 112 * 64 * 4;
pub const TILE_FLOATS: u32 = TILE_DEPTH * TILE_COLUMNS;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Network {
    ResNet18,
    ResNet50,
}

impl Network {
    pub const ALL: [Self; 2] = [Self::ResNet18, Self::ResNet50];

    pub fn layout(self) -> &'static Layout {
        static LAYOUTS: LazyLock<[Layout; 2]> = LazyLock::new(|| Network::ALL.map(Layout::of));
        &LAYOUTS[self as usize]
    }
}

impl fmt::Display for Network {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::ResNet18 => "ResNet-18",
            Self::ResNet50 => "ResNet-50",
        })
    }
}

/// Square feature maps in one of the buffers.
#[derive(Clone, Copy, Debug)]
pub struct Maps {
    pub buffer: usize,
    pub side: u32,
    pub channels: u32,
}

#[derive(Debug)]
pub enum Layer {
    Conv(Conv),
    MaxPool { input: Maps, output: Maps },
    AveragePool { input: Maps, output: Maps },
}

/// A convolution with its batch norm, or the classifier.
#[derive(Debug)]
pub struct Conv {
    /// As timm names it.
    pub name: String,
    /// Likewise. The classifier has a bias instead.
    pub norm: Option<String>,
    pub input: Maps,
    pub residual: Option<Maps>,
    pub output: Maps,
    pub kernel_side: u32,
    pub relu: bool,
    /// In floats from the start of the model, and a multiple of a tile.
    pub weights_at: u32,
}

impl Conv {
    pub fn stride(&self) -> u32 {
        self.input.side / self.output.side
    }

    /// The kernel reads four channels at a time, so the image's three are padded.
    pub fn stored_channels(&self) -> u32 {
        self.input.channels.next_multiple_of(4)
    }

    /// The tiles along the depth of the matrix product.
    pub fn steps(&self) -> u32 {
        (self.kernel_side.pow(2) * self.stored_channels()).div_ceil(TILE_DEPTH)
    }

    pub fn column_tiles(&self) -> u32 {
        self.output.channels.div_ceil(TILE_COLUMNS)
    }

    pub fn bias_at(&self) -> u32 {
        self.weights_at + self.column_tiles() * self.steps() * TILE_FLOATS
    }
}

#[derive(Debug, Default)]
pub struct Layout {
    pub layers: Vec<Layer>,
    /// The size of a model.
    pub floats: u32,
}

/// A convolution's output channels, kernel side and stride.
type Shape = (u32, u32, u32);

impl Layout {
    pub fn convs(&self) -> impl Iterator<Item = &Conv> {
        self.layers.iter().filter_map(|layer| match layer {
            Layer::Conv(conv) => Some(conv),
            _ => None,
        })
    }

    fn of(network: Network) -> Self {
        let mut layout = Self::default();
        let image = Maps { buffer: 0, side: IMAGE_SIDE, channels: 3 };
        let input = layout.conv("conv1".into(), Some("bn1".into()), image, (64, 7, 2), None).output;
        let mut maps = Maps { buffer: spare(input, None), side: input.side / 2, ..input };
        layout.layers.push(Layer::MaxPool { input, output: maps });

        let blocks = match network {
            Network::ResNet18 => [2, 2, 2, 2],
            Network::ResNet50 => [3, 4, 6, 3],
        };
        for (stage, blocks) in blocks.into_iter().enumerate() {
            for block in 0..blocks {
                let (width, stride) = (64 << stage, if stage > 0 && block == 0 { 2 } else { 1 });
                let name = format!("layer{}.{block}", stage + 1);
                maps = match network {
                    Network::ResNet18 => {
                        layout.block(&name, maps, &[(width, 3, stride)], (width, 3, 1))
                    }
                    Network::ResNet50 => {
                        let narrow = [(width, 1, 1), (width, 3, stride)];
                        layout.block(&name, maps, &narrow, (4 * width, 1, 1))
                    }
                };
            }
        }

        let pooled = Maps { buffer: spare(maps, None), side: 1, ..maps };
        layout.layers.push(Layer::AveragePool { input: maps, output: pooled });
        layout.conv("fc".into(), None, pooled, (CLASSES, 1, 1), None).relu = false;
        layout
    }

    /// A residual block, whose `last` convolution adds the block's input.
    fn block(&mut self, name: &str, input: Maps, first: &[Shape], last: Shape) -> Maps {
        let names = |n| (format!("{name}.conv{n}"), Some(format!("{name}.bn{n}")));
        let mut maps = input;
        for (&shape, n) in first.iter().zip(1..) {
            let (conv, norm) = names(n);
            maps = self.conv(conv, norm, maps, shape, Some(input)).output;
        }
        let mut residual = input;
        if (input.side, input.channels) != (maps.side, last.0) {
            let (conv, norm) = (format!("{name}.downsample.0"), format!("{name}.downsample.1"));
            let shape = (last.0, 1, input.side / maps.side);
            let shortcut = self.conv(conv, Some(norm), input, shape, Some(maps));
            shortcut.relu = false;
            residual = shortcut.output;
        }
        let (conv, norm) = names(first.len() + 1);
        let sum = self.conv(conv, norm, maps, last, Some(residual));
        sum.residual = Some(residual);
        sum.output
    }

    /// Adds a convolution and a ReLU, which leave `keep` as it is.
    fn conv(
        &mut self,
        name: String,
        norm: Option<String>,
        input: Maps,
        (channels, kernel_side, stride): Shape,
        keep: Option<Maps>,
    ) -> &mut Conv {
        let output = Maps { buffer: spare(input, keep), side: input.side / stride, channels };
        let weights_at = self.floats;
        let conv =
            Conv { name, norm, input, residual: None, output, kernel_side, relu: true, weights_at };
        self.floats = (conv.bias_at() + channels).next_multiple_of(TILE_FLOATS);
        match self.layers.push_mut(Layer::Conv(conv)) {
            Layer::Conv(conv) => conv,
            _ => unreachable!("a convolution was pushed"),
        }
    }
}

fn spare(input: Maps, keep: Option<Maps>) -> usize {
    let is_free =
        |&buffer: &usize| buffer != input.buffer && keep.is_none_or(|k| k.buffer != buffer);
    (0..BUFFERS).find(is_free).expect("two maps leave one of three buffers")
}

#[cfg(test)]
mod tests {
    use worker_core::PAGE_BYTES;

    use super::*;
    use crate::kernels::MAX_PAGES;

    #[test]
    fn the_networks_have_the_published_parameter_counts() {
        for (network, published) in Network::ALL.into_iter().zip([11_689_512, 25_557_032]) {
            let parameters = network.layout().convs().map(|conv| {
                let per_channel = if conv.norm.is_some() { 2 } else { 1 };
                conv.output.channels * (conv.input.channels * conv.kernel_side.pow(2) + per_channel)
            });
            assert_eq!(parameters.sum::<u32>(), published);
        }
    }

    #[test]
    fn everything_fits_what_the_kernels_assume() {
        for layout in Network::ALL.map(Network::layout) {
            assert!(u64::from(layout.floats) * 4 <= MAX_PAGES as u64 * PAGE_BYTES);
            for conv in layout.convs() {
                assert!(conv.stored_channels().is_power_of_two());
                assert!(conv.output.side.pow(2) * conv.output.channels * 4 <= BUFFER_BYTES);
            }
        }
    }
}
