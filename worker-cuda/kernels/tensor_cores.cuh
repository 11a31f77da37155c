// The instructions under arithmetic.cu that the stand-in cannot run.
//
// tensor_multiply adds the product of the operands to `sums`, `repeats` times.

#if __CUDA_ARCH__ == 900

// In 16-byte units: the start, a leading offset that swizzled lines do not use, and the stride from
// one group of 8 lines to the next. Mode 1 is the 128-byte swizzle.
INLINE u64 descriptor(u32 address) {
    return (address & 0x3ffff) / 16 | 1ull << 16 | (u64)(8 * LINE_BYTES / 16) << 32 | 1ull << 62;
}

#define SUMS_4(as, i) as(sums[i]), as(sums[i + 1]), as(sums[i + 2]), as(sums[i + 3])
#define SUMS_16(as, i) SUMS_4(as, i), SUMS_4(as, i + 4), SUMS_4(as, i + 8), SUMS_4(as, i + 12)
#define SUMS_64(as, i) SUMS_16(as, i), SUMS_16(as, i + 16), SUMS_16(as, i + 32), SUMS_16(as, i + 48)
#define SUMS(as) SUMS_64(as, 0), SUMS_64(as, 64)
#define SUM_REGISTERS \
    "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, " \
    "%14, %15, %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, " \
    "%28, %29, %30, %31, %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, " \
    "%42, %43, %44, %45, %46, %47, %48, %49, %50, %51, %52, %53, %54, %55, " \
    "%56, %57, %58, %59, %60, %61, %62, %63, %64, %65, %66, %67, %68, %69, " \
    "%70, %71, %72, %73, %74, %75, %76, %77, %78, %79, %80, %81, %82, %83, " \
    "%84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95, %96, %97, " \
    "%98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111, " \
    "%112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, " \
    "%126, %127}"
// The 1 after the descriptors adds to the sums. `options` leave signs and layouts as they are.
#define WGMMA(shape, as, options)                                                                 \
    asm volatile("wgmma.mma_async.sync.aligned.m64n256" shape " " SUM_REGISTERS ", %128, %129, 1" \
                 options ";" : SUMS(as) : "l"(left), "l"(right) : "memory")
// Naming the sums keeps the compiler from moving their uses across the instruction.
#define ORDERED(instruction)                                                      \
    if constexpr (FORMAT == INT8) asm volatile(instruction : SUMS("+r")::"memory"); \
    else asm volatile(instruction : SUMS("+f")::"memory")

template <Format FORMAT, class Sum>
INLINE void tensor_multiply(Sum (&sums)[128], const u8* lines, u32 repeats) {
#pragma unroll 1
    for (u32 repeat = 0; repeat < repeats; repeat++) {
        ORDERED("wgmma.fence.sync.aligned;");
#pragma unroll
        for (u32 byte = 0; byte < LINE_BYTES; byte += STEP_BYTES) {
            const u64 left = descriptor(shared_address(lines) + byte);
            const u64 right = descriptor(shared_address(lines) + ROWS * LINE_BYTES + byte);
            if constexpr (FORMAT == BF16) WGMMA("k16.f32.bf16.bf16", "+f", ", 1, 1, 0, 0");
            if constexpr (FORMAT == FP16) WGMMA("k16.f32.f16.f16", "+f", ", 1, 1, 0, 0");
            if constexpr (FORMAT == FP8) WGMMA("k32.f32.e4m3.e4m3", "+f", ", 1, 1");
            if constexpr (FORMAT == TF32) WGMMA("k8.f32.tf32.tf32", "+f", ", 1, 1");
            if constexpr (FORMAT == INT8) WGMMA("k32.s32.s8.s8", "+r", "");
        }
        asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
    }
    ORDERED("wgmma.wait_group.sync.aligned 0;");
}

#else

#define MMA(shape, as)                                                                   \
    asm volatile("mma.sync.aligned.m16n8" shape                                          \
                 " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"      \
                 : as(tile[0]), as(tile[1]), as(tile[2]), as(tile[3])                    \
                 : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right[i][0]), \
                   "r"(right[i][1]))

#if __CUDA_ARCH__ < 800
// Turing takes half a step at a time.
#define MMA_FP16                                                                            \
    for (u32 half = 0; half < 2; half++)                                                    \
    asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32"                         \
                 " {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"                     \
                 : "+f"(tile[0]), "+f"(tile[1]), "+f"(tile[2]), "+f"(tile[3])               \
                 : "r"(left[2 * half]), "r"(left[2 * half + 1]), "r"(right[i][half]))
#else
#define MMA_FP16 MMA("k16.row.col.f32.f16.f16.f32", "+f")
#endif

// A warp takes 16 rows, in tiles of 8 columns.
template <Format FORMAT, class Sum>
INLINE void tensor_multiply(Sum (&sums)[128], const u8* lines, u32 repeats) {
    constexpr u32 TILES_AT_ONCE = 8; // independent, so that none waits for the one before
    auto word = [&](u32 line, u32 byte) { return *(const u32*)(lines + swizzled(line, byte)); };
#pragma unroll 1
    for (u32 step = 0; step < LINE_BYTES; step += STEP_BYTES) {
        const u32 byte = step + threadIdx.x % 4 * 4;
        const u32 left[4] = {word(row_of(0), byte), word(row_of(2), byte),
                             word(row_of(0), byte + 16), word(row_of(2), byte + 16)};
#pragma unroll
        for (u32 first = 0; first < 128 / 4; first += TILES_AT_ONCE) {
            u32 right[TILES_AT_ONCE][2];
#pragma unroll
            for (u32 i = 0; i < TILES_AT_ONCE; i++) {
                const u32 line = ROWS + 8 * (first + i) + threadIdx.x % 32 / 4;
                right[i][0] = word(line, byte), right[i][1] = word(line, byte + 16);
            }
#pragma unroll 4
            for (u32 repeat = 0; repeat < repeats; repeat++) {
#pragma unroll
                for (u32 i = 0; i < TILES_AT_ONCE; i++) {
                    Sum* const tile = sums + 4 * (first + i);
                    if constexpr (FORMAT == BF16) MMA("k16.row.col.f32.bf16.bf16.f32", "+f");
                    if constexpr (FORMAT == FP16) MMA_FP16;
                    if constexpr (FORMAT == FP8) MMA("k32.row.col.f32.e4m3.e4m3.f32", "+f");
                    if constexpr (FORMAT == TF32) MMA("k8.row.col.f32.tf32.tf32.f32", "+f");
                    if constexpr (FORMAT == INT8) MMA("k32.row.col.s32.s8.s8.s32", "+r");
                }
            }
        }
    }
}

// fp64's instruction takes 8 rows, so each pair of sums is a tile.
template <Format> INLINE void tensor_multiply(double (&sums)[32], const u8* lines, u32 repeats) {
    auto number = [&](u32 line, u32 byte) { return *(const double*)(lines + swizzled(line, byte)); };
#pragma unroll 1
    for (u32 step = 0; step < LINE_BYTES; step += STEP_BYTES) {
        const u32 byte = step + threadIdx.x % 4 * 8;
        const double left[2] = {number(row_of(0), byte), number(row_of(2), byte)};
        double right[8];
#pragma unroll
        for (u32 i = 0; i < 8; i++) right[i] = number(ROWS + 8 * i + threadIdx.x % 32 / 4, byte);
#pragma unroll 1
        for (u32 repeat = 0; repeat < repeats; repeat++) {
#pragma unroll
            for (u32 tile = 0; tile < 16; tile++) {
                asm volatile("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0, %1}, {%2}, {%3}, {%0, %1};"
                             : "+d"(sums[2 * tile]), "+d"(sums[2 * tile + 1])
                             : "d"(left[tile % 2]), "d"(right[tile / 2]));
            }
        }
    }
}

#endif
