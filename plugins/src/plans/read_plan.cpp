// JSON to a Plan. Every index and count is checked here, so that nothing later needs to.
#include <elf.h>

#include <algorithm>
#include <charconv>
#include <cstring>

#include "plans/json.h"
#include "plans/plan.h"

namespace deploycc {
namespace {

constexpr int kVersion = 1, kMaxDepth = 100, kMaxWarps = 32;

// A cubin is in URL-safe base64. The plugin library decodes it itself so that it needs no other library.
std::string read_cubin(const Json& json) {
    constexpr std::string_view alphabet = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789-_";
    std::string encoded = json.string(), cubin;
    encoded.erase(encoded.find_last_not_of('=') + 1);
    unsigned bits = 0, held = 0;
    for (const char letter : encoded) {
        const auto value = alphabet.find(letter);
        if (value == alphabet.npos) json.must("be URL-safe base64");
        bits = bits << 6 | static_cast<unsigned>(value);
        if ((held += 6) >= 8) cubin.push_back(static_cast<char>(bits >> (held -= 8)));
    }

    // The driver is given no length, and reads as far as the ELF header says.
    Elf64_Ehdr header{};
    if (cubin.size() < sizeof header || cubin.compare(0, SELFMAG, ELFMAG) != 0) json.must("be an ELF file");
    std::memcpy(&header, cubin.data(), sizeof header);
    const auto holds = [&](std::size_t start, std::size_t count, std::size_t each) {
        return start <= cubin.size() && count * each <= cubin.size() - start;
    };
    if (!holds(header.e_shoff, header.e_shnum, header.e_shentsize) ||
        !holds(header.e_phoff, header.e_phnum, header.e_phentsize)) {
        json.must("be a whole ELF file");
    }
    return cubin;
}

Kernel read_kernel(const Json& json) {
    Kernel kernel;
    kernel.warps = json["warps"].integer(1, kMaxWarps);
    for (const auto& [key, image] : json["images"].members()) {
        int sm = 0;
        const auto parsed = std::from_chars(key.data(), key.data() + key.size(), sm);
        if (sm <= 0 || parsed.ptr != key.data() + key.size()) image.must("be listed under an sm number");
        kernel.images[sm] = {read_cubin(image["cubin"]), image["entry"].string(), image["shared_bytes"].integer(),
                             static_cast<std::size_t>(image["parameters"].integer(0, kMaxParameters))};
    }
    if (kernel.images.empty()) json["images"].must("hold a compiled kernel");
    return kernel;
}

std::size_t read_index(const Json& json, std::size_t count) {
    return static_cast<std::size_t>(json.integer(0, static_cast<int>(count) - 1));
}

class Reader {
public:
    Plan read(const Json& json, const std::vector<std::string_view>& parameters) {
        plan_.op = json["op"].string();
        for (const auto& item : json["inputs"].items(1)) {
            for (const auto& dim : item["shape"].items(0, kMaxRank)) {
                if (dim.is_array()) dim.must("be a constant or a name");
                if (dim.is_string()) declare(dim.string());
            }
            if (plan_.names.size() + parameters.size() > kMaxNames) item.must("name fewer dimensions");
            plan_.inputs.push_back(slot(item));
        }
        plan_.dimensions = plan_.names.size();
        for (const auto parameter : parameters) declare(std::string(parameter));

        for (const auto& item : json["outputs"].items(1)) plan_.outputs.push_back(slot(item));
        for (const auto& item : json["scratch"].items()) plan_.scratch.push_back(slot(item));
        if (slots() > kMaxSlots) json.must(text("have at most ", kMaxSlots, " tensors"));
        for (const auto& item : json["kernels"].items()) plan_.kernels.push_back(read_kernel(item));
        for (const auto& item : json["variants"].items(1)) plan_.variants.push_back(variant(item));
        return std::move(plan_);
    }

private:
    std::size_t slots() const { return plan_.inputs.size() + plan_.outputs.size() + plan_.scratch.size(); }

    std::size_t position_of(const std::string& name) const {
        return static_cast<std::size_t>(std::find(plan_.names.begin(), plan_.names.end(), name) - plan_.names.begin());
    }

    void declare(const std::string& name) {
        if (position_of(name) == plan_.names.size()) plan_.names.push_back(name);
    }

    Expr expr(const Json& json, int depth = 0) const {
        Expr result;
        if (json.is_array()) {
            if (depth == kMaxDepth) json.must("be nested less deeply");
            const auto parts = json.items(3, 3);
            result.kind = Expr::Kind::operation;
            result.operation = parts[0].choice<Operation>({"add", "mul", "floor_div", "ceil_div", "min", "max"});
            result.operands.push_back(expr(parts[1], depth + 1));
            result.operands.push_back(expr(parts[2], depth + 1));
        } else if (json.is_string()) {
            result.kind = Expr::Kind::name;
            result.name = position_of(json.string());
            if (result.name == plan_.names.size()) json.must("name a dimension of an input or a known parameter");
        } else {
            result.constant = json.wide_integer(std::numeric_limits<std::int64_t>::min());
        }
        return result;
    }

    Slot slot(const Json& json) const {
        Slot result;
        if (json.has("name")) result.name = json["name"].string();
        result.dtype = json["dtype"].choice<DType>({"float32", "float16", "int32", "int64", "int8", "uint8"});
        for (const auto& dim : json["shape"].items(0, kMaxRank)) result.shape.push_back(expr(dim));
        return result;
    }

    Launch launch(const Json& json) const {
        Launch result;
        result.kernel = read_index(json["kernel"], plan_.kernels.size());
        const auto grid = json["grid"].items(3, 3);
        for (std::size_t axis = 0; axis < 3; ++axis) result.grid[axis] = expr(grid[axis]);
        std::size_t most = kMaxParameters;
        for (const auto& image : plan_.kernels[result.kernel].images) most = std::min(most, image.second.parameters);
        for (const auto& item : json["arguments"].items(0, most)) {
            result.arguments.push_back(item.is_object() ? Argument{true, read_index(item["slot"], slots()), {}}
                                                        : Argument{false, 0, expr(item)});
        }
        return result;
    }

    Variant variant(const Json& json) const {
        Variant result;
        const std::size_t tensors = plan_.inputs.size() + plan_.outputs.size();
        for (const auto& item : json["layouts"].items(tensors, tensors)) {
            result.layouts.push_back(item.choice<Layout>({"linear", "hwc", "hwc8", "chw32"}));
        }
        for (const auto& item : json["launches"].items()) result.launches.push_back(launch(item));
        return result;
    }

    Plan plan_;
};

}  // namespace

Plan read_plan(const Json& json, const std::vector<std::string_view>& parameters) {
    if (const int version = json["version"].integer(1); version > kVersion) {
        fail("A launch plan has version ", version, ", and this library reads up to ", kVersion,
             ". Rebuild the library from the deploycc that built the engine.");
    }
    return Reader().read(json, parameters);
}

}  // namespace deploycc
