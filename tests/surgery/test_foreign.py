"""Right answers come from ONNX's conformance cases, and from ONNX Runtime on the model as it was given."""

import importlib
import io
import warnings

import numpy as np
import onnx
import onnx.parser
import pytest
import torch
import torchvision
from onnx.backend.test.case import node as conformance
from torchvision.models.detection import MaskRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator

import deploycc
from deploycc import InputError
from deploycc.engine.operators import check_operators
from deploycc.plans.schema import PLUGIN_NAME
from deploycc.runtime.backends.interpreter import PluginGraph
from deploycc.runtime.backends.onnxruntime import Session
from deploycc.surgery.foreign import adopt, runnable
from deploycc.surgery.graph import to_graph, to_model
from deploycc.surgery.padding import trim
from deploycc.surgery.plugins import insert_plugins


def parsed(text, opset=19):
    imports = f'"": {opset}, "own": 1, "mmdeploy": 1, "org.pytorch._caffe2": 1'
    return onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{imports}]>\n{text}")


def through_kernels(interpreter, model, report, feeds):
    graph = to_graph(model)
    insert_plugins(graph, architectures=())
    assert sum(node.op == PLUGIN_NAME for node in graph.nodes) == len(report.replaced) > 0
    values = PluginGraph(graph, interpreter.run).run(feeds)
    return {value.name: values[value.name] for value in model.graph.output}


def assert_adopted(source, feeds, interpreter=None):
    """Returns the source's outputs, once the adopted model is found to give them, and zeros after them."""
    model, report = adopt(source)
    assert report.replaced and not report.left, str(report)
    onnx.checker.check_model(model)
    expected = Session(runnable(source)).run(feeds)
    runs = [Session(model).run(feeds), *([through_kernels(interpreter, model, report, feeds)] if interpreter else [])]
    for padded in runs:
        actual = trim(padded, report.padded)
        assert [*actual] == [*expected]
        for name, wanted in expected.items():
            np.testing.assert_allclose(actual[name], wanted, rtol=1e-5, atol=1e-5, strict=True)
            assert np.count_nonzero(padded[name]) == np.count_nonzero(actual[name])
    return expected


def conformance_cases():
    for module in ("nonmaxsuppression", "roialign"):  # Importing one records its cases.
        importlib.import_module(f"{conformance.__name__}.{module}")
    return [case for case in conformance._NodeTestCases if case.name.startswith(("test_nonmax", "test_roialign"))]


def test_onnx_has_its_cases():
    names = {case.name for case in conformance_cases()}
    assert len(names) >= 12 and {"test_roialign_mode_max", "test_nonmaxsuppression_flipped_coordinates"} <= names


@pytest.mark.parametrize("case", conformance_cases(), ids=lambda case: case.name)
def test_onnx_conformance_through_the_kernels(interpreter, case):
    model, report = adopt(case.model)
    for inputs, (expected,) in case.data_sets:
        feeds = dict(zip((value.name for value in case.model.graph.input), inputs, strict=True))
        (actual,) = trim(through_kernels(interpreter, model, report, feeds), report.padded).values()
        np.testing.assert_allclose(actual, expected, rtol=case.rtol, atol=case.atol, strict=True)


@pytest.mark.parametrize(
    ("opset", "attributes", "first"),
    [
        (10, "", 13.75),
        (15, "", 13.75),
        (16, "", 8.25),
        (16, ', coordinate_transformation_mode="output_half_pixel"', 13.75),
        (22, "", 8.25),
    ],
)
def test_roi_align_keeps_its_opsets_half_pixel(interpreter, opset, attributes, first):
    source = parsed(
        f"""g (float[1,1,6,6] x) => (float[1,1,4,4] y) <float[1,4] rois = {{2, 2, 6, 6}}, int64[1] image = {{0}}>
        {{ y = RoiAlign <output_height=4, output_width=4, spatial_scale=0.5{attributes}> (x, rois, image) }}""",
        opset,
    )
    ramp = np.add.outer(10 * np.arange(6), np.arange(6)).astype(np.float32)[None, None]
    assert assert_adopted(source, {"x": ramp}, interpreter)["y"].flat[0] == first


def test_max_roi_pool_is_adopted(interpreter):
    source = parsed("""g (float[2,3,6,6] x, float[3,5] rois) => (float[3,3,2,3] y)
        { y = MaxRoiPool <pooled_shape=[2, 3], spatial_scale=0.5> (x, rois) }""")
    rois = np.array([[1, 1, 3, 9, 7], [0, -6, 0, 5, 30], [1, 20, 20, 24, 24]], np.float32)
    x = np.random.default_rng(0).normal(size=(2, 3, 6, 6)).astype(np.float32)
    assert assert_adopted(source, {"x": x, "rois": rois}, interpreter)["y"][:2].any()


def test_old_resizing_keeps_its_rounding():
    text = "g (float[1,1,5,5] x) => (float[1,1,?,?] y) <float[4] s = {{1, 1, {}, {}}}> {{ y = Resize(x, s) }}"
    feeds = {"x": np.arange(25, dtype=np.float32).reshape(1, 1, 5, 5)}
    for scale in (0.6, 1.7):
        source = parsed(text.format(scale, scale), 10)
        np.testing.assert_array_equal(Session(adopt(source)[0]).run(feeds)["y"], Session(source).run(feeds)["y"])
    with pytest.raises(InputError, match="shrinks one axis and enlarges another"):
        adopt(parsed(text.format(0.6, 1.7), 10))


def scene(rows=12):
    random = np.random.default_rng(0)
    corners = random.uniform(0, 6, (1, rows, 2))
    boxes = np.concatenate([corners, corners + random.uniform(4, 8, corners.shape)], 2)
    return {"boxes": boxes.astype(np.float32), "scores": random.uniform(-1, 1, (1, 2, rows)).astype(np.float32)}


def after_nms(steps, result="float[?,?] y", functions=""):
    """`picked` [n, 4] are the boxes that the NMS keeps, and `index` [n] says which."""
    return parsed(f"""
        g (float[1,12,4] boxes, float[1,2,12] scores) => ({result})
        <int64[1] zero = {{0}}, int64[1] one = {{1}}, int64[1] three = {{3}}, int64[1] last = {{-1}},
         int64[1] cap = {{9}}, int64 two = {{2}}, float[1] iou = {{0.3}}> {{
            selected = NonMaxSuppression(boxes, scores, cap, iou)
            index = Gather <axis=1> (selected, two)
            table = Squeeze(boxes, zero)
            picked = Gather(table, index)
            {steps}
        }} {functions}""")


@pytest.mark.parametrize(
    "steps",
    [
        "y = Slice(picked, zero, three)",
        "t = Transpose(picked) y = Softmax <axis=0> (t)",
        "m = ReduceMax(picked, one) d = Sub(picked, m) y = Concat <axis=1> (d, picked)",
        "y = Gemm <transB=1> (picked, table)",
        "u = Unsqueeze(picked, zero) s = Constant <value_ints=[-1, 4]> () y = Reshape(u, s)",
        "n = Shape <end=1> (index) s = Concat <axis=0> (n, three) y = Expand(iou, s)",
        "u = Unsqueeze(index, last) t = GatherND(table, u) y = Exp(t)",
    ],
)
def test_padding_is_carried_through_steps_that_treat_each_row_alone(steps):
    assert assert_adopted(after_nms(steps), scene())["y"].size > 8


@pytest.mark.parametrize(
    ("steps", "culprit"),
    [
        ("y = ReduceSum(picked, zero)", "ReduceSum"),
        ("y = ReduceSum(picked)", "ReduceSum"),
        ("y = Softmax <axis=0> (picked)", "Softmax"),
        ("y = Slice(picked, one, three)", "Slice"),
        ("y = Slice(picked, zero, last)", "Slice"),
        ("y = Gather(picked, last)", "Gather"),
        ("y = Concat <axis=0> (picked, table)", "Concat"),
        ("y = Gemm <transA=1> (picked, picked)", "Gemm"),
        ("s = Constant <value_ints=[2, -1]> () y = Reshape(picked, s)", "Reshape"),
        ("t = Transpose(picked) y = Flatten <axis=0> (t)", "Flatten"),
        ("n = Shape <end=1> (picked) f = Cast <to=1> (n) y = Div(picked, f)", "Cast"),
        ("i = Mul(index, zero) j = Sub(i, one) y = Gather(picked, j)", "Gather"),
        ("a = Slice(picked, zero, one) y = Sub(picked, a)", "Sub"),
    ],
)
def test_an_nms_stays_if_padding_could_change_a_result(steps, culprit):
    source = after_nms(steps)
    model, report = adopt(source)
    assert not report.replaced and not report.padded
    assert f"Left the NonMaxSuppression that makes 'selected' as it is: its rows reach the {culprit}" in str(report)
    np.testing.assert_array_equal(Session(model).run(scene())["y"], Session(source).run(scene())["y"])


def test_nodes_are_found_in_functions_and_not_by_name(interpreter):
    source = parsed("""
        g (float[1,12,4] boxes, float[1,2,12] scores) => (int64[?,3] count, int64[?,3] none, float[1,12,4] RoiAlign) {
            count = own.Decode <centers=1> (boxes, scores)
            none = NonMaxSuppression(boxes, scores)
            [NonMaxSuppression] RoiAlign = own.RoiAlign(boxes)
        }
        <domain: "own", opset_import: ["": 19]> RoiAlign (x) => (y) { y = Relu(x) }
        <domain: "own", opset_import: ["": 19]> Decode <centers> (b, s) => (y) {
            cap = Constant <value_int=3> ()
            least = Constant <value_float=0.1> ()
            y = NonMaxSuppression <center_point_box: int = @centers> (b, s, cap, "", least)
        }""")
    expected = assert_adopted(source, scene(), interpreter)
    assert len(expected["count"]) > 1 and len(expected["none"]) == 0


def test_the_report_says_why_a_node_was_left():
    _, report = adopt(
        parsed("""
        g (float[1,c,6,6] x, double[1,1,6,6] wide, float[1,4] r, double[1,4] w, int64[1] i, bool go)
            => (float[1,?,1,1] a, double[1,1,1,1] b, float[1,?,1,1] c) {
            [open] a = RoiAlign(x, r, i)
            [doubles] b = RoiAlign(wide, w, i)
            [branch] c = If(go) <then_branch = t () => (float[1,?,1,1] d) { [inner] d = RoiAlign(x, r, i) },
                                 else_branch = e () => (float[1,?,1,1] f) { f = Identity(a) }>
        }""")
    )
    reasons = {finding.node: finding.detail for finding in report.left}
    assert "number of channels" in reasons["RoiAlign 'open'"] and "float64" in reasons["RoiAlign 'doubles'"]
    assert "inside If 'branch'" in reasons["RoiAlign 'inner'"] and not report.replaced


class TwoStages(torch.nn.Module):
    """NMS, pooling, a head, and NMS again, as someone would write them."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.trunk, self.head = torch.nn.Conv2d(3, 4, 3, padding=1), torch.nn.Linear(16, 1)
        self.pool = torchvision.ops.RoIAlign(2, 0.5, 2, aligned=True)

    def forward(self, image, boxes, scores):
        features = self.trunk(image)
        boxes = boxes[torchvision.ops.nms(boxes, scores, 0.5)[:10]]
        scores = self.head(self.pool(features, [boxes]).flatten(1)).sigmoid()[:, 0]
        keep = torchvision.ops.nms(boxes, scores, 0.25)
        return boxes[keep], scores[keep], torchvision.ops.roi_align(features, [boxes[keep]], 3)


def two_stage_inputs():
    image = np.random.default_rng(0).normal(size=(1, 3, 8, 8)).astype(np.float32)
    return {"image": image, "boxes": scene()["boxes"][0], "scores": scene()["scores"][0, 0]}


def exported(module, example, **options):
    with warnings.catch_warnings(action="ignore"):
        if options["dynamo"]:
            return torch.onnx.export(module.eval(), example, verbose=False, **options).model_proto
        torch.onnx.export(module.eval(), example, file := io.BytesIO(), **options)
    return onnx.load_from_string(file.getvalue())


@pytest.mark.parametrize("options", [{"dynamo": True}, {"dynamo": False, "opset_version": 16}])
def test_what_torch_makes_of_torchvisions_ops_is_adopted(interpreter, options):
    feeds = two_stage_inputs()
    example = tuple(map(torch.from_numpy, feeds.values()))
    source = exported(TwoStages(), example, input_names=[*feeds], **options)
    assert len(adopt(source)[1].replaced) == 4
    actual = assert_adopted(source, feeds, interpreter).values()
    torch.testing.assert_close([*map(torch.from_numpy, actual)], [*TwoStages()(*example)])
    assert 1 < len(next(iter(actual))) < 10


def test_a_file_with_both_operators_builds_and_gives_its_own_results(tmp_path):
    feeds = two_stage_inputs()
    source = exported(TwoStages(), tuple(map(torch.from_numpy, feeds.values())), input_names=[*feeds], dynamo=False)
    onnx.save(source, tmp_path / "model.onnx")
    bundle = deploycc.export(tmp_path / "model.onnx", tmp_path / "bundle")
    engine = deploycc.build_engine(bundle, sm=[75]).read_bytes()
    assert b'"op":"OnnxNms"' in engine and b'"op":"PyramidRoiAlign"' in engine
    actual = deploycc.load(bundle, backend="onnxruntime").run(**feeds)
    for name, wanted in Session(source).run(feeds).items():
        np.testing.assert_allclose(actual[name], wanted, atol=1e-5, strict=True)


def test_a_module_keeps_torchvisions_meaning_of_a_flipped_box(tmp_path):
    class Keep(torch.nn.Module):
        def forward(self, boxes, scores):
            return torchvision.ops.nms(boxes, scores, 0.5)

    boxes, scores = torch.tensor([[0.0, 0, 4, 4], [4, 4, 0, 0], [0, 0, 4, 5]]), torch.tensor([0.9, 0.8, 0.7])
    bundle = deploycc.export(Keep(), tmp_path / "bundle", inputs={"boxes": "3,4", "scores": "3"})
    assert deploycc.load(bundle, "onnxruntime").run(boxes=boxes, scores=scores)["output"].tolist() == [0, 1]


def test_a_custom_operator_is_refused_with_its_node(tmp_path):
    onnx.save(parsed("g (float[4] x) => (float[4] y) { [bend] y = own.Warp(x) }"), tmp_path / "model.onnx")
    with pytest.raises(InputError, match=r"own::Warp 'bend'.*an op of your own"):
        deploycc.export(tmp_path / "model.onnx", tmp_path / "bundle")


def test_a_stock_mask_rcnn_points_to_its_checkpoint(tmp_path):
    backbone = torch.nn.Conv2d(3, 2, 8, 8)
    backbone.out_channels = 2
    anchors = AnchorGenerator(((16,),), ((1.0,),))
    model = MaskRCNN(backbone, 2, min_size=32, max_size=32, rpn_anchor_generator=anchors, box_detections_per_img=2)
    source = exported(
        model, ([torch.rand(3, 32, 32)],), dynamo=False, opset_version=11, dynamic_axes={"x": [1, 2]}, input_names=["x"]
    )
    onnx.save(source, tmp_path / "model.onnx")
    with pytest.raises(InputError, match=r"stock export of a whole R-CNN.*NonZero x \d+.*the checkpoint"):
        deploycc.export(tmp_path / "model.onnx", tmp_path / "bundle")


@pytest.mark.parametrize(
    "steps",
    [
        ("mmdeploy.TRTBatchedNMS", "mmdeploy.MMCVMultiLevelRoiAlign", "mmdeploy.TRTBatchedNMS"),
        tuple(f"org.pytorch._caffe2.{name}" for name in ("GenerateProposals", "RoIAlign", "BoxWithNMSLimit")),
    ],
)
def test_an_rcnn_of_custom_operators_is_recognised_by_their_order(steps):
    text = "g (float[1] x) => (float[1] y) {{ a = {}(x) b = {}(a) y = {}(b) }}"
    with pytest.raises(InputError, match=r"whole R-CNN.*--config"):
        adopt(parsed(text.format(*steps), 11))
    assert not str(adopt(parsed(text.format(*sorted(steps))))[1])


def test_operators_that_the_target_lacks_are_all_listed_with_cures():
    model = parsed("""
        g (float[9000] x, int32[4] k) => (int64[1,?] a, int32[4] b, float[9000] c, float[6000] d)
            <int64[1] many = {6000}> {
            [mask] a = NonZero(x)
            [bits] b = BitwiseAnd(k, k)
            [mine] c = own.Warp(x)
            [best] d, e = TopK(x, many)
        }""")
    with pytest.raises(InputError, match="TensorRT-RTX cannot take these nodes") as caught:
        check_operators(model, "tensorrt_rtx")
    lines = str(caught.value).splitlines()[1:]
    cures = {"NonZero 'mask'": "torch.where", "TopK 'best'": "LevelTopK", "'bits'": "boolean", "own::Warp": "your own"}
    assert len(lines) == 4
    assert all(node in line and cure in line for (node, cure), line in zip(cures.items(), lines, strict=True))


def test_the_parsers_own_verdict_names_the_node():
    model = parsed("""
        g (float[9] x) => (float[?] y) <int64[1] zero = {0}> {
            total = ReduceSum(x) count = Cast <to=7> (total) [cut] y = Slice(x, zero, count)
        }""")
    with pytest.raises(InputError, match=r"Slice 'cut': .*shape tensor"):
        check_operators(model, "tensorrt_rtx")


def test_full_tensorrt_takes_an_nms_only_if_it_would_see_every_box(monkeypatch):
    monkeypatch.setattr("deploycc.engine.operators.installed", list)
    text = "g (float[1,{0},4] b, float[1,2,{0}] s) => (int64[?,3] y) {{ y = NonMaxSuppression(b, s) }}"
    check_operators(parsed(text.format(2500)), "tensorrt")
    for library, rows, why in [("tensorrt", 2501, "5000"), ("tensorrt", "n", "5000"), ("tensorrt_rtx", 9, "the data")]:
        with pytest.raises(InputError, match=f"{why}.*Make it a plugin"):
            check_operators(parsed(text.format(rows)), library)
    check_operators(adopt(parsed(text.format("n")))[0], "tensorrt_rtx")


def test_a_plan_in_a_file_is_never_run():
    graph = to_graph(adopt(after_nms("y = Relu(picked)"))[0])
    insert_plugins(graph, architectures=())
    with pytest.raises(InputError, match="already has deploycc's plugin nodes"):
        adopt(to_model(graph))
    with pytest.raises(InputError, match="already has deploycc's plugin nodes"):
        insert_plugins(graph, architectures=())
