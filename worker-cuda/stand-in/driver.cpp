// The driver calls that worker-cuda makes. A stream's work runs only when something waits for it,
// which is as late as CUDA allows, so a missing wait gives wrong answers.

#include <algorithm>
#include <atomic>
#include <chrono>
#include <csignal>
#include <cstdint>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <sys/mman.h>
#include <vector>

#include "sharing.h"
#include "stand_in.h"

namespace {

enum Result {
    SUCCESS = 0,
    INVALID_VALUE = 1,
    OUT_OF_MEMORY = 2,
    UNAVAILABLE = 46,
    NO_DEVICE = 100,
    INVALID_CONTEXT = 201,
    INVALID_PTX = 218,
    INVALID_HANDLE = 400,
    NOT_FOUND = 500,
    NOT_READY = 600,
    ILLEGAL_ADDRESS = 700,
};

using Clock = std::chrono::steady_clock;
using Lock = std::lock_guard<std::mutex>;
using Work = std::function<void()>;
using Graph = std::vector<Work>;

constexpr int MAX_GPUS = 16, HOST = -1, PEER = -2;
constexpr size_t MIB = 1 << 20;

struct Gpu {
    std::atomic<bool> failed;
    std::atomic<size_t> used_bytes;
    std::atomic<char*> last_upload;
    std::atomic<unsigned> allowed_shared_bytes = 48 << 10;
} gpus[MAX_GPUS];

thread_local Gpu* current;
int id(const Gpu* gpu) { return gpu - gpus; }
size_t total_bytes() { return setting("STAND_IN_MEMORY_MIB", 4096) * MIB; }

struct Stream {
    Gpu* gpu = current;
    Graph* capture = nullptr;
    std::mutex queue_lock, run_lock;
    std::deque<Work> queue;
    uint64_t queued = 0;
    std::atomic<uint64_t> ran = 0;

    uint64_t push(Work work) {
        Lock lock(queue_lock);
        if (capture) return capture->push_back(std::move(work)), 0;
        queue.push_back(std::move(work));
        return ++queued;
    }

    void run_through(uint64_t position) {
        Lock running(run_lock);
        for (; ran < position; ran++) {
            std::unique_lock lock(queue_lock);
            Work work = std::move(queue.front());
            queue.pop_front();
            lock.unlock();
            work();
        }
    }
};

struct Event {
    Gpu* gpu = current;
    Stream* stream = nullptr;
    uint64_t position = 0;
    Clock::time_point time;
};

struct Region {
    size_t bytes;
    int owner;
    // Where it begins among the card's allocations of whole pages.
    size_t offset;
};
std::mutex regions_lock;
// Never destroyed, since the worker's threads outlive main.
auto& regions = *new std::map<const char*, Region>;

// The memory ends at a page that cannot be touched, and starts as NaNs unless it is huge.
Result allocate(char** start, size_t bytes, int owner) {
    if (has_fault(id(current), "no-memory")) return OUT_OF_MEMORY;
    const size_t page = getpagesize(), padded = (bytes + 15) / 16 * 16;
    const size_t mapped = (padded + page - 1) / page * page;
    const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    char* base = (char*)mmap(nullptr, mapped + page, PROT_READ | PROT_WRITE, flags, -1, 0);
    if (base == MAP_FAILED) return OUT_OF_MEMORY;
    mprotect(base + mapped, page, PROT_NONE);
    *start = base + mapped - padded;
    if (owner != HOST && bytes < 64 * MIB) memset(*start, 0xff, bytes);
    Lock lock(regions_lock);
    static size_t paged_bytes;
    regions[*start] = {bytes, owner, paged_bytes};
    if (owner != HOST && bytes % (16 * MIB) == 0) paged_bytes += bytes;
    return SUCCESS;
}

bool owns(int owner, const char* start, size_t bytes) {
    Lock lock(regions_lock);
    auto region = regions.upper_bound(start);
    if (region-- == regions.begin()) return false;
    return region->second.owner == owner && start + bytes <= region->first + region->second.bytes;
}

void stick_bit(int gpu) {
    unsigned long long offset;
    if (!fault_number(gpu, "stuck-bit", &offset)) return;
    Lock lock(regions_lock);
    for (const auto& [start, region] : regions) {
        const bool is_paged = region.owner == gpu && region.bytes % (16 * MIB) == 0;
        if (is_paged && offset - region.offset < region.bytes) {
            const_cast<char*>(start)[offset - region.offset] |= 4;
        }
    }
}

// `name` is that of the faults that can strike it.
void queue_copy(Stream* stream, char* to, const char* from, size_t bytes, std::string name) {
    stream->push([=, gpu = current] {
        if (take_fault(id(gpu), ("lose-" + name).c_str())) return;
        memcpy(to, from, bytes);
        if (take_fault(id(gpu), ("flip-in-" + name).c_str())) to[bytes / 2] ^= 1;
        if (name == "copy") gpu->last_upload = to;
    });
}

// A handle works only in its own context, and an error in a context stays.
Result check(const Gpu* owner) {
    if (!current) return INVALID_CONTEXT;
    if (owner != current) return INVALID_HANDLE;
    return current->failed ? ILLEGAL_ADDRESS : SUCCESS;
}

#define CHECK(owner) \
    if (Result refused = check(owner)) return refused

} // namespace

extern "C" {

Result cuGetErrorName(int error, const char** name) {
    *name = error == OUT_OF_MEMORY     ? "CUDA_ERROR_OUT_OF_MEMORY"
            : error == ILLEGAL_ADDRESS ? "CUDA_ERROR_ILLEGAL_ADDRESS"
                                       : nullptr;
    return *name ? SUCCESS : INVALID_VALUE;
}
Result cuGetErrorString(int, const char** text) { return *text = "says the stand-in", SUCCESS; }
Result cuDriverGetVersion(int* version) {
    return *version = setting("STAND_IN_CUDA", 12010), SUCCESS;
}
Result cuDeviceGetCount(int* count) {
    const long all = std::min<long>(setting("STAND_IN_GPUS", 1), MAX_GPUS);
    for (*count = 0; *count < all && !has_fault(*count, "hidden");) ++*count;
    return SUCCESS;
}
Result cuInit(unsigned) { return setting("STAND_IN_GPUS", 1) > 0 ? SUCCESS : NO_DEVICE; }
Result cuDeviceGet(int* device, int ordinal) { return *device = ordinal, SUCCESS; }
Result cuDeviceGetName(char* name, int size, int) {
    return snprintf(name, size, "CPU stand-in"), SUCCESS;
}
Result cuDeviceGetUuid(char* uuid, int device) {
    unsigned long long machine = 0xab;
    fault_number(device, "machine", &machine);
    return memset(uuid, 0xab, 14), uuid[14] = machine, uuid[15] = device, SUCCESS;
}
Result cuDeviceGetPCIBusId(char* text, int size, int device) {
    return snprintf(text, size, "0000:%02X:00.0", device + 1), SUCCESS;
}
Result cuDeviceGetAttribute(int* value, int attribute, int) {
    switch (attribute) {
    case 13: return *value = 1000 * setting("STAND_IN_CLOCK_MHZ", 1000), SUCCESS;
    case 16: return *value = SM_COUNT, SUCCESS;
    case 18: return *value = setting("STAND_IN_INTEGRATED", 0), SUCCESS;
    case 36: return *value = 1'000'000, SUCCESS; // memory clock, kHz
    case 37: return *value = 64, SUCCESS;        // memory bus, bits
    case 38: return *value = L2_BYTES, SUCCESS;
    case 75: return *value = capability() / 10, SUCCESS;
    case 76: return *value = capability() % 10, SUCCESS;
    case 87: return *value = capability() % 10 || capability() > 100 ? 64 : 2, SUCCESS; // fp32's rate over fp64's
    case 97: return *value = SHARED_BYTES, SUCCESS; // that one block may ask for
    default: return INVALID_VALUE;
    }
}
Result cuDeviceCanAccessPeer(int* can, int device, int peer) {
    return *can = !has_fault(device, "no-peers") && !has_fault(peer, "no-peers"), SUCCESS;
}
Result cuDevicePrimaryCtxRetain(Gpu** context, int device) {
    if (has_fault(device, "exclusive")) return UNAVAILABLE;
    return *context = gpus + device, has_fault(device, "no-context") ? ILLEGAL_ADDRESS : SUCCESS;
}
Result cuCtxSetCurrent(Gpu* context) { return current = context, SUCCESS; }
Result cuCtxGetDevice(int* device) {
    CHECK(current);
    return *device = id(current), SUCCESS;
}

Result cuMemGetInfo_v2(size_t* free, size_t* total) {
    CHECK(current);
    return *total = total_bytes(), *free = *total - current->used_bytes, SUCCESS;
}
Result cuMemAlloc_v2(char** start, size_t bytes) {
    CHECK(current);
    if (current->used_bytes + bytes > total_bytes()) return OUT_OF_MEMORY;
    current->used_bytes += bytes;
    return allocate(start, bytes, id(current));
}
Result cuMemFree_v2(char* start) {
    CHECK(current);
    Lock lock(regions_lock);
    const size_t bytes = regions.at(start).bytes;
    current->used_bytes -= bytes;
    return regions.erase(start), munmap(start, bytes), SUCCESS;
}
Result cuMemHostAlloc(char** start, size_t bytes, unsigned) {
    CHECK(current);
    return allocate(start, bytes, HOST);
}
Result cuIpcGetMemHandle(IpcHandle* handle, char* start) {
    CHECK(current);
    Lock lock(regions_lock);
    return share(start, regions.at(start).bytes, id(current), handle) ? SUCCESS : INVALID_VALUE;
}
Result cuIpcOpenMemHandle_v2(char** start, IpcHandle handle, unsigned) {
    CHECK(current);
    if (handle.owner == id(current) || !(*start = map_shared(handle))) return INVALID_VALUE;
    Lock lock(regions_lock);
    return regions[*start] = {handle.bytes, PEER}, SUCCESS;
}

// Refuses PTX that is too new for the driver or the card.
Result cuModuleLoadData(std::string** module, const char* ptx) {
    CHECK(current);
    char* suffix;
    const long target = strtol(strstr(ptx, ".target sm_") + strlen(".target sm_"), &suffix, 10);
    if (*suffix == 'a' ? capability() != target : capability() < target) return INVALID_PTX;
    if (strstr(ptx, ".version 8.4") && setting("STAND_IN_CUDA", 12010) < 12040) return INVALID_PTX;
    return *module = new std::string(ptx), SUCCESS;
}
// The PTX is not run, but it must declare the kernel as the source does.
Result cuModuleGetFunction(const Kernel** kernel, const std::string* ptx, const char* name) {
    if (!(*kernel = find_kernel(name))) return NOT_FOUND;
    const std::string size = std::to_string((*kernel)->argument_bytes);
    return ptx->find(name + ("_param_0[" + size + "]")) == ptx->npos ? NOT_FOUND : SUCCESS;
}
Result cuFuncSetAttribute(const Kernel*, int attribute, unsigned bytes) {
    if (attribute != 8 || bytes > SHARED_BYTES) return INVALID_VALUE;
    return current->allowed_shared_bytes = bytes, SUCCESS;
}
Result cuOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, const Kernel*, int, size_t) {
    return *blocks = 1, SUCCESS;
}

Result cuStreamCreate(Stream** stream, unsigned) {
    CHECK(current);
    return *stream = new Stream, SUCCESS;
}
Result cuEventCreate(Event** event, unsigned) {
    CHECK(current);
    return *event = new Event, SUCCESS;
}
Result cuEventRecord(Event* event, Stream* stream) {
    CHECK(stream->gpu);
    CHECK(event->gpu);
    event->stream = stream;
    event->position = stream->push([event] { event->time = Clock::now(); });
    return SUCCESS;
}
Result cuStreamWaitEvent(Stream* stream, Event* event, unsigned) {
    CHECK(stream->gpu);
    if (event->stream && event->stream != stream) {
        stream->push([recorded = *event] { recorded.stream->run_through(recorded.position); });
    }
    return SUCCESS;
}
Result cuEventSynchronize(Event* event) {
    if (event->stream) event->stream->run_through(event->position);
    return check(event->gpu);
}
Result cuEventElapsedTime(float* ms, Event* begin, Event* end) {
    for (Event* event : {begin, end}) {
        CHECK(event->gpu);
        if (!event->stream) return INVALID_HANDLE;
        if (event->stream->ran < event->position) return NOT_READY;
    }
    return *ms = std::chrono::duration<float, std::milli>(end->time - begin->time).count(), SUCCESS;
}

// Refuses pageable memory, with which a real copy would not overlap anything.
Result cuMemcpyHtoDAsync_v2(char* to, const char* from, size_t bytes, Stream* stream) {
    CHECK(stream->gpu);
    if (!owns(id(current), to, bytes) || !owns(HOST, from, bytes)) return INVALID_VALUE;
    return queue_copy(stream, to, from, bytes, "copy"), SUCCESS;
}
Result cuMemcpyDtoHAsync_v2(char* to, const char* from, size_t bytes, Stream* stream) {
    CHECK(stream->gpu);
    const bool is_readable = owns(id(current), from, bytes) || owns(PEER, from, bytes);
    if (!is_readable || !owns(HOST, to, bytes)) return INVALID_VALUE;
    return queue_copy(stream, to, from, bytes, bytes < MIB ? "readback" : "download"), SUCCESS;
}
Result cuMemcpyDtoDAsync_v2(char* to, const char* from, size_t bytes, Stream* stream) {
    CHECK(stream->gpu);
    if (!owns(id(current), to, bytes) || !owns(PEER, from, bytes)) return INVALID_VALUE;
    return queue_copy(stream, to, from, bytes, "peer-copy"), SUCCESS;
}
Result cuMemsetD32Async(uint32_t* start, uint32_t word, size_t count, Stream* stream) {
    CHECK(stream->gpu);
    if (!owns(id(current), (char*)start, 4 * count)) return INVALID_VALUE;
    stream->push([=] { std::fill_n(start, count, word); });
    return SUCCESS;
}

Result cuLaunchKernel(const Kernel* kernel, unsigned x, unsigned y, unsigned z, unsigned threads_x,
                      unsigned threads_y, unsigned threads_z, unsigned shared_bytes,
                      Stream* stream, char** parameters, void**) {
    CHECK(stream->gpu);
    if (!x || !y || !z || y > 65535 || z > 65535) return INVALID_VALUE;
    if (shared_bytes > current->allowed_shared_bytes) return INVALID_VALUE;
    if (!takes_block({threads_x, threads_y, threads_z})) return INVALID_VALUE;
    std::vector<char> arguments(parameters[0], parameters[0] + kernel->argument_bytes);
    stream->push([=, gpu = current] {
        if (gpu->last_upload && take_fault(id(gpu), "flip-at-rest")) *gpu->last_upload ^= 1;
        KernelFaults faults = {0, has_fault(id(gpu), "unused-sm"), Defect::read(fault_file(id(gpu), "defect"))};
        fault_number(id(gpu), "wrong-sms", &faults.wrong_sms);
        run_grid(*kernel, {x, y, z}, arguments.data(), faults);
        stick_bit(id(gpu));
    });
    return SUCCESS;
}

Result cuLaunchHostFunc(Stream* stream, void (*function)(void*), void* argument) {
    CHECK(stream->gpu);
    return stream->push([=] { function(argument); }), SUCCESS;
}

Result cuStreamBeginCapture_v2(Stream* stream, int) {
    CHECK(stream->gpu);
    return stream->capture = new Graph, SUCCESS;
}
Result cuStreamEndCapture(Stream* stream, Graph** graph) {
    return *graph = stream->capture, stream->capture = nullptr, SUCCESS;
}
Result cuGraphInstantiateWithFlags(Graph** runnable, Graph* graph, unsigned long long) {
    return *runnable = graph, SUCCESS;
}
Result cuGraphLaunch(Graph* graph, Stream* stream) {
    CHECK(stream->gpu);
    stream->push([graph, gpu = current] {
        while (has_fault(id(gpu), "hang")) usleep(1000);
        if (has_fault(id(gpu), "die")) raise(SIGKILL);
        if (has_fault(id(gpu), "crash")) gpu->failed = true;
        if (gpu->failed || has_fault(id(gpu), "skip-network")) return;
        for (const Work& work : *graph) work();
    });
    return SUCCESS;
}

} // extern "C"
