#include "runtime/bundle.h"

#include <openssl/evp.h>

#include <algorithm>
#include <cmath>
#include <fstream>

#include "plans/json.h"

namespace deploycc {
namespace {

namespace fs = std::filesystem;

constexpr int kFormatVersion = 1, kMaxSide = 1 << 16;
constexpr std::uintmax_t kMaxManifestMiB = 16;
constexpr const char* kManifest = "manifest.json";
const std::initializer_list<const char*> kPrecisions = {"int8", "fp16", "fp32"};  // Fastest first.

std::ptrdiff_t rank_of(const std::string& precision) {
    return std::find(kPrecisions.begin(), kPrecisions.end(), precision) - kPrecisions.begin();
}

bool is_longer(const fs::path& path, std::uintmax_t bytes) {
    std::error_code error;
    const auto real = fs::file_size(path, error);
    return !error && real > bytes;
}

// Empty unless it is a regular file that can be read.
std::optional<std::string> read_file(const fs::path& path) {
    std::error_code error;
    const auto bytes = fs::file_size(path, error);
    if (error) return {};
    std::string content(bytes, '\0');
    if (!std::ifstream(path, std::ios::binary).read(content.data(), static_cast<std::streamsize>(bytes))) return {};
    return content;
}

std::string sha256(const std::string& content) {
    unsigned char digest[32];
    if (!EVP_Digest(content.data(), content.size(), digest, nullptr, EVP_sha256(), nullptr)) {
        fail("OpenSSL cannot compute SHA-256. Check its configuration.");
    }
    std::string hex;
    for (const unsigned byte : digest) hex += {"0123456789abcdef"[byte >> 4], "0123456789abcdef"[byte & 15]};
    return hex;
}

Size read_size(const Json& json) {
    const auto sides = json.items(2, 2);
    return {sides[0].integer(1, kMaxSide), sides[1].integer(1, kMaxSide)};
}

// A plain name, so that a manifest cannot point outside its folder.
std::string read_name(const Json& json) {
    std::string name = json.string();
    const auto odd = name.find_first_not_of("ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789._-");
    if (name.empty() || name[0] == '.' || odd != name.npos) json.must("be a plain file name");
    return name;
}

EngineRecord read_engine(const Json& json) {
    EngineRecord record;
    record.precision = kPrecisions.begin()[json["precision"].choice<int>(kPrecisions)];
    record.title = json["library"].choice<int>({"tensorrt", "tensorrt_rtx"}) ? "TensorRT-RTX" : "TensorRT";
    record.library = json["library"].string();
    record.version = json["version"].string();
    record.targets = json["targets"].string();
    record.engine = read_name(json["engine"]);
    record.kernels = read_name(json["kernels"]);
    record.plugins = json["plugins"].integer();
    return record;
}

Plan read_runtime_plan(const Json& json) {
    json["scratch"].items(0, 0);
    return read_plan(json, {"height", "width", "source_height", "source_width", "canvas_height", "canvas_width", "bgr",
                            "count", "crop_bytes"});
}

}  // namespace

// Each rule has the floating-point steps of `Preprocess.resized` in Python, which are its framework's.
Size Preprocess::resized(Size source) const {
    if (fixed_size) return *fixed_size;
    const auto [shorter, longer] = std::minmax(source.height, source.width);
    if (rounding == Rounding::two_floors) {
        const auto real = [](int side) { return static_cast<float>(side); };
        const float first = real(min_size) / real(shorter);
        const float second = std::min(real(max_size) / std::floor(real(longer) * first), 1.0F);
        const auto scaled = [&](int side) { return static_cast<int>(std::floor(real(side) * first) * second); };
        return {scaled(source.height), scaled(source.width)};
    }
    if (rounding == Rounding::two_steps) {
        const double stretch = 1.0 * min_size / shorter;
        const auto exact = [&, least = shorter](int side) { return side == least ? min_size : stretch * side; };
        const double fit = std::min(max_size / exact(longer), 1.0);
        return {static_cast<int>(exact(source.height) * fit + 0.5), static_cast<int>(exact(source.width) * fit + 0.5)};
    }
    const double scale = std::min(1.0 * min_size / shorter, 1.0 * max_size / longer);
    const double half = rounding == Rounding::nearest ? 0.5 : 0.0;
    return {static_cast<int>(source.height * scale + half), static_cast<int>(source.width * scale + half)};
}

Size Preprocess::canvas(Size size) const {
    const auto padded = [this](int side) { return (side + pad_multiple - 1) / pad_multiple * pad_multiple; };
    return {padded(size.height), padded(size.width)};
}

Bundle::Bundle(fs::path path) : folder(std::move(path)) {
    if (is_longer(folder / kManifest, kMaxManifestMiB << 20)) {
        damaged(kManifest, text("too long (the limit is ", kMaxManifestMiB, " MiB)"));
    }
    const auto manifest = read_file(folder / kManifest);
    if (!manifest) {
        fail(folder.string(), " is not a bundle: it has no readable ", kManifest,
             ". Make one with `deploycc compile`.");
    }
    try {
        read_manifest(Json::parse(*manifest));
    } catch (const Malformed& error) {
        damaged(kManifest, text("damaged (", error.what(), ")"));
    }
}

void Bundle::read_manifest(const Json& json) {
    if (const int version = json["format_version"].integer(1); version > kFormatVersion) {
        fail(folder.string(), " has format version ", version, ", and this deploycc reads up to ", kFormatVersion,
             ". Upgrade deploycc, and compile its C++ libraries again.");
    }
    if (json.has("family") && json["family"].string() == "tensors") {
        fail(folder.string(), " is a tensor bundle, and this runtime takes a detector's. Give its engine to any ",
             "TensorRT program, with deploycc's plugin library if it has plugins.");
    }
    const Json pre = json["preprocess"], post = json["postprocess"], bounds = json["limits"];
    preprocess.min_size = pre["min_size"].integer(1, kMaxSide);
    preprocess.max_size = pre["max_size"].integer(1, kMaxSide);
    preprocess.pad_multiple = pre["pad_multiple"].integer(1, kMaxSide);
    if (pre.has("fixed_size")) preprocess.fixed_size = read_size(pre["fixed_size"]);
    preprocess.rounding = pre["rounding"].choice<Rounding>({"floor", "nearest", "two_floors", "two_steps"});
    form = post["form"].choice<Form>({"box_masks", "map_masks", "polygons", "segments", "boxes", "keypoints"});
    max_detections = post["max_detections"].integer(1, kMaxSide);
    limits = {bounds["max_batch"].integer(1, 64), read_size(bounds["min_canvas"]), read_size(bounds["max_canvas"]),
              bounds["max_pixels"].wide_integer(1)};

    for (const auto& input : json["inputs"].items()) {
        input.choice<int>({"images", "image_sizes", "source_sizes"});
        inputs.push_back(input.string());
    }
    for (const auto& name : json["classes"].items()) classes.push_back(name.string());
    for (const auto& [name, file] : json["files"].members()) {
        files_[name] = {file["sha256"].string(), static_cast<std::uintmax_t>(file["bytes"].wide_integer(0))};
    }
    for (const auto& [name, engine] : json["engines"].members()) {
        // Opening a bundle never runs host code that it holds.
        if (!engine["embeds_plugins"].boolean()) engines_.push_back(read_engine(engine));
    }
}

void Bundle::damaged(const std::string& name, const std::string& problem) const {
    std::error_code ignored;
    const bool interrupted = fs::exists(folder / ".committed", ignored);
    fail((folder / name).string(), " is ", problem, ". ",
         interrupted ? "A command was changing the bundle. Run `deploycc inspect` on it to finish that."
                     : "Copy or export the bundle again.");
}

const EngineRecord& Bundle::choose_engine(const std::string& precision) const {
    if (!precision.empty() && rank_of(precision) == std::distance(kPrecisions.begin(), kPrecisions.end())) {
        fail("The precision '", precision, "' is not supported. Choose from ", joined(kPrecisions), ".");
    }
    const auto cost = [](const EngineRecord& engine) { return std::pair(!engine.plugins, rank_of(engine.precision)); };
    const EngineRecord* best = nullptr;
    for (const auto& engine : engines_) {
        if ((precision.empty() || precision == engine.precision) && (!best || cost(engine) < cost(*best)))
            best = &engine;
    }
    if (!best) {
        fail("The bundle has no such engine. Run `deploycc build-engine ", folder.string(),
             precision.empty() ? "" : " --precision ", precision, "`.");
    }
    return *best;
}

std::string Bundle::read(const std::string& name) const {
    const auto entry = files_.find(name);
    if (entry != files_.end() && is_longer(folder / name, entry->second.bytes)) {
        damaged(name, "damaged: it is longer than the manifest says");
    }
    auto content = entry == files_.end() ? std::nullopt : read_file(folder / name);
    if (!content) damaged(name, "missing or unreadable");
    if (content->size() < entry->second.bytes) {
        damaged(name, text("cut off after ", content->size(), " of ", entry->second.bytes, " bytes"));
    }
    if (sha256(*content) != entry->second.sha256) damaged(name, "damaged: its hash differs from the manifest's");
    return std::move(*content);
}

RuntimePlans Bundle::read_plans(const EngineRecord& engine) const {
    try {
        const Json json = Json::parse(read(engine.kernels));
        RuntimePlans plans{read_runtime_plan(json["resize"]), read_runtime_plan(json["place"]), {}};
        if (has_masks()) plans.paste = read_runtime_plan(json["paste"]);
        return plans;
    } catch (const Malformed& error) {
        damaged(engine.kernels, text("damaged (", error.what(), ")"));
    }
}

Geometry Bundle::measure(Size source) const {
    const auto [height, width] = source;
    if (height <= 0 || width <= 0 || std::int64_t{height} * width > limits.max_pixels) {
        fail("The image has ", width, " x ", height, " pixels, and the bundle takes 1 to ", limits.max_pixels,
             ". Scale it down.");
    }
    const Size size = preprocess.resized(source), canvas = preprocess.canvas(size);
    if (canvas.height < limits.min_canvas.height || canvas.width < limits.min_canvas.width) {
        fail("The image is too thin: ", width, " x ", height, " is resized to ", size.width, " x ", size.height,
             ", and the bundle's least canvas is ", limits.min_canvas.width, " x ", limits.min_canvas.height,
             ". Cut it into pieces.");
    }
    if (canvas.height > limits.max_canvas.height || canvas.width > limits.max_canvas.width) {
        damaged(kManifest, "damaged (it resizes images to more than its largest canvas)");
    }
    return {source, size, canvas};
}

}  // namespace deploycc
