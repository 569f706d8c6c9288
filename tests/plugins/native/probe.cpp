// The executor and the runtime behind C functions, for bench/gpu/cpp_probe.py. Each returns null or an error.
#include <algorithm>

#include "plans/json.h"
#include "plans/launcher.h"

using namespace deploycc;

namespace {

template <class Work>
const char* guarded(const Work& work) {
    static thread_local std::string message;
    try {
        work();
        return nullptr;
    } catch (const std::exception& error) {
        return (message = error.what()).c_str();
    }
}

}  // namespace

extern "C" {

// `shapes` holds each input's rank and then its dimensions. `names` and `values` are the plan's parameters.
DEPLOYCC_API const char* deploycc_launch(const char* json, std::size_t variant, const std::int64_t* shapes,
                                         std::size_t parameters, const char* const* names, const std::int64_t* values,
                                         const cuda::Address* tensors, cuda::Address workspace, cuda::Stream stream) {
    return guarded([&] {
        const Plan plan = read_plan(Json::parse(json), {names, names + parameters});
        Sizes sizes{};
        for (std::size_t at = 0; at < plan.inputs.size(); ++at, shapes += 1 + *shapes) {
            plan.bind(at, {shapes + 1, static_cast<std::size_t>(*shapes)}, sizes);
        }
        for (std::size_t at = 0; at < parameters; ++at) plan.set(names[at], values[at], sizes);
        Addresses addresses{};
        std::copy_n(tensors, plan.inputs.size() + plan.outputs.size(), addresses.begin());
        Launcher(plan).launch(plan.variants.at(variant), addresses, sizes, workspace, stream);
    });
}

DEPLOYCC_API const char* deploycc_open_model(const char* bundle, int device, Model** model) {
    return guarded([&] { *model = new Model(bundle, {device, ""}); });
}

DEPLOYCC_API const char* deploycc_open_context(const Model* model, cuda::Stream stream, bool graphs,
                                               Context** context) {
    return guarded([&] { *context = new Context(*model, {stream, graphs}); });
}

DEPLOYCC_API const char* deploycc_close(Model* model, Context* context) {
    delete model;
    delete context;
    return nullptr;
}

// `emit` gets each detection: its image, its box and score, its label and window, and its crop.
using Emit = void (*)(std::size_t, const float*, const int*, const std::uint8_t*, std::size_t);

DEPLOYCC_API const char* deploycc_detect(Context* context, const Image* images, std::size_t count, Emit emit) {
    return guarded([&] {
        const auto results = context->detect_batch({images, images + count});
        for (std::size_t at = 0; at < count; ++at) {
            for (const auto& [x1, y1, x2, y2, score, label, mask, polygon, keypoints] : results[at]) {
                const float reals[] = {x1, y1, x2, y2, score};
                const int integers[] = {label, mask.left, mask.top, mask.left + mask.width, mask.top + mask.height};
                emit(at, reals, integers, mask.pixels.get(), mask.row_bytes);
            }
        }
    });
}
}
