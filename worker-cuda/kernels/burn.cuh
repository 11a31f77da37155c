// What arithmetic.cu, functions.cu and on_chip.cu share. After a change to any of them, run
// scripts/cuda/build_ptx.py.
#pragma once

typedef unsigned char u8;
typedef unsigned int u32;
typedef unsigned long long u64;

constexpr u32 THREADS = 128; // one warpgroup

#define KERNEL extern "C" __global__ void __launch_bounds__(THREADS)
#define INLINE static __device__ __forceinline__

#ifdef __CUDA_ARCH__
#include "instructions.cuh"
#else
#include "../stand-in/instructions.h"
#endif
