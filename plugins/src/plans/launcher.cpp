#include "plans/launcher.h"

#include <algorithm>
#include <limits>
#include <mutex>
#include <tuple>

namespace deploycc {
namespace {

using cuda::driver;

constexpr int kDefaultSharedBytes = 48 * 1024;
constexpr unsigned kWarpThreads = 32;

// A kernel is loaded once for each CUDA context, however many plans and engines use it, and goes with that
// context. Unloading it sooner would wait for the GPU, and might come after the host has destroyed the context.
cuda::Handle load(const KernelImage& image) {
    static std::mutex mutex;
    static std::map<std::tuple<unsigned long long, std::string, std::string>, cuda::Handle> loaded;

    unsigned long long context = 0;  // Unlike its handle, a context's id is never used again.
    driver().cuCtxGetId(nullptr, &context);
    const std::lock_guard lock(mutex);
    auto& [key, function] = *loaded.try_emplace({context, image.cubin, image.entry}).first;
    if (!function) {
        cuda::Handle module = nullptr;
        driver().cuModuleLoadData(&module, std::get<1>(key).data());
        driver().cuModuleGetFunction(&function, module, image.entry.c_str());
    }
    if (image.shared_bytes > kDefaultSharedBytes) {
        driver().cuFuncSetAttribute(function, cuda::kFunctionMaxSharedBytes, image.shared_bytes);
    }
    return function;
}

}  // namespace

Launcher::Launcher(const Plan& plan) : plan_(plan) {
    int device = 0;
    driver().cuCtxGetDevice(&device);
    const int sm = cuda::architecture(device);
    for (const auto& kernel : plan.kernels) {
        const KernelImage& image = kernel.image_for(sm);
        kernels_.push_back({&image, load(image)});
    }
}

void Launcher::launch(const Variant& variant, Addresses addresses, const Sizes& sizes, cuda::Address workspace,
                      cuda::Stream stream) const {
    cuda::Address* const scratch = addresses.data() + plan_.inputs.size() + plan_.outputs.size();
    plan_.workspace(sizes, scratch);
    std::for_each(scratch, scratch + plan_.scratch.size(), [workspace](auto& offset) { offset += workspace; });

    const auto int32 = [&](const Expr& expr, std::int64_t least) {
        const std::int64_t value = expr.evaluate(sizes);
        if (value < least || value > std::numeric_limits<std::int32_t>::max()) {
            fail(plan_.op, " cannot launch with a size of ", value, ". Use smaller images or a smaller batch.");
        }
        return value;
    };
    for (const auto& launch : variant.launches) {
        std::array<unsigned, 3> grid{};
        for (std::size_t axis = 0; axis < 3; ++axis) grid[axis] = static_cast<unsigned>(int32(launch.grid[axis], 0));
        if (std::count(grid.begin(), grid.end(), 0U)) continue;

        // Eight bytes for each argument: GPUs are little-endian, so an int32 is read from the first four.
        const auto [image, function] = kernels_[launch.kernel];
        std::array<std::uint64_t, kMaxParameters> values;
        std::array<void*, kMaxParameters> pointers;
        for (std::size_t at = 0; at < image->parameters; ++at) {
            pointers[at] = &values[at];
            values[at] = 0;
            if (at >= launch.arguments.size()) continue;
            const Argument& argument = launch.arguments[at];
            values[at] = argument.is_pointer ? addresses[argument.slot]
                                             : static_cast<std::uint64_t>(int32(argument.value, INT32_MIN));
        }
        const unsigned threads = kWarpThreads * static_cast<unsigned>(plan_.kernels[launch.kernel].warps);
        driver().cuLaunchKernel(function, grid[0], grid[1], grid[2], threads, 1, 1,
                                static_cast<unsigned>(image->shared_bytes), stream, pointers.data(), nullptr);
    }
}

}  // namespace deploycc
