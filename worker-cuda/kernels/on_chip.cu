// Patterns in the memory that is on the chip. src/burn/on_chip.rs mirrors the structs.

#include "burn.cuh"

constexpr u32 HELD = 216; // of a thread's 255 registers

struct CellReport {
    u32 sm, rounds; // over all threads
    u32 wrong, index, expected, found;
};

struct OnChipArgs {
    u32* words;           // a slice for each block, for the caches
    CellReport* reports;  // for each block, and zero at first
    u32 count;            // the words of one block
    u32 rounds, seed;
    u32 planted_block; // writes a wrong bit
};

// Each odd round inverts the one before, so that every cell holds both values.
struct Words {
    u32 key, inversion;
    __device__ Words(const OnChipArgs& args, u32 round) {
        key = (args.seed + round / 2 * 0x632be5ab + blockIdx.x * 0x85ebca6b) * 0xc2b2ae35;
        key ^= key >> 15, inversion = 0 - round % 2;
    }
    __device__ u32 at(u32 index) const { return (key + index) * 0x9e3779b1 ^ inversion; }
};

struct Checker {
    u32 wrong = 0, index = 0, expected = 0, found = 0;

    __device__ void check(u32 at, u32 right, u32 word) {
        if (word != right) wrong++, index = at, expected = right, found = word;
    }

    __device__ void report(const OnChipArgs& args, u32 rounds) const {
        CellReport& report = args.reports[blockIdx.x];
        if (threadIdx.x == 0) report.sm = sm_id();
        atomicAdd(&report.rounds, rounds);
        if (wrong != 0 && atomicAdd(&report.wrong, wrong) == 0) {
            report.index = index, report.expected = expected, report.found = found;
        }
    }
};

INLINE u32 planted(const OnChipArgs& args) { return blockIdx.x == args.planted_block && threadIdx.x == 0; }

// Other threads read a word than the one that wrote it, so that no register can stand in for it. The
// second read finds what the first brought into a cache.
template <class Load> INLINE void write_and_read(const OnChipArgs& args, u32* words, Load load) {
    Checker checker;
    u32 round = 0;
    for (; round < args.rounds; round++) {
        const Words pattern(args, round);
#pragma unroll 8
        for (u32 i = threadIdx.x; i < args.count; i += THREADS) words[i] = pattern.at(i);
        if (planted(args)) words[0] ^= 1;
#pragma unroll 1
        for (u32 read = 1; read <= 2; read++) {
            __syncthreads();
#pragma unroll 8
            for (u32 i = threadIdx.x ^ 32 * read; i < args.count; i += THREADS) {
                checker.check(i, pattern.at(i), load(words + i));
            }
        }
        __syncthreads();
    }
    checker.report(args, round);
}

KERNEL on_chip_l2(OnChipArgs args) {
    write_and_read(args, args.words + blockIdx.x * args.count, [](const u32* at) { return load_l2(at); });
}

KERNEL on_chip_l1(OnChipArgs args) {
    write_and_read(args, args.words + blockIdx.x * args.count, [](const u32* at) { return load_l1(at); });
}

KERNEL on_chip_shared(OnChipArgs args) {
    write_and_read(args, dynamic_shared(), [](const u32* at) { return load_shared(at); });
}

// Each word is made from the last, so that a compiler must keep them all in registers.
KERNEL on_chip_registers(OnChipArgs args) {
    Checker checker;
    u32 held[HELD], round = 0;
#pragma unroll
    for (u32 i = 0; i < HELD; i++) held[i] = Words(args, 0).at(i * THREADS + threadIdx.x);
    held[0] ^= planted(args);
#pragma unroll 1
    for (; round < args.rounds; round++) {
        __syncthreads();
        const Words now(args, round), next(args, round + 1);
#pragma unroll
        for (u32 i = 0; i < HELD; i++) {
            const u32 index = i * THREADS + threadIdx.x, word = load_register(held[i], index);
            checker.check(i, now.at(index), word);
            held[i] = word ^ now.at(index) ^ next.at(index);
        }
    }
    checker.index = checker.index * THREADS + threadIdx.x;
    checker.report(args, round);
}
