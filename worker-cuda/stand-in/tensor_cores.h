// What kernels/tensor_cores.cuh does on a card, in plain C++. It decodes each format by itself, so
// that it checks the worker's encoding.

INLINE u32 sm_id() { return blockIdx.x % SM_COUNT; }
INLINE u32 shared_address(const void* at) { return (uintptr_t)at; }
INLINE void publish_to_tensor_cores() {}

template <Format FORMAT> INLINE float element(const u8* at) {
    if (FORMAT == INT8) return (signed char)*at;
    if (FORMAT == BF16) return __uint_as_float(*(const uint16_t*)at << 16);
    if (FORMAT == TF32) return __uint_as_float(*(const u32*)at & 0xffffe000);
    // E4M3's exponent has a bias of 7, and a float's 127.
    return __uint_as_float((*at & 0x80) << 24 | (*at & 0x7f) << 20) * 0x1p120f;
}

template <Format FORMAT, class Sum> INLINE void tensor_multiply(Sum (&sums)[128], const u8* lines) {
    constexpr u32 ELEMENT_BYTES = FORMAT == TF32 ? 4 : FORMAT == BF16 ? 2 : 1;
    for (u32 i = 0; i < 128; i++) {
        float product = 0;
        for (u32 byte = 0; byte < LINE_BYTES; byte += ELEMENT_BYTES) {
            product += element<FORMAT>(lines + swizzled(row_of(i), byte)) *
                       element<FORMAT>(lines + swizzled(ROWS + column_of(i), byte));
        }
        sums[i] += REPEATS * product;
    }
    if (threadIdx.x == 77 && (wrong_sms >> sm_id() & 1)) sums[5] += 1;
}
