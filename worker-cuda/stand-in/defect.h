// A defect in one unit of some SMs. docs/worker-cuda.md says how a fault's file spells it.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <iterator>
#include <string>

struct Defect {
    enum Unit {
        NONE, BF16, FP16, FP8, TF32, INT8, FP64_TENSOR, FP32, FP64, EXP, LOG, RSQRT, DIVIDE, TO_HALF,
        TO_INTEGER, TO_FLOAT, MULTIPLY, SHUFFLE, ATOMIC, SHARED, REGISTERS, L1, L2,
    };
    static constexpr const char* UNITS[] = {
        "none", "bf16", "fp16", "fp8", "tf32", "int8", "fp64-tensor", "fp32", "fp64", "exp", "log",
        "rsqrt", "divide", "to-half", "to-integer", "to-float", "multiply", "shuffle", "atomic", "shared",
        "registers", "l1", "l2",
    };
    enum Kind { LEFT, RIGHT, ADDEND, RESULT, ROUNDING, FLUSH, RANGE, RARE, CELL };
    static constexpr const char* KINDS[] = {
        "left", "right", "addend", "result", "rounding", "flush", "range", "rare", "cell",
    };

    unsigned sms = 0;
    Unit unit = NONE;
    Kind kind = LEFT;
    unsigned long long mask = 0, value = 0, index = 0;

    static Defect read(const std::string& path) {
        Defect defect;
        FILE* file = fopen(path.c_str(), "r");
        if (!file) return defect;
        char unit[32], kind[32];
        const int fields = fscanf(file, "%u %31s %31s %llx %llx %llu", &defect.sms, unit, kind,
                                  &defect.mask, &defect.value, &defect.index);
        fclose(file);
        // It may be read while it is being written.
        if (fields < 3) return {};
        defect.unit = Unit(place(UNITS, unit)), defect.kind = Kind(place(KINDS, kind));
        return defect;
    }

    template <class Names> static long place(const Names& names, const std::string& name) {
        const auto found = std::find(std::begin(names), std::end(names), name);
        if (found != std::end(names)) return found - std::begin(names);
        fprintf(stderr, "stand-in: a defect has no %s\n", name.c_str());
        abort();
    }
};
