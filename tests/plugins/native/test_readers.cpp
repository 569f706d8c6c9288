// The plan reader and the bundle reader, under the sanitizers.
//
// Given a bundle, it instead reads that whole, and prints the geometry of each "height width" on standard input.
#include "sample_bundle.h"

using namespace deploycc;

namespace {

#define REFUSES(words, ...) \
    check(contains(refusal([&] { __VA_ARGS__; }), words), text(words, " in: ", refusal([&] { __VA_ARGS__; })), __LINE__)

Plan parse(const std::string& document) { return read_plan(Json::parse(document)); }

std::int64_t value_of(const std::string& expression) {
    return parse(replaced(kPlan, R"(["ceil_div", "h", 2])", expression)).outputs[0].shape[1].evaluate({});
}

// Each value and key of a document in turn is replaced by each of several hostile ones.
void for_each_damage(const std::string& document, const std::function<void(const std::string&)>& use) {
    const char* const hostile[] = {
        "null", "-1", "0",     "7",      "2147483647", "9223372036854775807", "18446744073709551615", "0.5",
        "[]",   "{}", R"("")", R"("h")", R"("../x")"};
    int refused = 0, accepted = 0;
    for (std::size_t start = 0, end = 0; (start = document.find_first_not_of(" \n{}[]:,", end)) != document.npos;) {
        end = document[start] == '"' ? document.find('"', start + 1) + 1 : document.find_first_of(",]}\n", start);
        for (const char* value : hostile) {
            const std::string damaged = std::string(document).replace(start, end - start, value);
            ++(refusal([&] { use(damaged); }).empty() ? accepted : refused);
            if (document[end] == ':') break;  // A key: one way to lose it is enough.
        }
        REFUSES("cut off", use(document.substr(0, start)));
    }
    CHECK(refused > 300 && accepted > 10);
}

void test_plan() {
    const Plan plan = parse(kPlan);
    Sizes sizes{};
    plan.bind(0, {3, 8, 7, 5}, sizes);
    CHECK(plan.outputs[0].dims(sizes) == Shape{3, 4});
    std::uint64_t offsets[2];
    CHECK(plan.workspace(sizes, offsets) == 768 && offsets[0] == 0 && offsets[1] == 512);  // 264 bytes, then 1.
    CHECK(plan.variants[0].launches[0].arguments[3].value.evaluate(sizes) == -93);
    REFUSES("is [3, 9, 7, 5], but its plan takes [3, 8, 7, 5]", plan.bind(0, {3, 9, 7, 5}, sizes));
    REFUSES("its plan takes", plan.bind(0, {3, 8}, sizes));

    const Kernel& kernel = plan.kernels[0];
    CHECK(kernel.image_for(80).cubin == "\177ELF" + std::string(60, '\0') + "\xFB\xFF\x01");
    CHECK(kernel.image_for(89).entry == "old" && kernel.image_for(90).entry == "new");
    REFUSES("compiled for sm 80, 90, but this GPU is sm 75", kernel.image_for(75));
    REFUSES("--sm 91", kernel.image_for(91));
}

void test_arithmetic_is_pythons() {
    CHECK(value_of(R"(["floor_div", -7, 2])") == -4 && value_of(R"(["floor_div", 7, -2])") == -4);
    CHECK(value_of(R"(["floor_div", -7, -2])") == 3 && value_of(R"(["floor_div", -8, 2])") == -4);
    CHECK(value_of(R"(["ceil_div", -7, 2])") == -3 && value_of(R"(["ceil_div", 7, 2])") == 4);
    REFUSES("divided by zero", value_of(R"(["floor_div", 1, 0])"));
    REFUSES("overflows", value_of(R"(["floor_div", -9223372036854775808, -1])"));
    REFUSES("overflows", value_of(R"(["mul", 4294967296, 4294967296])"));
    REFUSES("overflows", value_of(R"(["add", 9223372036854775807, 1])"));
}

void test_damaged_plans() {
    const auto with = [](const std::string& from, const std::string& to) { parse(replaced(kPlan, from, to)); };
    REFUSES("version 2, and this library reads up to 1", with(R"("version": 1)", R"("version": 2)"));
    REFUSES("launches.0.kernel must be an integer from 0 to 0", with(R"("kernel": 0)", R"("kernel": 1)"));
    REFUSES("arguments.2.slot must be an integer from 0 to 3", with(R"("slot": 3)", R"("slot": 4)"));
    REFUSES("arguments must have at most 3", with(R"("parameters": 5)", R"("parameters": 3)"));
    REFUSES("layouts must have at least 2", with(R"("hwc8", )", ""));
    REFUSES("must name a dimension", with(R"("h", 4)", R"("w", 4)"));
    REFUSES("must be a constant or a name", with(R"("b", 8)", R"(["add", 1, 1], 8)"));
    REFUSES("must be URL-safe base64", with("Pv_", "Pv/"));
    REFUSES("must be an ELF file", with("f0VM", "AAAA"));
    REFUSES("must be a whole ELF file", with(kCubin.substr(0, 60), kCubin.substr(0, 59) + "B"));
    REFUSES("shape must have at most 8", with(R"("b", 8)", R"("b", "c", "d", "e", "f", "g", "i", 8)"));
    std::string deep;
    for (int level = 0; level < 20000; ++level) deep += R"(["add", 1, )";
    REFUSES("nested less deeply", value_of(deep + "1" + std::string(20000, ']')));

    // Whatever is accepted must be safe to use as a launcher does.
    for_each_damage(kPlan, [](const std::string& document) {
        const Plan plan = parse(document);
        Sizes sizes{};
        plan.bind(0, {3, 8, 7, 5}, sizes);
        plan.workspace(sizes);
        for (const auto& launch : plan.variants[0].launches) {
            CHECK(launch.arguments.size() <= plan.kernels[launch.kernel].image_for(80).parameters);
            for (const auto& extent : launch.grid) extent.evaluate(sizes);
            for (const auto& argument : launch.arguments) {
                argument.value.evaluate(sizes);
                CHECK(argument.slot < 4);
            }
        }
    });
}

void test_bundle() {
    const Sample sample;
    const Bundle bundle(sample.folder);
    CHECK(bundle.classes[1] == "cat" && bundle.read("a.engine") == "abc");
    CHECK(bundle.choose_engine("").precision == "fp16");  // Of the INT8 ones, one has no plugins and one embeds them.
    CHECK(bundle.choose_engine("int8").plugins == 0);
    REFUSES("--precision fp32`", bundle.choose_engine("fp32"));
    REFUSES("Choose from int8, fp16, fp32", bundle.choose_engine("fp8"));
    CHECK(!bundle.read_plans(bundle.choose_engine("")).paste);

    const auto [source, size, canvas] = bundle.measure({386, 500});
    CHECK(size.height == 799 && size.width == 1036 && canvas.height == 800 && canvas.width == 1056);
    REFUSES("too thin: 4000 x 10", bundle.measure({10, 4000}));
    REFUSES("Scale it down", bundle.measure({INT32_MAX, INT32_MAX}));
    REFUSES("-5 x -5 pixels", bundle.measure({-5, -5}));
}

void test_damaged_bundles() {
    const Sample sample;
    REFUSES("is not a bundle", Bundle(sample.folder / "absent"));
    REFUSES("format version 2, and this deploycc reads up to 1. Upgrade", sample.open_with(": 1,", ": 2,"));
    REFUSES("is a tensor bundle", sample.open_with(": 1,", R"(: 1, "family": "tensors",)"));
    REFUSES("plain file name", sample.open_with(R"("engine": "a.engine")", R"("engine": "../a.engine")"));
    REFUSES("a.json is damaged (it must have the field paste)", sample.open_with("boxes", "box_masks"));
    REFUSES("its largest canvas", sample.open_with("[1344, 1344]", "[1344, 512]"));
    for_each_damage(sample.manifest, [&](const std::string& document) {
        sample.write("manifest.json", document);
        const Bundle bundle(sample.folder);
        bundle.read(bundle.choose_engine("").engine);
        bundle.measure({386, 500});
    });

    sample.write("manifest.json", sample.manifest);
    sample.open();
    sample.write("a.engine", "ab");
    REFUSES("a.engine is cut off after 2 of 3 bytes. Copy or export", sample.open());
    sample.write("a.engine", "abd");
    REFUSES("a.engine is damaged: its hash differs", sample.open());
    fs::resize_file(sample.folder / "a.engine", std::uintmax_t{1} << 40);  // Sparse, and never read.
    REFUSES("a.engine is damaged: it is longer", sample.open());
    fs::remove(sample.folder / "a.engine");
    REFUSES("a.engine is missing", sample.open());
    fs::create_directory(sample.folder / "a.engine");
    fs::create_directory(sample.folder / ".committed");
    REFUSES("deploycc inspect", sample.open());
    fs::resize_file(sample.folder / "manifest.json", std::uintmax_t{1} << 40);
    REFUSES("the limit is 16 MiB", sample.open());
}

void print_geometry(const char* folder) {
    const Bundle bundle(folder);
    bundle.read(bundle.choose_engine("").engine);
    bundle.read_plans(bundle.choose_engine(""));
    for (Size source; std::cin >> source.height >> source.width;) {
        const Size size = bundle.preprocess.resized(source), canvas = bundle.preprocess.canvas(size);
        std::cout << size.height << " " << size.width << " " << canvas.height << " " << canvas.width << "\n";
    }
}

}  // namespace

int main(int count, char** words) {
    if (count > 1) {
        print_geometry(words[1]);
        return 0;
    }
    test_plan();
    test_arithmetic_is_pythons();
    test_damaged_plans();
    test_bundle();
    test_damaged_bundles();
}
