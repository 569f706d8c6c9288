import pytest
import torch
from click.testing import CliRunner
from PIL import Image
from safetensors.torch import load_file
from torch import nn

from deploycc import builtin
from deploycc.builtin import maskrcnn_tiny
from deploycc.ops import Stage
from models import maskrcnn_tiny as recipe
from models import training

SHIPPED = builtin.weights_of("maskrcnn-tiny")


def test_two_steps_write_a_loadable_checkpoint_and_the_demo_images(tmp_path):
    result = CliRunner().invoke(recipe.main, ["--steps", "2", "--output", str(tmp_path), "--eval-scenes", "1"])
    assert result.exit_code == 0, result.output
    assert "box AP" in result.output
    assert "mask AP" in result.output

    state = load_file(tmp_path / SHIPPED.name)
    maskrcnn_tiny.build().load_state_dict(state, strict=True)
    assert state["backbone.body.layer1.0.conv1.weight"].dtype == torch.float16
    assert state["roi_heads.box_head.fc6.weight"].dtype == torch.float16
    assert state["backbone.body.layer1.0.bn1.running_var"].dtype == torch.float32
    assert state["backbone.body.layer1.0.bn1.num_batches_tracked"] == 2

    sizes = set()
    for path in (tmp_path / "images").iterdir():
        assert path.stat().st_size < 80_000
        with Image.open(path) as image:
            sizes.add(image.size)
    assert len(sizes) == 4


def test_scoring_needs_existing_weights(tmp_path):
    result = CliRunner().invoke(recipe.main, ["--steps", "0", "--output", str(tmp_path)])
    assert result.exit_code == 2
    assert "there are none" in result.output


def test_the_loop_fits_a_model_that_is_not_a_detector(tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 1))

    def losses(model, batch):
        return {"error": (model(batch) - batch[:, :1]).square().mean()}

    training.train(model, losses, lambda step: torch.randn(64, 32), 150, tmp_path / "fit", learning_rate=0.02)
    assert losses(model, torch.randn(256, 32))["error"] < 0.01


def test_gradients_pass_through_stage_markers(tmp_path):
    model = nn.Linear(1, 1)
    before = model.bias.item()

    def losses(model, batch):
        return {"output": Stage(name="output")(model(batch))[0].sum()}

    training.train(model, losses, lambda step: torch.ones(1), 1, tmp_path / "marked")
    assert model.bias.item() < before


def test_weights_beyond_fp16_are_not_saved(tmp_path):
    model = nn.Linear(2, 2)
    nn.init.constant_(model.weight, 1e6)
    with pytest.raises(FloatingPointError, match="weight"):
        training.save_checkpoint(model, tmp_path / "overflow")
    assert not list(tmp_path.iterdir())


def test_the_shipped_weights_segment_held_out_scenes():
    assert recipe.evaluate(SHIPPED, 12)["mask AP50"] > 90


@pytest.mark.parametrize("colour", [(0.0, 0.0, 0.0), (0.5, 0.5, 0.5), (1.0, 1.0, 1.0), (0.95, 0.9, 0.0)])
def test_the_shipped_weights_find_nothing_in_a_uniform_image(colour):
    model = maskrcnn_tiny.build().eval()
    model.load_state_dict(load_file(SHIPPED))
    with torch.inference_mode():
        (found,) = model([torch.tensor(colour).view(3, 1, 1).expand(3, 480, 640)])
    assert len(found["scores"]) == 0
