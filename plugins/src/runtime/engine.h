// What the runtime needs of TensorRT. A module that links TensorRT implements it, and is opened only when a
// bundle needs it. So a missing TensorRT is an error and not a failed start, and one program can use TensorRT and
// TensorRT-RTX. Failures are Errors, and every call is made with the GPU's context current.
#pragma once

#include "plans/driver.h"
#include "plans/plan.h"

namespace deploycc {

struct Tensor {
    std::string name;
    DType dtype;
    Shape shape;
};

// An execution context with no device memory of its own.
class Execution {
public:
    virtual ~Execution() = default;
    // Sets the inputs' shapes, and returns the outputs.
    virtual std::vector<Tensor> reshape(const std::vector<Tensor>& inputs) = 0;
    virtual void bind(const std::string& tensor, cuda::Address address) = 0;
    virtual void use_memory(cuda::Address address, std::size_t bytes) = 0;
    virtual void enqueue(cuda::Stream stream) = 0;
};

class Engine {
public:
    virtual ~Engine() = default;
    virtual std::size_t memory_bytes() const = 0;
    virtual std::unique_ptr<Execution> create_execution() const = 0;
};

class TensorRt {
public:
    virtual std::string version() const = 0;
    // An error's message is only TensorRT's reason.
    virtual std::unique_ptr<Engine> deserialize(std::string_view engine) const = 0;

protected:
    ~TensorRt() = default;
};

// The module's one symbol. Its number goes up whenever anything above changes.
extern "C" DEPLOYCC_API const TensorRt* deploycc_tensorrt_1();

}  // namespace deploycc
