import numpy as np
import onnx
import onnx_graphsurgeon as gs
import pytest

from deploycc.precision.fp16 import simulate_fp16, to_fp16
from deploycc.runtime.backends.onnxruntime import Session
from deploycc.surgery.graph import to_graph, to_model


def graph_of(body, constants):
    header = '<ir_version: 10, opset_import: ["" : 19]>'
    model = onnx.parser.parse_model(f"{header} g (float[1,1,1,4] x) => (float[1,1,1,4] y) <{constants}> {{ {body} }}")
    graph = to_graph(onnx.shape_inference.infer_shapes(model))
    for number, node in enumerate(graph.nodes):
        node.name = str(number)
    return graph


def run_fp16(graph, values):
    to_fp16(graph)
    onnx.checker.check_model(to_model(graph), full_check=True)
    simulate_fp16(graph)
    return Session(to_model(graph)).run({"x": np.array(values, np.float32).reshape(1, 1, 1, 4)})["y"].ravel()


ONE = "float[1,1,1,1] w = {1.0}"


def test_the_simulation_rounds_between_layers():
    """In FP32 throughout, adding and then subtracting 2048 would change nothing."""
    graph = graph_of("a = Conv(x, w) b = Add(a, k) c = Sub(b, k) y = Conv(c, w)", ONE + ", float k = {2048.0}")
    assert run_fp16(graph, [0.5, 1.5, 2, 2.5]).tolist() == [0, 2, 2, 2]


@pytest.mark.parametrize(
    "norm",
    [
        "y = InstanceNormalization(a, scale, bias)",
        "y = LayerNormalization(a, scales)",
        "p = Pow(a, two) m = ReduceMean(p) s = Sqrt(m) y = Div(a, s)",
    ],
)
def test_normalisation_does_not_overflow(norm):
    constants = ONE + ", float[1] scale = {1.0}, float[1] bias = {0.0}, float[4] scales = {1,1,1,1}, float two = {2.0}"
    graph = graph_of(f"a = Conv(x, w) {norm}", constants)
    np.testing.assert_allclose(run_fp16(graph, [300, -300, 300, -300]), [1, -1, 1, -1], atol=1e-2)


def test_a_layer_whose_weights_do_not_fit_stays_fp32():
    graph = graph_of("a = Conv(x, big) b = Conv(a, w) y = Identity(b)", ONE + ", float[1,1,1,1] big = {1e5}")
    to_fp16(graph)
    weights = [node.inputs[1] for node in graph.nodes if node.op == "Conv"]
    assert all(isinstance(weight, gs.Constant) for weight in weights)
    assert [weight.dtype for weight in weights] == [np.float32, np.float16]
