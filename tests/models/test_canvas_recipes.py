"""The recipes and the shipped weights of the SOLO and PolarMask models."""

import importlib

import numpy as np
import pytest
from click.testing import CliRunner
from safetensors.torch import load_file

from deploycc import builtin
from deploycc.builtin.tiny import PREPROCESS, SHAPES
from deploycc.sources.resolve import wrap
from models import canvases, scenes
from models.recipe import load

each_model = pytest.mark.parametrize("name", ["solo-tiny", "decoupled-solo-tiny", "solov2-tiny", "polarmask-tiny"])


def recipe_of(name):
    return importlib.import_module(f"models.{name.replace('-', '_')}")


def test_the_classes_are_the_scenes_shapes():
    assert tuple(scenes.SHAPES) == SHAPES


def test_batches_are_on_canvases_of_inference_with_masks_on_the_painted_shapes():
    sizes = set()
    for batch in map(canvases.full, range(12)):
        height, width = batch.image_sizes[0].tolist()
        sizes.add((height, width))
        assert batch.images.shape[2:] == PREPROCESS.canvas(PREPROCESS.resized((height, width)))
        for image, objects in zip(batch.images, batch.objects, strict=True):
            assert not objects.masks[:, height:].any()
            assert not objects.masks[:, :, width:].any()
            if len(objects.labels):
                # A mask that missed a flip of its image would have its outline on smooth pixels.
                steps, outline = image.diff(dim=2).abs().amax(0), objects.masks.diff(dim=2).any(0)
                assert steps[outline].mean() > 4 * steps[~outline].mean()
    assert {np.sign(height - width) for height, width in sizes} == {-1, 0, 1}


@each_model
def test_two_steps_move_the_inherited_trunk_a_little(name, tmp_path):
    recipe = recipe_of(name)
    result = CliRunner().invoke(recipe.main, ["--steps", "2", "--output", str(tmp_path), "--eval-scenes", "1"])
    assert result.exit_code == 0, result.output
    assert "mask AP" in result.output
    parent = load_file(builtin.weights_of("maskrcnn-tiny" if name == "solov2-tiny" else "solov2-tiny"))
    state, key = load_file(tmp_path / f"{name}.safetensors"), "backbone.body.layer3.0.conv1.weight"
    recipe.build().load_state_dict(state, strict=True)
    assert 0 < (state[key] - parent[key]).norm() < 0.1 * parent[key].norm()


@each_model
def test_the_shipped_weights_are_small_and_segment_held_out_scenes(name):
    weights = builtin.weights_of(name)
    assert weights.stat().st_size <= 3_000_000
    assert recipe_of(name).evaluate(weights, 12)["mask AP"] >= 50


@each_model
def test_the_shipped_weights_are_sure_of_nothing_in_a_uniform_image(name):
    source = wrap(load(recipe_of(name).build(), builtin.weights_of(name)))
    for colour in ((0, 0, 0), (128, 128, 128), (255, 255, 255), (240, 230, 0)):
        assert (source.detect(np.full((480, 640, 3), colour, np.uint8)).scores < 0.3).all()
