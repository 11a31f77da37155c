// A stand-in for NVIDIA's driver, for testing worker-cuda with no GPU. docs/worker-cuda.md lists
// its settings and faults.
#pragma once

#include <cstdio>
#include <cstdlib>
#include <string>
#include <unistd.h>

#include "defect.h"

constexpr unsigned SM_COUNT = 4, SHARED_BYTES = 64 << 10, L1_BYTES = 128 << 10, L2_BYTES = 4 << 20;

struct Dim3 {
    unsigned x, y, z;
};

struct Kernel {
    const char* name;
    size_t argument_bytes;
    void (*run)(const void* arguments);
};

const Kernel* find_kernel(const std::string& name);
bool takes_block(Dim3 block);

struct KernelFaults {
    // The tensor cores of each SM that has a bit here get one sum wrong.
    unsigned long long wrong_sms;
    bool has_unused_sm;
    Defect defect;
};

void run_grid(const Kernel& kernel, Dim3 grid, const void* arguments, const KernelFaults& faults);

inline long setting(const char* name, long otherwise) {
    const char* value = getenv(name);
    return value ? atol(value) : otherwise;
}

inline long capability() { return setting("STAND_IN_CAPABILITY", 90); }

// A fault is a file, so that a test can plant one in mid-run.
inline std::string fault_file(int gpu, const char* fault) {
    const char* folder = getenv("STAND_IN_FAULTS");
    return folder ? folder + ("/gpu" + std::to_string(gpu) + "." + fault) : "";
}

inline bool has_fault(int gpu, const char* fault) {
    return access(fault_file(gpu, fault).c_str(), F_OK) == 0;
}

// For a fault that strikes once.
inline bool take_fault(int gpu, const char* fault) {
    return unlink(fault_file(gpu, fault).c_str()) == 0;
}

// The number in a fault's file, if there is one.
inline bool fault_number(int gpu, const char* fault, unsigned long long* number) {
    FILE* file = fopen(fault_file(gpu, fault).c_str(), "r");
    const bool known = file && fscanf(file, "%llu", number) == 1;
    if (file) fclose(file);
    return known;
}
