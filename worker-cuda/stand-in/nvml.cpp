// The NVML calls that worker-cuda makes. A card's handle is its number plus one.

#include <cstring>
#include <fstream>

#include "stand_in.h"

namespace {

enum Result { SUCCESS = 0, NOT_SUPPORTED = 3, TOO_SMALL = 7, TIMEOUT = 10, LOST = 15 };

using Count = unsigned long long;

// A file named after the reading overrides it; with no number in it, the reading fails.
template <class T> Result reading(long handle, const char* name, T* value, Count usual) {
    if (has_fault(handle - 1, "off-the-bus")) return LOST;
    const bool known = !has_fault(handle - 1, name) || fault_number(handle - 1, name, &usual);
    *value = usual;
    return known ? SUCCESS : NOT_SUPPORTED;
}

// One that a card gives only if there is such a file.
template <class T> Result rare_reading(long handle, const char* name, T* value) {
    return has_fault(handle - 1, name) ? reading(handle, name, value, 0) : NOT_SUPPORTED;
}

// Likewise for text.
Result text_reading(long handle, const char* name, char* text, unsigned size, std::string usual) {
    if (std::ifstream file{fault_file(handle - 1, name)}) usual.assign(std::istreambuf_iterator<char>(file), {});
    return snprintf(text, size, "%s", usual.c_str()), usual.empty() ? NOT_SUPPORTED : SUCCESS;
}

long card_count() { return setting("STAND_IN_NO_NVML", 0) ? 0 : setting("STAND_IN_GPUS", 1); }

const char UUID_PREFIX[] = "GPU-abababab-abab-abab-abab-ababababab";

struct PciInfo {
    char legacy_id[16];
    unsigned domain, bus, device, device_id, subsystem_id;
    char id[32];
};
struct Field {
    unsigned id, scope;
    long long time, latency;
    unsigned type, result;
    Count value;
};
struct SramStatus {
    unsigned version;
    Count counts[11];
    unsigned threshold_exceeded;
};
struct FabricInfo {
    char cluster[16];
    unsigned status, clique;
    unsigned char state;
};
struct ProcessInfo {
    unsigned pid;
    Count bytes;
    unsigned instances[2];
};
struct EventData {
    long handle;
    Count type, data;
    unsigned instances[2];
};

} // namespace

#define READING(function, name, usual) \
    Result function(long handle, unsigned* value) { return reading(handle, name, value, usual); }

extern "C" {

Result nvmlInit_v2() { return SUCCESS; }
Result nvmlSystemGetDriverVersion(char* text, unsigned size) {
    return text_reading(1, "driver", text, size, "530.30.02");
}
Result nvmlDeviceGetCount_v2(unsigned* count) { return *count = card_count(), SUCCESS; }
Result nvmlDeviceGetHandleByIndex_v2(unsigned index, long* handle) {
    return *handle = index + 1, has_fault(index, "off-the-bus") ? LOST : SUCCESS;
}
Result nvmlDeviceGetUUID(long handle, char* text, unsigned size) {
    snprintf(text, size, "%s%02lx", UUID_PREFIX, handle - 1);
    return text_reading(handle, "uuid", text, size, text);
}
Result nvmlDeviceGetName(long handle, char* text, unsigned size) {
    return text_reading(handle, "name", text, size, "CPU stand-in");
}
Result nvmlDeviceGetSerial(long handle, char* text, unsigned size) {
    return text_reading(handle, "serial", text, size, "STAND-IN-" + std::to_string(handle - 1));
}
Result nvmlDeviceGetVbiosVersion(long handle, char* text, unsigned size) {
    return text_reading(handle, "vbios", text, size, "96.00.00.00.01");
}
Result nvmlDeviceGetPciInfo_v3(long handle, PciInfo* info) {
    *info = {};
    reading(handle, "pci-domain", &info->domain, 0);
    reading(handle, "pci-device", &info->device, 0);
    return reading(handle, "pci-bus", &info->bus, handle);
}
Result nvmlDeviceGetCudaComputeCapability(long handle, int* major, int* minor) {
    const Result result = reading(handle, "capability", minor, capability());
    return *major = *minor / 10, *minor %= 10, result;
}
Result nvmlDeviceGetMemoryInfo_v2(long handle, Count* version_and_sizes) {
    Count& total = version_and_sizes[1];
    const Result result = reading(handle, "memory-mib", &total, setting("STAND_IN_MEMORY_MIB", 4096));
    return total <<= 20, result;
}
Result nvmlDeviceGetCpuAffinity(long handle, unsigned, unsigned long* words) {
    return reading(handle, "cpus", words, 0);
}
Result nvmlDeviceGetMaxClockInfo(long handle, int clock, unsigned* mhz) {
    constexpr int MEMORY = 2;
    return clock == MEMORY ? reading(handle, "memory-clock-max", mhz, 1000)
                           : reading(handle, "clock-max", mhz, 1980);
}

READING(nvmlDeviceGetMemoryBusWidth, "bus-width", 64)
READING(nvmlDeviceGetCurrPcieLinkGeneration, "link-generation", 4)
READING(nvmlDeviceGetCurrPcieLinkWidth, "link-width", 16)
READING(nvmlDeviceGetMaxPcieLinkGeneration, "link-generation-max", 4)
READING(nvmlDeviceGetMaxPcieLinkWidth, "link-width-max", 16)
READING(nvmlDeviceGetPcieReplayCounter, "replays", 0)
READING(nvmlDeviceGetPowerUsage, "power", 70'500)
READING(nvmlDeviceGetEnforcedPowerLimit, "power-limit", 700'000)
READING(nvmlDeviceGetPowerManagementDefaultLimit, "power-limit-default", 700'000)
READING(nvmlDeviceGetUtilizationRates, "utilization", 0)
READING(nvmlDeviceGetEccMode, "ecc-mode", 1)
READING(nvmlDeviceGetVirtualizationMode, "virtualization", 0)

Result nvmlDeviceGetMigMode(long handle, unsigned* current, unsigned* pending) {
    return *pending = 0, rare_reading(handle, "mig", current);
}
Result nvmlDeviceGetRetiredPagesPendingStatus(long handle, unsigned* pending) {
    return rare_reading(handle, "retirement-pending", pending);
}
Result nvmlDeviceGetTemperatureThreshold(long handle, int kind, unsigned* degrees) {
    constexpr int MEMORY_MAX = 2, GPU_MAX = 3;
    return kind == MEMORY_MAX ? rare_reading(handle, "memory-temperature-limit", degrees)
           : kind == GPU_MAX  ? rare_reading(handle, "temperature-limit", degrees)
                              : NOT_SUPPORTED;
}
Result nvmlDeviceGetMarginTemperature(long handle, int* version_and_margin) {
    if (version_and_margin[0] != 0x1000008) return NOT_SUPPORTED;
    return rare_reading(handle, "temperature-margin", version_and_margin + 1);
}
Result nvmlDeviceGetGpuFabricInfo(long handle, FabricInfo* info) {
    reading(handle, "fabric-status", &info->status, SUCCESS);
    return reading(handle, "fabric-state", &info->state, 0);
}
Result nvmlSystemGetProcessName(unsigned, char* name, unsigned size) {
    return snprintf(name, size, "/usr/bin/python --key=secret"), SUCCESS;
}

Result nvmlDeviceGetClockInfo(long handle, int, unsigned* mhz) {
    return reading(handle, "clock", mhz, 1500);
}
Result nvmlDeviceGetTemperature(long handle, int, unsigned* degrees) {
    return reading(handle, "temperature", degrees, 40);
}
Result nvmlDeviceGetCurrentClocksThrottleReasons(long handle, Count* reasons) {
    constexpr int IDLE = 1;
    return reading(handle, "throttle", reasons, IDLE);
}
Result nvmlDeviceGetTotalEccErrors(long handle, int uncorrected, int, Count* count) {
    return reading(handle, uncorrected ? "ecc-uncorrected" : "ecc-corrected", count, 0);
}
Result nvmlDeviceGetRemappedRows(long handle, unsigned* corrected, unsigned*, unsigned* pending,
                                 unsigned* failed) {
    reading(handle, "remapped-rows", corrected, 0);
    reading(handle, "remap-failed", failed, 0);
    return reading(handle, "remap-pending", pending, 0);
}
Result nvmlDeviceGetSramEccErrorStatus(long handle, SramStatus* status) {
    if (status->version != (sizeof *status | 1 << 24)) return NOT_SUPPORTED;
    return reading(handle, "sram-threshold", &status->threshold_exceeded, 0);
}
Result nvmlDeviceGetFieldValues(long handle, int, Field* field) {
    constexpr unsigned UNSIGNED_LONG_LONG = 3;
    Count* const value = &field->value;
    // Driver 580.82 moved the counts of slowdown time up by 18.
    char driver[80];
    int major = 0, minor = 0;
    nvmlSystemGetDriverVersion(driver, sizeof driver), sscanf(driver, "%d.%d", &major, &minor);
    const unsigned slowdowns = major * 1000 + minor >= 580'082 ? 269 : 251, id = field->id;
    field->type = UNSIGNED_LONG_LONG;
    field->result = id == 29              ? rare_reading(handle, "retired-single", value)
                    : id == 30            ? rare_reading(handle, "retired-double", value)
                    : id == 82            ? reading(handle, "memory-temperature", value, 50)
                    : id == 161           ? rare_reading(handle, "nvlink-replays", value)
                    : id == 230           ? reading(handle, "recovery-action", value, 0)
                    : id == slowdowns     ? rare_reading(handle, "sw-thermal-ns", value)
                    : id == slowdowns + 1 ? rare_reading(handle, "hw-thermal-ns", value)
                    : id == slowdowns + 2 ? rare_reading(handle, "power-brake-ns", value)
                                          : NOT_SUPPORTED;
    return SUCCESS;
}
Result nvmlDeviceGetNvLinkState(long handle, unsigned link, unsigned* is_up) {
    unsigned links = 0, up;
    reading(handle, "nvlinks", &links, 4);
    const Result result = link < links ? reading(handle, "nvlinks-up", &up, links) : NOT_SUPPORTED;
    return *is_up = !result && link < up, result;
}
Result nvmlDeviceGetP2PStatus(long handle, long, int, unsigned* status) {
    constexpr unsigned OK = 0, GPU_NOT_SUPPORTED = 2;
    unsigned up;
    const Result result = reading(handle, "nvlinks-up", &up, 4);
    return *status = up ? OK : GPU_NOT_SUPPORTED, result;
}
// The ids are nobody's, as in a container that is shown the host's.
Result nvmlDeviceGetComputeRunningProcesses_v3(long handle, unsigned* count, ProcessInfo* list) {
    const unsigned room = *count;
    if (Result failed = reading(handle, "processes", count, 0)) return failed;
    if (*count > room) return TOO_SMALL;
    for (unsigned i = 0; i < *count; i++) list[i] = {(1u << 30) + i};
    return SUCCESS;
}

Result nvmlEventSetCreate(long** set) { return *set = new long, SUCCESS; }
Result nvmlEventSetFree(long* set) { return delete set, SUCCESS; }
Result nvmlDeviceRegisterEvents(long handle, Count, long* set) {
    return *set = handle, has_fault(handle - 1, "no-events") ? NOT_SUPPORTED : SUCCESS;
}
Result nvmlEventSetWait_v2(long* set, EventData* event, unsigned) {
    constexpr Count XID = 8;
    usleep(20'000);
    *event = {*set, XID};
    reading(*set, "xid-names", &event->handle, *set - 1), event->handle++;
    return fault_number(*set - 1, "xid", &event->data) && take_fault(*set - 1, "xid") ? SUCCESS
                                                                                      : TIMEOUT;
}

} // extern "C"
