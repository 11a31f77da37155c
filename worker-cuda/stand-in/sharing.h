// Lets one process map another's "device" memory, as CUDA's IPC handles do.
#pragma once

#include <fcntl.h>
#include <sys/mman.h>

#include "stand_in.h"

struct IpcHandle {
    int process, file, owner;
    size_t bytes;
    char padding[40];
};
static_assert(sizeof(IpcHandle) == 64);

// Moves the memory into a file, at the same address.
inline bool share(char* start, size_t bytes, int owner, IpcHandle* handle) {
    const int file = memfd_create("stand-in", 0);
    *handle = {getpid(), file, owner, bytes};
    return write(file, start, bytes) == (ssize_t)bytes &&
           mmap(start, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, file, 0) == start;
}

// Read-only, since the worker promises never to write to a peer.
inline char* map_shared(const IpcHandle& handle) {
    const auto path = "/proc/" + std::to_string(handle.process) + "/fd/" + std::to_string(handle.file);
    const int file = open(path.c_str(), O_RDONLY);
    void* const start = mmap(nullptr, handle.bytes, PROT_READ, MAP_SHARED, file, 0);
    close(file);
    return start == MAP_FAILED ? nullptr : (char*)start;
}
