// TensorRT's own API over the stand-in engine, so that src/tensorrt/engine.cpp runs too.
//
// TensorRT's classes forward to interfaces with scores of pure virtual functions, which change with each version.
// So these objects have hand-made virtual tables, in the Itanium ABI, and calling any other function crashes.
#include <algorithm>
#include <cstring>

#include "runtime/engine.h"
#include "tensorrt/versions.h"

using namespace nvinfer1;
using namespace nvinfer1::apiv;
using deploycc::tensorrt::kTypes;

const deploycc::TensorRt* stand_in();

namespace {

// One object plays both an `I` class, whose only member points to its `V` interface, and that interface.
struct Object {
    explicit Object(std::shared_ptr<void> held = {}) : state(std::move(held)) {
        slots[1] = reinterpret_cast<void*>(+[](Object* self) { delete self; });  // The deleting destructor.
    }

    template <class Method, class Function>
    Object* on(Method method, Function function) {
        std::size_t offset = 0;  // A pointer to a virtual function starts with its byte offset, or that plus 1.
        std::memcpy(&offset, &method, sizeof offset);
        slots[offset / sizeof(void*)] = reinterpret_cast<void*>(+function);
        return this;
    }

    template <class T>
    T& get() const {
        return *static_cast<T*>(state.get());
    }

    void** table = slots;
    Object* implementation = this;
    void* slots[128] = {};
    std::shared_ptr<void> state;
};

ILogger* logger;
bool registered;

template <class Work>
auto logging(const Work& work) -> decltype(work()) {
    try {
        return work();
    } catch (const deploycc::Error& error) {
        logger->log(ILogger::Severity::kINFO, "chatter");
        logger->log(ILogger::Severity::kERROR, error.what());
        return {};
    }
}

struct EngineState {
    std::unique_ptr<deploycc::Engine> engine;
    std::vector<deploycc::Tensor> outputs;
};

struct ContextState {
    std::unique_ptr<deploycc::Execution> execution;
    std::vector<deploycc::Tensor> outputs;
};

const deploycc::Tensor* named(const std::vector<deploycc::Tensor>& tensors, const char* name) {
    const auto found = std::find_if(tensors.begin(), tensors.end(), [&](const auto& one) { return one.name == name; });
    return found == tensors.end() ? nullptr : &*found;
}

Object* create_context(Object* engine) {
    auto execution = engine->get<EngineState>().engine->create_execution();
    return (new Object(std::make_shared<ContextState>(ContextState{std::move(execution), {}})))
        ->on(&VExecutionContext::setInputShape,
             [](Object* self, const char* name, const Dims& dims) {
                 auto& [run, outputs] = self->get<ContextState>();
                 outputs = run->reshape({{name, {}, deploycc::tensorrt::shape_of(dims)}});
                 return true;
             })
        ->on(&VExecutionContext::getTensorShape,
             [](Object* self, const char* name) {
                 const deploycc::Shape& shape = named(self->get<ContextState>().outputs, name)->shape;
                 Dims dims{static_cast<int>(shape.rank), {}};
                 std::copy(shape.begin(), shape.end(), dims.d);
                 return dims;
             })
        ->on(&VExecutionContext::setTensorAddress,
             [](Object* self, const char* name, deploycc::cuda::Address address) {
                 return self->get<ContextState>().execution->bind(name, address), true;
             })
        ->on(&VExecutionContext::setDeviceMemoryV2,
             [](Object* self, deploycc::cuda::Address address, std::size_t bytes) {
                 self->get<ContextState>().execution->use_memory(address, bytes);
             })
        ->on(&VExecutionContext::enqueueV3, [](Object* self, cudaStream_t stream) {
            return logging([&] { return self->get<ContextState>().execution->enqueue(stream), true; });
        });
}

// Its first tensor is `images`, and the rest are the outputs.
Object* create_engine(std::string_view data) {
    if (!registered) deploycc::fail("The plugin is not registered.");
    auto state = std::make_shared<EngineState>(EngineState{stand_in()->deserialize(data), {}});
    state->outputs = state->engine->create_execution()->reshape({{"images", {}, {1, 3, 64, 64}}});
    return (new Object(state))
        ->on(&VCudaEngine::getDeviceMemorySizeV2,
             [](Object* self) { return self->get<EngineState>().engine->memory_bytes(); })
        ->on(&VCudaEngine::getNbIOTensors, [](Object* self) { return self->get<EngineState>().outputs.size() + 1; })
        ->on(&VCudaEngine::getIOTensorName,
             [](Object* self, unsigned at) {
                 return at ? self->get<EngineState>().outputs[at - 1].name.c_str() : "images";
             })
        ->on(&VCudaEngine::getTensorIOMode,
             [](Object* self, const char* name) {
                 return named(self->get<EngineState>().outputs, name) ? TensorIOMode::kOUTPUT : TensorIOMode::kINPUT;
             })
        ->on(&VCudaEngine::getTensorDataType,
             [](Object* self, const char* name) {
                 const auto* output = named(self->get<EngineState>().outputs, name);
                 if (output) return kTypes[static_cast<int>(output->dtype)];
                 return std::string(name) == "images" ? DataType::kFLOAT : DataType::kINT32;
             })
#ifdef TRT_MAJOR_RTX
        ->on(&VCudaEngine::createExecutionContextWithRuntimeConfig, create_context)
        ->on(&VCudaEngine::createRuntimeConfig, [](Object*) {
            const auto accept = [](Object*) { return true; };
            return (new Object)
                ->on(&VRuntimeConfig::setExecutionContextAllocationStrategy, accept)
                ->on(&VRuntimeConfig::setDynamicShapesKernelSpecializationStrategy, accept)
                ->on(&VRuntimeConfig::setRuntimeCache, accept)
                ->on(&VRuntimeConfig::createRuntimeCache, [](Object*) { return new Object; });
        });
#else
        ->on(&VCudaEngine::createExecutionContext, create_context);
#endif
}

}  // namespace

extern "C" std::int32_t getInferLibVersion() noexcept { return NV_TENSORRT_VERSION; }

extern "C" void* createInferRuntime_INTERNAL(void* given, std::int32_t) noexcept {
    logger = static_cast<ILogger*>(given);
    registered = false;
    using Register = bool (IPluginRegistry::*)(IPluginCreatorInterface&, const char*);
    const auto registry = std::make_shared<Object>();
    registry->on(
        Register{&IPluginRegistry::registerCreator}, [](Object*, IPluginCreatorV3One* creator, const char* space) {
            return registered = deploycc::text(space, "::", creator->getPluginName()) == "deploycc::LaunchPlan";
        });
    using Deserialize = ICudaEngine* (VRuntime::*)(const void*, std::size_t);
    return (new Object(registry))
        ->on(&VRuntime::getPluginRegistry, [](Object* self) { return self->state.get(); })
        ->on(Deserialize{&VRuntime::deserializeCudaEngine}, [](Object*, const char* data, std::size_t bytes) {
            return logging([&] { return create_engine({data, bytes}); });
        });
}
