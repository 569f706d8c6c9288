// The generic IPluginV3. It has the Python adapter's names and field, so either loads the other's engines.
#pragma once

#include "tensorrt/versions.h"

namespace deploycc::tensorrt {

// TensorRT learns only that a plugin's call failed. This is told why, on the calling thread.
using Reporter = void (*)(const char* message) noexcept;

void report_to_stderr(const char* message) noexcept;

class Creator final : public nvinfer1::IPluginCreatorV3One {
public:
    explicit Creator(Reporter report = report_to_stderr) noexcept;

    nvinfer1::IPluginV3* createPlugin(const char* name, const nvinfer1::PluginFieldCollection* fields,
                                      nvinfer1::TensorRTPhase phase) noexcept override;
    const nvinfer1::PluginFieldCollection* getFieldNames() noexcept override { return &fields_; }
    const char* getPluginName() const noexcept override;
    const char* getPluginVersion() const noexcept override;
    const char* getPluginNamespace() const noexcept override;

private:
    Reporter report_;
    nvinfer1::PluginField field_;
    nvinfer1::PluginFieldCollection fields_{1, &field_};
};

}  // namespace deploycc::tensorrt
