"""MMDetection's configs and checkpoints: what is read, what is assumed, and what is refused."""

import numpy as np
import pytest
import torch

from deploycc import InputError, progress
from deploycc.checkpoints.python_config import Unknown, parse_config, read_config
from deploycc.sources.resolve import resolve
from tests.support.recorded import as_text, recording, save


@pytest.fixture(scope="module")
def light():
    return recording("solov2-light")[:2]


def settings_of(tmp_path, state, embedded=None, given=None, suffix=".py"):
    config = tmp_path / f"config{suffix}" if given else None
    if given:
        config.write_bytes(b"\xef\xbb\xbf" + given.replace("\n", "\r\n").encode())
    return resolve(save(tmp_path / "model.pth", state, embedded), config=config).source.module.settings


def test_inheritance_references_and_arithmetic(tmp_path):
    (tmp_path / "base").mkdir()
    (tmp_path / "base" / "a.py").write_text(
        "n = 3\nmodel = dict(head=dict(x=1, y=2), neck=dict(z=1))\nsteps = [dict(s=1)]"
    )
    (tmp_path / "b.py").write_text(
        "_base_ = ['base/a.py']\nside = 2 * 8 + -1\nextra = {'k': (1, side)}\n_base_.steps[0].s = 7\n"
        "model = dict(head=dict(y={{_base_.n}}, **extra), neck=dict(_delete_=True, w=_base_.n))"
    )
    config = read_config(tmp_path / "b.py")
    assert config["model"] == {"head": {"x": 1, "y": 3, "k": [1, 15]}, "neck": {"w": 3}}
    assert config["steps"] == [{"s": 7}]


def test_code_in_a_config_never_runs(tmp_path):
    text = (
        f"import os\nos.mkdir({str(tmp_path / 'ran')!r})\na = open('x')\nb = dict(c=1)\nb.update(c=2)\nd = 9 ** 9 ** 9"
    )
    config = parse_config(text, "text")
    assert all(isinstance(config[name], Unknown) for name in "abd") and not [*tmp_path.iterdir()]


def test_a_config_that_inherits_from_itself_is_refused(tmp_path):
    (tmp_path / "a.py").write_text("_base_ = 'a.py'")
    with pytest.raises(InputError, match="_base_"):
        read_config(tmp_path / "a.py")


@pytest.mark.parametrize(
    ("given", "suffix"),
    [
        ("model = dict(test_cfg=dict(kernel='greedy', iou_thr=0.3))", ".py"),
        ("test_cfg:\n  kernel: greedy\n  iou_thr: 0.3", ".yaml"),
    ],
)
def test_a_partial_config_changes_the_embedded_one(light, tmp_path, given, suffix):
    settings = settings_of(tmp_path, light[1], light[0], given, suffix)
    assert (settings.selection.method, settings.selection.iou_threshold, settings.selection.max_detections) == (
        "greedy",
        0.3,
        12,
    )


def test_with_no_config_the_published_settings_are_printed(light, tmp_path, monkeypatch):
    notes = []
    monkeypatch.setattr(progress, "note", notes.append)
    settings = settings_of(tmp_path, light[1])
    assert (settings.preprocess.min_size, settings.preprocess.max_size) == (448, 768)
    assert "assumed" in notes[0] and '"num_grids": [40, 36, 24, 16, 12]' in notes[0]


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ("model['mask_head']['dynamic_conv_size'] = 3", "mask_head.dynamic_conv_size is 3"),
        ("model['mask_head']['novel'] = True", "sets model.mask_head.novel"),
        ("model['mask_head']['num_classes'] = 3", "num_classes is 3, but the weights have 80"),
        ("model['backbone']['dilations'] = [1, 1, 2, 4]", "backbone.dilations"),
        ("model['neck']['type'] = 'PAFPN'", "PAFPN"),
        ("model['test_cfg']['nms_pre'] = -1", "pre_nms_top_k"),
        ("model['test_cfg']['score_thr'] = float('0.1')", r"computes model.test_cfg.score_thr with `float"),
        ("model['data_preprocessor']['pad_size_divisor'] = 1", "multiple of 32"),
        ("test_pipeline[1]['interpolation'] = 'bicubic'", "bicubic"),
        ("test_pipeline[2] = dict(type='Pad', size=(640, 640))", "Pad step"),
    ],
)
def test_a_setting_that_is_not_reproduced_is_refused_by_name(light, tmp_path, change, named):
    with pytest.raises(InputError, match=named):
        settings_of(tmp_path, light[1], given=f"{as_text(light[0])}\n{change}")


@pytest.mark.parametrize(
    ("added", "removed", "named"),
    [
        ("backbone.layer2.0.conv2.conv_offset.weight", None, "deformable convolution"),
        ("mask_head.attention.weight", None, "1 unknown weights, such as head.attention"),
        (None, "mask_head.kernel_convs.1.gn.bias", "1 missing weights"),
        (None, "backbone.conv1.weight", "Other backbones, necks"),
    ],
)
def test_no_weight_is_ignored_or_left_at_random(light, tmp_path, added, removed, named):
    state = {key: value for key, value in light[1].items() if key != removed} | (
        {added: torch.ones(1)} if added else {}
    )
    with pytest.raises(InputError, match=named):
        settings_of(tmp_path, state, light[0])


@pytest.mark.parametrize("zipped", [True, False])
def test_a_training_checkpoint_with_logs_and_class_names(light, tmp_path, zipped):
    names = tuple(f"kind {label}" for label in range(80))
    content = {
        "state_dict": {f"module.{key}": value.half() for key, value in light[1].items()},
        "meta": {"cfg": as_text(light[0]), "dataset_meta": {"classes": names}, "best": np.float64(0.3)},
        "message_hub": {"log_scalars": np.arange(3.0)},
    }
    torch.save(content, tmp_path / "epoch_12.pth", _use_new_zipfile_serialization=zipped)
    assert resolve(tmp_path / "epoch_12.pth").classes == names


def test_a_score_threshold_filters_the_final_scores(tmp_path):
    from bench.oracles.mmdetection_oracle import small_picture

    for name in ("solov2-light", "polarmask"):
        config, state, _ = recording(name)
        source = resolve(save(tmp_path / "model.pth", state, config)).source
        scores = source.detect(small_picture()).scores
        source.override(score_threshold=float(scores[3] + scores[4]) / 2)
        np.testing.assert_allclose(source.detect(small_picture()).scores, scores[:4], atol=1e-6)


def test_torchvisions_fcos_loads_from_its_state_dict(tmp_path):
    from torchvision.models.detection import fcos_resnet50_fpn

    model = fcos_resnet50_fpn(weights_backbone=None, num_classes=3).eval()
    torch.save(model.state_dict(), tmp_path / "fcos.pth")
    loaded, images = resolve(tmp_path / "fcos.pth").source.module, torch.rand(1, 3, 64, 96)
    with torch.no_grad():
        expected, actual = (each.head([*each.backbone(images).values()]) for each in (model, loaded))
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-3)
