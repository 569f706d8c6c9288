// One run of a plugin from the built library, in the order of calls that a loaded engine makes.
#include <NvInferRuntime.h>
#include <dlfcn.h>

#include <deploycc/deploycc.h>

#include <cstring>

using namespace nvinfer1;

// `described` holds each input's and then each output's type, format, rank and dimensions.
extern "C" DEPLOYCC_API const char* deploycc_enqueue(const char* library, const char* plan, const int* described,
                                                     int inputs, int outputs, void* const* tensors, void* workspace,
                                                     cudaStream_t stream) {
    std::vector<PluginTensorDesc> descriptors(static_cast<std::size_t>(inputs + outputs));
    for (auto& [dims, type, format, scale] : descriptors) {
        type = static_cast<DataType>(*described++);
        format = static_cast<TensorFormat>(*described++);
        dims.nbDims = *described++;
        for (int axis = 0; axis < dims.nbDims; ++axis) dims.d[axis] = *described++;
    }
    using GetCreators = IPluginCreatorV3One* const* (*)(int&);
    int count = 0;
    auto* const creator = reinterpret_cast<GetCreators>(dlsym(dlopen(library, RTLD_NOW), "getCreators"))(count)[0];
    const PluginField field("plan", plan, PluginFieldType::kINT8, static_cast<int>(std::strlen(plan)));
    const PluginFieldCollection fields{1, &field};
    const std::unique_ptr<IPluginV3> created(creator->createPlugin("node", &fields, TensorRTPhase::kRUNTIME));
    if (!created) return "createPlugin failed";

    const auto runtime = [](const std::unique_ptr<IPluginV3>& plugin) {
        return static_cast<IPluginV3OneRuntime*>(plugin->getCapabilityInterface(PluginCapabilityType::kRUNTIME));
    };
    const std::unique_ptr<IPluginV3> attached(runtime(created)->attachToContext(nullptr));
    const PluginTensorDesc *in = descriptors.data(), *out = in + inputs;
    if (runtime(attached)->onShapeChange(in, inputs, out, outputs)) return "onShapeChange failed";
    return runtime(attached)->enqueue(in, out, tensors, tensors + inputs, workspace, stream) ? "enqueue failed"
                                                                                             : nullptr;
}
