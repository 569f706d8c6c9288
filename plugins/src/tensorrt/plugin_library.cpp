// libdeploycc_plugins.so: the two functions that TensorRT's `loadLibrary` looks for.
#include "tensorrt/plugin.h"

// The logger's interface differs between versions, so it is never used.
extern "C" DEPLOYCC_API void setLoggerFinder(nvinfer1::ILoggerFinder*) {}

extern "C" DEPLOYCC_API nvinfer1::IPluginCreatorInterface* const* getCreators(std::int32_t& count) {
    static deploycc::tensorrt::Creator creator;
    static nvinfer1::IPluginCreatorInterface* const creators[] = {&creator};
    count = 1;
    return creators;
}
