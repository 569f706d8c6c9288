#include "runtime/runner.h"

#include <algorithm>
#include <utility>

namespace deploycc {
namespace {

constexpr std::size_t kMaxShapes = 64;  // Photos of every aspect ratio give about 40 canvases.

View view_of(const Tensor& tensor, std::size_t batch, cuda::Address address) {
    if (tensor.shape.rank == 0 || static_cast<std::size_t>(tensor.shape.dims[0]) != batch) {
        fail("The engine's ", tensor.name, " is not batch first. Rebuild it with `deploycc build-engine`.");
    }
    const Shape part(tensor.shape.begin() + 1, tensor.shape.rank - 1);
    return {tensor.dtype, part, address, part.bytes(tensor.dtype)};
}

}  // namespace

Runner::Runner(const Model::State& model, const ContextOptions& options)
    : model_(model),
      own_stream_(model.gpu->create_stream()),
      stream_(options.stream ? options.stream : own_stream_.get()),
      capture_(options.graphs && model.record.plugins > 0) {  // Without plugins, NMS is a loop on the host.
    const std::lock_guard lock(model.preparing);
    const auto batch = static_cast<std::size_t>(model.bundle.limits.max_batch);
    spare_ = model.gpu->own(model.engine->create_execution());

    // Lay out two blocks: the small tensors that the host reads, and those that stay on the GPU.
    std::size_t small_bytes = 0, large_bytes = 0;
    std::vector<std::pair<View*, const Buffer*>> homes;
    const auto add = [&](const std::string& name, View view, bool small) {
        if (largest_.count(name)) return;
        std::size_t& used = small ? small_bytes : large_bytes;
        view.address = std::exchange(used, used + round_up(batch * view.step));
        homes.emplace_back(&(largest_[name] = view), small ? &small_ : &large_);
    };
    for (const auto& tensor : reshape(*spare_, batch, model.bundle.limits.max_canvas)) {
        const bool small = tensor.name == "count" || tensor.name == "scores" || tensor.name == "labels";
        add(tensor.name, view_of(tensor, batch, 0), small);
    }
    add("source_sizes", {DType::int32, {2}, 0, 8}, false);  // The resize writes it even if the engine does not read it.
    for (const auto& slot : model.plans.place.outputs) {
        const Shape shape = slot.dims({});
        add(slot.name, {slot.dtype, shape, 0, round_up(shape.bytes(slot.dtype))}, true);
    }
    small_ = Buffer(*model.gpu, small_bytes, true);
    large_ = Buffer(*model.gpu, large_bytes, false);
    scratch_ = Buffer(*model.gpu, model.engine->memory_bytes(), false);
    for (const auto& [view, home] : homes) view->address += home->address();
}

// Returns the inputs and the outputs.
std::vector<Tensor> Runner::reshape(Execution& execution, std::size_t batch, Size canvas) const {
    const auto images = static_cast<std::int64_t>(batch);
    std::vector<Tensor> inputs;
    for (const auto& name : model_.bundle.inputs) {
        inputs.push_back(name == "images" ? Tensor{name, DType::float32, {images, 3, canvas.height, canvas.width}}
                                          : Tensor{name, DType::int32, {images, 2}});
    }
    std::vector<Tensor> tensors = execution.reshape(inputs);
    tensors.insert(tensors.end(), inputs.begin(), inputs.end());
    return tensors;
}

Runner::Shaped& Runner::shaped(std::size_t batch, Size canvas) {
    const Shape images{static_cast<std::int64_t>(batch), canvas.height, canvas.width};
    const auto found =
        std::find_if(ready_.begin(), ready_.end(), [&](const auto& one) { return one.images == images; });
    if (found != ready_.end()) {
        ready_.splice(ready_.begin(), ready_, found);
        return ready_.front();
    }
    if (ready_.size() == kMaxShapes) ready_.pop_back();

    const std::lock_guard lock(model_.preparing);
    Shaped made{images, largest_, spare_ ? std::move(spare_) : model_.gpu->own(model_.engine->create_execution()), {}};
    made.execution->use_memory(scratch_.address(), scratch_.bytes());
    for (const auto& tensor : reshape(*made.execution, batch, canvas)) {
        View& view = made.views.at(tensor.name);
        view = view_of(tensor, batch, view.address);
        made.execution->bind(tensor.name, view.address);
    }
    return ready_.emplace_front(std::move(made));
}

void Runner::enqueue(Shaped& shaped) {
    if (shaped.graph) return cuda::driver().cuGraphLaunch(shaped.graph.get(), stream_);
    if (shaped.has_run) return shaped.execution->enqueue(stream_);

    // The first run after a change of shape does set-up that cannot be captured. It gives this call's result.
    const std::lock_guard lock(model_.preparing);
    shaped.execution->enqueue(stream_);
    shaped.has_run = true;
    if (!capture_) return;
    cuda::driver().cuStreamSynchronize(stream_);
    // On our own stream, since the caller's may be the legacy one or get work from other threads.
    shaped.graph = model_.gpu->capture(own_stream_.get(), [&] { shaped.execution->enqueue(own_stream_.get()); });
    capture_ = shaped.graph != nullptr;
}

}  // namespace deploycc
