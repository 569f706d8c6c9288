// What the readers' test and their fuzzer share: a bundle in a temporary folder.
#pragma once

#include <openssl/sha.h>
#include <unistd.h>

#include <fstream>
#include <functional>
#include <iomanip>

#include "check.h"
#include "plans/json.h"
#include "runtime/bundle.h"

namespace deploycc {

namespace fs = std::filesystem;

// Empty if it succeeds. Any other kind of exception ends the test.
inline std::string refusal(const std::function<void()>& work) {
    try {
        work();
        return "";
    } catch (const Error& error) {
        return error.what();
    } catch (const Malformed& error) {
        return error.what();
    }
}

struct Sample {
    Sample() {
        fs::create_directory(folder);
        std::string plan = replaced(kPlan, R"("slot": 3)", R"("slot": 1)");
        plan =
            replaced(replaced(plan, R"("scratch": [)", R"("scratch": [], "unused": [)"), R"("h", 4)", R"("count", 4)");
        const std::string kernels = text(R"({"resize": )", plan, R"(, "place": )", plan, R"(, "paste": null})");
        manifest = text(R"({"format_version": 1, "inputs": ["images", "image_sizes"], "classes": ["none", "cat"],
          "preprocess": {"min_size": 800, "max_size": 1333, "fixed_size": null, "pad_multiple": 32, "rounding": "floor"},
          "postprocess": {"form": "boxes", "max_detections": 100},
          "limits": {"max_batch": 4, "min_canvas": [64, 64], "max_canvas": [1344, 1344], "max_pixels": 80000000},
          "files": {"a.engine": )",
                        add("a.engine", "abc"), R"(, "a.json": )", add("a.json", kernels), R"(},
          "engines": {"a": )",
                        engine("int8", 0, "false"), R"(, "b": )", engine("fp16", 4, "false"), R"(, "c": )",
                        engine("int8", 4, "true"), "}}");
        write("manifest.json", manifest);
    }
    ~Sample() { fs::remove_all(folder); }

    void write(const char* name, const std::string& content) const { std::ofstream(folder / name) << content; }

    std::string add(const char* name, const std::string& content) const {
        write(name, content);
        unsigned char digest[SHA256_DIGEST_LENGTH];
        SHA256(reinterpret_cast<const unsigned char*>(content.data()), content.size(), digest);
        std::ostringstream hex;
        for (const int byte : digest) hex << std::hex << std::setw(2) << std::setfill('0') << byte;
        return text(R"({"bytes": )", content.size(), R"(, "sha256": ")", hex.str(), R"("})");
    }

    static std::string engine(const char* precision, int plugins, const char* embeds) {
        return text(R"({"precision": ")", precision, R"(", "plugins": )", plugins, R"(, "embeds_plugins": )", embeds,
                    R"(, "library": "tensorrt", "version": "11", "targets": "any", "engine": "a.engine",
                    "kernels": "a.json"})");
    }

    void open() const {
        const Bundle bundle(folder);
        const EngineRecord& record = bundle.choose_engine("");
        bundle.read(record.engine);
        bundle.measure({386, 500});
        bundle.read_plans(record);
    }

    void open_with(const std::string& from, const std::string& to) const {
        write("manifest.json", replaced(manifest, from, to));
        open();
    }

    const fs::path folder = fs::temp_directory_path() / text("deploycc-readers-", getpid());
    std::string manifest;
};

}  // namespace deploycc
