// A launch plan, as docs/plugins.md defines it. Once it is read, nothing here allocates unless it throws.
#pragma once

#include <array>
#include <map>
#include <string_view>

#include "plans/fail.h"

namespace deploycc {

class Json;

// These let a launch keep its state on the stack. Plans that exceed them are refused when read.
constexpr std::size_t kMaxRank = 8, kMaxSlots = 128, kMaxNames = 256, kMaxParameters = 256;
// Of scratch tensors in a workspace. It is also what TensorRT asks of an engine's inputs and outputs.
constexpr std::size_t kAlignment = 256;

constexpr std::size_t round_up(std::size_t size, std::size_t step = kAlignment) {
    return (size + step - 1) / step * step;
}

enum class DType { float32, float16, int32, int64, int8, uint8 };
enum class Layout { linear, hwc, hwc8, chw32 };
enum class Operation { add, mul, floor_div, ceil_div, min, max };

struct Shape {
    std::size_t rank = 0;
    std::array<std::int64_t, kMaxRank> dims{};

    Shape() = default;
    Shape(std::initializer_list<std::int64_t> values) : Shape(values.begin(), values.size()) {}
    Shape(const std::int64_t* values, std::size_t count);

    const std::int64_t* begin() const { return dims.data(); }
    const std::int64_t* end() const { return dims.data() + rank; }
    bool operator==(const Shape& other) const { return rank == other.rank && dims == other.dims; }
    std::size_t bytes(DType dtype) const;  // In the linear layout.
};

// The value of each of a plan's names, by its position in `Plan::names`.
using Sizes = std::array<std::int64_t, kMaxNames>;

struct Expr {
    enum class Kind { constant, name, operation } kind = Kind::constant;
    std::int64_t constant = 0;
    std::size_t name = 0;
    Operation operation = Operation::add;
    std::vector<Expr> operands;

    // Evaluates in any arithmetic: integers, or TensorRT's symbolic dimensions.
    template <class Values, class Constant, class Apply>
    typename Values::value_type fold(const Values& names, const Constant& make, const Apply& apply) const {
        if (kind == Kind::constant) return make(constant);
        if (kind == Kind::name) return names[name];
        return apply(operation, operands[0].fold(names, make, apply), operands[1].fold(names, make, apply));
    }

    std::int64_t evaluate(const Sizes& sizes) const;
};

struct Slot {
    std::string name;  // Empty in a plugin's plan, whose tensors go by position.
    DType dtype = DType::float32;
    std::vector<Expr> shape;

    Shape dims(const Sizes& sizes) const;
};

struct KernelImage {
    std::string cubin, entry;
    int shared_bytes = 0;
    std::size_t parameters = 0;
};

struct Kernel {
    int warps = 0;
    std::map<int, KernelImage> images;  // By sm.

    const KernelImage& image_for(int sm) const;
};

struct Argument {
    bool is_pointer = false;
    std::size_t slot = 0;
    Expr value;
};

struct Launch {
    std::size_t kernel = 0;
    std::array<Expr, 3> grid;
    std::vector<Argument> arguments;
};

struct Variant {
    std::vector<Layout> layouts;
    std::vector<Launch> launches;
};

struct Plan {
    std::string op;
    std::vector<Slot> inputs, outputs, scratch;
    std::vector<Kernel> kernels;
    std::vector<Variant> variants;
    // The inputs' named dimensions come first, up to `dimensions`. The rest are parameters that a caller gives.
    std::vector<std::string> names;
    std::size_t dimensions = 0;

    // Gives the named dimensions of an input their values, and checks the others.
    void bind(std::size_t input, const Shape& shape, Sizes& sizes) const;
    // Does nothing if the plan has no such parameter.
    void set(std::string_view parameter, std::int64_t value, Sizes& sizes) const;
    // The workspace's size. If `offsets` is given, it receives that of each scratch tensor.
    std::size_t workspace(const Sizes& sizes, std::uint64_t* offsets = nullptr) const;
};

// Reads and checks a plan, in which `parameters` may be used besides the inputs' dimensions.
// Throws Malformed, or Error for a newer version.
Plan read_plan(const Json& json, const std::vector<std::string_view>& parameters = {});

}  // namespace deploycc
