#include "runtime/gpu.h"

#include <algorithm>

#include "plans/fail.h"

namespace deploycc {

using cuda::driver;

Gpu::Gpu(int ordinal) {
    const cuda::Driver& api = driver();
    try {
        api.cuInit(0);
        api.cuDeviceGet(&device_, ordinal);
    } catch (const Error& error) {
        fail("There is no usable NVIDIA GPU number ", ordinal, ". ", error.what(),
             " Check `nvidia-smi` and CUDA_VISIBLE_DEVICES.");
    }
    char name[256] = {};
    api.cuDeviceGetName(name, sizeof name - 1, device_);
    description = text(name, " (sm ", cuda::architecture(device_), ")");
    api.cuDevicePrimaryCtxRetain(&context_, device_);
}

Gpu::~Gpu() { driver().cuDevicePrimaryCtxRelease.unchecked(device_); }

Gpu::Active::Active(const Gpu& gpu) { driver().cuCtxPushCurrent(gpu.context_); }

Gpu::Active::~Active() {
    cuda::Handle popped = nullptr;
    driver().cuCtxPopCurrent.unchecked(&popped);
}

std::shared_ptr<CUstream_st> Gpu::create_stream() const {
    cuda::Stream stream = nullptr;
    driver().cuStreamCreate(&stream, cuda::kStreamNonBlocking);
    return own(stream, driver().cuStreamDestroy.unchecked);
}

std::shared_ptr<void> Gpu::capture(cuda::Stream stream, const std::function<void()>& enqueue) const {
    driver().cuStreamBeginCapture(stream, cuda::kCaptureThreadLocal);
    bool complete = true;
    try {
        enqueue();
    } catch (const std::exception&) {
        complete = false;  // The capture must be ended all the same.
    }
    cuda::Handle graph = nullptr, executable = nullptr;
    if (driver().cuStreamEndCapture.unchecked(stream, &graph) != 0) return nullptr;
    complete = complete && driver().cuGraphInstantiateWithFlags.unchecked(&executable, graph, 0) == 0;
    driver().cuGraphDestroy.unchecked(graph);
    return complete ? own(executable, driver().cuGraphExecDestroy.unchecked) : nullptr;
}

Buffer::Buffer(const Gpu& gpu, std::size_t bytes, bool mirrored) : bytes_(bytes) {
    bytes = std::max<std::size_t>(bytes, 1);  // The driver refuses 0.
    cuda::Address address = 0;
    driver().cuMemAlloc(&address, bytes);
    device_ = gpu.own(reinterpret_cast<void*>(address), [address](void*) { driver().cuMemFree.unchecked(address); });
    if (!mirrored) return;
    void* pinned = nullptr;
    driver().cuMemHostAlloc(&pinned, bytes, 0);
    host_ = gpu.own(pinned, driver().cuMemFreeHost.unchecked);
}

void Buffer::upload(std::size_t start, std::size_t bytes, cuda::Stream stream) const {
    driver().cuMemcpyHtoDAsync(address() + start, host() + start, bytes, stream);
}

void Buffer::download(std::size_t bytes, cuda::Stream stream) const {
    driver().cuMemcpyDtoHAsync(host(), address(), bytes, stream);
}

}  // namespace deploycc
