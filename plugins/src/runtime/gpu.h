// A GPU, and RAII for what the runtime makes on it.
#pragma once

#include <functional>
#include <memory>
#include <string>

#include "plans/driver.h"

namespace deploycc {

// Holds a GPU's primary context, which TensorRT and the CUDA runtime share.
class Gpu {
public:
    explicit Gpu(int ordinal);
    Gpu(const Gpu&) = delete;
    ~Gpu();

    // Makes the context current on this thread, and then gives the host's own back.
    class Active {
    public:
        explicit Active(const Gpu& gpu);
        Active(const Active&) = delete;
        ~Active();
    };

    // Owns `value`, and calls `release` on it with the context current. The Gpu must outlive the result.
    template <class T, class Release>
    std::shared_ptr<T> own(T* value, Release release) const {
        return {value, [context = context_, release](T* owned) {
                    // A destructor cannot report, and at exit the driver may be gone and have freed it already.
                    if (cuda::driver().cuCtxPushCurrent.unchecked(context) != 0) return;
                    release(owned);
                    cuda::Handle popped = nullptr;
                    cuda::driver().cuCtxPopCurrent.unchecked(&popped);
                }};
    }

    template <class T>
    std::shared_ptr<T> own(std::unique_ptr<T> object) const {
        return own(object.release(), std::default_delete<T>());
    }

    // The next two, and making a Buffer, need the context to be current.
    std::shared_ptr<CUstream_st> create_stream() const;
    // What `enqueue` puts on the stream, as a graph that is ready to launch. Null if it cannot be captured.
    std::shared_ptr<void> capture(cuda::Stream stream, const std::function<void()>& enqueue) const;

    std::string description;

private:
    int device_ = 0;
    cuda::Handle context_ = nullptr;
};

// Device memory and, if it is mirrored, a pinned twin on the host. Copies between the two are asynchronous.
class Buffer {
public:
    Buffer() = default;
    Buffer(const Gpu& gpu, std::size_t bytes, bool mirrored);

    std::size_t bytes() const { return bytes_; }
    cuda::Address address() const { return reinterpret_cast<cuda::Address>(device_.get()); }
    std::uint8_t* host() const { return static_cast<std::uint8_t*>(host_.get()); }

    void upload(std::size_t start, std::size_t bytes, cuda::Stream stream) const;
    void download(std::size_t bytes, cuda::Stream stream) const;

private:
    std::size_t bytes_ = 0;
    std::shared_ptr<void> device_, host_;
};

}  // namespace deploycc
