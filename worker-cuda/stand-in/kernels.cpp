// Compiles the worker's own kernels for the CPU. A block's threads are fibers, and each runs as
// far as it can, so a missing barrier gives wrong answers.

#include <algorithm>
#include <cfenv>
#include <cmath>
#include <csetjmp>
#include <cstdint>
#include <cstring>
#include <memory>
#include <ucontext.h>

#include "stand_in.h"

struct alignas(16) float4 {
    float x, y, z, w;
};
struct alignas(16) uint4 {
    unsigned x, y, z, w;
};
struct alignas(16) ulonglong2 {
    unsigned long long x, y;
};
static ulonglong2 make_ulonglong2(unsigned long long x, unsigned long long y) { return {x, y}; }
static float4 make_float4(float x, float y, float z, float w) { return {x, y, z, w}; }
template <class T> static T __ldg(const T* at) { return *at; }
static unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
static float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
static long long __double_as_longlong(double value) { return __builtin_bit_cast(long long, value); }
// A grid runs on one thread.
static unsigned atomicAdd(unsigned* at, unsigned amount) { return (*at += amount) - amount; }
static unsigned __popc(unsigned word) { return __builtin_popcount(word); }
static unsigned __clz(unsigned word) { return word ? __builtin_clz(word) : 32; }
using std::fma;
using std::max;
using std::min;

static thread_local Dim3 threadIdx, blockIdx, gridDim;
static thread_local KernelFaults faults;
static thread_local unsigned running_sm;
// Of the SM that is running.
static thread_local Defect::Unit defective_unit;
static void __syncthreads();

#define __global__ __attribute__((visibility("hidden")))
#define __device__
#define __forceinline__ inline __attribute__((always_inline))
#define __launch_bounds__(threads)
#define __shared__ static thread_local
#include "../kernels/kernels.cu"
namespace patterns {
#include "../kernels/patterns.cu"
}
namespace burn {
#include "../kernels/arithmetic.cu"
#include "../kernels/functions.cu"
#include "../kernels/on_chip.cu"
}

namespace {

struct Fiber {
    jmp_buf resume;
    bool at_barrier;
    alignas(16) char stack[32 << 10];
};

struct Block {
    jmp_buf scheduler;
    Fiber fibers[THREADS];
    const Kernel* kernel;
    const void* arguments;
};

thread_local Block* block;

// swapcontext would make a system call each time.
__attribute__((noinline)) void jump(jmp_buf from, jmp_buf to) {
    if (!_setjmp(from)) _longjmp(to, 1);
}

void pause_fiber(bool at_barrier) {
    Fiber& fiber = block->fibers[threadIdx.x];
    fiber.at_barrier = at_barrier;
    jump(fiber.resume, block->scheduler);
}

void run_fiber() {
    for (;;) {
        pause_fiber(false);
        block->kernel->run(block->arguments);
    }
}

__attribute__((noinline)) void start_fiber(Fiber& fiber) {
    ucontext_t context;
    getcontext(&context);
    context.uc_stack.ss_sp = fiber.stack;
    context.uc_stack.ss_size = sizeof fiber.stack;
    makecontext(&context, run_fiber, 0);
    if (!_setjmp(block->scheduler)) setcontext(&context);
}

void run_block() {
    for (u32 waiting = THREADS; waiting > 0;) {
        waiting = 0;
        for (threadIdx.x = 0; threadIdx.x < THREADS; threadIdx.x++) {
            Fiber& fiber = block->fibers[threadIdx.x];
            jump(block->scheduler, fiber.resume);
            waiting += fiber.at_barrier;
        }
        if (waiting != 0 && waiting != THREADS) {
            fprintf(stderr, "stand-in: threads of %s skip a barrier\n", block->kernel->name);
            abort();
        }
    }
}

template <class Args, void (*function)(Args)> constexpr Kernel kernel(const char* name) {
    return {name, sizeof(Args), [](const void* arguments) { function(*(const Args*)arguments); }};
}

constexpr Kernel KERNELS[] = {
    kernel<CopyArgs, copy>("copy"),
    kernel<BeginArgs, begin_infer>("begin_infer"),
    kernel<ConvArgs, conv_64_rows>("conv_64_rows"),
    kernel<ConvArgs, conv_128_rows>("conv_128_rows"),
    kernel<ConvArgs, conv_join>("conv_join"),
    kernel<PoolArgs, max_pool>("max_pool"),
    kernel<PoolArgs, average_pool>("average_pool"),
    kernel<ChecksumArgs, checksum>("checksum"),
    kernel<patterns::SweepArgs, patterns::sweep>("sweep"),
    kernel<patterns::FlipArgs, patterns::flip>("flip"),
    kernel<burn::RoundsArgs, burn::burn_bf16>("burn_bf16"),
    kernel<burn::RoundsArgs, burn::burn_fp16>("burn_fp16"),
    kernel<burn::RoundsArgs, burn::burn_fp8>("burn_fp8"),
    kernel<burn::RoundsArgs, burn::burn_tf32>("burn_tf32"),
    kernel<burn::RoundsArgs, burn::burn_fp32>("burn_fp32"),
    kernel<burn::RoundsArgs, burn::burn_fp64>("burn_fp64"),
    kernel<burn::RoundsArgs, burn::burn_fp64_tensor>("burn_fp64_tensor"),
    kernel<burn::RoundsArgs, burn::burn_int8>("burn_int8"),
    kernel<burn::RoundsArgs, burn::burn_functions>("burn_functions"),
    kernel<burn::OnChipArgs, burn::on_chip_l2>("on_chip_l2"),
    kernel<burn::OnChipArgs, burn::on_chip_l1>("on_chip_l1"),
    kernel<burn::OnChipArgs, burn::on_chip_shared>("on_chip_shared"),
    kernel<burn::OnChipArgs, burn::on_chip_registers>("on_chip_registers"),
};

} // namespace

static void __syncthreads() { pause_fiber(true); }

const Kernel* find_kernel(const std::string& name) {
    for (const Kernel& kernel : KERNELS) {
        if (name == kernel.name) return &kernel;
    }
    return nullptr;
}

bool takes_block(Dim3 size) { return size.x == THREADS && size.y == 1 && size.z == 1; }

void run_grid(const Kernel& kernel, Dim3 grid, const void* arguments, const KernelFaults& planted) {
    faults = planted;
    if (!block) {
        block = new Block;
        for (threadIdx.x = 0; threadIdx.x < THREADS; threadIdx.x++) {
            start_fiber(block->fibers[threadIdx.x]);
        }
    }
    block->kernel = &kernel;
    block->arguments = arguments;
    gridDim = grid;
    // Backwards, since no kernel may count on the order of its blocks.
    for (u32 index = grid.x * grid.y * grid.z; index-- > 0;) {
        blockIdx = {index % grid.x, index / grid.x % grid.y, index / (grid.x * grid.y)};
        running_sm = index % (SM_COUNT - faults.has_unused_sm);
        defective_unit = faults.defect.sms >> running_sm & 1 ? faults.defect.unit : Defect::NONE;
        run_block();
    }
}
