// Fuzzes the plan reader and the bundle reader under the sanitizers: fuzz_readers RUNS [SEED [BUNDLE...]].
//
// It needs no libFuzzer. A document that ends in a new way joins the corpus, and is damaged further. Each BUNDLE adds
// its manifest and its plans. The input that is being tried stays in the temporary folder if the run crashes.
#include <algorithm>
#include <random>
#include <set>

#include "sample_bundle.h"

using namespace deploycc;

namespace {

constexpr const char* kValues[] = {"null",
                                   "true",
                                   "-1",
                                   "0",
                                   "1",
                                   "2",
                                   "8",
                                   "9",
                                   "255",
                                   "257",
                                   "65536",
                                   "2147483647",
                                   "2147483648",
                                   "-2147483648",
                                   "4611686018427387904",
                                   "9223372036854775807",
                                   "-9223372036854775808",
                                   "18446744073709551615",
                                   "0.5",
                                   "1e999",
                                   "[]",
                                   "{}",
                                   "[1, 1]",
                                   "[65536, 1]",
                                   R"("")",
                                   R"("\u0000")",
                                   R"("../x")",
                                   R"("height")",
                                   R"("two_floors")",
                                   R"("two_steps")",
                                   R"("nearest")",
                                   R"(["floor_div", 1, 0])",
                                   R"(["ceil_div", -9223372036854775808, -1])"};

std::mt19937_64 generator;

std::size_t below(std::size_t count) { return generator() % count; }

using Span = std::pair<std::size_t, std::size_t>;  // Start, length.

// A word, a string, or a whole list or object.
Span value_after(const std::string& document, std::size_t mark) {
    std::size_t end = mark + 1;
    for (int depth = 0; end < document.size(); ++end) {
        const char letter = document[end];
        if (!depth && (letter == ',' || letter == ':' || letter == ']' || letter == '}')) break;
        depth += (letter == '[' || letter == '{') - (letter == ']' || letter == '}');
    }
    return {mark + 1, end - mark - 1};
}

Span some_value(const std::string& document) {
    const auto mark = document.find_first_of(":[,", below(document.size()));
    return mark == document.npos ? Span{0, document.size()} : value_after(document, mark);
}

void damage(std::string& document) {
    if (document.empty()) return;
    auto [start, length] = some_value(document);
    const bool is_key = document[start + length] == ':';
    if (is_key && below(8)) std::tie(start, length) = value_after(document, start + length);
    const std::string value = document.substr(start, length);
    switch (below(12)) {
        case 0: document[below(document.size())] = static_cast<char>(generator()); break;
        case 1: document.erase(start, length + 1); break;
        case 2: document.replace(start, length, text(R"(["mul", )", value, ", ", value, "]")); break;
        case 3:
            for (auto copies = std::size_t{1} << below(9); copies-- && document.size() < 20000;) {
                document.insert(start, value + ",");
            }
            break;
        case 4:
        case 5: {
            const auto [from, count] = some_value(document);
            document.replace(start, length, document.substr(from, count));
            break;
        }
        case 6:
            if (length) document[start + below(length)] = "AB9_-/="[below(7)];
            break;
        default: document.replace(start, length, kValues[below(std::size(kValues))]);
    }
}

int some_side() { return 1 + static_cast<int>(below(std::size_t{1} << below(28))); }

// Whatever is accepted must be safe to use as a launcher does.
void use_plan(const std::string& document) {
    const Plan plan = read_plan(Json::parse(document), {"height", "width", "source_height", "source_width",
                                                        "canvas_height", "canvas_width", "bgr", "count", "crop_bytes"});
    Sizes sizes{};
    const bool wild = !below(4);
    for (auto& size : sizes) size = wild ? some_side() : 1 + some_side() % 64;
    for (std::size_t at = 0; at < plan.inputs.size(); ++at) plan.bind(at, plan.inputs[at].dims(sizes), sizes);
    for (const auto& slot : plan.outputs) slot.dims(sizes).bytes(slot.dtype);
    std::array<std::uint64_t, kMaxSlots> offsets;
    plan.workspace(sizes, offsets.data());
    for (const auto& variant : plan.variants) {
        CHECK(variant.layouts.size() == plan.inputs.size() + plan.outputs.size());
        for (const auto& launch : variant.launches) {
            CHECK(launch.arguments.size() <= plan.kernels[launch.kernel].image_for(86).parameters);
            for (const auto& extent : launch.grid) extent.evaluate(sizes);
            for (const auto& argument : launch.arguments) {
                argument.value.evaluate(sizes);
                CHECK(argument.slot < variant.layouts.size() + plan.scratch.size());
            }
        }
    }
}

void use_bundle(const fs::path& folder) {
    const Bundle bundle(folder);
    for (int picture = 0; picture < 8; ++picture) {
        refusal([&] {
            const auto [source, size, canvas] = bundle.measure({some_side(), some_side()});
            CHECK(0 < size.height && size.height <= canvas.height && canvas.height <= bundle.limits.max_canvas.height);
            CHECK(0 < size.width && size.width <= canvas.width && canvas.width <= bundle.limits.max_canvas.width);
        });
    }
    const EngineRecord& engine = bundle.choose_engine("");
    bundle.read(engine.engine);
    if (!below(8)) bundle.read_plans(engine);
}

struct Input {
    bool is_plan;
    std::string document;
};

std::string text_of(const fs::path& path) { return text(std::ifstream(path).rdbuf()); }

// With a short kernel in place of each real one, which would take most of the time.
void add_plans(std::string plans, std::vector<Input>& corpus) {
    const std::string key = R"("cubin":")";
    for (std::size_t at = 0; (at = plans.find(key, at)) != plans.npos;) {
        at += key.size();
        plans.replace(at, plans.find('"', at) - at, kCubin + "AQ==");
    }
    for (std::size_t start = 0; (start = plans.find(R"({"version":)", start + 1)) != plans.npos;) {
        corpus.push_back({true, plans.substr(start, plans.find("}]}]}", start) + 5 - start)});
    }
}

}  // namespace

int main(int count, char** words) {
    CHECK(count > 1);
    generator.seed(count > 2 ? std::stoul(words[2]) : 0);
    const Sample sample;
    std::vector<Input> corpus = {{true, kPlan}, {false, sample.manifest}};
    for (int at = 3; at < count; ++at) {
        const Bundle bundle(words[at]);
        corpus.push_back({false, text_of(bundle.folder / "manifest.json")});
        add_plans(bundle.read(bundle.choose_engine("").kernels), corpus);
    }
    const std::size_t seeds = corpus.size();
    std::set<std::string> endings;
    long accepted = 0;
    for (long run = std::stol(words[1]); run > 0; --run) {
        Input input = corpus[below(below(4) ? seeds : corpus.size())];
        for (auto times = 1 + below(3) * below(2); times--;) damage(input.document);
        sample.write(input.is_plan ? "plan.json" : "manifest.json", input.document);
        auto ending = refusal([&] { input.is_plan ? use_plan(input.document) : use_bundle(sample.folder); });
        accepted += ending.empty();
        const auto is_digit = [](char letter) { return '0' <= letter && letter <= '9'; };
        ending.erase(std::remove_if(ending.begin(), ending.end(), is_digit), ending.end());
        if (endings.insert(ending).second) corpus.push_back(std::move(input));
    }
    std::cout << words[1] << " runs from " << seeds << " seeds: " << accepted << " accepted, " << endings.size()
              << " kinds of ending\n";
    CHECK(accepted > 0 && endings.size() > 1);
}
