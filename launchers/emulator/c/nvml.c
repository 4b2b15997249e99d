/* NVML, as far as torch asks it. A device's handle is its index plus one. It reports no power and no clock. */
#include "emulator.h"

#define NOT_SUPPORTED 3

int nvmlInit(void) { return 0; }
int nvmlInit_v2(void) { return 0; }
int nvmlInitWithFlags(unsigned flags) { return 0; }
int nvmlShutdown(void) { return 0; }
int nvmlSystemGetCudaDriverVersion_v2(int *version) { *version = CUDA_VERSION; return 0; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = NUMBER("COUNT"); return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, long *handle) { *handle = index + 1; return 0; }
int nvmlDeviceGetHandleByPciBusId_v2(const char *id, long *handle) { *handle = 1; return 0; }
int nvmlDeviceGetName(long handle, char *name, unsigned size) { snprintf(name, size, "%s", TEXT("NAME")); return 0; }
int nvmlDeviceGetComputeRunningProcesses(long handle, unsigned *count, void *processes) { *count = 0; return 0; }
int nvmlDeviceGetNvLinkRemoteDeviceType(void) { return NOT_SUPPORTED; }
int nvmlDeviceGetNvLinkRemotePciInfo_v2(void) { return NOT_SUPPORTED; }
int nvmlDeviceGetGpuFabricInfoV(void) { return NOT_SUPPORTED; }
int nvmlDeviceGetPowerUsage(void) { return NOT_SUPPORTED; }
int nvmlDeviceGetClockInfo(void) { return NOT_SUPPORTED; }

/* Triton works out a device's peak FLOP/s from this, when Inductor decides whether to pad a product. */
int nvmlDeviceGetMaxClockInfo(long handle, int clock, unsigned *megahertz) {
    *megahertz = emulator_attribute(CU_DEVICE_ATTRIBUTE_CLOCK_RATE) / 1000;
    return 0;
}

int nvmlDeviceGetUUID(long handle, char *id, unsigned size) {
    snprintf(id, size, "GPU-00000000-0000-0000-0000-%012lx", handle - 1);
    return 0;
}

int nvmlDeviceGetCudaComputeCapability(long handle, int *major, int *minor) {
    *major = emulator_attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
    *minor = emulator_attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
    return 0;
}
