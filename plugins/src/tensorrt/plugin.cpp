#include "tensorrt/plugin.h"

#include <algorithm>
#include <cstdio>
#include <optional>

#include "plans/json.h"
#include "plans/launcher.h"

namespace deploycc::tensorrt {
namespace {

using namespace nvinfer1;

// Engines find the plugin by these, so they must never change.
constexpr const char *kName = "LaunchPlan", *kVersion = "1", *kNamespace = "deploycc", *kField = "plan";
constexpr const char* kCure = "Rebuild the engine with `deploycc build-engine`.";
constexpr DimensionOperation kOperations[] = {DimensionOperation::kSUM,       DimensionOperation::kPROD,
                                              DimensionOperation::kFLOOR_DIV, DimensionOperation::kCEIL_DIV,
                                              DimensionOperation::kMIN,       DimensionOperation::kMAX};

// Runs `work`, and turns any exception into a report and TensorRT's status for failure.
template <class Work>
std::int32_t guarded(Reporter report, const Work& work) noexcept {
    try {
        work();
        return 0;
    } catch (const std::exception& error) {
        report(error.what());
    } catch (...) {
        report("An unknown exception was thrown.");
    }
    return -1;
}

// What a plugin and its clones share. It never changes.
struct Program {
    std::string data;
    Plan plan;
};

class Plugin final : public IPluginV3, public IPluginV3OneCore, public IPluginV3OneBuild, public IPluginV3OneRuntime {
public:
    Plugin(std::shared_ptr<const Program> program, Reporter report) noexcept
        : program_(std::move(program)),
          plan_(program_->plan),
          report_(report),
          field_(kField, program_->data.data(), PluginFieldType::kINT8,
                 static_cast<std::int32_t>(program_->data.size())) {}

    IPluginCapability* getCapabilityInterface(PluginCapabilityType type) noexcept override {
        if (type == PluginCapabilityType::kBUILD) return static_cast<IPluginV3OneBuild*>(this);
        if (type == PluginCapabilityType::kRUNTIME) return static_cast<IPluginV3OneRuntime*>(this);
        return static_cast<IPluginV3OneCore*>(this);
    }

    Plugin* clone() noexcept override { return new (std::nothrow) Plugin(program_, report_); }
    const char* getPluginName() const noexcept override { return kName; }
    const char* getPluginVersion() const noexcept override { return kVersion; }
    const char* getPluginNamespace() const noexcept override { return kNamespace; }
    const char* getMetadataString() noexcept override { return plan_.op.c_str(); }
    const PluginFieldCollection* getFieldsToSerialize() noexcept override { return &fields_; }
    std::int32_t getNbOutputs() const noexcept override { return static_cast<std::int32_t>(plan_.outputs.size()); }

    // Nothing to keep: a loaded engine never calls this, so `enqueue` reads its own descriptors.
    std::int32_t configurePlugin(const DynamicPluginTensorDesc*, std::int32_t inputs, const DynamicPluginTensorDesc*,
                                 std::int32_t outputs) noexcept override {
        return guarded(report_, [&] { check_counts(inputs, outputs); });
    }

    std::int32_t getOutputDataTypes(DataType* types, std::int32_t outputs, const DataType*,
                                    std::int32_t inputs) const noexcept override {
        return guarded(report_, [&] {
            check_counts(inputs, outputs);
            for (const auto& slot : plan_.outputs) *types++ = kTypes[static_cast<int>(slot.dtype)];
        });
    }

    std::int32_t getOutputShapes(const DimsExprs* in, std::int32_t inputs, const DimsExprs*, std::int32_t,
                                 DimsExprs* out, std::int32_t outputs, IExprBuilder& builder) noexcept override {
        return guarded(report_, [&] {
            check_counts(inputs, outputs);
            std::array<const IDimensionExpr*, kMaxNames> names{};
            for (const auto& slot : plan_.inputs) {
                if (static_cast<std::size_t>(in->nbDims) != slot.shape.size()) mismatch("ranks");
                for (std::size_t axis = 0; axis < slot.shape.size(); ++axis) {
                    if (slot.shape[axis].kind == Expr::Kind::name) names[slot.shape[axis].name] = in->d[axis];
                }
                ++in;
            }
            const auto constant = [&](std::int64_t value) { return builder.constant(value); };
            const auto apply = [&](Operation operation, const IDimensionExpr* a, const IDimensionExpr* b) {
                return a && b ? builder.operation(kOperations[static_cast<int>(operation)], *a, *b) : nullptr;
            };
            for (const auto& slot : plan_.outputs) {
                out->nbDims = 0;
                for (const auto& dim : slot.shape) {
                    if (!(out->d[out->nbDims++] = dim.fold(names, constant, apply))) mismatch("shapes");
                }
                ++out;
            }
        });
    }

    bool supportsFormatCombination(std::int32_t position, const DynamicPluginTensorDesc* tensors, std::int32_t,
                                   std::int32_t) noexcept override {
        const auto known = static_cast<std::size_t>(position) + 1;  // Later ones are not filled in.
        return known <= plan_.inputs.size() + plan_.outputs.size() &&
               find_variant(known, [&](std::size_t at) -> const PluginTensorDesc& { return tensors[at].desc; });
    }

    std::size_t getWorkspaceSize(const DynamicPluginTensorDesc* in, std::int32_t inputs, const DynamicPluginTensorDesc*,
                                 std::int32_t outputs) const noexcept override {
        std::size_t bytes = 0;
        guarded(report_, [&] {
            check_counts(inputs, outputs);
            Sizes sizes{};
            for (std::size_t at = 0; at < plan_.inputs.size(); ++at) plan_.bind(at, shape_of(in[at].max), sizes);
            bytes = plan_.workspace(sizes);
        });
        return bytes;
    }

    // Each execution context has its own clone, which loads the kernels for that context's GPU.
    IPluginV3* attachToContext(IPluginResourceContext*) noexcept override {
        Plugin* const attached = clone();
        if (attached) attached->load_ahead();
        return attached;
    }

    std::int32_t onShapeChange(const PluginTensorDesc*, std::int32_t inputs, const PluginTensorDesc*,
                               std::int32_t outputs) noexcept override {
        load_ahead();  // The builder times plugins that it has not attached.
        return guarded(report_, [&] { check_counts(inputs, outputs); });
    }

    std::int32_t enqueue(const PluginTensorDesc* in, const PluginTensorDesc* out, const void* const* inputs,
                         void* const* outputs, void* workspace, cudaStream_t stream) noexcept override {
        return guarded(report_, [&] {
            const std::size_t split = plan_.inputs.size(), tensors = split + plan_.outputs.size();
            const Variant* const variant = find_variant(tensors, [&](std::size_t at) -> const PluginTensorDesc& {
                return at < split ? in[at] : out[at - split];
            });
            if (!variant) mismatch("types or layouts");
            Sizes sizes{};
            Addresses addresses{};
            for (std::size_t at = 0; at < split; ++at) {
                plan_.bind(at, shape_of(in[at].dims), sizes);
                addresses[at] = reinterpret_cast<cuda::Address>(inputs[at]);
            }
            for (std::size_t at = 0; at < plan_.outputs.size(); ++at) {
                if (!(plan_.outputs[at].dims(sizes) == shape_of(out[at].dims))) mismatch("shapes");
                addresses[split + at] = reinterpret_cast<cuda::Address>(outputs[at]);
            }
            if (!workspace && plan_.workspace(sizes)) mismatch("workspaces");
            load();  // Already done, unless it failed; then this reports why.
            launcher_->launch(*variant, addresses, sizes, reinterpret_cast<cuda::Address>(workspace), stream);
        });
    }

private:
    void load() {
        if (!launcher_) launcher_.emplace(plan_);
    }

    // A failure is no error yet: TensorRT-RTX builds with no GPU, or for a GPU other than this one.
    void load_ahead() noexcept {
        guarded([](const char*) noexcept {}, [&] { load(); });
    }

    [[noreturn]] void mismatch(const char* what) const {
        fail("The ", plan_.op, " node and its launch plan have different ", what, ". ", kCure);
    }

    void check_counts(std::int32_t inputs, std::int32_t outputs) const {
        if (static_cast<std::size_t>(inputs) != plan_.inputs.size() || outputs != getNbOutputs()) {
            mismatch("numbers of inputs or outputs");
        }
    }

    // The first variant that takes the types and layouts of the first `count` tensors, or null.
    template <class Descriptor>
    const Variant* find_variant(std::size_t count, const Descriptor& descriptor) const noexcept {
        const std::size_t split = plan_.inputs.size();
        const auto found = std::find_if(plan_.variants.begin(), plan_.variants.end(), [&](const Variant& variant) {
            for (std::size_t at = 0; at < count; ++at) {
                const Slot& slot = at < split ? plan_.inputs[at] : plan_.outputs[at - split];
                if (descriptor(at).type != kTypes[static_cast<int>(slot.dtype)]) return false;
                if (descriptor(at).format != kFormats[static_cast<int>(variant.layouts[at])]) return false;
            }
            return true;
        });
        return found == plan_.variants.end() ? nullptr : &*found;
    }

    std::shared_ptr<const Program> program_;
    const Plan& plan_;
    Reporter report_;
    PluginField field_;
    PluginFieldCollection fields_{1, &field_};
    std::optional<Launcher> launcher_;
};

std::shared_ptr<const Program> read_program(const char* node, const PluginFieldCollection* fields) {
    try {
        for (std::int32_t at = 0; fields && at < fields->nbFields; ++at) {
            const PluginField& field = fields->fields[at];
            if (!field.name || field.name != std::string_view(kField)) continue;
            if (field.type != PluginFieldType::kINT8 || !field.data || field.length < 0) break;
            // TensorRT frees the field when this call returns.
            std::string data(static_cast<const char*>(field.data), static_cast<std::size_t>(field.length));
            Plan plan = read_plan(Json::parse(data));
            return std::make_shared<const Program>(Program{std::move(data), std::move(plan)});
        }
        throw Malformed(text("it must be an int8 tensor in the field `", kField, "`"));
    } catch (const Malformed& error) {
        fail("The launch plan of ", node ? node : "a node", " is damaged (", error.what(), "). ", kCure);
    }
}

}  // namespace

void report_to_stderr(const char* message) noexcept { std::fprintf(stderr, "deploycc: %s\n", message); }

Creator::Creator(Reporter report) noexcept : report_(report), field_(kField, nullptr, PluginFieldType::kINT8) {}

IPluginV3* Creator::createPlugin(const char* name, const PluginFieldCollection* fields, TensorRTPhase) noexcept {
    IPluginV3* plugin = nullptr;
    guarded(report_, [&] { plugin = new Plugin(read_program(name, fields), report_); });
    return plugin;
}

const char* Creator::getPluginName() const noexcept { return kName; }
const char* Creator::getPluginVersion() const noexcept { return kVersion; }
const char* Creator::getPluginNamespace() const noexcept { return kNamespace; }

}  // namespace deploycc::tensorrt
