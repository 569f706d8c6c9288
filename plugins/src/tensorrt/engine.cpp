// libdeploycc_tensorrt.so or libdeploycc_tensorrt_rtx.so: the runtime's only use of TensorRT.
#include "runtime/engine.h"

#include <algorithm>
#include <utility>

#include "tensorrt/plugin.h"

namespace deploycc::tensorrt {
namespace {

// TensorRT and the plugin say why a call failed only by logging it, on the thread that made the call.
thread_local std::string said;

void remember(const char* message) noexcept {
    constexpr std::size_t enough = 1000;
    try {
        if (said.size() >= enough) return;
        said.append(said.empty() ? "" : "; ").append(message);
        said.erase(said.find_last_not_of(". \n") + 1);
    } catch (const std::bad_alloc&) {  // The failure is still reported, without its reason.
    }
}

std::string reason() {
    return said.empty() ? "it gave no reason, unless to this program's own logger" : std::exchange(said, {});
}

template <class... Action>
void require(bool succeeded, const Action&... action) {
    if (!succeeded) fail(kTitle, " could not ", action..., ": ", reason(), ".");
    said.clear();
}

class Logger final : public nvinfer1::ILogger {
    void log(Severity severity, const char* message) noexcept override {
        if (severity <= Severity::kERROR) remember(message);
    }
};

class TrtExecution final : public Execution {
public:
    TrtExecution(const nvinfer1::ICudaEngine& engine, const ContextFactory& create)
        : engine_(engine), context_(create()) {
        require(context_ != nullptr, "create an execution context");
    }

    std::vector<Tensor> reshape(const std::vector<Tensor>& inputs) override {
        for (const auto& [name, dtype, shape] : inputs) {
            nvinfer1::Dims dims{static_cast<std::int32_t>(shape.rank), {}};
            std::copy(shape.begin(), shape.end(), dims.d);
            require(context_->setInputShape(name.c_str(), dims) && dtype_of(name.c_str()) == dtype, "give ", name,
                    " the shape [", joined(shape), "]");
        }
        std::vector<Tensor> outputs;
        for (std::int32_t at = 0; at < engine_.getNbIOTensors(); ++at) {
            const char* const name = engine_.getIOTensorName(at);
            if (engine_.getTensorIOMode(name) != nvinfer1::TensorIOMode::kOUTPUT) continue;
            outputs.push_back({name, dtype_of(name), shape_of(context_->getTensorShape(name))});
        }
        return outputs;
    }

    void bind(const std::string& tensor, cuda::Address address) override {
        require(context_->setTensorAddress(tensor.c_str(), reinterpret_cast<void*>(address)), "bind ", tensor);
    }

    void use_memory(cuda::Address address, std::size_t bytes) override {
        context_->setDeviceMemoryV2(reinterpret_cast<void*>(address), static_cast<std::int64_t>(bytes));
    }

    void enqueue(cuda::Stream stream) override { require(context_->enqueueV3(stream), "run the engine"); }

private:
    DType dtype_of(const char* name) const {
        const auto found = std::find(std::begin(kTypes), std::end(kTypes), engine_.getTensorDataType(name));
        if (found == std::end(kTypes)) fail("The engine's ", name, " has an unknown type. Rebuild the engine.");
        return static_cast<DType>(found - std::begin(kTypes));
    }

    const nvinfer1::ICudaEngine& engine_;
    std::unique_ptr<nvinfer1::IExecutionContext> context_;
};

std::unique_ptr<nvinfer1::IRuntime> create_runtime() {
    // TensorRT may keep these past the runtime, and a host may keep a Model past the end of `main`.
    static auto& logger = *new Logger;
    static auto& creator = *new Creator(remember);
    said.clear();
    if (!suits(getInferLibVersion())) {
        fail("deploycc was compiled for ", kTitle, " ", version_text(kHeaderVersion), ", and must be compiled again");
    }
    auto runtime = new_runtime(logger);
    if (!runtime) fail(reason());
    // The runtime's own registry leaves the host's alone. If the plugin is there already, that one serves.
    runtime->getPluginRegistry().registerCreator(creator, creator.getPluginNamespace());
    said.clear();
    return runtime;
}

class TrtEngine final : public Engine {
public:
    explicit TrtEngine(std::string_view data)
        : runtime_(create_runtime()),
          engine_(runtime_->deserializeCudaEngine(data.data(), data.size())),
          create_(engine_ ? *engine_ : throw Error(reason())) {}

    std::size_t memory_bytes() const override { return static_cast<std::size_t>(engine_->getDeviceMemorySizeV2()); }
    std::unique_ptr<Execution> create_execution() const override {
        return std::make_unique<TrtExecution>(*engine_, create_);
    }

private:
    std::unique_ptr<nvinfer1::IRuntime> runtime_;
    std::unique_ptr<nvinfer1::ICudaEngine> engine_;
    ContextFactory create_;
};

class Library final : public TensorRt {
    std::string version() const override { return version_text(getInferLibVersion()); }
    std::unique_ptr<Engine> deserialize(std::string_view engine) const override {
        return std::make_unique<TrtEngine>(engine);
    }
};

}  // namespace
}  // namespace deploycc::tensorrt

const deploycc::TensorRt* deploycc::deploycc_tensorrt_1() {
    static const tensorrt::Library library;
    return &library;
}
