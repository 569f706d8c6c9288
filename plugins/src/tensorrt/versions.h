// TensorRT's API, and everything that differs between TensorRT 10, TensorRT 11 and TensorRT-RTX.
//
// The plugin interfaces have the same layout in all three, so the plugin library uses only those and serves any.
// The logger and the registry changed in TensorRT 11.0 and in RTX 1.5. Code that uses them must check `suits`.
#pragma once

#include <NvInferRuntime.h>

#include <memory>

#include "plans/plan.h"

namespace deploycc::tensorrt {

// As `getInferLibVersion` gives it: 10000 * major + 100 * minor + patch.
constexpr int kHeaderVersion = NV_TENSORRT_VERSION;

inline std::string version_text(int version) {
    return text(version / 10000, ".", version / 100 % 100, ".", version % 100);
}

#ifdef TRT_MAJOR_RTX

constexpr const char* kTitle = "TensorRT-RTX";
constexpr const char* kLibraries[] = {"libtensorrt_rtx.so"};
constexpr int abi(int version) { return version / 10000 * 2 + (version >= 10500); }

// Makes execution contexts that bring no device memory, so that several can share one block.
class ContextFactory {
public:
    explicit ContextFactory(nvinfer1::ICudaEngine& engine) : engine_(engine), config_(engine.createRuntimeConfig()) {
        if (!config_) return;
        config_->setExecutionContextAllocationStrategy(nvinfer1::ExecutionContextAllocationStrategy::kUSER_MANAGED);
        // RTX compiles kernels for each shape. Left to do so in the background, it would have its slow general
        // ones captured in our CUDA graph for good.
        config_->setDynamicShapesKernelSpecializationStrategy(
            nvinfer1::DynamicShapesKernelSpecializationStrategy::kEAGER);
        cache_.reset(config_->createRuntimeCache());
        if (cache_) config_->setRuntimeCache(*cache_);
    }

    nvinfer1::IExecutionContext* operator()() const {
        return config_ ? engine_.createExecutionContext(config_.get()) : nullptr;
    }

private:
    nvinfer1::ICudaEngine& engine_;
    std::unique_ptr<nvinfer1::IRuntimeCache> cache_;
    std::unique_ptr<nvinfer1::IRuntimeConfig> config_;
};

#else

static_assert(kHeaderVersion >= 100700, "deploycc needs TensorRT 10.7 or later. Point TENSORRT_ROOT at a newer one.");

constexpr const char* kTitle = "TensorRT";
constexpr const char* kLibraries[] = {"libnvinfer.so", "libnvinfer_lean.so"};
constexpr int abi(int version) { return version / 10000; }

class ContextFactory {
public:
    explicit ContextFactory(nvinfer1::ICudaEngine& engine) : engine_(engine) {}

    nvinfer1::IExecutionContext* operator()() const {
        return engine_.createExecutionContext(nvinfer1::ExecutionContextAllocationStrategy::kUSER_MANAGED);
    }

private:
    nvinfer1::ICudaEngine& engine_;
};

#endif

// Whether code compiled against these headers can use the logger and the registry of a library of this version.
constexpr bool suits(int version) { return abi(version) == abi(kHeaderVersion); }

// Null on failure. When CUDA cannot start, as with too old a driver, the lean runtime 11.4 returns a null pointer
// plus a base class's offset.
inline std::unique_ptr<nvinfer1::IRuntime> new_runtime(nvinfer1::ILogger& logger) {
    constexpr std::uintptr_t first_page = 4096;
    nvinfer1::IRuntime* const runtime = nvinfer1::createInferRuntime(logger);
    return std::unique_ptr<nvinfer1::IRuntime>(reinterpret_cast<std::uintptr_t>(runtime) < first_page ? nullptr
                                                                                                      : runtime);
}

// By position in DType and in Layout. Only names are stable across versions, so no number is stored anywhere.
constexpr nvinfer1::DataType kTypes[] = {nvinfer1::DataType::kFLOAT, nvinfer1::DataType::kHALF,
                                         nvinfer1::DataType::kINT32, nvinfer1::DataType::kINT64,
                                         nvinfer1::DataType::kINT8,  nvinfer1::DataType::kUINT8};
constexpr nvinfer1::TensorFormat kFormats[] = {nvinfer1::TensorFormat::kLINEAR, nvinfer1::TensorFormat::kHWC,
                                               nvinfer1::TensorFormat::kHWC8, nvinfer1::TensorFormat::kCHW32};

inline Shape shape_of(const nvinfer1::Dims& dims) { return {dims.d, static_cast<std::size_t>(dims.nbDims)}; }

}  // namespace deploycc::tensorrt
