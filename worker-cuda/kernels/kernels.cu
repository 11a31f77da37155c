// The worker's kernels. After a change, run scripts/cuda/build_ptx.py.
//
// Activations are NHWC. Every sum has a fixed order and there are no atomics, so the same input
// gives the same bits. Each kernel takes one struct, which src/kernels.rs mirrors.

typedef unsigned int u32;
typedef unsigned long long u64;

constexpr u32 THREADS = 128;     // in every block
constexpr u32 PAGE_SHIFT = 22;   // a page holds 2^22 floats
constexpr u32 MAX_PAGES = 8;     // of one model
constexpr u32 TILE_COLUMNS = 64; // output channels that one block computes
constexpr u32 TILE_DEPTH = 16;   // products summed between two barriers

#define KERNEL extern "C" __global__ void __launch_bounds__(THREADS)
#define INLINE static __device__ __forceinline__

INLINE u32 thread_in_grid() { return blockIdx.x * THREADS + threadIdx.x; }
INLINE float4 splat(float value) { return make_float4(value, value, value, value); }
INLINE float4 add(float4 a, float4 b) {
    return make_float4(a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w);
}

// Unlike fmaxf this keeps a NaN, so that poisoned weights show in the output.
INLINE float larger(float a, float b) { return a > b || a != a ? a : b; }
INLINE float4 larger(float4 a, float4 b) {
    return make_float4(larger(a.x, b.x), larger(a.y, b.y), larger(a.z, b.z), larger(a.w, b.w));
}

INLINE void multiply_add(float4& sum, float a, float4 b) {
    sum = make_float4(fmaf(a, b.x, sum.x), fmaf(a, b.y, sum.y), fmaf(a, b.z, sum.z),
                      fmaf(a, b.w, sum.w));
}

struct CopyArgs {
    const float4* from;
    float4* to;
    u32 vectors;
};

// Moves inputs and outputs between pinned host memory and the device. A copy engine would make
// them queue behind whole pages of weights.
KERNEL copy(CopyArgs args) {
#pragma unroll 4
    for (u32 i = thread_in_grid(); i < args.vectors; i += gridDim.x * THREADS) {
        args.to[i] = args.from[i];
    }
}

struct BeginArgs {
    const float* planes;
    float4* pixels;
    const float** page_table;
    const float* pages[MAX_PAGES];
    u32 plane_size;
    u32 pixel_count;
};

// Points the page table at this copy of the model, and turns three planes (NCHW) into pixels of
// four channels. The graph that follows is the same for every copy.
KERNEL begin_infer(BeginArgs args) {
    const u32 pixel = thread_in_grid();
    if (pixel == 0) {
#pragma unroll
        for (u32 page = 0; page < MAX_PAGES; page++) args.page_table[page] = args.pages[page];
    }
    if (pixel >= args.pixel_count) return;
    const float* red = args.planes + pixel + pixel / args.plane_size * 2 * args.plane_size;
    args.pixels[pixel] = make_float4(red[0], red[args.plane_size], red[2 * args.plane_size], 0.0f);
}

// A convolution as a matrix product: a row for each output pixel, a column for each output
// channel, and (kernel y, kernel x, input channel) along the depth.
struct ConvArgs {
    const float* input;
    const float* residual; // or null
    float* output;
    float* partial_sums; // [splits][rows][columns], if splits > 1
    const float* const* page_table;
    u32 weights_at; // floats into the model: [column tile][step][TILE_DEPTH][TILE_COLUMNS]
    u32 bias_at;
    u32 input_side, output_side;
    u32 channel_shift; // log2 of the input channels
    u32 kernel_side, stride;
    u32 rows, columns;
    u32 steps; // of TILE_DEPTH
    u32 steps_per_split, splits;
    u32 relu;
};

INLINE const float4* paged(const ConvArgs& args, u32 at) {
    return (const float4*)(args.page_table[at >> PAGE_SHIFT] + (at & ((1u << PAGE_SHIFT) - 1)));
}

INLINE void write_output(const ConvArgs& args, u32 at, float4 sum, float4 bias) {
    sum = add(sum, bias);
    if (args.residual) sum = add(sum, __ldg((const float4*)(args.residual + at)));
    *(float4*)(args.output + at) = args.relu ? larger(sum, splat(0.0f)) : sum;
}

// The top left input pixel under the kernel, which may lie in the padding.
struct Window {
    int pixel, y, x;
};

INLINE Window window_of(const ConvArgs& args, u32 row) {
    const u32 line = row / args.output_side, image = line / args.output_side;
    const int side = args.input_side, padding = args.kernel_side / 2;
    const int y = (int)((line - image * args.output_side) * args.stride) - padding;
    const int x = (int)((row - line * args.output_side) * args.stride) - padding;
    // A row past the end gets a window below the image, and so reads zeros.
    return Window{((int)image * side + y) * side + x, row < args.rows ? y : side, x};
}

// A block computes 16 * ROWS rows of 64 columns, over its share (blockIdx.z) of the depth. Each
// thread holds ROWS x 8 sums, and fetches the next step's operands while it multiplies this one's.
template <u32 ROWS> INLINE void convolve(const ConvArgs& args) {
    constexpr u32 TILE_ROWS = 16 * ROWS, FETCHES = ROWS / 2;
    __shared__ float4 inputs[2][TILE_ROWS * TILE_DEPTH / 4];
    __shared__ float4 weights[2][TILE_DEPTH * TILE_COLUMNS / 4];

    const u32 thread = threadIdx.x, first_row = blockIdx.x * TILE_ROWS;
    const u32 first_step = blockIdx.z * args.steps_per_split;
    const u32 end_step = min(first_step + args.steps_per_split, args.steps);
    const u32 side_reciprocal = 65536 / args.kernel_side + 1; // exact for so few taps

    Window windows[FETCHES];
#pragma unroll
    for (u32 i = 0; i < FETCHES; i++) windows[i] = window_of(args, first_row + thread / 4 + 32 * i);

    float4 next_inputs[FETCHES], next_weights[2];
    auto fetch = [&](u32 step) {
        // A tile is 4 KiB and aligned, so it never straddles two pages.
        const u32 tile_index = blockIdx.y * args.steps + step;
        const float4* tile = paged(args, args.weights_at + tile_index * TILE_DEPTH * TILE_COLUMNS);
        const u32 depth = step * TILE_DEPTH + thread % 4 * 4, tap = depth >> args.channel_shift;
        const u32 channel = depth - (tap << args.channel_shift);
        const u32 dy = tap * side_reciprocal >> 16, dx = tap - dy * args.kernel_side;
#pragma unroll
        for (u32 i = 0; i < FETCHES; i++) {
            const bool inside = dy < args.kernel_side && windows[i].y + dy < args.input_side &&
                                windows[i].x + dx < args.input_side;
            const u32 pixel = windows[i].pixel + dy * args.input_side + dx;
            const u32 at = (pixel << args.channel_shift) + channel;
            next_inputs[i] = inside ? __ldg((const float4*)(args.input + at)) : splat(0.0f);
        }
        next_weights[0] = __ldg(tile + thread);
        next_weights[1] = __ldg(tile + thread + THREADS);
    };

    // Thread (y, x) has rows y, y + 16, ... and the vectors of columns x and x + 8, so that
    // neighbours read neighbouring banks.
    const u32 y = thread / 8, x = thread % 8;
    float4 sums[ROWS][2];
#pragma unroll
    for (u32 i = 0; i < ROWS; i++) sums[i][0] = sums[i][1] = splat(0.0f);

    fetch(first_step);
    for (u32 step = first_step; step < end_step; step++) {
        // With two buffers, one barrier a step is enough.
        float4* const step_inputs = inputs[step % 2];
        float4* const step_weights = weights[step % 2];
#pragma unroll
        for (u32 i = 0; i < FETCHES; i++) step_inputs[thread + THREADS * i] = next_inputs[i];
        step_weights[thread] = next_weights[0];
        step_weights[thread + THREADS] = next_weights[1];
        __syncthreads();
        if (step + 1 < end_step) fetch(step + 1);

#pragma unroll
        for (u32 quad = 0; quad < TILE_DEPTH / 4; quad++) {
#pragma unroll
            for (u32 half = 0; half < 2; half++) {
                const float4* w = step_weights + quad * TILE_COLUMNS + 8 * half + x;
                const float4 w0 = w[0], w1 = w[16], w2 = w[32], w3 = w[48];
#pragma unroll
                for (u32 i = 0; i < ROWS; i++) {
                    const float4 in = step_inputs[(y + 16 * i) * 4 + quad];
                    multiply_add(sums[i][half], in.x, w0);
                    multiply_add(sums[i][half], in.y, w1);
                    multiply_add(sums[i][half], in.z, w2);
                    multiply_add(sums[i][half], in.w, w3);
                }
            }
        }
    }

#pragma unroll
    for (u32 half = 0; half < 2; half++) {
        const u32 column = blockIdx.y * TILE_COLUMNS + 32 * half + 4 * x;
        if (column >= args.columns) continue;
        const float4 bias =
            args.splits > 1 ? splat(0.0f) : __ldg(paged(args, args.bias_at + column));
#pragma unroll
        for (u32 i = 0; i < ROWS; i++) {
            const u32 row = first_row + y + 16 * i, at = row * args.columns + column;
            if (row >= args.rows) continue;
            if (args.splits > 1) {
                float* plane = args.partial_sums + blockIdx.z * args.rows * args.columns;
                *(float4*)(plane + at) = sums[i][half];
            } else {
                write_output(args, at, sums[i][half], bias);
            }
        }
    }
}

KERNEL conv_64_rows(ConvArgs args) { convolve<4>(args); }
KERNEL conv_128_rows(ConvArgs args) { convolve<8>(args); }

// Ends a convolution whose depth was split among blocks to fill the card.
KERNEL conv_join(ConvArgs args) {
    const u32 at = 4 * thread_in_grid(), plane = args.rows * args.columns;
    if (at >= plane) return;
    const float4 bias = __ldg(paged(args, args.bias_at + at % args.columns));
    float4 sum = splat(0.0f);
#pragma unroll 8
    for (u32 split = 0; split < args.splits; split++) {
        sum = add(sum, __ldg((const float4*)(args.partial_sums + split * plane + at)));
    }
    write_output(args, at, sum, bias);
}

struct PoolArgs {
    const float4* input;
    float4* output;
    u32 input_side;
    u32 pixel_vectors; // channels / 4
    u32 output_vectors;
};

// 3 x 3, stride 2, padding 1.
KERNEL max_pool(PoolArgs args) {
    const u32 at = thread_in_grid(), side = args.input_side, half = side / 2;
    if (at >= args.output_vectors) return;
    const u32 pixel = at / args.pixel_vectors, image = pixel / (half * half);
    const int centre_y = pixel / half % half * 2, centre_x = pixel % half * 2;
    const float4* channel =
        args.input + image * side * side * args.pixel_vectors + at % args.pixel_vectors;
    float4 largest = channel[(centre_y * side + centre_x) * args.pixel_vectors];
#pragma unroll
    for (int tap = 0; tap < 9; tap++) {
        const u32 y = max(centre_y + tap / 3 - 1, 0), x = max(centre_x + tap % 3 - 1, 0);
        largest = larger(largest, channel[(y * side + x) * args.pixel_vectors]);
    }
    args.output[at] = largest;
}

// The mean over each image.
KERNEL average_pool(PoolArgs args) {
    const u32 at = thread_in_grid(), pixels = args.input_side * args.input_side;
    if (at >= args.output_vectors) return;
    const u32 image = at / args.pixel_vectors;
    const float4* channel =
        args.input + image * pixels * args.pixel_vectors + at % args.pixel_vectors;
    float4 sum = splat(0.0f);
#pragma unroll 7
    for (u32 i = 0; i < pixels; i++) sum = add(sum, channel[i * args.pixel_vectors]);
    args.output[at] = make_float4(sum.x / pixels, sum.y / pixels, sum.z / pixels, sum.w / pixels);
}

struct ChecksumArgs {
    const uint4* page;
    u64* block_sums;
    u32 vectors;
};

// The sum of word[i] * (2i + 1), which any one or two flipped bits change. The host adds up the
// blocks' sums.
KERNEL checksum(ChecksumArgs args) {
    __shared__ u64 sums[THREADS];
    u64 sum = 0;
#pragma unroll 4
    for (u32 i = thread_in_grid(); i < args.vectors; i += gridDim.x * THREADS) {
        const uint4 words = args.page[i];
        sum += (u64)words.x * (8 * i + 1) + (u64)words.y * (8 * i + 3) +
               (u64)words.z * (8 * i + 5) + (u64)words.w * (8 * i + 7);
    }
    sums[threadIdx.x] = sum;
    __syncthreads();
    if (threadIdx.x != 0) return;
    for (u32 thread = 1; thread < THREADS; thread++) sum += sums[thread];
    args.block_sums[blockIdx.x] = sum;
}
