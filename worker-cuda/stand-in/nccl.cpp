// A small NCCL that sums over TCP. Every rank sends its words to rank 0, which sends the total back.
// As in the real one, a sum whose peer has gone never ends.

#include <arpa/inet.h>
#include <cstdint>
#include <cstring>
#include <ifaddrs.h>
#include <netinet/tcp.h>
#include <vector>

#include "stand_in.h"

extern "C" int cuCtxGetDevice(int* device);
extern "C" int cuLaunchHostFunc(void* stream, void (*function)(void*), void* argument);

namespace {

enum Result { SUCCESS = 0, CUDA_ERROR = 1, SYSTEM_ERROR = 2, INVALID_ARGUMENT = 4 };
constexpr int UINT64 = 5, SUM = 0;

struct Id {
    sockaddr_in root;
    int listener;
    char padding[108];
};
static_assert(sizeof(Id) == 128);

struct Communicator {
    int gpu, rank;
    // Rank 0 has one for each other rank, and those have one to it.
    std::vector<int> sockets;
};

struct Sum {
    Communicator* group;
    const uint64_t* from;
    uint64_t* to;
    size_t count;
};

void say(const char* level, const std::string& text) {
    if (getenv("NCCL_DEBUG")) dprintf(1, "stand-in:0:0 [0] NCCL %s %s\n", level, text.c_str());
}

Result fail(const char* call) { return say("WARN", call + (": " + std::string(strerror(errno)))), SYSTEM_ERROR; }

[[noreturn]] void hang() {
    for (;;) pause();
}

void send_all(int socket, const void* words, size_t count) {
    if (send(socket, words, 8 * count, MSG_NOSIGNAL) != ssize_t(8 * count)) hang();
}

void receive_all(int socket, void* words, size_t count) {
    if (recv(socket, words, 8 * count, MSG_WAITALL) != ssize_t(8 * count)) hang();
}

void add_up(void* argument) {
    const auto [group, from, to, count] = *(Sum*)argument;
    delete (Sum*)argument;
    if (has_fault(group->gpu, "nccl-hang")) hang();
    if (has_fault(group->gpu, "nccl-crash")) _exit(1);
    if (group->rank == 0) {
        std::vector<uint64_t> term(count);
        memcpy(to, from, 8 * count);
        for (int socket : group->sockets) {
            receive_all(socket, term.data(), count);
            for (size_t i = 0; i < count; i++) to[i] += term[i];
        }
        for (int socket : group->sockets) send_all(socket, to, count);
    } else {
        send_all(group->sockets[0], from, count);
        receive_all(group->sockets[0], to, count);
    }
    if (count > 1 && has_fault(group->gpu, "nccl-flip")) to[count / 2] ^= 16;
}

// The address of NCCL_SOCKET_IFNAME, or else loopback.
in_addr own_address() {
    in_addr address{htonl(INADDR_LOOPBACK)};
    const char* name = getenv("NCCL_SOCKET_IFNAME");
    ifaddrs* all;
    if (!name || getifaddrs(&all)) return address;
    for (ifaddrs* it = all; it; it = it->ifa_next) {
        if (it->ifa_addr && it->ifa_addr->sa_family == AF_INET && !strcmp(it->ifa_name, name)) {
            address = ((sockaddr_in*)it->ifa_addr)->sin_addr;
        }
    }
    return freeifaddrs(all), address;
}

} // namespace

extern "C" {

Result ncclGetVersion(int* version) { return *version = 22703, SUCCESS; }
const char* ncclGetErrorString(int result) {
    return result == SYSTEM_ERROR ? "unhandled system error" : "invalid argument";
}

// Unlike the real one, it needs rank 0 to be in this process.
Result ncclGetUniqueId(Id* id) {
    *id = {{AF_INET, 0, own_address()}, socket(AF_INET, SOCK_STREAM, 0)};
    socklen_t size = sizeof id->root;
    if (bind(id->listener, (sockaddr*)&id->root, size) || listen(id->listener, 1024)) return fail("listen");
    return getsockname(id->listener, (sockaddr*)&id->root, &size), SUCCESS;
}

Result ncclCommInitRank(Communicator** made, int ranks, Id id, int rank) {
    auto* group = *made = new Communicator{0, rank};
    if (rank < 0 || rank >= ranks) return INVALID_ARGUMENT;
    if (cuCtxGetDevice(&group->gpu)) return CUDA_ERROR;
    std::vector<bool> has_come(ranks);
    for (int count = rank == 0 ? ranks - 1 : 1; count > 0; count--) {
        const int peer = rank == 0 ? accept(id.listener, nullptr, nullptr) : socket(AF_INET, SOCK_STREAM, 0);
        if (peer < 0 || (rank > 0 && connect(peer, (sockaddr*)&id.root, sizeof id.root))) return fail("connect");
        const int on = 1;
        setsockopt(peer, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
        group->sockets.push_back(peer);
        int64_t place[2] = {rank, ranks};
        rank == 0 ? receive_all(peer, place, 2) : send_all(peer, place, 2);
        if (place[1] != ranks || has_come.at(place[0])) return INVALID_ARGUMENT;
        has_come[place[0]] = true;
    }
    return say("INFO", "Using network Socket"), SUCCESS;
}

Result ncclAllReduce(const uint64_t* from, uint64_t* to, size_t count, int type, int operation,
                     Communicator* group, void* stream) {
    if (type != UINT64 || operation != SUM) return INVALID_ARGUMENT;
    return cuLaunchHostFunc(stream, add_up, new Sum{group, from, to, count}) ? CUDA_ERROR : SUCCESS;
}

Result ncclCommDestroy(Communicator* group) {
    for (int socket : group->sockets) close(socket);
    return delete group, SUCCESS;
}

} // extern "C"
