"""The benchmarks on the simulated GPU. Their own kernel images are mocks, since tests/plans compiles the real ones."""

import json

from tests.plugins.simulation import mock_compiled
from tests.support import simulated_timing


def _mock_compile(plans, architectures):
    def small(kernel):
        images = {sm: image.model_copy(update={"shared_bytes": 0}) for sm, image in kernel.images.items()}
        return kernel.model_copy(update={"images": images})

    plans = [mock_compiled(plan, architectures) for plan in plans]
    return [plan.model_copy(update={"kernels": tuple(map(small, plan.kernels))}) for plan in plans]


def _inspected(folder, data):
    """What an inspector would say of an engine with a layer for each node of its plugin ONNX."""
    import onnx

    path = next(path for path in folder.rglob("*.engine") if path.read_bytes() == data)
    layers = [
        {
            "Name": node.name,
            "LayerType": "PluginV3" if node.op_type == "LaunchPlan" else node.op_type,
            "Inputs": [{"Name": name} for name in node.input],
            "Outputs": [{"Name": name} for name in node.output],
        }
        for node in onnx.load(path.with_suffix(".onnx")).graph.node
    ]
    return json.dumps({"Layers": layers})


def install(folder):
    from unittest.mock import NonCallableMock

    import tensorrt_rtx as trt

    from bench.gpu import plans

    simulated_timing.install(folder).queues[0] = []  # PyTorch's stream, on which work runs at once.
    plans.compile_plans, simulated = _mock_compile, trt.Runtime

    def runtime(logger):
        result = simulated(logger)
        load = result.deserialize_cuda_engine

        def deserialize(data):
            engine, inspector = load(data), NonCallableMock(spec_set=trt.EngineInspector)
            inspector.get_engine_information = lambda _: _inspected(folder, data)
            engine.create_engine_inspector.return_value = inspector
            return engine

        result.deserialize_cuda_engine = deserialize
        return result

    trt.Runtime = runtime
