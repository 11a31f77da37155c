// The NVML calls that worker-cuda makes. A card's handle is its number plus one.

#include <cstring>

#include "stand_in.h"

namespace {

enum Result { SUCCESS = 0, NOT_SUPPORTED = 3, NOT_FOUND = 6 };

// A file named after the reading overrides it; with no number in it, the reading fails.
template <class T>
Result reading(long handle, const char* name, T* value, unsigned long long usual) {
    FILE* file = fopen(fault_file(handle - 1, name).c_str(), "r");
    const bool known = !file || fscanf(file, "%llu", &usual) == 1;
    if (file) fclose(file);
    *value = usual;
    return known ? SUCCESS : NOT_SUPPORTED;
}

} // namespace

extern "C" {

Result nvmlInit_v2() { return SUCCESS; }
Result nvmlDeviceGetHandleByUUID(const char* uuid, long* handle) {
    const char prefix[] = "GPU-abababab-abab-abab-abab-ababababab";
    if (strncmp(uuid, prefix, strlen(prefix)) || setting("STAND_IN_NO_NVML", 0)) return NOT_FOUND;
    return *handle = strtol(uuid + strlen(prefix), nullptr, 16) + 1, SUCCESS;
}
Result nvmlDeviceGetSerial(long handle, char* serial, unsigned size) {
    return snprintf(serial, size, "STAND-IN-%ld", handle - 1), SUCCESS;
}
Result nvmlDeviceGetClockInfo(long handle, int, unsigned* mhz) {
    return reading(handle, "clock", mhz, 1500);
}
Result nvmlDeviceGetCurrPcieLinkGeneration(long handle, unsigned* generation) {
    return reading(handle, "link-generation", generation, 4);
}
Result nvmlDeviceGetCurrPcieLinkWidth(long handle, unsigned* width) {
    return reading(handle, "link-width", width, 16);
}
Result nvmlDeviceGetTemperature(long handle, int, unsigned* degrees) {
    return reading(handle, "temperature", degrees, 40);
}
Result nvmlDeviceGetPowerUsage(long handle, unsigned* milliwatts) {
    return reading(handle, "power", milliwatts, 70'500);
}
Result nvmlDeviceGetCurrentClocksThrottleReasons(long handle, unsigned long long* reasons) {
    constexpr int IDLE = 1;
    return reading(handle, "throttle", reasons, IDLE);
}
Result nvmlDeviceGetTotalEccErrors(long handle, int uncorrected, int, unsigned long long* count) {
    return reading(handle, uncorrected ? "ecc-uncorrected" : "ecc-corrected", count, 0);
}

} // extern "C"
