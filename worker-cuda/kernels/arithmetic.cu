// Matrix products in each format. src/burn/products.rs makes the operands, and knows the answers.
// The lines are the left operand's rows, and then the right one's columns.

#include "rounds.cuh"

constexpr u32 ROWS = 64; // of the left operand, and of the product
constexpr u32 STEP_BYTES = 32; // of each line, for one instruction of a tensor core

enum Format { BF16, FP16, FP8, TF32, INT8, FP64 };

// Which element of the product a thread's sum is. The tensor cores fix this.
INLINE u32 row_of(u32 sum) { return threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4 + sum / 2 % 2 * 8; }
INLINE u32 column_of(u32 sum) { return sum / 4 * 8 + threadIdx.x % 4 * 2 + sum % 2; }

#ifdef __CUDA_ARCH__
#include "tensor_cores.cuh"
#else
#include "../stand-in/tensor_cores.h"
#endif

template <Format FORMAT, class Sum, u32 BYTES, u32 COLUMNS = 256> struct Tensor {
    typedef Sum Result;
    static constexpr u32 LINES = ROWS + COLUMNS, RESULTS = COLUMNS / 2, ELEMENT_BYTES = BYTES;
    INLINE void work(Sum (&sums)[RESULTS], const u8* lines, u32 repeats, u32*) {
        tensor_multiply<FORMAT>(sums, lines, repeats);
    }
};

template <class Number> struct Scalar {
    typedef Number Result;
    static constexpr u32 LINES = ROWS + 64, RESULTS = 32, ELEMENT_BYTES = sizeof(Number);

    template <u32 TIMES> INLINE void multiply(Number (&sums)[RESULTS], const u8* lines) {
#pragma unroll 1
        for (u32 byte = 0; byte < LINE_BYTES; byte += ELEMENT_BYTES) {
            Number left[RESULTS], right[RESULTS];
#pragma unroll
            for (u32 i = 0; i < RESULTS; i++) {
                left[i] = *(const Number*)(lines + swizzled(row_of(i), byte));
                right[i] = *(const Number*)(lines + swizzled(ROWS + column_of(i), byte));
            }
#pragma unroll
            for (u32 repeat = 0; repeat < TIMES; repeat++) {
#pragma unroll
                for (u32 i = 0; i < RESULTS; i++) sums[i] = multiply_add(left[i], right[i], sums[i]);
            }
        }
    }

    INLINE void work(Number (&sums)[RESULTS], const u8* lines, u32 repeats, u32*) {
        repeats == 1 ? multiply<1>(sums, lines) : multiply<REPEATS>(sums, lines);
    }
};

#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ < 750
KERNEL burn_fp32(RoundsArgs args) { work_rounds<Scalar<float>>(args); }
KERNEL burn_fp64(RoundsArgs args) { work_rounds<Scalar<double>>(args); }
#endif
#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ == 750 || __CUDA_ARCH__ == 800 || __CUDA_ARCH__ == 900
KERNEL burn_fp16(RoundsArgs args) { work_rounds<Tensor<FP16, float, 2>>(args); }
#endif
#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ == 800 || __CUDA_ARCH__ == 900
KERNEL burn_bf16(RoundsArgs args) { work_rounds<Tensor<BF16, float, 2>>(args); }
KERNEL burn_tf32(RoundsArgs args) { work_rounds<Tensor<TF32, float, 4>>(args); }
KERNEL burn_int8(RoundsArgs args) { work_rounds<Tensor<INT8, int, 1>>(args); }
#endif
#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ == 800
KERNEL burn_fp64_tensor(RoundsArgs args) { work_rounds<Tensor<FP64, double, 8, 64>>(args); }
#endif
#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 890
KERNEL burn_fp8(RoundsArgs args) { work_rounds<Tensor<FP8, float, 1>>(args); }
#endif
