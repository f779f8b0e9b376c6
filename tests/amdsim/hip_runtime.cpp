// A stand-in libamdhip64. Each call goes to the method of the same name in runtime.py, its arguments as integers.
// Only what depends on the layout or the numbers of HIP's headers is written here.
#define __HIP_PLATFORM_AMD__
#include <hip/hip_runtime_api.h>

#include <cstdint>
#include <cstring>

namespace {

struct Card {
    char arch[64];
    char name[64];
    uint64_t wave_size, compute_units, lds_bytes, memory_bytes;
};

using Handler = int (*)(const char* function, const uint64_t* arguments, int count);
Handler handler = nullptr;
Card card;

template <typename... Arguments>
hipError_t forward(const char* function, Arguments... arguments) {
    // Libraries unload their modules after Python has gone.
    if (!handler) return hipSuccess;
    const uint64_t words[] = {(uint64_t)arguments..., 0};
    return hipError_t(handler(function, words, sizeof...(arguments)));
}

}  // namespace

#define FORWARD(...) { return forward(__func__, ##__VA_ARGS__); }

extern "C" {

void amdsim_attach(Handler new_handler, const Card* new_card) {
    handler = new_handler;
    if (new_card) card = *new_card;
}

hipError_t hipInit(unsigned) { return hipSuccess; }
hipError_t hipGetLastError() { return hipSuccess; }
const char* hipGetErrorName(hipError_t) { return "simulatedError"; }
const char* hipGetErrorString(hipError_t) { return "an error in the simulated runtime"; }

hipError_t hipRuntimeGetVersion(int* version) {
    *version = HIP_VERSION;
    return hipSuccess;
}

hipError_t hipGetDeviceProperties(hipDeviceProp_t* properties, int) {
    *properties = {};
    strcpy(properties->name, card.name);
    strcpy(properties->gcnArchName, card.arch);
    properties->warpSize = card.wave_size;
    properties->multiProcessorCount = card.compute_units;
    properties->sharedMemPerBlock = properties->maxSharedMemoryPerMultiProcessor = card.lds_bytes;
    properties->totalGlobalMem = card.memory_bytes;
    properties->maxThreadsPerBlock = 1024;
    properties->clockRate = 1700000;
    properties->memoryClockRate = 1600000;
    properties->memoryBusWidth = 4096;
    properties->l2CacheSize = 8 << 20;
    return hipSuccess;
}

hipError_t hipDeviceGetAttribute(int* value, hipDeviceAttribute_t attribute, int) {
    switch (attribute) {
        case hipDeviceAttributeMultiprocessorCount:
        case hipDeviceAttributePhysicalMultiProcessorCount: *value = card.compute_units; return hipSuccess;
        case hipDeviceAttributeWarpSize: *value = card.wave_size; return hipSuccess;
        case hipDeviceAttributeMaxSharedMemoryPerBlock: *value = card.lds_bytes; return hipSuccess;
        default: return hipErrorInvalidValue;
    }
}

hipError_t hipGetDeviceCount(int* count) FORWARD(count)
hipError_t hipGetDevice(int* device) FORWARD(device)
hipError_t hipSetDevice(int device) FORWARD(device)
hipError_t hipDeviceSynchronize() FORWARD()

hipError_t hipMemGetInfo(size_t* free, size_t* total) FORWARD(free, total)
hipError_t hipMalloc(void** pointer, size_t size) FORWARD(pointer, size)
hipError_t hipHostMalloc(void** pointer, size_t size, unsigned) FORWARD(pointer, size)
hipError_t hipMallocAsync(void** pointer, size_t size, hipStream_t stream) FORWARD(pointer, size, stream)
hipError_t hipFree(void* pointer) FORWARD(pointer)
hipError_t hipFreeAsync(void* pointer, hipStream_t stream) FORWARD(pointer, stream)
hipError_t hipMemset(void* to, int byte, size_t size) FORWARD(to, byte, size)
hipError_t hipMemsetAsync(void* to, int byte, size_t size, hipStream_t stream) FORWARD(to, byte, size, stream)
hipError_t hipMemcpy(void* to, const void* from, size_t size, hipMemcpyKind) FORWARD(to, from, size)
hipError_t hipMemcpyAsync(void* to, const void* from, size_t size, hipMemcpyKind, hipStream_t stream)
    FORWARD(to, from, size, stream)
hipError_t hipMemcpy2DAsync(void* to, size_t to_pitch, const void* from, size_t from_pitch, size_t width, size_t height,
                            hipMemcpyKind, hipStream_t stream)
    FORWARD(to, to_pitch, from, from_pitch, width, height, stream)

hipError_t hipStreamCreateWithFlags(hipStream_t* stream, unsigned) FORWARD(stream)
hipError_t hipStreamDestroy(hipStream_t stream) FORWARD(stream)
hipError_t hipStreamSynchronize(hipStream_t stream) FORWARD(stream)
hipError_t hipStreamWaitEvent(hipStream_t stream, hipEvent_t event, unsigned) FORWARD(stream, event)
hipError_t hipStreamIsCapturing(hipStream_t stream, hipStreamCaptureStatus* status) FORWARD(stream, status)
hipError_t hipStreamBeginCapture(hipStream_t stream, hipStreamCaptureMode) FORWARD(stream)
hipError_t hipThreadExchangeStreamCaptureMode(hipStreamCaptureMode* mode) FORWARD(mode)
hipError_t hipStreamEndCapture(hipStream_t stream, hipGraph_t* graph) FORWARD(stream, graph)
hipError_t hipGraphInstantiateWithFlags(hipGraphExec_t* executable, hipGraph_t graph, unsigned long long)
    FORWARD(executable, graph)
hipError_t hipGraphDestroy(hipGraph_t graph) FORWARD(graph)
hipError_t hipGraphExecDestroy(hipGraphExec_t executable) FORWARD(executable)
hipError_t hipGraphLaunch(hipGraphExec_t executable, hipStream_t stream) FORWARD(executable, stream)

hipError_t hipEventCreate(hipEvent_t* event) FORWARD(event)
hipError_t hipEventDestroy(hipEvent_t event) FORWARD(event)
hipError_t hipEventRecord(hipEvent_t event, hipStream_t stream) FORWARD(event, stream)
hipError_t hipEventSynchronize(hipEvent_t event) FORWARD(event)
hipError_t hipEventElapsedTime(float* time_ms, hipEvent_t start, hipEvent_t stop) FORWARD(time_ms, start, stop)

hipError_t hipModuleLoad(hipModule_t* module, const char* path) FORWARD(module, path)
hipError_t hipModuleLoadData(hipModule_t* module, const void* image) FORWARD(module, image)
hipError_t hipModuleUnload(hipModule_t module) FORWARD(module)
hipError_t hipModuleGetFunction(hipFunction_t* function, hipModule_t module, const char* name)
    FORWARD(function, module, name)

hipError_t hipModuleLaunchKernel(hipFunction_t function, unsigned groups_x, unsigned groups_y, unsigned groups_z,
                                 unsigned x, unsigned y, unsigned z, unsigned lds_bytes, hipStream_t stream,
                                 void** parameters, void** extra)
    FORWARD(function, groups_x, groups_y, groups_z, x, y, z, lds_bytes, stream, parameters, extra)

// This one counts the grid in threads, not in workgroups.
hipError_t hipExtModuleLaunchKernel(hipFunction_t function, uint32_t all_x, uint32_t all_y, uint32_t all_z, uint32_t x,
                                    uint32_t y, uint32_t z, size_t lds_bytes, hipStream_t stream, void** parameters,
                                    void** extra, hipEvent_t, hipEvent_t, uint32_t) {
    return hipModuleLaunchKernel(function, (all_x + x - 1) / x, (all_y + y - 1) / y, (all_z + z - 1) / z, x, y, z,
                                 lds_bytes, stream, parameters, extra);
}

}  // extern "C"
