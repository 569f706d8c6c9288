#include "plans/driver.h"

#include <dlfcn.h>

#include "plans/fail.h"

namespace deploycc::cuda {
namespace {

Driver open_driver() {
    void* const library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
    if (!library) {
        fail("No NVIDIA driver was found (", dlerror(), "). Install one, or give this container access to the GPU.");
    }
    using Lookup = int (*)(const char*, void**, int, std::uint64_t, int*);
    const auto lookup = reinterpret_cast<Lookup>(dlsym(library, "cuGetProcAddress_v2"));
    const auto resolve = [lookup](auto& function) {
        void* address = nullptr;
        if (!lookup || lookup(function.name, &address, kApiVersion, 0, nullptr) != 0 || !address) {
            fail("The NVIDIA driver lacks CUDA 12's ", function.name, ". Install driver 525 or later.");
        }
        function.unchecked = reinterpret_cast<decltype(function.unchecked)>(address);
    };
    Driver result;
#define DEPLOYCC_RESOLVE(function, ...) resolve(result.function);
    DEPLOYCC_DRIVER_FUNCTIONS(DEPLOYCC_RESOLVE)
#undef DEPLOYCC_RESOLVE
    return result;
}

}  // namespace

const Driver& driver() {
    static const Driver opened = open_driver();
    return opened;
}

int architecture(int device) {
    int major = 0, minor = 0;
    driver().cuDeviceGetAttribute(&major, kDeviceMajor, device);
    driver().cuDeviceGetAttribute(&minor, kDeviceMinor, device);
    return 10 * major + minor;
}

void failed(const char* function, int status) {
    constexpr int out_of_memory = 2;
    const char* meaning = nullptr;
    driver().cuGetErrorString.unchecked(status, &meaning);
    fail(function, " failed with CUDA error ", status, ": ", meaning ? meaning : "unknown", ".",
         status == out_of_memory ? " Free some GPU memory, or use fewer contexts or a lower --max-batch." : "");
}

}  // namespace deploycc::cuda
