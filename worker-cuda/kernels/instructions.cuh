// Single instructions under the burn-in tests. The stand-in has its own, which can be made defective.

INLINE u32 sm_id() {
    u32 id;
    asm volatile("mov.u32 %0, %%smid;" : "=r"(id));
    return id;
}

template <class Number> INLINE Number multiply_add(Number a, Number b, Number c) { return fma(a, b, c); }

#define APPROXIMATE(name, instruction)                                  \
    INLINE float name(float x) {                                        \
        float result;                                                   \
        asm(instruction ".approx.f32 %0, %1;" : "=f"(result) : "f"(x)); \
        return result;                                                  \
    }
APPROXIMATE(fast_exp2, "ex2")
APPROXIMATE(fast_log2, "lg2")
APPROXIMATE(fast_rsqrt, "rsqrt")

INLINE float divide(float a, float b) { return __fdiv_rn(a, b); }
INLINE u32 to_half(float x) {
    unsigned short half;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "f"(x));
    return half;
}
INLINE int to_integer(float x) { return __float2int_rn(x); }
INLINE float to_float(int x) { return __int2float_rn(x); }
INLINE u32 multiply_high(u32 a, u32 b) { return __umulhi(a, b); }
INLINE u32 shuffle(u32 word, u32 lane) { return __shfl_sync(0xffffffff, word, lane); }
INLINE void atomic_add(u32* at, u32 amount) { atomicAdd(at, amount); }

INLINE u32* dynamic_shared() {
    extern __shared__ u32 words[];
    return words;
}
INLINE u32 load_shared(const u32* at) { return *at; }
INLINE u32 load_l1(const u32* at) { return __ldca(at); }
INLINE u32 load_l2(const u32* at) { return __ldcg(at); }
INLINE u32 load_register(u32 word, u32) { return word; }
