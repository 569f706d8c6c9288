// Runs a model's engine on fixed device buffers, replaying one CUDA graph for each input shape.
#pragma once

#include <list>

#include "runtime/model.h"

namespace deploycc {

// A tensor as the kernels around the engine see it: one image at a time.
struct View {
    DType dtype = DType::uint8;
    Shape shape;                // Of one image's part.
    cuda::Address address = 0;  // Of the first image's.
    std::size_t step = 0;       // From one image's to the next.
};

using Views = std::map<std::string, View>;

// Make and use it while the GPU's context is current.
class Runner {
public:
    // What one batch size and canvas need. A graph is valid only while its execution is left as it was.
    struct Shaped {
        Shape images;
        Views views;  // The engine's inputs and outputs, and the outputs of the `place` plan.
        std::shared_ptr<Execution> execution;
        std::shared_ptr<void> graph;
        bool has_run = false;
    };

    Runner(const Model::State& model, const ContextOptions& options);

    cuda::Stream stream() const { return stream_; }
    // The result is valid until the next call. The stream must be idle.
    Shaped& shaped(std::size_t batch, Size canvas);
    void enqueue(Shaped& shaped);

    // Queues one copy to the host of `count`, `scores`, `labels` and the outputs of the `place` plan.
    void download() const { small_.download(small_.bytes(), stream_); }
    // One image's part of one of those, once the copy has ended. Null for any other tensor.
    const void* on_host(const View& view, std::size_t image) const {
        const std::size_t start = view.address - small_.address();
        return start < small_.bytes() ? small_.host() + start + image * view.step : nullptr;
    }

private:
    std::vector<Tensor> reshape(Execution& execution, std::size_t batch, Size canvas) const;

    const Model::State& model_;
    std::shared_ptr<CUstream_st> own_stream_;
    cuda::Stream stream_;
    bool capture_;
    Buffer small_, large_, scratch_;
    Views largest_;
    std::shared_ptr<Execution> spare_;
    std::list<Shaped> ready_;  // The most recently used is first.
};

}  // namespace deploycc
