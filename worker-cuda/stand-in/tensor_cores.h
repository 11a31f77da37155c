// What kernels/tensor_cores.cuh does on a card, in plain C++. It decodes each format by itself, so
// that it checks the worker's encoding.
//
// Tensor cores do not round as IEEE says. They align an instruction's terms to the largest exponent,
// and cut off each term and the sum. This keeps as few bits as any card is known to.

struct Element {
    Defect::Unit unit;
    u32 bytes;
    Layout layout;
    double least_normal;
    int kept_bits;
};
// In the order of Format.
constexpr Element ELEMENTS[] = {
    {Defect::BF16, 2, {1, 0x7f80, 0x8000}, 0x1p-126, 23},
    {Defect::FP16, 2, HALF, 0x1p-14, 23},
    {Defect::FP8, 1, {1, 0x78, 0x80}, 0x1p-6, 13},
    {Defect::TF32, 4, {1 << 13, FLOAT.exponent, FLOAT.sign}, 0x1p-126, 23},
    {Defect::INT8, 1, {1, 0, 0x80}},
};

template <Format FORMAT> INLINE double element(Defect::Kind side, const u8* at) {
    constexpr Element ELEMENT = ELEMENTS[FORMAT];
    u32 bits = 0;
    memcpy(&bits, at, ELEMENT.bytes);
    if (defective_unit == ELEMENT.unit) bits = damage(side, bits, ELEMENT.layout);
    if (FORMAT == INT8) return (signed char)bits;
    if (FORMAT == BF16) return __uint_as_float(bits << 16);
    if (FORMAT == TF32) return __uint_as_float(bits & 0xffffe000);
    // A float's exponent has a bias of 127, fp16's 15 and E4M3's 7.
    if (FORMAT == FP16) return __uint_as_float((bits & 0x8000) << 16 | (bits & 0x7fff) << 13) * 0x1p112;
    return __uint_as_float((bits & 0x80) << 24 | (bits & 0x7f) << 20) * 0x1p120;
}

INLINE double keeping(u64 mask, double x, u64 added = 0) {
    return __builtin_bit_cast(double, (__builtin_bit_cast(u64, x) + added) & mask);
}

// One instruction's products for one thread's sums, and the largest exponent of each sum's.
template <Format FORMAT> struct Terms {
    static constexpr Element ELEMENT = ELEMENTS[FORMAT];
    static constexpr u32 DEPTH = STEP_BYTES / ELEMENT.bytes;
    double products[DEPTH][128], largest[128];

    void read(const u8* lines, u32 step) {
        auto scale = [](double x) { return keeping(DOUBLE.exponent, max(std::fabs(x), ELEMENT.least_normal)); };
        std::fill_n(largest, 128, 0);
        for (u32 k = 0; k < DEPTH; k++) {
            const u32 byte = step + k * ELEMENT.bytes;
            double left[2];
            for (u32 i : {0, 1}) left[i] = element<FORMAT>(Defect::LEFT, lines + swizzled(row_of(2 * i), byte));
            for (u32 column = 0; column < 64; column++) {
                const u32 sum = column / 2 * 4 + column % 2;
                const double right = element<FORMAT>(Defect::RIGHT, lines + swizzled(ROWS + column_of(sum), byte));
                for (u32 i : {0, 1}) {
                    products[k][sum + 2 * i] = left[i] * right;
                    largest[sum + 2 * i] = max(largest[sum + 2 * i], scale(left[i]) * scale(right));
                }
            }
        }
    }

    void add_to(int (&sums)[128], bool) const {
        for (u32 k = 0; k < DEPTH; k++) {
            for (u32 i = 0; i < 128; i++) sums[i] += (u32)(int)products[k][i];
        }
    }

    void add_to(float (&sums)[128], bool rounds) const {
        constexpr u64 CUT = 1ull << (52 - ELEMENT.kept_bits);
        double scales[128], totals[128];
        for (u32 i = 0; i < 128; i++) {
            scales[i] = (1 << ELEMENT.kept_bits) / max(largest[i], keeping(DOUBLE.exponent, sums[i]));
            totals[i] = std::trunc(sums[i] * scales[i]);
        }
        for (u32 k = 0; k < DEPTH; k++) {
            for (u32 i = 0; i < 128; i++) totals[i] += std::trunc(products[k][i] * scales[i]);
        }
        for (u32 i = 0; i < 128; i++) {
            const float sum = keeping(0 - CUT, totals[i] / scales[i], rounds ? CUT / 2 : 0);
            sums[i] = std::fabs(sums[i]) == INFINITY ? sums[i] : sum;
        }
    }
};

template <Format FORMAT, class Sum> static void tensor_multiply(Sum (&sums)[128], const u8* lines, u32 repeats) {
    static thread_local Terms<FORMAT> terms;
    const bool is_defective = defective_unit == ELEMENTS[FORMAT].unit;
    auto pass = [&](Defect::Kind port) {
        for (u32 i = 0; is_defective && i < 128; i++) sums[i] = damaged(port, sums[i]);
    };
    for (u32 step = 0; step < LINE_BYTES; step += STEP_BYTES) {
        terms.read(lines, step);
        for (u32 repeat = 0; repeat < repeats; repeat++) {
            pass(Defect::ADDEND);
            terms.add_to(sums, is_defective && faults.defect.kind == Defect::ROUNDING);
            pass(Defect::RESULT);
        }
    }
    if (threadIdx.x == 77 && (faults.wrong_sms >> sm_id() & 1)) sums[5] += 1;
}

// From the last term to the first, since no order is promised.
template <Format> static void tensor_multiply(double (&sums)[32], const u8* lines, u32 repeats) {
    for (u32 byte = LINE_BYTES; byte > 0;) {
        byte -= sizeof(double);
        for (u32 i = 0; i < 32; i++) {
            const double left = *(const double*)(lines + swizzled(row_of(i), byte));
            const double right = *(const double*)(lines + swizzled(ROWS + column_of(i), byte));
            for (u32 repeat = 0; repeat < repeats; repeat++) {
                sums[i] = multiply_add(left, right, sums[i], Defect::FP64_TENSOR);
            }
        }
    }
}
