// From images to detections. Pixels go up as bytes, and only the crops of real detections come back.
// It knows no family: the bundle's plans name the tensors that they read and write.
#include <algorithm>
#include <chrono>
#include <cstring>

#include "runtime/runner.h"

namespace deploycc {
namespace {

using Clock = std::chrono::steady_clock;
using cuda::driver;

constexpr std::size_t kChannels = 3, kCropRowAlignment = 16;
constexpr const char* kRebuild = " Rebuild the engine with `deploycc build-engine`.";

double milliseconds_since(Clock::time_point start) {
    return std::chrono::duration<double, std::milli>(Clock::now() - start).count();
}

// One image on its way through a batch.
struct Frame {
    Image image;
    Geometry geometry;
    Detections* result;
    std::size_t count = 0, crop_start = 0, crop_bytes = 0;

    std::size_t packed_row() const { return kChannels * static_cast<std::size_t>(image.width); }
    std::size_t packed_bytes() const { return packed_row() * static_cast<std::size_t>(image.height); }
};

Frame frame_of(Image image, const Bundle& bundle, Detections& result) {
    Frame frame{image, bundle.measure({image.height, image.width}), &result};
    if (!image.pixels) fail("An image's pixels are null. Set Image::pixels.");
    if (!image.row_bytes) frame.image.row_bytes = frame.packed_row();
    if (frame.image.row_bytes < frame.packed_row() || frame.image.row_bytes > INT32_MAX) {
        fail("An image ", image.width, " pixels wide has rows of ", frame.image.row_bytes, " bytes. Give three bytes ",
             "a pixel, top row first, and a row_bytes of 0 or at least ", frame.packed_row(), ".");
    }
    // A kernel that read a host pointer would spoil the GPU's context for the whole process.
    cuda::Address mapped = 0;
    const auto address = reinterpret_cast<cuda::Address>(image.pixels);
    if (image.memory == Memory::device &&
        driver().cuPointerGetAttribute.unchecked(&mapped, cuda::kPointerOnDevice, address) != 0) {
        fail("An image is marked Memory::device, but the model's GPU cannot read its pixels. Use Memory::host.");
    }
    return frame;
}

const View& view_named(const Views& views, const std::string& name, DType dtype) {
    const auto found = views.find(name);
    if (found == views.end() || found->second.dtype != dtype) {
        fail("The bundle's engine and kernels disagree about the tensor '", name, "'.", kRebuild);
    }
    return found->second;
}

}  // namespace

class Context::Pipeline {
public:
    Pipeline(std::shared_ptr<const Model::State> model, const ContextOptions& options)
        : model_(std::move(model)), runner_(*model_, options) {}

    std::vector<Detections> detect(const std::vector<Image>& images) {
        const auto start = Clock::now();
        timing = {};
        const Gpu::Active active(*model_->gpu);
        std::vector<Detections> results(images.size());
        std::map<std::pair<int, int>, std::vector<std::vector<Frame>>> batches;  // By canvas.
        for (std::size_t at = 0; at < images.size(); ++at) {
            const Frame frame = frame_of(images[at], model_->bundle, results[at]);
            auto& alike = batches[{frame.geometry.canvas.height, frame.geometry.canvas.width}];
            const auto full = static_cast<std::size_t>(model_->bundle.limits.max_batch);
            if (alike.empty() || alike.back().size() == full) alike.emplace_back();
            alike.back().push_back(frame);
        }
        try {
            for (auto& [canvas, alike] : batches) {
                for (auto& batch : alike) run(batch);
            }
        } catch (...) {
            driver().cuStreamSynchronize.unchecked(runner_.stream());  // Queued work uses the caller's images.
            throw;
        }
        timing.total_ms = milliseconds_since(start);
        return results;
    }

    Timing timing;

private:
    void run(std::vector<Frame>& frames) {
        Runner::Shaped& shaped = runner_.shaped(frames.size(), frames[0].geometry.canvas);
        Views& views = shaped.views;
        resize(frames, views);
        timing.graph = shaped.graph != nullptr;
        runner_.enqueue(shaped);
        for (std::size_t at = 0; at < frames.size(); ++at) launch(*model_->place, views, at, frames[at]);
        runner_.download();
        wait();  // How much there is to paste and fetch is known only now.

        for (std::size_t at = 0; at < frames.size(); ++at) {
            const std::int32_t count = *fetched<std::int32_t>(views, "count", DType::int32, 1, at);
            check_result(count >= 0 && count <= model_->bundle.max_detections);
            frames[at].count = static_cast<std::size_t>(count);
        }
        if (model_->paste) paste(frames, views);
        for (std::size_t at = 0; at < frames.size(); ++at) collect(frames[at], views, at);
    }

    void resize(const std::vector<Frame>& frames, Views& views) {
        std::size_t total = 0, start = 0;
        for (const auto& frame : frames) total += frame.image.memory == Memory::host ? frame.packed_bytes() : 0;
        grow(pixels_, total);
        for (std::size_t at = 0; at < frames.size(); ++at) {
            const Image& image = frames[at].image;
            auto address = reinterpret_cast<cuda::Address>(image.pixels);
            std::size_t row_bytes = image.row_bytes;
            if (image.memory == Memory::host) {
                row_bytes = frames[at].packed_row();
                address = pixels_.address() + start;
                for (std::size_t row = 0; row < static_cast<std::size_t>(image.height); ++row) {
                    std::memcpy(pixels_.host() + start + row * row_bytes, image.pixels + row * image.row_bytes,
                                row_bytes);
                }
                pixels_.upload(start, frames[at].packed_bytes(), runner_.stream());
                start += frames[at].packed_bytes();
            }
            views["pixels"] = {DType::uint8, {image.height, static_cast<std::int64_t>(row_bytes)}, address, 0};
            launch(*model_->resize, views, at, frames[at]);
        }
    }

    void paste(std::vector<Frame>& frames, Views& views) {
        std::size_t total = 0;
        for (std::size_t at = 0; at < frames.size(); ++at) {
            const std::int64_t bytes = fetched<std::int64_t>(views, "offsets", DType::int64, rows() + 1, at)[rows()];
            check_result(bytes >= 0 && bytes < std::int64_t{1} << 48);
            frames[at].crop_start = total;
            frames[at].crop_bytes = static_cast<std::size_t>(bytes);
            total += round_up(frames[at].crop_bytes);
        }
        if (!total) return;
        grow(crops_, total);
        for (std::size_t at = 0; at < frames.size(); ++at) {
            const Shape shape{static_cast<std::int64_t>(frames[at].crop_bytes)};
            views["crops"] = {DType::uint8, shape, crops_.address() + frames[at].crop_start, 0};
            launch(*model_->paste, views, at, frames[at]);
        }
        crops_.download(total, runner_.stream());
        wait();
    }

    void collect(const Frame& frame, const Views& views, std::size_t image) const {
        const Bundle& bundle = model_->bundle;
        const auto* boxes = fetched<float>(views, "placed", DType::float32, 4 * rows(), image);
        const auto* scores = fetched<float>(views, "scores", DType::float32, rows(), image);
        const auto* labels = fetched<std::int32_t>(views, "labels", DType::int32, rows(), image);
        Detections& found = *frame.result;
        found.reserve(frame.count);
        for (std::size_t at = 0; at < frame.count; ++at, boxes += 4) {
            check_result(labels[at] >= 0 && static_cast<std::size_t>(labels[at]) < bundle.classes.size());
            found.push_back({boxes[0], boxes[1], boxes[2], boxes[3], scores[at], labels[at], {}, {}, {}});
        }
        if (model_->paste) collect_masks(frame, views, image);
        if (bundle.form == Form::polygons || bundle.form == Form::keypoints) {
            const std::size_t bytes = view_named(views, "outlines", DType::float32).shape.bytes(DType::float32);
            const std::size_t each = bytes / sizeof(float) / rows();
            const auto* outlines = fetched<float>(views, "outlines", DType::float32, each * rows(), image);
            for (auto& detection : found) {
                (model_->paste ? detection.polygon : detection.keypoints).assign(outlines, outlines + each);
                outlines += each;
            }
        }
        if (bundle.form == Form::segments) {  // A segment that lay wholly in the canvas's padding is dropped.
            const auto vanished = [](const Detection& one) { return !one.mask.width || !one.mask.height; };
            found.erase(std::remove_if(found.begin(), found.end(), vanished), found.end());
        }
    }

    void collect_masks(const Frame& frame, const Views& views, std::size_t image) const {
        const auto* window = fetched<std::int32_t>(views, "windows", DType::int32, 4 * rows(), image);
        const auto* offset = fetched<std::int64_t>(views, "offsets", DType::int64, rows() + 1, image);
        // An image's masks share one copy, since the pinned buffer is used again.
        const std::shared_ptr<std::uint8_t[]> crops(new std::uint8_t[frame.crop_bytes]);
        std::copy_n(crops_.host() + frame.crop_start, frame.crop_bytes, crops.get());
        for (auto& detection : *frame.result) {
            const int x1 = window[0], y1 = window[1], x2 = window[2], y2 = window[3];
            check_result(0 <= x1 && x1 <= x2 && x2 <= frame.image.width);
            check_result(0 <= y1 && y1 <= y2 && y2 <= frame.image.height);
            const auto start = static_cast<std::size_t>(*offset++);
            const std::size_t row_bytes = round_up(static_cast<std::size_t>(x2 - x1), kCropRowAlignment);
            check_result(start <= frame.crop_bytes &&
                         row_bytes * static_cast<std::size_t>(y2 - y1) <= frame.crop_bytes - start);
            detection.mask = {x1, y1, x2 - x1, y2 - y1, row_bytes, {crops, crops.get() + start}};
            window += 4;
        }
    }

    // Launches a plan on one image's part of the tensors that it names.
    void launch(const Launcher& launcher, const Views& views, std::size_t image, const Frame& frame) const {
        const Plan& plan = launcher.plan();
        const auto& [source, size, canvas] = frame.geometry;
        const std::pair<const char*, std::int64_t> parameters[] = {{"height", size.height},
                                                                   {"width", size.width},
                                                                   {"source_height", source.height},
                                                                   {"source_width", source.width},
                                                                   {"canvas_height", canvas.height},
                                                                   {"canvas_width", canvas.width},
                                                                   {"count", frame.count},
                                                                   {"crop_bytes", frame.crop_bytes},
                                                                   {"bgr", frame.image.order == Order::bgr}};
        Sizes sizes{};
        for (const auto& [name, value] : parameters) plan.set(name, value, sizes);
        Addresses addresses{};
        for (std::size_t at = 0; at < plan.inputs.size() + plan.outputs.size(); ++at) {
            const bool is_input = at < plan.inputs.size();
            const Slot& slot = is_input ? plan.inputs[at] : plan.outputs[at - plan.inputs.size()];
            const View& view = view_named(views, slot.name, slot.dtype);
            if (is_input) plan.bind(at, view.shape, sizes);
            if (!(slot.dims(sizes) == view.shape))
                fail(plan.op, " does not fit the tensor '", slot.name, "'.", kRebuild);
            addresses[at] = view.address + image * view.step;
        }
        launcher.launch(plan.variants[0], addresses, sizes, 0, runner_.stream());
    }

    template <class T>
    const T* fetched(const Views& views, const char* name, DType dtype, std::size_t items, std::size_t image) const {
        const View& view = view_named(views, name, dtype);
        const void* const values = runner_.on_host(view, image);
        if (!values || view.shape.bytes(dtype) != items * sizeof(T)) {
            fail("The tensor '", name, "' is not what the manifest describes.", kRebuild);
        }
        return static_cast<const T*>(values);
    }

    // The host indexes memory with what the GPU returns, so it does not take that on trust.
    static void check_result(bool holds) {
        if (!holds) fail("The engine returned a count, label or window that is out of range.", kRebuild);
    }

    std::size_t rows() const { return static_cast<std::size_t>(model_->bundle.max_detections); }

    void grow(Buffer& buffer, std::size_t bytes) const {
        if (bytes <= buffer.bytes()) return;
        buffer = {};  // First, so that the two are never held at once.
        buffer = Buffer(*model_->gpu, bytes + bytes / 2, true);
    }

    void wait() {
        const auto start = Clock::now();
        driver().cuStreamSynchronize(runner_.stream());
        timing.waiting_ms += milliseconds_since(start);
    }

    std::shared_ptr<const Model::State> model_;
    Runner runner_;
    Buffer pixels_, crops_;
};

Context::Context(const Model& model, const ContextOptions& options) {
    const Gpu::Active active(*model.state_->gpu);
    pipeline_ = std::make_unique<Pipeline>(model.state_, options);
}

Context::Context(Context&&) noexcept = default;
Context& Context::operator=(Context&&) noexcept = default;
Context::~Context() = default;

Detections Context::detect(const Image& image) { return std::move(detect_batch({image})[0]); }

std::vector<Detections> Context::detect_batch(const std::vector<Image>& images) {
    if (!pipeline_) fail("This Context was moved from. Use the one that it was moved to.");
    return pipeline_->detect(images);
}

Timing Context::timing() const { return pipeline_ ? pipeline_->timing : Timing{}; }

}  // namespace deploycc
