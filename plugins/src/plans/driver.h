// The part of the CUDA driver API that deploycc calls. The driver is opened on first use, so that a machine
// without one gets an error and not a failed load, and it is declared here, so that building needs no toolkit.
#pragma once

#include <cstddef>
#include <cstdint>

struct CUstream_st;

namespace deploycc::cuda {

using Handle = void*;  // A context, module, function or graph.
using Stream = CUstream_st*;
using Address = std::uint64_t;

// The functions are asked for as this CUDA version defines them, which every later driver honours.
constexpr int kApiVersion = 12000;

constexpr int kDeviceMajor = 75, kDeviceMinor = 76, kFunctionMaxSharedBytes = 8, kPointerOnDevice = 3;
constexpr int kStreamNonBlocking = 1, kCaptureThreadLocal = 1;

#define DEPLOYCC_DRIVER_FUNCTIONS(X)                                                                                \
    X(cuGetErrorString, int, const char**)                                                                          \
    X(cuInit, unsigned)                                                                                             \
    X(cuDeviceGet, int*, int)                                                                                       \
    X(cuDeviceGetName, char*, int, int)                                                                             \
    X(cuDeviceGetAttribute, int*, int, int)                                                                         \
    X(cuDevicePrimaryCtxRetain, Handle*, int)                                                                       \
    X(cuDevicePrimaryCtxRelease, int)                                                                               \
    X(cuCtxPushCurrent, Handle)                                                                                     \
    X(cuCtxPopCurrent, Handle*)                                                                                     \
    X(cuCtxGetDevice, int*)                                                                                         \
    X(cuCtxGetId, Handle, unsigned long long*)                                                                      \
    X(cuModuleLoadData, Handle*, const void*)                                                                       \
    X(cuModuleGetFunction, Handle*, Handle, const char*)                                                            \
    X(cuFuncSetAttribute, Handle, int, int)                                                                         \
    X(cuLaunchKernel, Handle, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, Stream, void**, \
      void**)                                                                                                       \
    X(cuMemAlloc, Address*, std::size_t)                                                                            \
    X(cuMemFree, Address)                                                                                           \
    X(cuMemHostAlloc, void**, std::size_t, unsigned)                                                                \
    X(cuMemFreeHost, void*)                                                                                         \
    X(cuMemcpyHtoDAsync, Address, const void*, std::size_t, Stream)                                                 \
    X(cuMemcpyDtoHAsync, void*, Address, std::size_t, Stream)                                                       \
    X(cuPointerGetAttribute, void*, int, Address)                                                                   \
    X(cuStreamCreate, Stream*, unsigned)                                                                            \
    X(cuStreamDestroy, Stream)                                                                                      \
    X(cuStreamSynchronize, Stream)                                                                                  \
    X(cuStreamBeginCapture, Stream, int)                                                                            \
    X(cuStreamEndCapture, Stream, Handle*)                                                                          \
    X(cuGraphInstantiateWithFlags, Handle*, Handle, unsigned long long)                                             \
    X(cuGraphDestroy, Handle)                                                                                       \
    X(cuGraphExecDestroy, Handle)                                                                                   \
    X(cuGraphLaunch, Handle, Stream)

template <class... Arguments>
struct Function {
    const char* name;
    int (*unchecked)(Arguments...) = nullptr;

    // Throws Error unless the call succeeds.
    void operator()(Arguments... arguments) const;
};

struct Driver {
#define DEPLOYCC_DECLARE(function, ...) Function<__VA_ARGS__> function{#function};
    DEPLOYCC_DRIVER_FUNCTIONS(DEPLOYCC_DECLARE)
#undef DEPLOYCC_DECLARE
};

// Throws Error if there is no driver, and tries again on the next call.
const Driver& driver();

// 10 * major + minor.
int architecture(int device);

[[noreturn]] void failed(const char* function, int status);

template <class... Arguments>
void Function<Arguments...>::operator()(Arguments... arguments) const {
    if (const int status = unchecked(arguments...)) failed(name, status);
}

}  // namespace deploycc::cuda
