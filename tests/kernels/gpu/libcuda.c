/* A stand-in for the CUDA driver. It runs nothing, and reports launches and graph calls.
   Building it against cuda.h checks its names and prototypes. */
#include <cuda.h>

void (*report)(const char *call, const void *first, const void *second);
#define REPORT(call, first, second) report(call, (const void *)(first), (const void *)(second))
#define GIVE(target, value) (*(target) = (__typeof__(*(target)))(value), CUDA_SUCCESS)

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction f, void **params, void **extra) {
  long shape[] = {config->gridDimX, config->gridDimY, config->gridDimZ,
                  config->blockDimX, config->sharedMemBytes, (long)config->hStream};
  REPORT("launch", shape, params);
  return CUDA_SUCCESS;
}

CUresult cuStreamCreate(CUstream *stream, unsigned flags) {
  REPORT("create stream", 0, (long)(flags == CU_STREAM_NON_BLOCKING));
  return GIVE(stream, 0x5700000000);
}
CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
  REPORT("begin capture", stream, (long)(mode == CU_STREAM_CAPTURE_MODE_RELAXED));
  return CUDA_SUCCESS;
}
CUresult cuStreamEndCapture(CUstream stream, CUgraph *graph) {
  REPORT("end capture", stream, 0);
  return GIVE(graph, 0x6700000000);
}
CUresult cuGraphInstantiateWithFlags(CUgraphExec *ready, CUgraph graph, unsigned long long flags) {
  REPORT("instantiate", graph, flags);
  return GIVE(ready, 0xE700000000);
}
CUresult cuGraphLaunch(CUgraphExec ready, CUstream s) { return REPORT("replay", ready, s), 0; }
CUresult cuGraphDestroy(CUgraph graph) { return REPORT("destroy graph", graph, 0), 0; }
CUresult cuGraphExecDestroy(CUgraphExec ready) { return REPORT("destroy ready", ready, 0), 0; }
CUresult cuStreamDestroy(CUstream stream) { return REPORT("destroy stream", stream, 0), 0; }

/* What Triton needs to load a kernel. Host addresses pass for device addresses. */
CUresult cuPointerGetAttribute(void *data, CUpointer_attribute a, CUdeviceptr pointer) {
  return GIVE((CUdeviceptr *)data, pointer);
}
CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute a, CUdevice d) {
  return GIVE(value, 99 * 1024);
}
CUresult cuFuncGetAttribute(int *value, CUfunction_attribute a, CUfunction f) {
  return GIVE(value, 1024);
}
CUresult cuCtxGetCurrent(CUcontext *context) { return GIVE(context, 1); }
CUresult cuDeviceGet(CUdevice *device, int number) { return GIVE(device, number); }
CUresult cuDriverGetVersion(int *version) { return GIVE(version, CUDA_VERSION); }
CUresult cuGetErrorString(CUresult error, const char **text) { return GIVE(text, "stand-in"); }
CUresult cuModuleLoadData(CUmodule *module, const void *image) { return GIVE(module, 1); }
CUresult cuModuleGetFunction(CUfunction *f, CUmodule m, const char *name) { return GIVE(f, 1); }
CUresult cuModuleUnload(CUmodule m) { return 0; }
CUresult cuFuncSetAttribute(CUfunction f, CUfunction_attribute a, int value) { return 0; }
CUresult cuFuncSetCacheConfig(CUfunction f, CUfunc_cache config) { return 0; }
#define UNUSED(...) CUresult __VA_ARGS__ { return CUDA_ERROR_NOT_SUPPORTED; }
UNUSED(cuCtxGetDevice(CUdevice *device))
UNUSED(cuCtxGetLimit(size_t *value, CUlimit limit))
UNUSED(cuCtxSetLimit(CUlimit limit, size_t value))
UNUSED(cuCtxSetCurrent(CUcontext context))
UNUSED(cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device))
UNUSED(cuPointerGetAttributes(unsigned n, CUpointer_attribute *a, void **data, CUdeviceptr pointer))
UNUSED(cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status))
