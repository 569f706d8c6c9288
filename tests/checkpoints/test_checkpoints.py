import argparse
import pathlib
import pickle

import pytest
import torch
from safetensors.torch import save_file
from torchvision.models.detection import MaskRCNN, maskrcnn_resnet50_fpn_v2
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone
from torchvision.models.detection.mask_rcnn import MaskRCNNPredictor

from deploycc import InputError
from deploycc.checkpoints.read import Checkpoint
from deploycc.sources.resolve import resolve

STATE = {"a.weight": torch.ones(2), "b.weight": torch.zeros(3)}


def read_state(path):
    return Checkpoint(path).state


def small(backbone="resnet18", **options):
    return MaskRCNN(resnet_fpn_backbone(backbone_name=backbone, weights=None), num_classes=3, **options)


@pytest.fixture(scope="module")
def state():
    return small().state_dict()


def saved(content, tmp_path):
    torch.save(content, tmp_path / "model.pth")
    return tmp_path / "model.pth"


@pytest.mark.parametrize(
    "content",
    [
        STATE,
        {"model": STATE, "optimizer": {"lr": 0.1}, "args": argparse.Namespace(epochs=3), "epoch": 2},
        {"state_dict": {f"model._orig_mod.{name}": value for name, value in STATE.items()}},
        {"model_state_dict": {f"module.{name}": value for name, value in STATE.items()}},
    ],
)
def test_checkpoints_as_training_scripts_save_them(content, tmp_path):
    torch.testing.assert_close(read_state(saved(content, tmp_path)), STATE)


def test_safetensors(tmp_path):
    save_file(STATE, tmp_path / "model.safetensors")
    torch.testing.assert_close(read_state(tmp_path / "model.safetensors"), STATE)


def test_a_checkpoints_code_never_runs(tmp_path):
    class Calls:
        def __init__(self, function, *more):
            self.call = function, (tmp_path / "ran", *more)

        def __reduce__(self):
            return self.call

    torch.testing.assert_close(read_state(saved({"model": STATE, "extra": Calls(open, "w")}, tmp_path)), STATE)
    for content in ({"model": STATE, "extra": Calls(pathlib.Path.touch)}, torch.nn.Linear(1, 1)):
        with pytest.raises(InputError, match=r"could run code.*state_dict"):
            read_state(saved(content, tmp_path))
    (tmp_path / "plain.pkl").write_bytes(pickle.dumps({"model": Calls(open, "w")}))
    with pytest.raises(InputError, match="could run code"):
        read_state(tmp_path / "plain.pkl")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:200], lambda data: b"404: Not Found"])
def test_a_damaged_checkpoint_is_named(damage, tmp_path):
    path = saved(STATE, tmp_path)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(InputError, match=r"model\.pth is damaged"):
        read_state(path)


@pytest.mark.parametrize(
    "build",
    [
        lambda: small("resnext50_32x4d"),
        lambda: MaskRCNN(
            resnet_fpn_backbone(backbone_name="resnet34", weights=None),
            box_predictor=small().roi_heads.box_predictor,
            mask_predictor=MaskRCNNPredictor(256, 64, 3),
        ),
        lambda: maskrcnn_resnet50_fpn_v2(num_classes=5),
    ],
    ids=["resnext", "narrow mask predictor", "v2"],
)
def test_the_architecture_is_recognised(build, tmp_path):
    model = build()
    recognised = resolve(saved(model.state_dict(), tmp_path))
    for part in ("backbone", "rpn", "roi_heads"):
        assert str(getattr(recognised.source.module, part)) == str(getattr(model, part))
    assert len(recognised.classes) == model.roi_heads.box_predictor.cls_score.out_features
    torch.testing.assert_close(recognised.source.module.state_dict(), model.state_dict())


def test_older_key_names_and_half_weights(state, tmp_path):
    def old(name):
        for level in range(4):
            name = name.replace(f"_blocks.{level}.0.", f"_blocks.{level}.")
            name = name.replace(f"mask_head.{level}.0.", f"mask_head.mask_fcn{level + 1}.")
        return name.replace("conv.0.0.", "conv.")

    module = resolve(saved({old(name): value.half() for name, value in state.items()}, tmp_path)).source.module
    torch.testing.assert_close(module.state_dict(), {name: value.half().float() for name, value in state.items()})


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (
            lambda s: {k: v for k, v in s.items() if "mask_predictor" not in k},
            "unknown weights, such as roi_heads.mask",
        ),
        (lambda s: {k: v for k, v in s.items() if "layer1" not in k}, "not a ResNet-FPN.*file.py:function"),
        (lambda s: {k: v for k, v in s.items() if "fc7.bias" not in k}, "1 missing weights.*fc7.bias"),
        (lambda s: {**s, "roi_heads.extra.weight": torch.ones(1)}, "1 unknown weights.*extra"),
        (lambda s: {**s, "roi_heads.box_head.fc7.bias": torch.ones(1)}, "size mismatch.*fc7"),
        (lambda s: {**s, "rpn.head.cls_logits.bias": torch.full((3,), torch.nan)}, "cls_logits.bias holds NaN"),
        (lambda s: STATE, "not a supported model"),
        (lambda s: [1, 2], "no state dict"),
    ],
)
def test_what_does_not_fit_is_refused_by_name(state, edit, message, tmp_path):
    with pytest.raises(InputError, match=message):
        resolve(saved(edit(state), tmp_path))


@pytest.mark.parametrize("frozen", [True, False])
def test_eps_is_in_doubt_only_for_a_frozen_batch_norm(state, frozen, tmp_path, monkeypatch):
    monkeypatch.setattr("deploycc.progress.note", (notes := []).append)
    counted = {name.replace("running_var", "num_batches_tracked"): torch.tensor(9) for name in state}
    resolve(saved(state if frozen else counted | state, tmp_path))
    assert any("norm_eps" in note for note in notes) == frozen


def test_a_config_gives_what_weights_do_not_hold(tmp_path):
    anchors = AnchorGenerator(((16,), (32,), (64,), (128,), (256,)), ((1.0, 2.0),) * 5)
    path, config = saved(small(rpn_anchor_generator=anchors).state_dict(), tmp_path), tmp_path / "config.yaml"
    with pytest.raises(InputError, match=r"2 anchors a cell.*--config"):
        resolve(path)
    text = "anchor_sizes: [[16], [32], [64], [128], [256]]\r\naspect_ratios: [1, 2]\r\n"
    text += "norm_eps: 0\r\nbox_nms_thresh: 0.6\r\n"
    config.write_text(text, encoding="utf-8-sig")
    module = resolve(path, config=config).source.module
    torch.testing.assert_close(module.rpn.anchor_generator.cell_anchors, anchors.cell_anchors)
    assert (module.backbone.body.bn1.eps, module.roi_heads.nms_thresh) == (0, 0.6)
    config.write_text("soft_nms: true")
    with pytest.raises(InputError, match="soft_nms"):
        resolve(path, config=config)
