#pragma once

#include <mutex>

#include "plans/launcher.h"
#include "runtime/bundle.h"
#include "runtime/engine.h"
#include "runtime/gpu.h"

namespace deploycc {

// What every context of a model shares.
struct Model::State {
    State(const std::string& folder, const ModelOptions& options);

    const Bundle bundle;
    const EngineRecord& record;
    const RuntimePlans plans;
    std::optional<Gpu> gpu;
    std::optional<Launcher> resize, place, paste;
    std::shared_ptr<Engine> engine;
    std::string description;
    // Held while an execution is made and first run, when TensorRT-RTX compiles kernels into a shared cache.
    mutable std::mutex preparing;
};

}  // namespace deploycc
