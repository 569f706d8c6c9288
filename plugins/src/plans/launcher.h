// Launch a compiled plan on the GPU.
#pragma once

#include "plans/driver.h"
#include "plans/plan.h"

namespace deploycc {

// Those of a plan's inputs and then its outputs.
using Addresses = std::array<cuda::Address, kMaxSlots>;

class Launcher {
public:
    // Loads the kernels into the current CUDA context. The plan must outlive the launcher.
    explicit Launcher(const Plan& plan);

    const Plan& plan() const { return plan_; }

    // Only queues work: it neither allocates nor waits, so it can be captured in a CUDA graph.
    void launch(const Variant& variant, Addresses addresses, const Sizes& sizes, cuda::Address workspace,
                cuda::Stream stream) const;

private:
    struct Loaded {
        const KernelImage* image;
        cuda::Handle function;
    };

    const Plan& plan_;
    std::vector<Loaded> kernels_;
};

}  // namespace deploycc
