// The built plugin library, called as TensorRT calls it, on a recording driver with GPUs of sm 86, 90 and 75.
#include <NvInferRuntime.h>
#include <dlfcn.h>

#include <array>
#include <cstring>
#include <map>
#include <memory>

#include "check.h"

using namespace nvinfer1;

extern "C" void* (*resolve)(const char* name);  // The stand-in driver's one hook.

namespace {

struct Launch {
    std::uintptr_t function;
    std::array<unsigned, 7> geometry;  // Grid, block and shared bytes.
    cudaStream_t stream;
    std::array<std::int64_t, 5> arguments;
};

Launch last;
int gpu = 0, launches = 0, modules = 0, other_calls = 0, allocations = 0, shared_limit = 0, launch_status = 0;

// A module, and its function, is 100 times the GPU's number plus the cubin's last byte.
void* driver_function(const char* name) {
    const auto entry = [](auto function) { return reinterpret_cast<void*>(+function); };
    static const std::map<std::string, void*> functions = {
        {"cuCtxGetDevice", entry([](int* device) { return *device = gpu, gpu < 0 ? 201 : 0; })},
        {"cuCtxGetId", entry([](void*, long long* id) { return *id = gpu, 0; })},
        {"cuDeviceGetAttribute", entry([](int* value, int attribute, int device) {
             const int sm = std::array{86, 90, 75}[static_cast<std::size_t>(device)];
             return *value = attribute == 75 ? sm / 10 : sm % 10, 0;
         })},
        {"cuModuleLoadData",
         entry([](long* module, const char* cubin) { return ++modules, *module = 100 * gpu + cubin[66], 0; })},
        {"cuModuleGetFunction", entry([](long* function, long module, const char*) { return *function = module, 0; })},
        {"cuFuncSetAttribute", entry([](long, int, int value) { return shared_limit = value, 0; })},
        {"cuLaunchKernel", entry([](std::uintptr_t function, unsigned x, unsigned y, unsigned z, unsigned a, unsigned b,
                                    unsigned c, unsigned shared, cudaStream_t stream, std::int64_t** values, void**) {
             last = {function, {x, y, z, a, b, c, shared}, stream, {}};
             for (std::size_t at = 0; at < 5; ++at) last.arguments[at] = *values[at];
             return ++launches, launch_status;
         })}};
    const auto found = functions.find(name);
    return found == functions.end() ? entry([] { return ++other_calls, 0; }) : found->second;
}

using Plugin = std::unique_ptr<IPluginV3>;
IPluginCreatorV3One* creator;

Plugin create(std::string plan, PluginFieldType type = PluginFieldType::kINT8, const char* name = "plan") {
    const PluginField field(name, plan.data(), type, static_cast<int>(plan.size()));
    const PluginFieldCollection fields{1, &field};
    Plugin plugin(creator->createPlugin("node", &fields, TensorRTPhase::kBUILD));
    plan.assign(plan.size(), '?');  // TensorRT's parser frees its buffer at once.
    return plugin;
}

IPluginV3OneBuild& build(const Plugin& plugin) {
    return *static_cast<IPluginV3OneBuild*>(plugin->getCapabilityInterface(PluginCapabilityType::kBUILD));
}

IPluginV3OneRuntime& runtime(const Plugin& plugin) {
    return *static_cast<IPluginV3OneRuntime*>(plugin->getCapabilityInterface(PluginCapabilityType::kRUNTIME));
}

Plugin attach(const Plugin& plugin, int device) {
    gpu = device;
    return Plugin(runtime(plugin).attachToContext(nullptr));
}

struct Call {
    explicit Call(std::int64_t height = 9)
        : in{{4, {3, 8, height, 5}}, DataType::kHALF, TensorFormat::kHWC8, 1},
          out{{2, {3, (height + 1) / 2}}, DataType::kINT32, TensorFormat::kLINEAR, 1} {}

    int on(const Plugin& plugin) const {
        const void* input = reinterpret_cast<void*>(0x1000);
        void* output = reinterpret_cast<void*>(0x2000);
        return runtime(plugin).enqueue(&in, &out, &input, &output, workspace, reinterpret_cast<cudaStream_t>(0x40));
    }

    PluginTensorDesc in, out;
    void* workspace = reinterpret_cast<void*>(0x3000);
};

void test_names_and_serialization() {
    CHECK(std::string(creator->getPluginName()) == "LaunchPlan" && std::string(creator->getPluginVersion()) == "1");
    CHECK(std::string(creator->getPluginNamespace()) == "deploycc");
    const Plugin clone(create(kPlan)->clone());
    const PluginFieldCollection& fields = *runtime(clone).getFieldsToSerialize();
    const PluginField& field = fields.fields[0];
    CHECK(fields.nbFields == 1 && std::string(field.name) == "plan" && field.type == PluginFieldType::kINT8);
    CHECK(std::string(static_cast<const char*>(field.data), static_cast<std::size_t>(field.length)) == kPlan);
    CHECK(Plugin(creator->createPlugin("node", &fields, TensorRTPhase::kRUNTIME)));

    CHECK(!create(kPlan.substr(0, 100)) && !create(replaced(kPlan, R"("slot": 3)", R"("slot": 4)")));
    CHECK(!create(kPlan, PluginFieldType::kINT32) && !create(kPlan, PluginFieldType::kINT8, "other"));
    CHECK(!creator->createPlugin(nullptr, nullptr, TensorRTPhase::kRUNTIME));
}

void test_what_the_builder_asks() {
    const Plugin plugin = create(kPlan);
    DynamicPluginTensorDesc tensors[2] = {{Call().in, {}, Call().in.dims, {}}, {}};
    CHECK(build(plugin).supportsFormatCombination(0, tensors, 1, 1));
    CHECK(!build(plugin).supportsFormatCombination(1, tensors, 1, 1));
    tensors[1].desc = Call().out;
    CHECK(build(plugin).supportsFormatCombination(1, tensors, 1, 1));
    CHECK(!build(plugin).supportsFormatCombination(2, tensors, 2, 1));
    CHECK(build(plugin).getWorkspaceSize(tensors, 1, tensors + 1, 1) == 768);
    DataType type{};
    CHECK(build(plugin).getOutputDataTypes(&type, 1, nullptr, 1) == 0 && type == DataType::kINT32);
    CHECK(build(plugin).getOutputDataTypes(&type, 1, nullptr, 2) != 0);

    gpu = -1;  // Building needs no GPU.
    CHECK(runtime(plugin).onShapeChange(&tensors[0].desc, 1, &tensors[1].desc, 1) == 0);
    CHECK(Call().on(plugin) != 0);
}

void test_enqueue_only_launches_and_each_gpu_has_its_kernels() {
    const Plugin plugin = create(kPlan), first = attach(plugin, 0), again = attach(plugin, 0),
                 second = attach(plugin, 1);
    CHECK(modules == 2 && shared_limit == 65536);
    allocations = other_calls = 0;
    const int statuses = Call().on(second) | Call().on(again) | Call().on(first), made = allocations;
    CHECK(statuses == 0 && made == 0 && other_calls == 0 && modules == 2 && launches == 3);
    CHECK(last.function == 1 && last.stream == reinterpret_cast<cudaStream_t>(0x40));
    CHECK(last.geometry == std::array<unsigned, 7>{2, 3, 1, 64, 1, 1, 65536});
    CHECK(last.arguments == std::array<std::int64_t, 5>{0x1000, 0x2000, 0x3000 + 512, -91, 0});
    CHECK(Call().on(second) == 0 && last.function == 102 && last.geometry[6] == 16);
    CHECK(Call(3).on(first) == 0 && launches == 4);  // The grid is empty.
}

void test_enqueue_fails_by_status() {
    const Plugin plugin = create(kPlan), attached = attach(plugin, 0);
    Call layout, input, output, workspace;
    layout.in.format = TensorFormat::kLINEAR;
    input.in.dims.d[1] = 16;
    output.out.dims.d[1] = 4;
    workspace.workspace = nullptr;
    launches = 0;
    for (const Call& call : {layout, input, output, workspace, Call(1LL << 40)}) CHECK(call.on(attached) != 0);
    CHECK(Call().on(attach(plugin, 2)) != 0 && launches == 0);  // No kernel is compiled for sm 75.
    launch_status = 700;
    CHECK(Call().on(attached) != 0);
}

}  // namespace

// The library's allocations come here too.
void* operator new(std::size_t bytes) { return ++allocations, std::malloc(bytes); }
void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, std::size_t) noexcept { std::free(memory); }

int main(int, char** words) {
    resolve = driver_function;
    void* const library = dlopen(words[1], RTLD_NOW);
    CHECK(library && dlsym(library, "setLoggerFinder"));
    std::int32_t count = 0;
    using GetCreators = IPluginCreatorInterface* const* (*)(std::int32_t&);
    creator = static_cast<IPluginCreatorV3One*>(reinterpret_cast<GetCreators>(dlsym(library, "getCreators"))(count)[0]);
    CHECK(count == 1);

    allocations = 0;
    const bool made = creator->createPlugin(nullptr, nullptr, TensorRTPhase::kBUILD), counted = allocations > 0;
    CHECK(!made && counted);  // Or else counting allocations would prove nothing.
    test_names_and_serialization();
    test_what_the_builder_asks();
    test_enqueue_only_launches_and_each_gpu_has_its_kernels();
    test_enqueue_fails_by_status();
}
