// libdeploycc_register.so: registers the plugin as it is loaded, for hosts that only `dlopen` a library.
//
// It links no TensorRT, because it must find the one that the host uses, full or lean.
#include <dlfcn.h>

#include "tensorrt/plugin.h"

namespace deploycc::tensorrt {
namespace {

// Returns how many libraries it could open with these flags.
int register_with_libraries(int flags) {
    static auto& creator = *new Creator;  // A registry may use it until the process is gone.
    int opened = 0;
    for (const char* name : kLibraries) {
        void* const library = dlopen(text(name, ".", NV_TENSORRT_MAJOR).c_str(), flags);
        if (!library) continue;
        ++opened;
        const auto version = reinterpret_cast<decltype(&getInferLibVersion)>(dlsym(library, "getInferLibVersion"));
        const auto registry = reinterpret_cast<decltype(&getPluginRegistry)>(dlsym(library, "getPluginRegistry"));
        if (!version || !registry || !suits(version())) return 0;
        registry()->registerCreator(creator, creator.getPluginNamespace());  // False if it is there already.
    }
    return opened;
}

[[gnu::constructor]] void register_plugin() noexcept {
    try {
        if (register_with_libraries(RTLD_LAZY | RTLD_NOLOAD) || register_with_libraries(RTLD_LAZY)) return;
        fail("libdeploycc_register.so was built for ", kTitle, " ", version_text(kHeaderVersion),
             ", and this program has no TensorRT that suits it, so the plugin is not registered. "
             "Run `deploycc build-plugins` with the headers of this program's TensorRT.");
    } catch (const std::exception& error) {
        report_to_stderr(error.what());
    }
}

}  // namespace
}  // namespace deploycc::tensorrt
