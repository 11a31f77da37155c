// Writes and checks patterns, for the tests of memory and links. src/burn/patterns.rs mirrors the
// structs. After a change, run scripts/cuda/build_ptx.py.

typedef unsigned int u32;
typedef unsigned long long u64;

constexpr u32 THREADS = 128;
constexpr u32 VECTORS_EACH = 8; // all in flight at once, to cover the memory's latency

#define KERNEL extern "C" __global__ void __launch_bounds__(THREADS)
#define INLINE static __device__ __forceinline__

enum Kind : u32 { NOTHING, POSITION, CONSTANT, RANDOM };

struct Pattern {
    u64 mask; // is XORed into every word
    Kind kind;
    u32 seed;
};

INLINE u64 word_at(const Pattern& pattern, u64 position) {
    if (pattern.kind == CONSTANT) return pattern.mask;
    if (pattern.kind == POSITION) return position ^ pattern.mask;
    u64 word = (position ^ (u64)pattern.seed << 32) * 0x9e3779b97f4a7c15;
    word = (word ^ word >> 32) * 0xd6e8feb86659fd93;
    return word ^ word >> 32 ^ pattern.mask;
}

// The first wrong word, and how many there were in its step.
struct Mismatch {
    u32 words, step;
    u64 address, expected, found;
};

struct SweepArgs {
    ulonglong2* start;
    u64 first_position;
    Mismatch* mismatch;
    Pattern check, write;
    u32 step; // from 1
    u32 descending;
};

INLINE bool is_right(const SweepArgs& args, const void* address, u64 position, u64 found) {
    const u64 expected = word_at(args.check, position);
    if (found == expected) return true;
    if (atomicAdd(&args.mismatch->words, 1) == 0) {
        args.mismatch->step = args.step;
        args.mismatch->address = (u64)address;
        args.mismatch->expected = expected;
        args.mismatch->found = found;
    }
    return false;
}

// Checks one pattern and writes the next. A wrong word is left as it is, and later steps do
// nothing, so that the host can read it a second time.
KERNEL sweep(SweepArgs args) {
    const u32 block = args.descending ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
    const u64 first = (u64)block * THREADS * VECTORS_EACH + threadIdx.x;
    ulonglong2 found[VECTORS_EACH] = {};
    if (args.check.kind != NOTHING) {
#pragma unroll
        for (u32 i = 0; i < VECTORS_EACH; i++) found[i] = args.start[first + i * THREADS];
    }
    const u32 failed_step = args.mismatch->step;
    if (failed_step != 0 && failed_step != args.step) return;

#pragma unroll
    for (u32 i = 0; i < VECTORS_EACH; i++) {
        ulonglong2* const at = args.start + first + i * THREADS;
        const u64 position = args.first_position + 16 * (first + i * THREADS);
        if (args.check.kind != NOTHING) {
            const bool x_is_right = is_right(args, &at->x, position, found[i].x);
            if (!is_right(args, &at->y, position + 8, found[i].y) || !x_is_right) continue;
        }
        if (args.write.kind != NOTHING) {
            *at = make_ulonglong2(word_at(args.write, position), word_at(args.write, position + 8));
        }
    }
}

struct FlipArgs {
    u64* word;
    u64 bits;
};

// Plants an error, to show that a check can fail.
KERNEL flip(FlipArgs args) {
    if (threadIdx.x == 0) *args.word ^= args.bits;
}
