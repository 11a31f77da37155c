// What a model does between its matrix products. src/burn/functions.rs makes the operands, and lists
// the results in the same order. Each thread has one line, and each warp is a row for the reductions.

#include "rounds.cuh"

struct Operands {
    float logit, power, a, b, for_half, for_integer;
    u32 m, n;
};

template <class Join> INLINE float over_warp(float value, Join join) {
#pragma unroll
    for (u32 distance = 16; distance > 0; distance /= 2) {
        value = join(value, __uint_as_float(shuffle(__float_as_uint(value), threadIdx.x % 32 ^ distance)));
    }
    return value;
}

struct Functions {
    typedef u32 Result;
    static constexpr u32 EACH = 16, SETS = LINE_BYTES / sizeof(Operands);
    static constexpr u32 LINES = THREADS, RESULTS = SETS * EACH, ELEMENT_BYTES = 4;

    INLINE void work_set(u32* results, const Operands& in, u32* counters) {
        auto larger = [](float a, float b) { return fmaxf(a, b); };
        auto sum = [](float a, float b) { return a + b; };
        const float largest = over_warp(in.logit, larger), weight = fast_exp2(in.logit - largest);
        const float total = over_warp(weight, sum), squares = over_warp(in.logit * in.logit, sum);
        const float numbers[] = {
            divide(weight, total),
            largest + fast_log2(total),
            in.logit * fast_rsqrt(squares * (1.0f / 32) + 1e-6f),
            fast_exp2(in.power),
            fast_log2(in.a),
            fast_rsqrt(in.b),
            divide(in.a, in.b),
            sqrtf(fabsf(in.a)),
            (float)((double)in.a * (double)in.b + (double)in.power),
            to_float((int)in.m >> in.n % 32),
        };
#pragma unroll
        for (u32 i = 0; i < 10; i++) results[i] = __float_as_uint(numbers[i]);
        results[10] = to_half(in.for_half);
        results[11] = to_integer(in.for_integer);
        results[12] = multiply_high(in.m, in.n);
        results[13] = in.m * in.n + in.m / (in.n >> in.m % 32 | 1) + __popc(in.m) + __clz(in.n);
        results[14] = shuffle(in.m, in.n % 32);

        __shared__ u32 bins[THREADS];
        bins[threadIdx.x] = 0, counters[threadIdx.x] = 0;
        __syncthreads();
        atomic_add(bins + in.m % THREADS, in.n);
        atomic_add(counters + in.n % THREADS, in.m);
        __syncthreads();
        results[15] = bins[threadIdx.x] ^ atomicAdd(counters + threadIdx.x, 0);
    }

    INLINE void work(u32 (&results)[RESULTS], const u8* lines, u32, u32* counters) {
#pragma unroll
        for (u32 set = 0; set < SETS; set++) {
            auto word = [&](u32 i) { return *(const u32*)(lines + swizzled(threadIdx.x, 32 * set + 4 * i)); };
            auto number = [&](u32 i) { return __uint_as_float(word(i)); };
            const Operands in = {number(0), number(1), number(2), number(3), number(4), number(5), word(6), word(7)};
            work_set(results + set * EACH, in, counters + blockIdx.x * THREADS);
        }
    }
};

KERNEL burn_functions(RoundsArgs args) { work_rounds<Functions>(args); }
