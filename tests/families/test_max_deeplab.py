import importlib.util
import io
import itertools
import json
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from PIL import Image
from safetensors.torch import load_file

from bench.oracles.deeplab2_oracle import SAMPLED, seeded
from deploycc import builtin, progress
from deploycc.builtin import maxdeeplab_tiny
from deploycc.checkpoints import deeplab2, deeplab2_files
from deploycc.checkpoints.deeplab2_config import read_config
from deploycc.errors import InputError
from deploycc.models.max_deeplab import MaxDeepLabSettings
from deploycc.ops.torch_op import executed_by
from deploycc.sources.max_deeplab import MaxDeepLabSource
from models import maxdeeplab_tiny as recipe
from models import pq_loss

# From bench/oracles/deeplab2_oracle.py, for the first built-in picture.
RECORDED = np.load(Path(__file__).parents[1] / "recorded" / "max_deeplab.npz")
SHAPES = json.loads(RECORDED["shapes"].item())
CONFIG = """
experiment_name: "${NAME} # {"  # A comment with a " and a {.
model_options { backbone { name: 'max_deeplab_s' output_stride: 16 } decoder { atrous_rates: [6, 12] } }
eval_dataset_options: <
  dataset: "coco_panoptic"; crop_size: 1025, crop_size: 1025 min_resize_value: 1025 max_resize_value: 1025
>
evaluator_options { continuous_eval_timeout: -1 thing_area_limit: 256 pixel_confidence_threshold: 5e-1f }
"""


def blank_variables():
    return {name: np.zeros(shape, np.float32) for name, shape in SHAPES.items()}


def test_max_deeplab_s_matches_deeplab2():
    variables = {name: seeded(name, shape) for name, shape in SHAPES.items() if not name.startswith("semantic")}
    source = MaxDeepLabSource(deeplab2.from_variables(variables, {}, Path("ckpt")))
    assert source.module.settings == MaxDeepLabSettings()
    assert sum(weight.numel() for weight in source.module.parameters()) == 61_900_200
    pixels, merged = np.array(Image.open(builtin.IMAGES / "scene-0.jpg")), []

    def watch(op, inputs):
        merged[:] = inputs
        return op.reference(*inputs)

    with executed_by(watch):
        found = source.detect(pixels)
    assert source.preprocess().resized(pixels.shape[:2]) == tuple(RECORDED["resized"])
    np.testing.assert_allclose(merged[0][0, ::4, -32:], RECORDED["class_logits"], atol=1e-3)
    np.testing.assert_allclose(merged[1][0].numpy()[SAMPLED], RECORDED["mask_logits"], atol=1e-3)

    # deeplab2 numbers a thing by its slot, which its score tells.
    slot_scores = merged[0][0].softmax(1)[:, :-1].amax(1).numpy()
    slots = np.abs(found.scores[:, None] - slot_scores).argmin(1)
    ids = np.array([0, *(256 * found.labels + np.where(found.labels <= 80, slots + 1, 0))])
    assert (ids[found.segments] == RECORDED["panoptic"]).mean() >= 0.999
    assert set(ids) == set(RECORDED["panoptic"].flat) and len(found) > 20
    names = source.class_names()
    assert (len(names), names[1], names[80], names[81], names[-1]) == (
        134,
        "person",
        "toothbrush",
        "banner",
        "rug-merged",
    )


def test_what_is_assumed_and_what_is_skipped_are_said(monkeypatch):
    notes = []
    monkeypatch.setattr(progress, "note", notes.append)
    model = deeplab2.from_variables(blank_variables() | {"global_step": np.array(7)}, {"size": 1025}, Path("ckpt"))
    assert (model.settings.thing_area, model.settings.stuff_area) == (256, 4096)
    assert "things = 80" in notes[0] and "thing_area = 256" in notes[0] and "size" not in notes[0]
    assert "global_step, semantic_decoder" in notes[1]


@pytest.mark.parametrize(
    ("changes", "given", "message"),
    [
        ({"encoder/_decoder_stage1/_block1/_conv3_bn/_conv/kernel": [1]}, {}, "MaX-DeepLab-L"),
        ({"decoder/_kmeans_memory_conv3_bn/_conv/kernel": [1]}, {}, "kMaX"),
        ({"transformer_class_head/_conv/kernel": None}, {}, "not a whole MaX-DeepLab"),
        ({"encoder/_stage3/_block2/_conv1_bn_act/_batch_norm/beta": None}, {}, "lacks the weight encoder/_stage3"),
        ({"encoder/_stage3/_block2/_extra": [1]}, {}, "1 weights that the model lacks, such as encoder/_stage3"),
        ({"encoder/_stem/_conv1_bn_act/_conv/kernel": [3, 64]}, {}, "_conv/kernel, of an unexpected shape"),
        ({"encoder/_stem/_conv1_bn_act/_conv/kernel": [3, 3, 6, 64]}, {}, "does not fit the model"),
        ({"transformer_class_head/_conv/kernel": [1, 256, 20]}, {}, "19 classes.*things: N"),
        ({}, {"slots": 64}, "slots = 64, but ckpt has 128"),
        ({}, {"size": 640}, "multiple of 16 plus 1"),
        ({}, {"size": 2065}, "up to 2049"),
        ({}, {"sise": 641}, "sise"),
    ],
)
def test_what_cannot_be_reproduced_is_refused_by_name(changes, given, message):
    shapes = {name: shape for name, shape in (SHAPES | changes).items() if shape is not None}
    with pytest.raises(InputError, match=message):
        deeplab2.from_variables({n: np.zeros(s, np.float32) for n, s in shapes.items()}, given, Path("ckpt"))


def test_deeplab2s_config_is_read_with_its_own_defaults(tmp_path):
    (path := tmp_path / "config.textproto").write_text(CONFIG)
    expected = {"size": 1025, "thing_area": 256, "stuff_area": 0, "pixel_threshold": 0.5, "class_threshold": 0.7}
    assert read_config(path) == expected | {"classes": 133, "things": 80, "norm_eps": 1e-3}


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("max_deeplab_s", "max_deeplab_l", "backbone.name = 'max_deeplab_l'"),
        ("output_stride: 16", "", "output_stride = 32"),
        ("coco_panoptic", "cityscapes_panoptic", "cityscapes"),
        ("thing_area_limit: 256", 'transformer_post_processing: "maskwise"', "maskwise"),
        ("thing_area_limit: 256", "eval_scales: [1, 0.5]", "eval_scales = 0.5"),
        ("crop_size: 1025,", "crop_size: 513", "square canvas"),
        ("min_resize_value: 1025", "", "square canvas"),
        ("5e-1f }", "0.5", "ends inside evaluator_options"),
        ("5e-1f", "", "where a value should"),
        ("5e-1f }", "0.5 } }", "where a field's name should"),
    ],
)
def test_a_config_that_is_unsupported_or_broken_is_refused(tmp_path, old, new, message):
    (path := tmp_path / "config.textproto").write_text(CONFIG.replace(old, new))
    with pytest.raises(InputError, match=message):
        read_config(path)


def test_a_checkpoint_is_named_by_its_prefix_a_file_or_its_folder(tmp_path):
    index, data = tmp_path / "ckpt-1.index", tmp_path / "ckpt-1.data-00000-of-00001"
    index.touch()
    with pytest.raises(InputError, match="lacks the weights"):
        deeplab2_files.weights_file(index)
    data.touch()
    for path in (tmp_path, tmp_path / "ckpt-1", index, data):
        assert deeplab2_files.is_checkpoint(path) and deeplab2_files.weights_file(path) == data
    assert not any(map(deeplab2_files.is_checkpoint, (tmp_path / "ckpt-2", tmp_path / "a.tar.gz", Path(__file__))))
    (tmp_path / "ckpt-2.index").touch()
    with pytest.raises(InputError, match="several checkpoints: ckpt-1, ckpt-2"):
        deeplab2_files.weights_file(tmp_path)


def test_without_tensorflow_the_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorflow", None)
    (tmp_path / "ckpt-1.index").touch()
    with pytest.raises(InputError, match=r"deploycc\[deeplab\]"):
        deeplab2.build(tmp_path, None)


def test_an_archive_gives_only_its_checkpoint_and_only_inside_the_folder(tmp_path):
    with tarfile.open(path := tmp_path / "model.tar.gz", "w:gz") as archive:
        for name in ("model/ckpt-1.index", "../ckpt-1.data-00000-of-00001", "model/._ckpt-1.index", "model/README"):
            archive.addfile(tarfile.TarInfo(name), io.BytesIO())
    (folder := tmp_path / "out").mkdir()
    deeplab2_files.unpack(path, folder)
    assert sorted(file.name for file in folder.iterdir()) == ["ckpt-1.data-00000-of-00001", "ckpt-1.index"]
    assert deeplab2_files.weights_file(path) == path
    path.write_bytes(path.read_bytes()[:20])
    with pytest.raises(InputError, match="cannot be unpacked"):
        deeplab2_files.unpack(path, folder)


@pytest.mark.skipif(not importlib.util.find_spec("tensorflow"), reason="unverified: the deeplab extra is not installed")
def test_tensorflow_reads_an_archive_and_reports_damage(tmp_path):
    save = "import sys, tensorflow as tf; tf.train.Checkpoint(a=tf.Variable([1.0, 2.0])).write(sys.argv[1])"
    subprocess.run([sys.executable, "-c", save, tmp_path / "model" / "ckpt-1"], check=True, capture_output=True)
    with tarfile.open(tmp_path / "model.tar.gz", "w:gz") as archive:
        archive.add(tmp_path / "model", "model")
    variables = deeplab2_files.read_variables(tmp_path / "model.tar.gz")
    assert {name: value.tolist() for name, value in variables.items()} == {"a": [1, 2]}
    deeplab2_files.weights_file(tmp_path / "model").write_bytes(b"\0")
    with pytest.raises(InputError, match="damaged"):
        deeplab2_files.read_variables(tmp_path / "model")


def test_overrides_set_the_canvas_and_the_class_threshold():
    source = MaxDeepLabSource(maxdeeplab_tiny.build().eval())
    source.override(max_size=97, score_threshold=0.25)
    assert (source.preprocess().largest_canvas(), source.postprocess().score_threshold) == ((97, 97), 0.25)
    for settings, message in (({"min_size": 97, "max_size": 129}, "square"), ({"max_detections": 5}, "each of its")):
        with pytest.raises(InputError, match=message):
            source.override(**settings)


@pytest.mark.parametrize("shape", [(0, 3), (1, 1), (3, 6), (5, 5)])
def test_the_assignment_is_the_best_of_all(shape):
    rng, rows = np.random.default_rng(shape), np.arange(shape[0])
    for gains in (*rng.normal(size=(20, *shape)), *rng.integers(3, size=(20, *shape)).astype(float)):
        chosen = pq_loss.best_assignment(gains)
        best = max(gains[rows, [*columns]].sum() for columns in itertools.permutations(range(shape[1]), shape[0]))
        assert len(set(chosen)) == shape[0] and gains[rows, chosen].sum() == pytest.approx(best)


def test_the_pq_style_loss_of_a_case_worked_by_hand():
    # Two pixels, both of one segment of class 0. The second slot fits it better: Dice 2 x 1.5 / 3.5, and class 0.8.
    class_logits = torch.tensor([[[0.5, 0.5], [0.8, 0.2]]]).log()
    mask_logits = torch.tensor([[[0.25, 0.25], [0.75, 0.75]]]).log()
    masks = torch.tensor([[[1.0, 1.0], [0.0, 0.0]]])
    losses = pq_loss.pq_style(class_logits, mask_logits, torch.tensor([[0, 0]]), masks)
    expected = {"dice": 0.75 * 0.8 / 7, "class": -0.75 * 6 / 7 * np.log(0.8), "void": 0.25 * np.log(2)}
    assert {name: float(x) for name, x in losses.items()} == pytest.approx(expected | {"mask_id": -np.log(0.75)}, 1e-4)


def test_a_few_steps_of_the_recipe_move_every_weight(tmp_path):
    result = CliRunner().invoke(recipe.main, ["--steps", "8", "--output", str(tmp_path), "--eval-scenes", "1"])
    assert result.exit_code == 0 and "PQ" in result.output, result.output
    torch.manual_seed(0)
    start, trained = maxdeeplab_tiny.build(), load_file(tmp_path / "maxdeeplab-tiny.safetensors")
    moved = [(trained[name] - weight).abs().mean() for name, weight in start.named_parameters() if weight.ndim > 1]
    assert 1e-4 < min(moved) < max(moved) < 0.05


def test_the_shipped_weights_are_small_and_segment_held_out_scenes():
    weights = builtin.weights_of("maxdeeplab-tiny")
    assert weights.stat().st_size <= 3_000_000
    assert recipe.evaluate(weights, 24)["PQ"] >= 50
