import json
import shutil

import numpy as np
import onnx
import pytest
import torch
from PIL import Image
from torch import nn
from torchvision.transforms import v2

import deploycc
from deploycc import builtin
from deploycc.bundle.store import open_bundle
from deploycc.tensors.samples import read_sample
from tests.support import simulated_gpu
from tests.support.commands import output_of
from tests.support.simulate import no_gpu, simulate
from tests.tensors import models

FACTORIES = models.__name__


def test_a_classifier_compiles_to_int8_on_photos_and_runs(tmp_path):
    bundle, photo = tmp_path / "bundle", min(builtin.IMAGES.iterdir())
    command = ("compile", f"{FACTORIES}:classifier", "-o", bundle, "--input", "pixels=1..3,3,32,32", "--sm", 86)
    command += ("--images", builtin.IMAGES, "--precision", "int8")
    assert "--normalize" in output_of(*command, status=2) and not bundle.exists()
    said = output_of(*command, "--normalize", "imagenet")
    assert "seeded inputs, not real samples" in said and "matches the source model on 4 samples" in said
    assert "pixels [1..3, 3, 32, 32] float32" in output_of("inspect", bundle)
    operators = [node.op_type for node in onnx.load(bundle / "int8.onnx").graph.node]
    assert operators.count("QuantizeLinear") == 2 and not {"Mul", "Add"} & {*operators}  # The batch norm is folded.

    steps = [v2.Resize(32), v2.CenterCrop(32), v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]
    pixels = v2.Compose([*steps, v2.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))])(Image.open(photo))[None]
    ours = read_sample(photo, open_bundle(bundle).manifest)["pixels"]
    assert np.abs(ours - pixels.numpy()).mean() < 0.08  # torchvision crops at whole pixels.
    np.save(tmp_path / "in.npy", pixels.numpy())
    for backend in ("onnxruntime", "torch"):  # The bundle keeps a module of PyTorch's own layers.
        output_of(
            "run", bundle, tmp_path / "in.npy", "-o", tmp_path / "out.npz", "--backend", backend, "--precision", "fp32"
        )
        expected = models.classifier()(pixels).detach()
        np.testing.assert_allclose(np.load(tmp_path / "out.npz")["output"], expected, atol=1e-5)
    for command in (("predict", bundle, photo), ("package", bundle, "--format", "triton", "-o", tmp_path / "served")):
        assert "is a tensor bundle" in output_of(*command, status=2)


@pytest.mark.parametrize(
    ("precision", "error"), [("fp32", 1e-5), ("fp16", 5e-3), ("int8", 0.1), ("int8-tensorrt", 0.1)]
)
def test_a_masked_transformer_holds_in_each_precision(attention, precision, error):
    ids, mask = torch.arange(21).reshape(3, 7), torch.tensor([[1] * 7, [1] * 3 + [0] * 4, [0] * 7])
    with torch.no_grad():
        expected = models.attention()(ids, mask=mask)
    found = deploycc.load(attention, "onnxruntime", precision).run(ids=ids, mask=mask)
    assert [*found] == ["logits", "extras_pooled"]
    off = np.abs(found["logits"] - expected.logits.numpy()).max()
    assert (precision != "fp32") * 1e-5 <= off < error


def test_a_transformer_builds_in_int8(attention, tmp_path):
    engine = deploycc.build_engine(shutil.copytree(attention, tmp_path / "bundle"), precision="int8", sm=[86])
    weights = onnx.load(engine.with_suffix(".onnx")).graph.initializer
    assert sum(each.data_type == onnx.TensorProto.INT8 and len(each.dims) == 2 for each in weights) == 3


def test_verify_needs_the_source_and_catches_another(attention, sentences, tmp_path):
    assert "--source" in output_of("verify", attention, status=2)
    source = ("--source", f"{FACTORIES}:attention", "--backend", "onnxruntime")
    output_of("verify", attention, *source, "--samples", sentences, "--json", tmp_path / "report.json")
    assert len(json.loads((tmp_path / "report.json").read_text())["samples"]) == 10
    assert "Give --samples" in output_of("verify", attention, *source, "--precision", "int8", status=2)
    near, far = models.attention(), models.attention()
    near.norm.eps, far.mlp = 1e-3, nn.Identity()
    assert not deploycc.verify(attention, source=near, backend="onnxruntime").matches
    for precision in ("fp16", "int8"):
        assert not deploycc.verify(attention, sentences, source=far, backend="onnxruntime", precision=precision).matches


def test_the_guard_moves_layers_until_the_error_fits(attention, sentences, tmp_path):
    bundle = shutil.copytree(attention, tmp_path / "bundle")
    loose = deploycc.calibrate(bundle, sentences).rows[2:]
    limit = max(100 - row.ap.agreement for row in loose) * 0.9
    tight = deploycc.calibrate(bundle, sentences, max_drop=limit).rows[2:]
    assert all(100 - row.ap.agreement <= limit for row in tight)
    assert sum(row.int8_share for row in tight) < sum(row.int8_share for row in loose)


IDS = np.ones((2, 5), int)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"ids": IDS}, "takes mask, ids, and was given ids"),
        ({"ids": IDS[:, :1], "mask": IDS}, r"ids is \[2, 1\] int64, and the bundle takes \[1..4, 2..16\]"),
        ({"ids": IDS * 1.5, "mask": IDS}, "float64"),
        ({"ids": IDS[:, :4], "mask": IDS}, "must be equal"),
    ],
)
def test_inputs_that_do_not_fit_are_refused(attention, inputs, message):
    with pytest.raises(deploycc.InputError, match=message):
        deploycc.load(attention, "onnxruntime").run(inputs)


class Fused(nn.Module):
    def forward(self, q, mask):
        return nn.functional.scaled_dot_product_attention(q, q * 2, q + 1, mask)


def test_pytorchs_attention_builds_and_keeps_its_zeros_for_a_masked_row(tmp_path):
    inputs = {
        "q": torch.randn(1, 2, 8, 16, generator=torch.Generator().manual_seed(0)),
        "mask": torch.ones(8, 8).tril(-1) > 0,
    }
    deploycc.build_engine(deploycc.export(Fused(), tmp_path / "bundle", inputs=inputs), sm=[86])
    found = deploycc.load(tmp_path / "bundle", "onnxruntime", "fp16").run(inputs)["output"]
    assert not found[:, :, 0].any()
    np.testing.assert_allclose(found, Fused()(**inputs), atol=0.01)


class Branching(nn.Module):
    def forward(self, x):
        return x * 2 if x.shape[1] > 4 else x * 3


def test_a_branch_on_a_size_writes_no_bundle(tmp_path):
    with pytest.raises(deploycc.DeployccError, match=r"(?s)worst on the .*least shapes.*narrow the ranges"):
        deploycc.export(Branching(), tmp_path / "bundle", inputs={"x": "1,2..9"})
    assert not [*tmp_path.iterdir()]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "--input"),
        ({"inputs": {"x": "1,3,9..4,8"}}, "sizes must rise"),
        ({"inputs": {"x": "1,3,?,8"}}, "not a size or a range"),
        ({"inputs": {"x": "1,3,32,32:float16"}}, "float16"),
        ({"inputs": {"x": "1,4,32,32"}}, r"fails in PyTorch on x \[1, 4, 32, 32\]"),
        ({"inputs": {"x": "1,3,32,32"}, "normalize": "124,116,104/58,57,57"}, "Divide values"),
        ({"inputs": {"x": "1,3,32,32"}, "max_batch": 2}, "--max-batch"),
    ],
)
def test_settings_that_cannot_hold_are_refused(options, message, tmp_path):
    with pytest.raises(deploycc.InputError, match=message):
        deploycc.export(models.classifier(), tmp_path / "bundle", **options)


def check_pooler(runner, side, count):
    pixels = torch.randn(2, 3, side, side + 1, generator=torch.Generator().manual_seed(side))
    rois = torch.tensor([[1, 2, 3, 14, 11.5], [0, -1, 0, 9, 17], [1, 4, 4, 6, 15]] * 2)[:count]
    found = runner.run(pixels=pixels, rois=rois)["output"]
    assert found.dtype == np.float32
    np.testing.assert_allclose(found, models.seeded(models.Pooler)(pixels, rois).detach(), atol=4e-3)
    return found


def test_torchvisions_roi_align_becomes_a_plugin(pooler):
    said = output_of("inspect", pooler)
    assert "fp16 with 1 plugins" in said and "PyramidRoiAlign" in said
    check_pooler(deploycc.load(pooler, "interpreter", "fp16"), 20, 3)


def on_the_simulated_gpu(bundle):
    driver = simulated_gpu.install(bundle)
    runner = deploycc.load(bundle)
    assert str(runner) == "tensorrt fp16 on Simulated GPU"
    first = check_pooler(runner, 16, 1)
    kept = first.copy()
    for side, count in ((31, 6), (16, 1), (16, 1)):  # The buffers grow, which outdates the first CUDA graph.
        check_pooler(runner, side, count)
    assert (driver.graphs_made, driver.replays) == (3, 4) and np.array_equal(first, kept)


@no_gpu
def test_the_tensorrt_backend_replays_a_graph_for_each_shape(pooler):
    simulate(on_the_simulated_gpu, pooler)


def test_calibration_and_verification_go_on_without_an_unreadable_sample(attention, sentences, tmp_path):
    bundle, samples = shutil.copytree(attention, tmp_path / "bundle"), shutil.copytree(sentences, tmp_path / "samples")
    (samples / "3.npz").write_text("not arrays")
    said = output_of("calibrate", bundle, "--samples", samples, status=2)
    assert "3.npz" in said and "from 7 samples" in (bundle / "calibration.html").read_text()
    said = output_of("verify", bundle, "--samples", samples, "--source", f"{FACTORIES}:attention", status=2)
    assert "3.npz" in said and "matches the source model on 9 samples" in said


@no_gpu
def test_an_architecture_that_the_builder_lacks_is_refused(attention):
    assert "not for sm 90" in output_of("build-engine", attention, "--sm", 86, "--sm", 90, status=2)
