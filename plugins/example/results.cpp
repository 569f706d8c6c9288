#include "results.h"

#include <unistd.h>

#include <nlohmann/json.hpp>

namespace fs = std::filesystem;

namespace {

// The lengths of alternating runs of 0 and 1 down the image's columns, without making the full-size mask.
std::vector<std::int64_t> runs_of(const deploycc::Mask& mask, std::int64_t width, std::int64_t height) {
    std::vector<std::int64_t> runs;
    std::int64_t covered = 0;
    for (int x = mask.left; x < mask.left + mask.width; ++x) {
        for (int y = mask.top; y < mask.top + mask.height; ++y) {
            if (!mask.contains(x, y)) continue;
            const std::int64_t at = x * height + y;
            if (runs.empty() || at != covered) runs.insert(runs.end(), {at - covered, 0});
            ++runs.back();
            covered = at + 1;
        }
    }
    if (covered < width * height) runs.push_back(width * height - covered);
    return runs;
}

// COCO's text for runs. From the fourth on, each is the difference from the run two before. A number is written
// low bits first, five to a character; 32 marks that more follow, and 48 is added to make it printable.
std::string compress(const std::vector<std::int64_t>& runs) {
    std::string text;
    for (std::size_t at = 0; at < runs.size(); ++at) {
        std::int64_t rest = runs[at] - (at > 2 ? runs[at - 2] : 0);
        for (; rest < -16 || rest > 15; rest >>= 5) text += static_cast<char>(48 + 32 + (rest & 31));
        text += static_cast<char>(48 + (rest & 31));
    }
    return text;
}

}  // namespace

ResultsFile::ResultsFile(const fs::path& path, bool masks) : path_(path), masks_(masks) {
    if (!fs::exists(path) || fs::is_regular_file(path)) {  // Otherwise it is a pipe or a device: /dev/stdout.
        path_ = fs::weakly_canonical(fs::absolute(path));
        fs::create_directories(path_.parent_path());
        partial_ =
            path_.parent_path() / ("." + path_.filename().string() + "." + std::to_string(getpid()) + ".partial");
    }
    out_.open(partial_.empty() ? path_ : partial_);
    out_ << "[";
    check();
}

ResultsFile::~ResultsFile() {
    std::error_code ignored;
    fs::remove(partial_, ignored);
}

void ResultsFile::add(const ImageFile& file, const Picture& picture, const deploycc::Detections& found) {
    for (const auto& one : found) {
        const double x = one.x1, y = one.y1;  // Python subtracts as doubles.
        nlohmann::ordered_json record = {{"file_name", file.name},
                                         {"image_id", file.id},
                                         {"category_id", one.label},
                                         {"score", one.score},
                                         {"bbox", {x, y, one.x2 - x, one.y2 - y}}};
        if (masks_) {
            record["segmentation"] = {{"size", {picture.height, picture.width}},
                                      {"counts", compress(runs_of(one.mask, picture.width, picture.height))}};
        }
        if (!one.polygon.empty()) record["polygon"] = one.polygon;
        for (std::size_t at = 0; at < one.keypoints.size(); ++at) {
            record["keypoints"].push_back(at % 3 == 2 ? 1.0F : one.keypoints[at]);
            if (at % 3 == 2) record["keypoint_scores"].push_back(one.keypoints[at]);
        }
        out_ << separator_ << record.dump(-1, ' ', true, nlohmann::json::error_handler_t::replace);
        separator_ = ",\n";
    }
}

void ResultsFile::finish() {
    out_ << "\n]\n";
    out_.close();
    check();
    if (!partial_.empty()) fs::rename(partial_, path_);
}

void ResultsFile::check() const {
    if (out_) return;
    throw deploycc::Error("Cannot write " + path_.string() + ": " + std::generic_category().message(errno) +
                          ". Choose another place.");
}
