// deploycc_predict: what `deploycc predict` does, in C++.
#include <algorithm>
#include <charconv>
#include <iostream>
#include <optional>

#include "results.h"

namespace {

constexpr const char* kUsage = R"(Usage: deploycc_predict BUNDLE IMAGE|DIR... [OPTIONS]

Find objects in JPEG and PNG images.

  --json FILE      Write the detections as a COCO results list.
  --precision P    int8, fp16 or fp32.  [default: the fastest engine's]
  --device N       Which GPU.  [default: 0]
  --no-graphs      Do not replay the engine as a CUDA graph.
  --time N         Also run each image alone N times, and print the times as a line of JSON.
)";

struct Arguments {
    std::string bundle, json;
    std::vector<std::filesystem::path> images;
    deploycc::ModelOptions model;
    deploycc::ContextOptions context;
    int repeats = 0;
};

// Empty for wrong usage.
std::optional<Arguments> parse(const std::vector<std::string>& words) {
    const auto number = [](const std::string& word, int& value) {
        const auto [end, error] = std::from_chars(word.data(), word.data() + word.size(), value);
        return error == std::errc() && end == word.data() + word.size() && value >= 0;
    };
    Arguments given;
    for (auto word = words.begin(); word != words.end(); ++word) {
        const bool more = word + 1 != words.end();
        if (*word == "--no-graphs") {
            given.context.graphs = false;
        } else if (*word == "--json" && more) {
            given.json = *++word;
        } else if (*word == "--precision" && more) {
            given.model.precision = *++word;
        } else if (*word == "--device" && more) {
            if (!number(*++word, given.model.device)) return {};
        } else if (*word == "--time" && more) {
            if (!number(*++word, given.repeats)) return {};
        } else if (word->empty() || word->front() == '-') {
            return {};
        } else if (given.bundle.empty()) {
            given.bundle = *word;
        } else {
            given.images.emplace_back(*word);
        }
    }
    if (given.images.empty()) return {};
    return given;
}

// From decoded pixels on the host to masks on the host, one image a call.
class Timer {
public:
    void measure(deploycc::Context& context, const deploycc::Image& image, int repeats) {
        if (repeats) context.detect(image);  // Prepares this shape.
        for (int repeat = 0; repeat < repeats; ++repeat) {
            context.detect(image);
            const deploycc::Timing timing = context.timing();
            totals_.push_back(timing.total_ms);
            overheads_.push_back(timing.total_ms - timing.waiting_ms);
            graphs_ = graphs_ && timing.graph;
        }
    }

    void print() const {
        if (totals_.empty()) return;
        std::cout << R"({"calls": )" << totals_.size() << R"(, "p50_ms": )" << percentile(totals_, 50)
                  << R"(, "p99_ms": )" << percentile(totals_, 99) << R"(, "host_overhead_p50_ms": )"
                  << percentile(overheads_, 50) << R"(, "cuda_graphs": )" << (graphs_ ? "true" : "false") << "}\n";
    }

private:
    static double percentile(std::vector<double> values, std::size_t percent) {
        std::sort(values.begin(), values.end());
        return values[values.size() * percent / 100];
    }

    std::vector<double> totals_, overheads_;
    bool graphs_ = true;
};

// An image that cannot be used is named and skipped. Returns whether all were used.
bool predict(const Arguments& given) {
    const std::vector<ImageFile> files = find_images(given.images);
    const deploycc::Model model(given.bundle, given.model);
    deploycc::Context context(model, given.context);
    std::cout << "Predicting with " << model.description() << "\n";

    std::optional<ResultsFile> results;
    if (!given.json.empty()) results.emplace(given.json, model.has_masks());
    Timer timer;
    std::size_t done = 0;
    for (auto next = files.begin(); next != files.end();) {
        std::vector<std::pair<ImageFile, Picture>> batch;
        for (int taken = 0; taken < model.max_batch() && next != files.end(); ++taken, ++next) {
            try {
                batch.emplace_back(*next, read_picture(next->path, model));
            } catch (const deploycc::Error& error) {
                std::cerr << "Skipped " << next->path.string() << ". " << error.what() << "\n";
            }
        }
        std::vector<deploycc::Image> images;
        for (const auto& [file, picture] : batch) images.push_back(picture.image());
        const std::vector<deploycc::Detections> found = context.detect_batch(images);
        for (std::size_t at = 0; at < batch.size(); ++at, ++done) {
            const auto& [file, picture] = batch[at];
            std::cout << file.name << ": " << found[at].size() << " detections\n";
            if (results) results->add(file, picture, found[at]);
            timer.measure(context, images[at], given.repeats);
        }
    }
    if (results && done) results->finish();  // With nothing to report, earlier results stay as they are.
    timer.print();
    std::cout.flush();
    return done == files.size();
}

}  // namespace

// Exit status: 0 done, 1 the job failed, 2 wrong usage or an image was skipped.
int main(int count, char** values) {
    const std::vector<std::string> words(values + 1, values + count);
    const auto given = parse(words);
    if (!given) {
        const bool asked = words.size() == 1 && (words[0] == "--help" || words[0] == "-h");
        (asked ? std::cout : std::cerr) << kUsage;
        return asked ? 0 : 2;
    }
    try {
        return predict(*given) ? 0 : 2;
    } catch (const std::exception& error) {
        std::cerr << "Error: " << error.what() << "\n";
        return 1;
    }
}
