#include "runtime/model.h"

#include <dlfcn.h>

#include <cstring>

namespace deploycc {
namespace {

// The module is looked for where the loader looks, and then beside this library. It is never closed.
const TensorRt& open_tensorrt(const EngineRecord& record) {
    const std::string module = text("libdeploycc_", record.library, ".so");
    void* handle = dlopen(module.c_str(), RTLD_NOW | RTLD_LOCAL);
    if (Dl_info self; !handle && dladdr(reinterpret_cast<void*>(&open_tensorrt), &self)) {
        handle = dlopen(std::filesystem::path(self.dli_fname).replace_filename(module).c_str(), RTLD_NOW | RTLD_LOCAL);
    }
    void* const entry = handle ? dlsym(handle, "deploycc_tensorrt_1") : nullptr;
    if (entry) return *reinterpret_cast<decltype(&deploycc_tensorrt_1)>(entry)();
    const std::string cause = dlerror();
    fail(record.engine, " needs ", record.title, " ", record.version, ", and a library is missing (", cause, "). ",
         cause.find(module) == cause.npos
             ? "Install that TensorRT, or add its folder to LD_LIBRARY_PATH."
             : "Build deploycc's C++ libraries with TENSORRT_ROOT naming that TensorRT's headers and libraries.");
}

}  // namespace

Model::State::State(const std::string& folder, const ModelOptions& options)
    : bundle(folder), record(bundle.choose_engine(options.precision)), plans(bundle.read_plans(record)) {
    const std::string data = bundle.read(record.engine);
    const TensorRt& tensorrt = open_tensorrt(record);
    const Gpu::Active active(gpu.emplace(options.device));
    resize.emplace(plans.resize);
    place.emplace(plans.place);
    if (plans.paste) paste.emplace(*plans.paste);

    const std::string here = text(record.title, " ", tensorrt.version(), " on ", gpu->description);
    try {
        engine = gpu->own(tensorrt.deserialize(data));
    } catch (const Error& error) {
        if (std::strstr(error.what(), "driver version is insufficient")) {
            fail("The NVIDIA driver is too old for ", here, ": ", error.what(), ". Install a newer driver.");
        }
        fail(record.engine, " was built with ", record.title, " ", record.version, " for ", record.targets,
             ", and does not load with ", here, ": ", error.what(), ". Rebuild it here with `deploycc build-engine ",
             folder, " --precision ", record.precision, "`.");
    }
    description = text(record.engine, " with ", here);
}

Model::Model(const std::string& bundle, const ModelOptions& options)
    : state_(std::make_shared<const State>(bundle, options)) {}

const std::vector<std::string>& Model::classes() const { return state_->bundle.classes; }
bool Model::has_masks() const { return state_->bundle.has_masks(); }
int Model::max_batch() const { return state_->bundle.limits.max_batch; }
std::int64_t Model::max_pixels() const { return state_->bundle.limits.max_pixels; }
std::string Model::description() const { return state_->description; }
void Model::check_size(int width, int height) const { state_->bundle.measure({height, width}); }

}  // namespace deploycc
