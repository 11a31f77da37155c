//! Turns a network and a batch size into kernel launches.

use crate::{
    driver::{Address, Context, Result, Stream},
    kernels::{BeginArgs, ConvArgs, Kernels, MAX_PAGES, PoolArgs, TILE_COLUMNS, TileRows},
    resnet::network::{
        BUFFER_BYTES, BUFFERS, Conv, IMAGE_SIDE, Layer, Maps, Network, OUTPUT_BYTES,
    },
};

/// Two blocks for each of an H100's 132 multiprocessors. It is the same for every card, since the
/// tiling sets the order of the sums, and cards are compared bit for bit.
const BLOCKS_TO_FILL: u32 = 264;
/// A split must save more steps than the kernel that joins it costs.
const LEAST_STEPS_TO_SPLIT: u32 = 16;
const LEAST_STEPS_PER_SPLIT: u32 = 4;

#[derive(Debug)]
struct Tiling {
    rows: TileRows,
    splits: u32,
    steps_per_split: u32,
}

impl Tiling {
    /// Tall tiles reuse their weights more. Late layers at small batch sizes have only a few tiles
    /// of either kind, so several blocks share each one's depth.
    fn of(conv: &Conv, rows: u32) -> Self {
        let tiles = |tile: TileRows| rows.div_ceil(tile as u32) * conv.column_tiles();
        let rows =
            if tiles(TileRows::Tall) >= BLOCKS_TO_FILL { TileRows::Tall } else { TileRows::Short };
        let steps = conv.steps();
        let most = if steps < LEAST_STEPS_TO_SPLIT { 1 } else { steps / LEAST_STEPS_PER_SPLIT };
        let steps_per_split = steps.div_ceil((BLOCKS_TO_FILL / tiles(rows)).clamp(1, most));
        Self { rows, splits: steps.div_ceil(steps_per_split), steps_per_split }
    }
}

/// The device memory that an Infer works in. One Infer runs at a time, so a GPU has one.
#[derive(Debug)]
pub struct Workspace {
    buffers: [Address; BUFFERS],
    partial_sums: Address,
    page_table: Address,
    /// Where the last layer writes.
    pub logits: Address,
}

impl Workspace {
    pub fn allocate(context: Context, max_batch: u32) -> Result<Self> {
        let mut buffers = [0; BUFFERS];
        for buffer in &mut buffers {
            *buffer = context.allocate((BUFFER_BYTES * max_batch).into())?;
        }
        let partial_bytes = BLOCKS_TO_FILL * TileRows::Short as u32 * TILE_COLUMNS * 4;
        Ok(Self {
            buffers,
            partial_sums: context.allocate(partial_bytes.into())?,
            page_table: context.allocate(size_of::<[Address; MAX_PAGES]>() as u64)?,
            logits: context.allocate((OUTPUT_BYTES * max_batch).into())?,
        })
    }

    /// All that differs between two Infers of one network and batch size.
    pub fn bind(&self, input: Address, pages: [Address; MAX_PAGES], batch: u32) -> BeginArgs {
        BeginArgs {
            planes: input,
            pixels: self.buffers[0],
            page_table: self.page_table,
            pages,
            plane_size: IMAGE_SIDE.pow(2),
            pixel_count: IMAGE_SIDE.pow(2) * batch,
        }
    }

    pub fn enqueue(
        &self,
        kernels: &Kernels,
        stream: &Stream,
        network: Network,
        batch: u32,
    ) -> Result<()> {
        network.layout().layers.iter().try_for_each(|layer| match *layer {
            Layer::Conv(ref conv) => {
                let rows = batch * conv.output.side.pow(2);
                let tiling = Tiling::of(conv, rows);
                kernels.conv(stream, tiling.rows, &self.conv_args(conv, rows, &tiling))
            }
            Layer::MaxPool { input, output } => {
                kernels.max_pool(stream, &self.pool_args(input, output, batch))
            }
            Layer::AveragePool { input, output } => {
                kernels.average_pool(stream, &self.pool_args(input, output, batch))
            }
        })
    }

    fn conv_args(&self, conv: &Conv, rows: u32, tiling: &Tiling) -> ConvArgs {
        let is_classifier = conv.norm.is_none();
        ConvArgs {
            input: self.buffers[conv.input.buffer],
            residual: conv.residual.map_or(0, |maps| self.buffers[maps.buffer]),
            output: if is_classifier { self.logits } else { self.buffers[conv.output.buffer] },
            partial_sums: self.partial_sums,
            page_table: self.page_table,
            weights_at: conv.weights_at,
            bias_at: conv.bias_at(),
            input_side: conv.input.side,
            output_side: conv.output.side,
            channel_shift: conv.stored_channels().ilog2(),
            kernel_side: conv.kernel_side,
            stride: conv.stride(),
            rows,
            columns: conv.output.channels,
            steps: conv.steps(),
            steps_per_split: tiling.steps_per_split,
            splits: tiling.splits,
            relu: conv.relu.into(),
            padding: 0,
        }
    }

    fn pool_args(&self, input: Maps, output: Maps, batch: u32) -> PoolArgs {
        PoolArgs {
            input: self.buffers[input.buffer],
            output: self.buffers[output.buffer],
            input_side: input.side,
            pixel_vectors: input.channels / 4,
            output_vectors: batch * output.side.pow(2) * output.channels / 4,
            padding: 0,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn blocks(conv: &Conv, batch: u32) -> (Tiling, u32) {
        let rows = batch * conv.output.side.pow(2);
        let tiling = Tiling::of(conv, rows);
        let blocks = rows.div_ceil(tiling.rows as u32) * conv.column_tiles() * tiling.splits;
        (tiling, blocks)
    }

    #[test]
    fn splits_cover_the_depth_and_fit_their_buffer() {
        for conv in Network::ALL.into_iter().flat_map(|network| network.layout().convs()) {
            for (tiling, blocks) in (1..=16).map(|batch| blocks(conv, batch)) {
                assert!(tiling.splits * tiling.steps_per_split >= conv.steps());
                assert!((tiling.splits - 1) * tiling.steps_per_split < conv.steps());
                let fits = tiling.rows == TileRows::Short && blocks <= BLOCKS_TO_FILL;
                assert!(tiling.splits == 1 || fits, "{}: {tiling:?}", conv.name);
            }
        }
    }

    #[test]
    fn resnet50s_late_layers_have_a_block_for_every_multiprocessor_at_batch_1() {
        for conv in Network::ResNet50.layout().convs().filter(|conv| conv.output.side <= 14) {
            assert!(blocks(conv, 1).1 >= 132, "{}", conv.name);
        }
    }
}
