// The parts of a bundle that running it needs. docs/bundle.md describes the format.
#pragma once

#include <filesystem>
#include <optional>

#include "plans/plan.h"

namespace deploycc {

struct Size {
    int height = 0, width = 0;
};

enum class Rounding { floor, nearest, two_floors, two_steps };
enum class Form { box_masks, map_masks, polygons, segments, boxes, keypoints };

struct Preprocess {
    int min_size = 0, max_size = 0, pad_multiple = 0;
    std::optional<Size> fixed_size;
    Rounding rounding = Rounding::floor;

    Size resized(Size source) const;
    Size canvas(Size size) const;
};

struct Limits {
    int max_batch = 0;
    Size min_canvas, max_canvas;
    std::int64_t max_pixels = 0;
};

// An image's own size, the size that it is resized to, and the canvas that it is then padded to.
struct Geometry {
    Size source, size, canvas;
};

struct EngineRecord {
    std::string precision, library, title, version, targets, engine, kernels;
    int plugins = 0;
};

// What the runtime launches around an engine. Their tensors go by name.
struct RuntimePlans {
    Plan resize, place;
    std::optional<Plan> paste;
};

class Bundle {
public:
    explicit Bundle(std::filesystem::path path);

    // The fastest that fits: plugins before none, then INT8, FP16 and FP32. An empty precision fits any.
    const EngineRecord& choose_engine(const std::string& precision) const;
    // One of the bundle's files, checked against the manifest.
    std::string read(const std::string& name) const;
    RuntimePlans read_plans(const EngineRecord& engine) const;
    // Throws for an image outside the limits.
    Geometry measure(Size source) const;

    bool has_masks() const { return form != Form::boxes && form != Form::keypoints; }

    std::filesystem::path folder;
    Preprocess preprocess;
    Limits limits;
    Form form = Form::box_masks;
    int max_detections = 0;
    std::vector<std::string> inputs, classes;

private:
    struct File {
        std::string sha256;
        std::uintmax_t bytes;
    };

    void read_manifest(const Json& json);
    [[noreturn]] void damaged(const std::string& name, const std::string& problem) const;

    std::map<std::string, File> files_;
    std::vector<EngineRecord> engines_;
};

}  // namespace deploycc
