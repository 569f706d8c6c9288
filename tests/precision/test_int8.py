"""Each rule of where Q and DQ go, checked on the calibrated built-in model."""

from collections import Counter

import numpy as np
import onnx
import onnx_graphsurgeon as gs
import onnxruntime
import pytest

from deploycc.bundle.calibration import read_calibration
from deploycc.bundle.store import Bundle
from deploycc.precision.layers import producer, readers
from deploycc.precision.qdq import symmetric_scale
from deploycc.runtime.backends.onnxruntime import inference_session
from deploycc.surgery.graph import to_graph
from deploycc.surgery.passes import engine_model
from deploycc.surgery.plugins import plan_of

Q, DQ = "QuantizeLinear", "DequantizeLinear"


def made_by(tensor):
    return getattr(producer(tensor), "op", None)


def lowered(bundle, leave_out=None):
    calibration = read_calibration(Bundle.open(bundle), "int8")
    layers = tuple(name for name in calibration.int8_layers["tensorrt"] if not (leave_out and leave_out in name))
    calibration = calibration.model_copy(update={"int8_layers": {"tensorrt": layers}})
    model = engine_model(onnx.load(bundle / "model.onnx"), "int8", calibration, (), plugins=True)
    onnx.checker.check_model(model, full_check=True)
    return to_graph(model)


@pytest.fixture(scope="module")
def graph(calibrated):
    return lowered(calibrated[0])


def nodes(graph, *operators):
    found = [node for node in graph.nodes if node.op in operators]
    assert found
    return found


def int8_layers(graph):
    return [node for node in nodes(graph, "Conv", "ConvTranspose", "Gemm") if made_by(node.inputs[1]) == DQ]


def pools(graph):
    return [node for node in nodes(graph, "LaunchPlan") if plan_of(node).op == "PyramidRoiAlign"]


def test_scales_are_symmetric_positive_fp16(graph):
    for node in nodes(graph, Q, DQ):
        scale, zero = node.inputs[1].values, node.inputs[2].values
        assert scale.dtype == np.float16 and (scale > 0).all() and np.isfinite(scale).all()
        assert zero.dtype == np.int8 and not zero.any()
    assert symmetric_scale([0, 1e-12]).astype(np.float16).all()


def test_activations_have_one_scale_and_weights_one_a_channel(graph):
    assert {node.op for node in int8_layers(graph)} == {"Conv", "ConvTranspose", "Gemm"}
    for node in int8_layers(graph):
        activation, weights = producer(node.inputs[0]), producer(node.inputs[1])
        assert activation.op == DQ and activation.inputs[1].shape == ()
        axis = 1 if node.op == "ConvTranspose" else 0
        assert weights.attrs["axis"] == axis and weights.inputs[1].shape == (weights.inputs[0].shape[axis],)
        assert weights.inputs[0].dtype == np.int8 and np.abs(weights.inputs[0].values).max() == 127
        assert isinstance(node.inputs[2], gs.Constant) and node.inputs[2].dtype == np.float16  # The bias.


def test_nothing_separates_a_layer_from_its_sum_and_activation(graph):
    for node in nodes(graph, "Relu"):
        assert made_by(node.inputs[0]) in ("Conv", "ConvTranspose", "Gemm", "Add")
    sums = [node for node in nodes(graph, "Add") if node.outputs[0].dtype == np.float16]
    assert len(sums) == 8  # Five residual blocks and three FPN merges.
    for node in sums:
        main, skip = sorted(node.inputs, key=made_by)
        assert (made_by(main), made_by(skip)) == ("Conv", DQ) and len(readers(main)) == 1
        assert "downsample" not in producer(main).inputs[1].name


def test_a_tensor_is_quantized_once(graph):
    assert set(Counter(node.inputs[0].name for node in nodes(graph, Q)).values()) == {1}


def test_the_other_layers_are_fp16(graph):
    others = [node for node in nodes(graph, "Conv", "Gemm") if made_by(node.inputs[1]) != DQ]
    assert {node.inputs[1].dtype for node in others} == {np.dtype(np.float16)}
    assert len(others) == 9  # The stem, the RPN's last layer on five levels, and three predictors.


def test_roi_align_reads_and_writes_int8_and_the_pyramid_is_never_converted_back(graph):
    assert len(pools(graph)) == 2
    for node in pools(graph):
        plan = plan_of(node)
        assert [slot.dtype for slot in (*plan.inputs, *plan.outputs)] == ["float32", "int32", *["int8"] * 5]
        assert plan.variants[0].layouts[2:] == ("chw32",) * 5
        assert [reader.op for reader in readers(node.outputs[0])] == [DQ]
        for feature in node.inputs[2:]:
            assert [reader.op for reader in readers(producer(feature).inputs[0])] == [Q]


def test_a_max_pool_keeps_its_scale(graph):
    (pool,) = nodes(graph, "MaxPool")
    (following,) = readers(pool.outputs[0])
    assert following.op == Q and following.inputs[1].values == producer(pool.inputs[0]).inputs[1].values


def test_coordinates_scores_and_indices_are_never_quantized(graph):
    assert {made_by(node.inputs[0]) for node in nodes(graph, Q)} <= {
        "Conv",
        "Relu",
        "Add",
        "Resize",
        "MaxPool",
        "Reshape",
    }
    for node in nodes(graph, "LaunchPlan"):
        checked = node.inputs[:2] if plan_of(node).op == "PyramidRoiAlign" else node.inputs
        assert not {made_by(tensor) for tensor in checked} & {Q, DQ}


@pytest.mark.parametrize(
    ("leave_out", "types"),
    [("mask_branch", [("int8", "int8"), ("int8", "float16")]), ("layer_blocks.1", [("float16", "float16")] * 2)],
)
def test_roi_align_follows_its_neighbours_out_of_int8(calibrated, leave_out, types):
    plans = map(plan_of, pools(lowered(calibrated[0], leave_out)))
    assert [(plan.inputs[2].dtype, plan.outputs[0].dtype) for plan in plans] == types


def test_onnx_runtime_fuses_every_int8_layer(calibrated, tmp_path):
    path = calibrated[0] / "int8-cpu.onnx"
    onnx.checker.check_model(path, full_check=True)
    written = Counter(node.op for node in int8_layers(to_graph(onnx.load(path))))
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "optimized.onnx")
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    inference_session(path, options)
    fused = Counter(node.op_type for node in onnx.load(tmp_path / "optimized.onnx").graph.node)
    assert (fused["QLinearConv"], fused["QGemm"], fused["QLinearAdd"]) == (written["Conv"], written["Gemm"], 8)


def test_onnx_runtimes_products_cannot_saturate_without_vnni(calibrated):
    graph = to_graph(onnx.load(calibrated[0] / "int8-cpu.onnx"))
    assert {node.outputs[0].dtype for node in nodes(graph, Q)} == {np.dtype(np.uint8)}
    for node in int8_layers(graph):
        assert 2 * 255 * int(np.abs(producer(node.inputs[1]).inputs[0].values).max()) < 2**15
