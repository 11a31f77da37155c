//! The host's side of `kernels/kernels.cu`, which explains each kernel and argument.

use std::ffi::CStr;

use bytemuck::NoUninit;

use crate::driver::{Address, Arguments, Context, Function, Result, Stream};

const PTX: &str = include_str!("../kernels/kernels.ptx");
/// The oldest CUDA whose driver can compile it.
pub const OLDEST_CUDA: (i32, i32) = (12, 1);

/// In every block of every kernel.
pub const THREADS: u32 = 128;
pub const MAX_PAGES: usize = 8;
pub const TILE_COLUMNS: u32 = 64;
pub const TILE_DEPTH: u32 = 16;
pub const CHECKSUM_BLOCKS: usize = 256;
/// Enough reads in flight to cover PCIe's latency, yet little taken from a running Infer.
const COPY_BLOCKS: u32 = 32;
const VECTOR_BYTES: u32 = 16;

#[derive(Clone, Copy, NoUninit)]
#[repr(C)]
struct RangeArgs {
    from: Address,
    to: Address,
    vectors: u32,
    padding: u32,
}

#[derive(Clone, Copy, NoUninit)]
#[repr(C)]
pub struct BeginArgs {
    pub planes: Address,
    pub pixels: Address,
    pub page_table: Address,
    pub pages: [Address; MAX_PAGES],
    pub plane_size: u32,
    pub pixel_count: u32,
}

#[derive(Clone, Copy, NoUninit)]
#[repr(C)]
pub struct ConvArgs {
    pub input: Address,
    pub residual: Address,
    pub output: Address,
    pub partial_sums: Address,
    pub page_table: Address,
    pub weights_at: u32,
    pub bias_at: u32,
    pub input_side: u32,
    pub output_side: u32,
    pub channel_shift: u32,
    pub kernel_side: u32,
    pub stride: u32,
    pub rows: u32,
    pub columns: u32,
    pub steps: u32,
    pub steps_per_split: u32,
    pub splits: u32,
    pub relu: u32,
    pub padding: u32,
}

#[derive(Clone, Copy, NoUninit)]
#[repr(C)]
pub struct PoolArgs {
    pub input: Address,
    pub output: Address,
    pub input_side: u32,
    pub pixel_vectors: u32,
    pub output_vectors: u32,
    pub padding: u32,
}

impl Arguments for RangeArgs {
    const KERNELS: &[&CStr] = &[c"copy", c"checksum"];
}

impl Arguments for BeginArgs {
    const KERNELS: &[&CStr] = &[c"begin_infer"];
}

impl Arguments for ConvArgs {
    const KERNELS: &[&CStr] = &[c"conv_64_rows", c"conv_128_rows", c"conv_join"];
}

impl Arguments for PoolArgs {
    const KERNELS: &[&CStr] = &[c"max_pool", c"average_pool"];
}

/// The rows that one block of a convolution computes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TileRows {
    Short = 64,
    Tall = 128,
}

/// The kernels, compiled for one GPU.
#[derive(Clone, Copy)]
pub struct Kernels {
    copy: Function<RangeArgs>,
    begin_infer: Function<BeginArgs>,
    conv_64_rows: Function<ConvArgs>,
    conv_128_rows: Function<ConvArgs>,
    conv_join: Function<ConvArgs>,
    max_pool: Function<PoolArgs>,
    average_pool: Function<PoolArgs>,
    checksum: Function<RangeArgs>,
}

fn a_thread_each(items: u32) -> [u32; 3] {
    [items.div_ceil(THREADS), 1, 1]
}

impl Kernels {
    pub fn compile(context: Context) -> Result<Self> {
        let module = context.compile(PTX)?;
        Ok(Self {
            copy: module.function(c"copy")?,
            begin_infer: module.function(c"begin_infer")?,
            conv_64_rows: module.function(c"conv_64_rows")?,
            conv_128_rows: module.function(c"conv_128_rows")?,
            conv_join: module.function(c"conv_join")?,
            max_pool: module.function(c"max_pool")?,
            average_pool: module.function(c"average_pool")?,
            checksum: module.function(c"checksum")?,
        })
    }

    pub fn copy(&self, stream: &Stream, from: Address, to: Address, bytes: u32) -> Result<()> {
        let args = RangeArgs { from, to, vectors: bytes / VECTOR_BYTES, padding: 0 };
        let blocks = args.vectors.div_ceil(THREADS).min(COPY_BLOCKS);
        stream.launch(self.copy, [blocks, 1, 1], THREADS, &args)
    }

    pub fn begin_infer(&self, stream: &Stream, args: &BeginArgs) -> Result<()> {
        stream.launch(self.begin_infer, a_thread_each(args.pixel_count), THREADS, args)
    }

    pub fn conv(&self, stream: &Stream, tile: TileRows, args: &ConvArgs) -> Result<()> {
        let function = match tile {
            TileRows::Short => self.conv_64_rows,
            TileRows::Tall => self.conv_128_rows,
        };
        let grid =
            [args.rows.div_ceil(tile as u32), args.columns.div_ceil(TILE_COLUMNS), args.splits];
        stream.launch(function, grid, THREADS, args)?;
        if args.splits > 1 {
            let grid = a_thread_each(args.rows * args.columns / 4);
            stream.launch(self.conv_join, grid, THREADS, args)?;
        }
        Ok(())
    }

    pub fn max_pool(&self, stream: &Stream, args: &PoolArgs) -> Result<()> {
        stream.launch(self.max_pool, a_thread_each(args.output_vectors), THREADS, args)
    }

    pub fn average_pool(&self, stream: &Stream, args: &PoolArgs) -> Result<()> {
        stream.launch(self.average_pool, a_thread_each(args.output_vectors), THREADS, args)
    }

    /// Writes [`CHECKSUM_BLOCKS`] 64-bit words to `sums`, which add up to [`checksum`].
    pub fn checksum(
        &self,
        stream: &Stream,
        page: Address,
        bytes: u32,
        sums: Address,
    ) -> Result<()> {
        let args = RangeArgs { from: page, to: sums, vectors: bytes / VECTOR_BYTES, padding: 0 };
        stream.launch(self.checksum, [CHECKSUM_BLOCKS as u32, 1, 1], THREADS, &args)
    }
}

/// What the device should make of a page that holds these values.
pub fn checksum(page: &[f32]) -> u64 {
    let terms = page.iter().zip(0..).map(|(value, i)| u64::from(value.to_bits()) * (2 * i + 1));
    terms.fold(0, u64::wrapping_add)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_arguments_have_the_sizes_that_the_ptx_declares() {
        for (kernel, bytes) in [
            ("copy", size_of::<RangeArgs>()),
            ("checksum", size_of::<RangeArgs>()),
            ("begin_infer", size_of::<BeginArgs>()),
            ("conv_64_rows", size_of::<ConvArgs>()),
            ("conv_128_rows", size_of::<ConvArgs>()),
            ("conv_join", size_of::<ConvArgs>()),
            ("max_pool", size_of::<PoolArgs>()),
            ("average_pool", size_of::<PoolArgs>()),
        ] {
            assert!(PTX.contains(&format!(" {kernel}_param_0[{bytes}]")), "{kernel}");
        }
    }

    #[test]
    fn any_two_flipped_bits_change_the_checksum() {
        let page = [1.5, -0.25, 0.0, 3e-9f32];
        for first in 0..128 {
            for second in 0..first {
                let mut flipped = page;
                for bit in [first, second] {
                    flipped[bit / 32] =
                        f32::from_bits(flipped[bit / 32].to_bits() ^ 1 << (bit % 32));
                }
                assert_ne!(checksum(&flipped), checksum(&page));
            }
        }
    }
}
