// The runtime's view of TensorRT, answered by tests/plugins/simulation.py in lines of text.
#include "runtime/engine.h"

using namespace deploycc;

extern "C" {
// Writes a reply of at most 4096 bytes. If it returns false, that is the error.
DEPLOYCC_API bool (*deploycc_answer)(const char* request, char* reply);
}

namespace {

template <class... Parts>
std::string ask(const Parts&... parts) {
    char reply[4096] = {};
    if (!deploycc_answer(text(parts...).c_str(), reply)) fail(reply);
    return reply;
}

class StandInExecution final : public Execution {
public:
    std::vector<Tensor> reshape(const std::vector<Tensor>& inputs) override {
        for (const auto& input : inputs) {
            if (input.name == "images") images_ = joined(input.shape);
        }
        std::vector<Tensor> outputs;
        std::istringstream reply(ask("outputs [", images_, "]"));
        for (Tensor tensor; reply >> tensor.name; outputs.push_back(tensor)) {
            int dtype = 0;
            tensor.shape = {};
            reply >> dtype >> tensor.shape.rank;
            for (std::size_t axis = 0; axis < tensor.shape.rank; ++axis) reply >> tensor.shape.dims[axis];
            tensor.dtype = static_cast<DType>(dtype);
        }
        return outputs;
    }

    void bind(const std::string& tensor, cuda::Address address) override {
        bound_ += text("'", tensor, "': ", address, ", ");
    }

    void use_memory(cuda::Address address, std::size_t bytes) override { memory_ = text(address, ", ", bytes); }

    void enqueue(cuda::Stream stream) override {
        ask("enqueue [", images_, "], {", bound_, "}, (", memory_, "), ", reinterpret_cast<std::uintptr_t>(stream));
    }

private:
    std::string images_, bound_, memory_;
};

class StandInEngine final : public Engine {
    std::size_t memory_bytes() const override { return 1024; }
    std::unique_ptr<Execution> create_execution() const override { return std::make_unique<StandInExecution>(); }
};

class StandIn final : public TensorRt {
    std::string version() const override { return "0.0.0"; }
    std::unique_ptr<Engine> deserialize(std::string_view engine) const override {
        ask("deserialize ", reinterpret_cast<std::uintptr_t>(engine.data()), ", ", engine.size());
        return std::make_unique<StandInEngine>();
    }
};

}  // namespace

#ifdef BELOW_TENSORRT
const TensorRt* stand_in() {
#else
const TensorRt* deploycc::deploycc_tensorrt_1() {
#endif
    static const StandIn instance;
    return &instance;
}
