// Run a deploycc bundle: images in, detections out. docs/cpp.md is the manual.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#define DEPLOYCC_API __attribute__((visibility("default")))

struct CUstream_st;  // What both cudaStream_t and CUstream point to.

namespace deploycc {

// Every failure but running out of host memory. `what()` names the cause and the cure.
class DEPLOYCC_API Error : public std::runtime_error {
public:
    using std::runtime_error::runtime_error;
};

enum class Order { rgb, bgr };
enum class Memory { host, device };

// Three bytes a pixel, top row first. It does not own its pixels.
struct Image {
    const std::uint8_t* pixels = nullptr;
    int width = 0, height = 0;
    std::size_t row_bytes = 0;  // From one row to the next; 0 stands for 3 * width.
    Order order = Order::rgb;
    Memory memory = Memory::host;
};

// A binary mask over the original image. Only its window is stored, and outside that it is 0.
struct Mask {
    int left = 0, top = 0, width = 0, height = 0;  // The window.
    std::size_t row_bytes = 0;
    std::shared_ptr<const std::uint8_t> pixels;  // 0 or 1, from the window's top left.

    // x and y are in the original image.
    bool contains(int x, int y) const {
        if (x < left || y < top || x - left >= width || y - top >= height) return false;
        return pixels.get()[static_cast<std::size_t>(y - top) * row_bytes + static_cast<std::size_t>(x - left)] != 0;
    }
};

// Coordinates are pixels of the original image. A detection stays valid after its context and model are gone.
struct Detection {
    float x1 = 0, y1 = 0, x2 = 0, y2 = 0;
    float score = 0;
    int label = 0;                 // The source model's own, and an index into `Model::classes()`.
    Mask mask;                     // Empty unless `Model::has_masks()`.
    std::vector<float> polygon;    // x, y, x, y, ... for a model that predicts outlines.
    std::vector<float> keypoints;  // x, y, logit, x, y, logit, ... for a model that predicts them.
};

using Detections = std::vector<Detection>;  // Best first.

struct ModelOptions {
    int device = 0;         // The GPU's position in CUDA_VISIBLE_DEVICES.
    std::string precision;  // "int8", "fp16" or "fp32"; if empty, the first of these that is built.
};

// A bundle's engine on one GPU. Threads may share it, and copies share the engine.
class DEPLOYCC_API Model {
public:
    explicit Model(const std::string& bundle, const ModelOptions& options = {});
    Model(const Model&) = default;  // Declared so that moving copies too, and no Model is ever empty.
    Model& operator=(const Model&) = default;

    const std::vector<std::string>& classes() const;
    bool has_masks() const;
    int max_batch() const;
    std::int64_t max_pixels() const;  // Of one image.
    std::string description() const;  // The engine, TensorRT and the GPU.

    // Throws, as `detect` would, unless the model takes an image of this size.
    void check_size(int width, int height) const;

    struct State;

private:
    friend class Context;
    std::shared_ptr<const State> state_;
};

struct ContextOptions {
    // A stream of the GPU's primary context, which must outlive the Context. Work already on it, such as making
    // a device image, ends before the image is read. If null, the context makes a stream that waits for no other.
    CUstream_st* stream = nullptr;
    bool graphs = true;  // Replay the engine as a CUDA graph, captured once for each batch size and canvas.
};

// Of the last call to `detect`.
struct Timing {
    double total_ms = 0;
    double waiting_ms = 0;  // Blocked on the GPU. The rest of the total is the host's overhead.
    bool graph = false;     // Whether the engine was replayed as a CUDA graph.
};

// The buffers and the stream that a run needs. Give each thread its own. It keeps its model alive.
class DEPLOYCC_API Context {
public:
    explicit Context(const Model& model, const ContextOptions& options = {});
    Context(Context&&) noexcept;
    Context& operator=(Context&&) noexcept;
    ~Context();

    // Returns when the results are on the host.
    Detections detect(const Image& image);
    // Any number of images of any sizes. Only those that are padded to the same canvas share a batch, so a
    // result does not depend on the other images.
    std::vector<Detections> detect_batch(const std::vector<Image>& images);

    Timing timing() const;

private:
    class Pipeline;
    std::unique_ptr<Pipeline> pipeline_;
};

}  // namespace deploycc
