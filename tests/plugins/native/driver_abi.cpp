// Compiles only if plans/driver.h agrees with NVIDIA's headers. `functions.h` pairs each function with the
// typedef that `cuGetProcAddress` gives for our API version.
#include "plans/driver.h"

#include <cudaTypedefs.h>

#include <type_traits>

using namespace deploycc::cuda;

template <class A, class B>
constexpr bool alike = sizeof(A) == sizeof(B) && std::is_pointer_v<A> == std::is_pointer_v<B>;

template <class A, class B>
constexpr bool alike<A*, B*> = [] {
    if constexpr (std::is_scalar_v<A> && std::is_scalar_v<B>) return alike<A, B>;
    return true;  // Opaque.
}();

template <class... Ours, class... Theirs>
constexpr bool agree(int (*)(Ours...), CUresult (*)(Theirs...)) {
    return (alike<Ours, Theirs> && ...);
}

#define AGREE(theirs, ...) static_assert(agree(static_cast<int (*)(__VA_ARGS__)>(nullptr), theirs{}), #theirs);
#include "functions.h"

static_assert(kDeviceMajor == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
static_assert(kDeviceMinor == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
static_assert(kFunctionMaxSharedBytes == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES);
static_assert(kPointerOnDevice == CU_POINTER_ATTRIBUTE_DEVICE_POINTER);
static_assert(kStreamNonBlocking == CU_STREAM_NON_BLOCKING);
static_assert(kCaptureThreadLocal == CU_STREAM_CAPTURE_MODE_THREAD_LOCAL);
static_assert(std::is_same_v<Stream, CUstream>);
