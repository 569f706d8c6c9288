#include "plans/plan.h"

#include <algorithm>
#include <limits>

namespace deploycc {
namespace {

// As in Python, whose division rounds down where C++'s rounds towards zero.
std::int64_t apply(Operation operation, std::int64_t a, std::int64_t b) {
    std::int64_t result = 0;
    switch (operation) {
        case Operation::add:
            if (!__builtin_add_overflow(a, b, &result)) return result;
            break;
        case Operation::mul:
            if (!__builtin_mul_overflow(a, b, &result)) return result;
            break;
        case Operation::floor_div:
        case Operation::ceil_div:
            if (b == 0 || (b == -1 && a == std::numeric_limits<std::int64_t>::min())) break;
            if (a % b == 0) return a / b;
            return a / b - ((a < 0) != (b < 0)) + (operation == Operation::ceil_div);
        case Operation::min: return std::min(a, b);
        case Operation::max: return std::max(a, b);
    }
    fail("A size in a launch plan overflows or is divided by zero. Rebuild the engine with `deploycc build-engine`.");
}

}  // namespace

Shape::Shape(const std::int64_t* values, std::size_t count) : rank(count) {
    if (count > kMaxRank) fail("A tensor has no valid shape. Rebuild the engine with `deploycc build-engine`.");
    std::copy_n(values, count, dims.begin());
}

std::size_t Shape::bytes(DType dtype) const {
    constexpr std::int64_t item_bytes[] = {4, 2, 4, 8, 1, 1};
    std::int64_t total = item_bytes[static_cast<int>(dtype)];
    for (const auto dim : *this) {
        if (dim < 0)
            fail("A tensor's shape is [", joined(*this), "]. Rebuild the engine with `deploycc build-engine`.");
        total = apply(Operation::mul, total, dim);
    }
    return static_cast<std::size_t>(total);
}

std::int64_t Expr::evaluate(const Sizes& sizes) const {
    return fold(sizes, [](std::int64_t value) { return value; }, apply);
}

Shape Slot::dims(const Sizes& sizes) const {
    Shape result;
    for (const auto& dim : shape) result.dims[result.rank++] = dim.evaluate(sizes);
    return result;
}

const KernelImage& Kernel::image_for(int sm) const {
    // From sm 90 on, Triton's code runs on its own architecture only; before, also on later minors.
    for (auto image = images.rbegin(); image != images.rend(); ++image) {
        const int built = image->first;
        if (built == sm || (built / 10 == sm / 10 && built < sm && sm < 90)) return image->second;
    }
    std::vector<int> built;
    for (const auto& image : images) built.push_back(image.first);
    fail("The plugin kernels were compiled for sm ", joined(built), ", but this GPU is sm ", sm,
         ". Rebuild with `deploycc build-engine BUNDLE --sm ", sm, "`.");
}

void Plan::bind(std::size_t input, const Shape& shape, Sizes& sizes) const {
    const Slot& slot = inputs[input];
    for (std::size_t axis = 0; axis < std::min(slot.shape.size(), shape.rank); ++axis) {
        if (slot.shape[axis].kind == Expr::Kind::name) sizes[slot.shape[axis].name] = shape.dims[axis];
    }
    if (!(slot.dims(sizes) == shape)) {
        fail("Input ", input, " of ", op, " is [", joined(shape), "], but its plan takes [", joined(slot.dims(sizes)),
             "]. Rebuild the engine with `deploycc build-engine`.");
    }
}

void Plan::set(std::string_view parameter, std::int64_t value, Sizes& sizes) const {
    for (std::size_t at = dimensions; at < names.size(); ++at) {
        if (names[at] == parameter) sizes[at] = value;
    }
}

std::size_t Plan::workspace(const Sizes& sizes, std::uint64_t* offsets) const {
    constexpr auto step = static_cast<std::int64_t>(kAlignment);
    std::int64_t total = 0;
    for (const auto& slot : scratch) {
        if (offsets) *offsets++ = static_cast<std::uint64_t>(total);
        const auto bytes = static_cast<std::int64_t>(slot.dims(sizes).bytes(slot.dtype));
        total = apply(Operation::add, total, apply(Operation::mul, apply(Operation::ceil_div, bytes, step), step));
    }
    return static_cast<std::size_t>(total);
}

}  // namespace deploycc
