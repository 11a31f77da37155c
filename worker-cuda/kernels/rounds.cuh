// Every block works the same problems, and reports a digest of each answer, for src/burn/vote.rs.
// It works the first over and over, and holds each round to its own first one.
#pragma once

#include "burn.cuh"

constexpr u32 PROBLEMS = 3;
constexpr u32 LINE_BYTES = 128; // the depth of a row or column
constexpr u32 REPEATS = 16;     // products added up in a round of the first problem

// The operands lie in shared memory as lines. Their 16-byte pieces are in wgmma's 128-byte swizzle,
// which also spreads them over the banks.
INLINE u32 swizzled(u32 line, u32 byte) { return line * LINE_BYTES + (byte ^ line % 8 * 16); }

#ifdef __CUDA_ARCH__
INLINE u32 shared_address(const void* at) { return __cvta_generic_to_shared(at); }
#else
INLINE u32 shared_address(const void* at) { return (u64)at; }
#endif

// wgmma reads shared memory through another proxy than the one that wrote it.
INLINE void publish_to_tensor_cores() {
#if __CUDA_ARCH__ == 900
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
}

// Each step is reversible, so one wrong word always changes the digest.
INLINE u32 absorb(u32 digest, u32 word) { return ((digest << 13 | digest >> 19) ^ word) * 0x9e3779b1; }
INLINE u32 absorb(u32 digest, int result) { return absorb(digest, (u32)result); }
INLINE u32 absorb(u32 digest, float result) { return absorb(digest, __float_as_uint(result)); }
INLINE u32 absorb(u32 digest, double result) {
    const u64 bits = __double_as_longlong(result);
    return absorb(absorb(digest, (u32)bits), (u32)(bits >> 32));
}

struct BlockReport {
    u32 sm, rounds;
    u32 digest;         // of its first round
    u32 changes;        // how often a thread's later round differed from that
    u32 changed_thread; // the first such, whose results follow the other threads' in the answer
};

struct RoundsArgs {
    const uint4* lines;   // for each problem
    void* answers;        // for each problem and block: each result of each thread
    BlockReport* reports; // for each problem and block
    u32* counters;        // for each block and thread
    u32 rounds;
    u32 planted_block; // gets an operand with a wrong bit
};

template <class Unit> INLINE void work_rounds(const RoundsArgs& args) {
    typedef typename Unit::Result Result;
    constexpr u32 BYTES = Unit::LINES * LINE_BYTES, SWIZZLE_BYTES = 8 * LINE_BYTES, STRIDE = THREADS + 1;
    __shared__ uint4 space[(BYTES + SWIZZLE_BYTES) / 16];
    __shared__ u32 digests[THREADS];
    __shared__ BlockReport report;
    u8* const lines = (u8*)space + (0 - shared_address(space)) % SWIZZLE_BYTES;

#pragma unroll 1
    for (u32 problem = 0; problem < PROBLEMS; problem++) {
        for (u32 i = threadIdx.x; i < BYTES / 16; i += THREADS) {
            *(uint4*)(lines + swizzled(i / 8, i % 8 * 16)) = args.lines[problem * BYTES / 16 + i];
        }
        if (threadIdx.x == 0) {
            report = {sm_id(), 0, 0, 0, 0};
            if (blockIdx.x == args.planted_block) lines[Unit::ELEMENT_BYTES - 1] ^= 0x80;
        }
        publish_to_tensor_cores();

        const u32 place = problem * gridDim.x + blockIdx.x, rounds = problem == 0 ? args.rounds : 1;
        u32 round = 0, first = 0;
#pragma unroll 1
        for (; round < rounds; round++) {
            // This also keeps a compiler from working out one round for all.
            __syncthreads();
            Result results[Unit::RESULTS] = {};
            Unit::work(results, lines, problem == 0 ? REPEATS : 1, args.counters);
            u32 digest = 0, column = threadIdx.x;
#pragma unroll
            for (u32 i = 0; i < Unit::RESULTS; i++) digest = absorb(digest, results[i]);
            if (round == 0) {
                first = digest;
            } else {
                if (digest == first || atomicAdd(&report.changes, 1) != 0) continue;
                // A block that was preempted may have moved.
                report.sm = sm_id(), report.changed_thread = threadIdx.x, column = THREADS;
            }
            Result* const answer = (Result*)args.answers + place * Unit::RESULTS * STRIDE + column;
#pragma unroll
            for (u32 i = 0; i < Unit::RESULTS; i++) answer[i * STRIDE] = results[i];
        }

        digests[threadIdx.x] = first;
        __syncthreads();
        if (threadIdx.x == 0) {
            u32 digest = 0;
            for (u32 thread = 0; thread < THREADS; thread++) digest = absorb(digest, digests[thread]);
            args.reports[place] = {report.sm, round, digest, report.changes, report.changed_thread};
        }
        __syncthreads();
    }
}
