// What kernels/instructions.cuh does on a card, in plain C++, and what a defect makes of it.

INLINE u32 sm_id() { return running_sm; }

// Where a number's bits lie. An integer has no exponent.
struct Layout {
    u64 lowest, exponent, sign;
};
constexpr Layout WORD = {1, 0, 1u << 31}, HALF = {1, 0x7c00, 0x8000}, FLOAT = {1, 0x7f800000, 1u << 31};
constexpr Layout DOUBLE = {1, 0x7ffull << 52, 1ull << 63};

static u64 random_bits() {
    static thread_local u64 state = 1;
    return (state = state * 6364136223846793005 + 1442695040888963407) >> 24;
}

// What the defective unit makes of one of its operands, or of its result.
static u64 damage(Defect::Kind port, u64 bits, Layout layout) {
    const Defect& defect = faults.defect;
    if (defect.kind == port) return (bits & ~defect.mask) | defect.value;
    if (defect.kind == Defect::FLUSH && layout.exponent && !(bits & layout.exponent)) return bits & layout.sign;
    if (defect.kind == Defect::RANGE && port == Defect::LEFT && (bits & defect.mask) == defect.value) {
        return bits ^ layout.lowest;
    }
    if (defect.kind == Defect::RARE && port == Defect::RESULT && random_bits() % defect.mask == 0) {
        return bits ^ layout.sign >> random_bits() % (__builtin_ctzll(layout.sign) + 1);
    }
    return bits;
}

template <class T> constexpr Layout LAYOUT = WORD;
template <> constexpr Layout LAYOUT<unsigned short> = HALF;
template <> constexpr Layout LAYOUT<float> = FLOAT;
template <> constexpr Layout LAYOUT<double> = DOUBLE;

template <class T> static T damaged(Defect::Kind port, T value) {
    u64 bits = 0;
    memcpy(&bits, &value, sizeof value);
    bits = damage(port, bits, LAYOUT<T>);
    return memcpy(&value, &bits, sizeof value), value;
}

template <class Operation, class T>
__attribute__((noinline)) static auto run_defective(Operation operation, T a, T b, T c) {
    const bool truncates = faults.defect.kind == Defect::ROUNDING;
    if (truncates) fesetround(FE_TOWARDZERO);
    // Volatile, so that the operation stays between the changes of rounding.
    volatile T left = damaged(Defect::LEFT, a), right = damaged(Defect::RIGHT, b);
    volatile auto result = operation(left, right, damaged(Defect::ADDEND, c));
    if (truncates) fesetround(FE_TONEAREST);
    return damaged(Defect::RESULT, result);
}

template <class Operation, class T> INLINE auto run_on(Defect::Unit unit, Operation operation, T a, T b = 0, T c = 0) {
    return unit == defective_unit ? run_defective(operation, a, b, c) : operation(a, b, c);
}

template <class Number> INLINE Number multiply_add(Number a, Number b, Number c, Defect::Unit unit = Defect::NONE) {
    if (unit == Defect::NONE) unit = sizeof a == 4 ? Defect::FP32 : Defect::FP64;
    return run_on(unit, [](Number a, Number b, Number c) { return std::fma(a, b, c); }, a, b, c);
}

// A card's NaN is always this one.
static float canonical(float x) { return std::isnan(x) ? __uint_as_float(0x7fffffff) : x; }

// Two units in the last place out, as a card's may be.
static float approximate(double exact) { return canonical(exact * (1 + 0x1p-22)); }

#define INSTRUCTION(Result, name, Operand, unit, body)                                       \
    static Result name(Operand a, Operand b = 0) {                                           \
        return run_on(Defect::unit, [](Operand a, Operand b, Operand) -> Result { return body; }, a, b); \
    }

static unsigned short nearest_half(float x) {
    const int exponent = std::max(std::ilogb(x), -14);
    const u32 sign = __float_as_uint(x) >> 31 << 15;
    if (exponent > 15) return sign | 0x7c00;
    return sign | (((exponent + 14) << 10) + (u32)std::nearbyint(std::ldexp(std::fabs(x), 10 - exponent)));
}

INSTRUCTION(float, fast_exp2, float, EXP, approximate(std::exp2((double)a)))
INSTRUCTION(float, fast_log2, float, LOG, approximate(std::log2((double)a)))
INSTRUCTION(float, fast_rsqrt, float, RSQRT, approximate(1 / std::sqrt((double)a)))
INSTRUCTION(float, divide, float, DIVIDE, canonical(a / b))
INSTRUCTION(unsigned short, to_half, float, TO_HALF, nearest_half(a))
INSTRUCTION(int, to_integer, float, TO_INTEGER, a == a ? std::clamp<double>(std::nearbyint(a), INT32_MIN, INT32_MAX) : 0)
INSTRUCTION(float, to_float, int, TO_FLOAT, a)
INSTRUCTION(u32, multiply_high, u32, MULTIPLY, (u64)a * b >> 32)
INSTRUCTION(u32, add_in_memory, u32, ATOMIC, a + b)

INLINE void atomic_add(u32* at, u32 amount) { *at = add_in_memory(*at, amount); }

// Every thread of a block shuffles together. Each turn has its own words, so one barrier is enough.
static u32 shuffle(u32 word, u32 lane) {
    static thread_local u32 words[2][THREADS], turns[THREADS];
    u32* const offered = words[turns[threadIdx.x] ^= 1];
    offered[threadIdx.x] = word;
    __syncthreads();
    auto read = [=](u32, u32 lane, u32) { return offered[threadIdx.x / 32 * 32 + lane % 32]; };
    return run_on(Defect::SHUFFLE, read, word, lane);
}

INLINE u32* dynamic_shared() {
    static thread_local u32 words[SHARED_BYTES / 4];
    return words;
}

INLINE u32 from_cell(Defect::Unit unit, u64 index, u32 word) {
    return unit == defective_unit && index == faults.defect.index ? damaged(Defect::CELL, word) : word;
}
INLINE u32 load_shared(const u32* at) { return from_cell(Defect::SHARED, at - dynamic_shared(), *at); }
INLINE u32 load_l2(const u32* at) { return from_cell(Defect::L2, (u64)at % L2_BYTES / 4, *at); }
INLINE u32 load_l1(const u32* at) { return from_cell(Defect::L1, (u64)at % L1_BYTES / 4, load_l2(at)); }
INLINE u32 load_register(u32 word, u32 index) { return from_cell(Defect::REGISTERS, index, word); }
