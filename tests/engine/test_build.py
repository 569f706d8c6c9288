import shutil
from types import SimpleNamespace

import onnx
import pytest
import tensorrt_rtx as trt
import torch

import deploycc
from bench.cases import proposals_case, roi_align_case
from bench.gpu.plans import plan_for
from deploycc.bundle.store import Bundle
from deploycc.cuda import Gpu
from deploycc.engine import build, libraries
from deploycc.plans.schema import PLUGIN_NAME
from deploycc.worker import Worker
from tests.support.kept import content
from tests.support.simulated_engine import descriptor, make_plugin


@pytest.fixture
def bundle(toy_bundle, tmp_path):
    return shutil.copytree(toy_bundle, tmp_path / "moved")


def test_a_real_engine_holds_each_plugins_plan(toy_bundle):
    engine = (toy_bundle / "fp16.engine").read_bytes()
    nodes = [node for node in onnx.load(toy_bundle / "fp16.onnx").graph.node if node.op_type == PLUGIN_NAME]
    assert len(nodes) == Bundle.open(toy_bundle).manifest.engines["fp16"].plugins == 4
    for node in nodes:
        assert next(item.t.raw_data for item in node.attribute if item.name == "plan") in engine


@pytest.mark.usefixtures("traced_once")
def test_more_engines_join_a_moved_bundle_and_a_new_export_removes_them(bundle):
    deploycc.build_engine(bundle, precision="fp32", sm=[86])
    deploycc.build_engine(bundle, sm=[75], plugins=False)
    opened = Bundle.open(bundle)
    assert {name: engine.plugins for name, engine in opened.manifest.engines.items()} == {
        "fp16": 4,
        "fp32": 4,
        "fp16-no-plugins": 0,
    }
    assert not any(map(opened.problem, opened.manifest.files))
    assert {file.name for file in bundle.iterdir()} == {"manifest.json", *opened.manifest.files}
    deploycc.export("maskrcnn-tiny", bundle)
    assert {file.name for file in bundle.iterdir()} == {"manifest.json", "model.onnx", "source.pt"}


def test_a_refused_graph_gives_tensorrts_reason_and_changes_nothing(bundle, monkeypatch):
    real = build.engine_model

    def with_unknown_operator(*arguments, **options):
        model = real(*arguments, **options)
        model.graph.node.append(onnx.helper.make_node("Unheard", ["images"], ["odd"], name="odd_node"))
        model.graph.output.append(onnx.helper.make_tensor_value_info("odd", 1, None))
        return model

    before = content(bundle)
    monkeypatch.setattr(build, "engine_model", with_unknown_operator)
    with pytest.raises(deploycc.DeployccError, match=r"(?s)cannot build this model.*Unheard"):
        deploycc.build_engine(bundle, sm=[86])
    assert content(bundle) == before


def test_a_network_that_lost_its_plugins_is_refused(toy_bundle, tmp_path):
    job = ("tensorrt_rtx", toy_bundle / "fp16.onnx", tmp_path / "x.engine", Bundle.open(toy_bundle).manifest, 5, [])
    with (
        libraries.builder_environment("tensorrt_rtx") as environment,
        Worker("TensorRT", environment) as worker,
        pytest.raises(deploycc.DeployccError, match="5 plugin nodes, but TensorRT-RTX parsed 4"),
    ):
        worker.call("deploycc.engine.builder:build", *job, progress=print)


def test_a_native_crash_becomes_an_error():
    with Worker("TensorRT", {}) as worker, pytest.raises(deploycc.DeployccError, match="TensorRT crashed"):
        worker.call("os:abort")


def test_full_tensorrt_is_preferred_where_it_can_build(monkeypatch):
    monkeypatch.setattr(libraries, "installed", lambda: ["tensorrt", "tensorrt_rtx"])
    assert libraries.choose_builder(Gpu(0, "any", 90)) == "tensorrt"
    assert libraries.choose_builder(None) == "tensorrt_rtx"
    monkeypatch.setattr(libraries, "installed", lambda: ["tensorrt"])
    with pytest.raises(deploycc.InputError, match="needs a GPU to build"):
        libraries.choose_builder(None)


@pytest.mark.parametrize(
    ("first", "second", "out", "accepted"),
    [
        ("hwc8", "hwc8", "hwc8", True),
        ("hwc8", "hwc8", "linear", True),
        ("linear", "linear", "linear", True),
        ("hwc8", "linear", "linear", False),
        ("linear", "linear", "hwc8", False),
        ("chw32", "chw32", "linear", False),
    ],
)
def test_the_plugin_accepts_exactly_its_plans_layouts(first, second, out, accepted):
    case = roi_align_case(0, rois=1, channels=8, canvas=(32, 32), levels=2, size=(7, 7), dtype=torch.float16)
    plugin = make_plugin(plan_for(*case))
    kinds = [("float32", "linear"), ("int32", "linear"), *(("float16", layout) for layout in (first, second, out))]
    tensors = [SimpleNamespace(desc=descriptor((1,), *kind)) for kind in kinds]
    assert all(plugin.supports_format_combination(at, tensors, 4) for at in range(5)) == accepted
    tensors[0].desc.type = trt.float16  # Coordinates are never FP16.
    assert not plugin.supports_format_combination(0, tensors, 4)


def test_the_workspace_for_the_largest_shapes_covers_smaller_ones():
    def shapes(canvas, batch):
        case = proposals_case(0, canvas=canvas, batch=batch, pre_nms_top_k=100, post_nms_top_k=100)
        return plan_for(*case), [tensor.shape for tensor in case.inputs]

    plan, largest = shapes((256, 256), 2)
    size = make_plugin(plan).get_workspace_size([SimpleNamespace(max=trt.Dims(shape)) for shape in largest], [])
    for smaller in (((256, 256), 2), ((256, 32), 2), ((32, 32), 1)):
        assert 0 < plan.workspace(plan.bind(shapes(*smaller)[1]))[1] <= size
