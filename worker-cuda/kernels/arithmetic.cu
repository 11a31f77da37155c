// Every block multiplies the same two matrices of small integers over and over, and holds each
// product to the CPU's. src/burn/problem.rs makes the operands and the answers. After a change, run
// scripts/cuda/build_ptx.py.

typedef unsigned char u8;
typedef unsigned int u32;
typedef unsigned long long u64;

constexpr u32 THREADS = 128;   // one warpgroup
constexpr u32 ROWS = 64;       // of the left operand, and of the product
constexpr u32 LINE_BYTES = 128; // the depth of a row or column
constexpr u32 REPEATS = 16;    // products added up between two checks
constexpr u32 TENSOR_COLUMNS = 256, SCALAR_COLUMNS = 64;

#define KERNEL extern "C" __global__ void __launch_bounds__(THREADS)
#define INLINE static __device__ __forceinline__

enum Format { BF16, FP8, TF32, INT8 };

// The operands lie in shared memory as lines: the left one's rows, then the right one's columns.
// Their 16-byte pieces are in wgmma's 128-byte swizzle, which also spreads them over the banks.
INLINE u32 swizzled(u32 line, u32 byte) { return line * LINE_BYTES + (byte ^ line % 8 * 16); }

// Which element of the product a thread's sum is. The tensor cores fix this.
INLINE u32 row_of(u32 sum) { return threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4 + sum / 2 % 2 * 8; }
INLINE u32 column_of(u32 sum) { return sum / 4 * 8 + threadIdx.x % 4 * 2 + sum % 2; }

// All that a CPU cannot run.
#ifdef __CUDA_ARCH__
#include "tensor_cores.cuh"
#else
#include "../stand-in/tensor_cores.h"
#endif

template <Format FORMAT, class SumType, u32 BYTES> struct Tensor {
    typedef SumType Sum;
    static constexpr u32 COLUMNS = TENSOR_COLUMNS, ELEMENT_BYTES = BYTES;
    INLINE void multiply(Sum (&sums)[COLUMNS / 2], const u8* lines) {
        tensor_multiply<FORMAT>(sums, lines);
    }
};

template <class Number> struct Scalar {
    typedef Number Sum;
    static constexpr u32 COLUMNS = SCALAR_COLUMNS, ELEMENT_BYTES = sizeof(Number);
    INLINE void multiply(Sum (&sums)[COLUMNS / 2], const u8* lines) {
#pragma unroll 1
        for (u32 byte = 0; byte < LINE_BYTES; byte += ELEMENT_BYTES) {
            Number left[COLUMNS / 2], right[COLUMNS / 2];
#pragma unroll
            for (u32 i = 0; i < COLUMNS / 2; i++) {
                left[i] = *(const Number*)(lines + swizzled(row_of(i), byte));
                right[i] = *(const Number*)(lines + swizzled(ROWS + column_of(i), byte));
            }
#pragma unroll
            for (u32 repeat = 0; repeat < REPEATS; repeat++) {
#pragma unroll
                for (u32 i = 0; i < COLUMNS / 2; i++) sums[i] = fma(left[i], right[i], sums[i]);
            }
        }
    }
};

// Each step is reversible, so one wrong word always changes the digest.
INLINE u32 absorb(u32 digest, u32 word) { return ((digest << 13 | digest >> 19) ^ word) * 0x9e3779b1; }
INLINE u32 absorb(u32 digest, int sum) { return absorb(digest, (u32)sum); }
// Adding 0 turns -0 into 0, since tensor cores promise neither.
INLINE u32 absorb(u32 digest, float sum) { return absorb(digest, __float_as_uint(sum + 0.0f)); }
INLINE u32 absorb(u32 digest, double sum) {
    const u64 bits = __double_as_longlong(sum);
    return absorb(absorb(digest, (u32)bits), (u32)(bits >> 32));
}

struct BlockReport {
    u32 sm;
    u32 checked, wrong; // rounds, over all threads
    u32 wrong_digest;   // of what the threads got, to tell whether two blocks went wrong alike
};

struct ArithmeticArgs {
    const uint4* lines;
    const u32* digests; // one for each thread
    BlockReport* reports;
    u32 rounds;
    u32 planted_block; // gets an operand with a wrong bit
};

template <class Unit> INLINE void burn(const ArithmeticArgs& args) {
    constexpr u32 BYTES = (ROWS + Unit::COLUMNS) * LINE_BYTES, SWIZZLE_BYTES = 8 * LINE_BYTES;
    __shared__ uint4 space[(BYTES + SWIZZLE_BYTES) / 16];
    __shared__ BlockReport of_threads[THREADS];
    u8* const lines = (u8*)space + (0 - shared_address(space)) % SWIZZLE_BYTES;

    for (u32 i = threadIdx.x; i < BYTES / 16; i += THREADS) {
        *(uint4*)(lines + swizzled(i / 8, i % 8 * 16)) = args.lines[i];
    }
    if (blockIdx.x == args.planted_block && threadIdx.x == 0) lines[Unit::ELEMENT_BYTES - 1] ^= 0x80;
    publish_to_tensor_cores();

    const u32 expected = args.digests[threadIdx.x];
    BlockReport report = {sm_id(), 0, 0, 0};
#pragma unroll 1
    for (u32 round = 0; round < args.rounds; round++) {
        // This also keeps a compiler from working out one round for all.
        __syncthreads();
        typename Unit::Sum sums[Unit::COLUMNS / 2] = {};
        Unit::multiply(sums, lines);
        u32 digest = 0;
#pragma unroll
        for (u32 i = 0; i < Unit::COLUMNS / 2; i++) digest = absorb(digest, sums[i]);
        report.checked++;
        // A block that was preempted may have moved.
        if (digest != expected) report = {sm_id(), report.checked, report.wrong + 1, digest};
    }

    of_threads[threadIdx.x] = report;
    __syncthreads();
    if (threadIdx.x != 0) return;
    for (u32 thread = 1; thread < THREADS; thread++) {
        const BlockReport other = of_threads[thread];
        report = {other.wrong ? other.sm : report.sm, report.checked + other.checked,
                  report.wrong + other.wrong, absorb(report.wrong_digest, other.wrong_digest)};
    }
    args.reports[blockIdx.x] = report;
}

#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ < 800
KERNEL burn_fp32(ArithmeticArgs args) { burn<Scalar<float>>(args); }
KERNEL burn_fp64(ArithmeticArgs args) { burn<Scalar<double>>(args); }
#endif
#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ == 800 || __CUDA_ARCH__ == 900
KERNEL burn_bf16(ArithmeticArgs args) { burn<Tensor<BF16, float, 2>>(args); }
KERNEL burn_tf32(ArithmeticArgs args) { burn<Tensor<TF32, float, 4>>(args); }
KERNEL burn_int8(ArithmeticArgs args) { burn<Tensor<INT8, int, 1>>(args); }
#endif
#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 890
KERNEL burn_fp8(ArithmeticArgs args) { burn<Tensor<FP8, float, 1>>(args); }
#endif
