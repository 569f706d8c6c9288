"""TensorRT's runtime for the simulated GPU. Its mocks have only the attributes that the real classes have."""

from unittest.mock import NonCallableMock

import numpy as np
import onnx
import tensorrt_rtx as trt

from deploycc.engine.plugin import register_plugin
from deploycc.plans.layouts import from_memory, memory_shape, to_memory
from deploycc.runtime.backends.interpreter import PluginGraph
from deploycc.surgery.graph import to_graph
from tests.support.simulated_gpu import view

REAL_RUNTIME = trt.Runtime


def make_plugin(plan):
    data = np.frombuffer(plan.model_dump_json().encode(), np.int8)
    field = trt.PluginField("plan", data, trt.PluginFieldType.INT8)
    creator = register_plugin("tensorrt_rtx")
    return creator.create_plugin("node", trt.PluginFieldCollection([field]), trt.TensorRTPhase.RUNTIME)


def descriptor(shape, dtype, layout):
    result = trt.PluginTensorDesc()
    result.dims, result.format = trt.Dims(shape), getattr(trt.TensorFormat, layout.upper())
    result.type = getattr(trt, dtype)
    return result


def run_plugin(plan, inputs):
    """As TensorRT would: through a clone of the plugin, in the first variant's layouts."""
    sizes = plan.bind([array.shape for array in inputs])
    layouts, split = plan.variants[0].layouts, len(inputs)
    slots = [
        (slot.dims(sizes), slot.dtype, layout) for slot, layout in zip(plan.inputs + plan.outputs, layouts, strict=True)
    ]
    tensors = [*map(to_memory, inputs, layouts)]
    tensors += [np.full(memory_shape(shape, layout), 99, dtype) for shape, dtype, layout in slots[split:]]
    workspace = np.full(plan.workspace(sizes)[1] + 16, 0xFF, np.uint8)
    descriptors, addresses = [descriptor(*slot) for slot in slots], [tensor.ctypes.data for tensor in tensors]
    plugin = make_plugin(plan).attach_to_context(None)
    plugin.enqueue(
        descriptors[:split],
        descriptors[split:],
        addresses[:split],
        addresses[split:],
        workspace.ctypes.data,
        0,
    )
    return [from_memory(tensor, shape, layout) for tensor, (shape, _, layout) in zip(tensors, slots, strict=True)][
        split:
    ]


def remembering(run):
    """Timings and leak checks repeat the same inputs, and each interpreted run takes seconds."""
    results = {}

    def run_once(plan, inputs):
        key = id(plan), *((array.shape, array.tobytes()) for array in inputs)
        if key not in results:
            results[key] = plan, run(plan, inputs)
        return results[key][1]

    return run_once


def runtime_class(driver, folder):
    def context_for(graph, model):
        shapes, addresses = {}, {}
        names = {value.name for value in (*model.graph.input, *model.graph.output)}
        types = {v.name: onnx.helper.tensor_dtype_to_np_dtype(v.type.tensor_type.elem_type) for v in model.graph.input}

        def shape_of(name):
            return graph.run({name: np.zeros(shape, types[name]) for name, shape in shapes.items()})[name].shape

        def run(shapes):
            values = graph.run({name: view(addresses[name], shape, types[name]) for name, shape in shapes.items()})
            for name in addresses.keys() - shapes.keys():
                driver.check_range(driver.memory, addresses[name], values[name].nbytes)
                view(addresses[name], values[name].shape, values[name].dtype)[...] = values[name]

        def execute(stream):
            assert addresses.keys() == names and not any(address % 256 for address in addresses.values())
            frozen = dict(shapes)
            driver.submit(stream, lambda: run(frozen))
            return True

        context = NonCallableMock(spec_set=trt.IExecutionContext, execute_async_v3=execute)
        context.set_input_shape = lambda name, shape: shapes.update({name: shape}) or True
        context.set_tensor_address = lambda name, address: addresses.update({name: address}) or True
        context.get_tensor_shape = shape_of
        return context

    def runtime(logger):
        def deserialize(data):
            path = next((path for path in folder.rglob("*.engine") if path.read_bytes() == data), None)
            if path is None:
                logger.log(trt.ILogger.Severity.ERROR, "The engine is for another device.")
                return None
            model = onnx.load(path.with_suffix(".onnx"))
            graph = PluginGraph(to_graph(model), remembering(run_plugin))
            engine = NonCallableMock(spec_set=trt.ICudaEngine, device_memory_size_v2=1024)
            engine.create_runtime_config.return_value = NonCallableMock(spec_set=trt.IRuntimeConfig)
            engine.create_execution_context = lambda config: context_for(graph, model)
            return engine

        return NonCallableMock(spec_set=REAL_RUNTIME, deserialize_cuda_engine=deserialize)

    return runtime
