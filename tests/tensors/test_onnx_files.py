import numpy as np
import onnx
import onnx.parser
import onnxruntime
import pytest
from onnx import numpy_helper

import deploycc
from deploycc.benchmark.tensor_job import TensorJob
from deploycc.bundle.signature import Padding
from deploycc.bundle.store import open_bundle
from deploycc.tensors.compare import TOLERANCES, compare
from tests.support.commands import output_of

OLD = """<ir_version: 3, opset_import: ["" : 9]>
old (float[N, 16, 8, 8] x, float[16, 16, 3, 3] w, float[16] gain, float[16] shift, float[16] mean, float[16] variance,
     float[16, 16, 1, 1] last) => (float[1, 16, 6, 6] y) {
    a = Conv(x, w)
    b = BatchNormalization(a, gain, shift, mean, variance)
    c = Clip<min = 0.0, max = 6.0>(b)
    y = Conv(c, last)
}"""
NEW = """<ir_version: 10, opset_import: ["" : 21]>
new (float[2, 16] x, bool flag) => (float[2, 16] y) {
    z = MatMul(x, first)
    a = MatMul(z, w)
    b = Relu(a)
    c = If(flag) <then_branch = yes () => (float[2, 16] t) { t = Gelu(b) },
                  else_branch = no () => (float[2, 16] e) { e = Neg(b) }>
    d = MatMul(c, w)
    y = Sigmoid(d)
}"""
NMS = """<ir_version: 8, opset_import: ["" : 13]>
nms (float[1, 20, 4] boxes, float[1, 2, 20] scores) => (int64[N, 3] kept) <int64[1] most = {20}, float[1] iou = {0.3}> {
    kept = NonMaxSuppression(boxes, scores, most, iou)
}"""


def write(path, text, weights=None, **options):
    model, random = onnx.parser.parse_model(text), np.random.default_rng(0)
    for name, shape in (weights or {}).items():
        values = random.normal(0, 0.2, shape) + (name in ("gain", "variance"))
        model.graph.initializer.append(numpy_helper.from_array(values.astype(np.float32), name))
    onnx.save(model, path, **options)
    return path


def original(path, inputs):
    return onnxruntime.InferenceSession(path).run(None, inputs)[0]


def test_an_old_file_with_external_weights_listed_as_inputs_compiles(tmp_path):
    weights = {"w": (16, 16, 3, 3), "last": (16, 16, 1, 1)} | dict.fromkeys(("gain", "shift", "mean", "variance"), 16)
    path = write(tmp_path / "old.onnx", OLD, weights, save_as_external_data=True, location="weights.bin")
    inputs, bundle = {"x": np.random.default_rng(1).random((3, 16, 8, 8), np.float32)}, tmp_path / "bundle"
    expected = original(path, inputs)
    assert "--input x=LEAST..MOST,16,8,8" in output_of("export", path, "-o", bundle, status=2)
    assert "does not allow" in output_of("export", path, "-o", bundle, "--input", "x=1..4,16,8..9,8", status=2)
    assert "seeded inputs" in output_of("compile", path, "-o", bundle, "--input", "x=1..4,16,8,8", "--sm", 86)
    (tmp_path / "weights.bin").unlink()
    assert "data files" in output_of("export", path, "-o", bundle, status=2)

    output_of("verify", bundle, "--backend", "onnxruntime")
    np.testing.assert_allclose(deploycc.load(bundle, "onnxruntime").run(inputs)["y"], expected, atol=1e-5)
    with pytest.raises(deploycc.InputError, match="no module"):
        deploycc.load(bundle, "torch")


def test_a_newer_opset_with_a_branch_needs_no_option(tmp_path):
    path = write(tmp_path / "new.onnx", NEW, {"first": (16, 16), "w": (16, 16)})
    bundle, random = deploycc.export(path, tmp_path / "bundle"), np.random.default_rng(1)
    samples = [{"x": random.random((2, 16), np.float32), "flag": np.array(at % 2 == 0)} for at in range(10)]
    deploycc.calibrate(bundle, samples)
    for backend, precision in (("onnxruntime", "int8"), ("onnxruntime", "int8-tensorrt"), ("interpreter", "fp16")):
        runner = deploycc.load(bundle, backend, precision)
        for sample in samples[:2]:
            np.testing.assert_allclose(runner.run(sample)["y"], original(path, sample), atol=0.01)


def test_padded_outputs_are_trimmed_to_the_originals(tmp_path):
    path, random = write(tmp_path / "nms.onnx", NMS), np.random.default_rng(1)
    bundle = tmp_path / "bundle"
    assert "1 plugins" in output_of("compile", path, "-o", bundle, "--sm", 86)
    inputs = {"boxes": random.random((1, 20, 4), np.float32), "scores": random.random((1, 2, 20), np.float32)}
    found = deploycc.load(bundle, "onnxruntime").run(inputs)
    assert [*found] == ["kept"] and 2 < len(found["kept"]) < 40
    np.testing.assert_array_equal(found["kept"], original(path, inputs))
    assert "real up to count" in output_of("inspect", bundle)
    job, reordered = TensorJob(open_bundle(bundle).manifest, [inputs]), {"kept": found["kept"][::-1]}
    verdicts = [job.check(None, [found], [reordered], precision).verdict for precision in ("fp32", "fp16")]
    assert verdicts == ["mismatch", "match"]  # `bench` holds rows to what `verify` does.


VALUES = np.linspace(-1, 1, 1000, dtype=np.float32)


@pytest.mark.parametrize(
    ("expected", "actual", "precision"),
    [
        (VALUES, np.where(VALUES == 1, 1.002, VALUES), "fp32"),  # One value.
        (VALUES - 8, np.full(1000, -8.0), "int8"),  # A constant, close only because of the offset.
        (VALUES, np.where(VALUES == 1, np.nan, VALUES), "int8"),
        (np.where(VALUES > 0, VALUES, -3e38), np.where(VALUES > 0, -VALUES, -3e38), "int8"),
        (VALUES, VALUES[None], "int8"),
        (np.arange(100), np.arange(100).clip(0, 90), "fp16"),
    ],
)
def test_wrong_outputs_do_not_pass(expected, actual, precision):
    for given, passes in ((expected, True), (actual, False)):
        assert compare([("one", {"y": expected}, {"y": given})])["y"].within(TOLERANCES[precision]) == passes


def test_rows_after_nms_pair_up_in_any_order():
    boxes, labels = np.random.default_rng(0).random((30, 4), np.float32), np.arange(30) % 3
    padded, order = dict.fromkeys(("boxes", "labels"), Padding(count="count", axis=0)), np.arange(29)[::-1]

    def passes(**actual):
        found = compare([("one", {"boxes": boxes, "labels": labels}, actual)], padded)
        return all(each.within(TOLERANCES["fp16"]) for each in found.values())

    assert passes(boxes=boxes[order] + 1e-3, labels=labels[order])
    assert not passes(boxes=boxes[order] + 0.03, labels=labels[order])
    assert not passes(boxes=boxes[order], labels=labels[:29])
    assert not passes(boxes=boxes[:0], labels=labels[:0])
