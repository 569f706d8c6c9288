import hashlib
import pathlib

import pytest
import torch
from torchvision.models.detection import MaskRCNN_ResNet50_FPN_Weights, maskrcnn_resnet50_fpn
from torchvision.models.detection.roi_heads import RoIHeads

import deploycc
from deploycc import InputError, builtin
from deploycc.bundle.store import Bundle, describe_file, write_manifest
from deploycc.sources.resolve import resolve
from deploycc.sources.saved import source_of
from tests.support.models import tiny_model


def test_a_torchvision_name_takes_its_pretrained_weights_and_their_eps(tmp_path, monkeypatch):
    """torchvision finds a stand-in for the published file in its cache, so nothing is downloaded."""
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    cached = tmp_path / "hub/checkpoints" / MaskRCNN_ResNet50_FPN_Weights.COCO_V1.url.rpartition("/")[2]
    cached.parent.mkdir(parents=True)
    state = maskrcnn_resnet50_fpn(weights_backbone=None).state_dict()
    torch.save({name: value for name, value in state.items() if "num_batches" not in name}, cached)
    source, _, classes = resolve("maskrcnn_resnet50_fpn")
    assert torch.equal(source.module.rpn.head.cls_logits.weight, state["rpn.head.cls_logits.weight"])
    assert (source.module.backbone.body.bn1.eps, classes[1]) == (0, "person")
    assert resolve("maskrcnn_resnet50_fpn", weights=cached).source.module.backbone.body.bn1.eps == 1e-5


def test_factories_by_file_and_by_module(tmp_path):
    (tmp_path / "neighbour.py").write_text("SIZE = 123")
    (tmp_path / "my model.py").write_text(
        "from neighbour import SIZE\nfrom deploycc.builtin.maskrcnn_tiny import build\n"
        "def make():\n    model = build()\n    model.transform.min_size = (SIZE,)\n    return model\n"
        "def number():\n    return 1\n"
    )
    assert resolve(f"{tmp_path}/my model.py:make").source.preprocess().min_size == 123
    weights = builtin.weights_of("maskrcnn-tiny")
    source, origin, _ = resolve("deploycc.builtin.maskrcnn_tiny:build", weights)
    torch.testing.assert_close(source.module.state_dict(), tiny_model().state_dict())
    assert origin.weights_sha256 == hashlib.sha256(weights.read_bytes()).hexdigest()
    for function, message in (("number", "must return an nn.Module"), ("absent", "AttributeError")):
        with pytest.raises(InputError, match=message):
            resolve(f"{tmp_path}/my model.py:{function}")


def test_a_live_module_is_unwrapped_and_left_unchanged():
    model = tiny_model().train().half()
    source = resolve(torch.nn.DataParallel(model)).source
    source.override(min_size=64)
    assert model.training and model.transform.min_size == (256,)
    assert next(model.parameters()).dtype == torch.float16 != next(source.module.parameters()).dtype


class SoftNms(RoIHeads):
    def postprocess_detections(self, *arguments):
        raise NotImplementedError


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: setattr(m.roi_heads, "__class__", SoftNms), "roi_heads overrides postprocess_detections"),
        (lambda m: setattr(m.rpn, "filter_proposals", print), "rpn overrides filter_proposals"),
        (lambda m: m.transform.register_forward_hook(print), "transform has forward hooks"),
        (lambda m: setattr(m.roi_heads, "box_roi_pool", torch.nn.Identity()), "box_roi_pool is a Identity"),
        (lambda m: vars(m.roi_heads).update(keypoint_roi_pool=1, keypoint_head=1, keypoint_predictor=1), "both a mask"),
    ],
)
def test_changed_behaviour_is_refused_by_name(change, message):
    model = tiny_model()
    change(model)
    with pytest.raises(InputError, match=message):
        resolve(model)


def test_other_models_and_wrong_settings_are_refused(tmp_path):
    with pytest.raises(InputError, match="Linear is not a supported model"):
        resolve(torch.nn.Linear(1, 1))
    for options, message in (
        ({"max_detections": 10**6}, "max_detections"),
        ({"max_batch": 0}, "max_batch"),
        ({"min_size": -1}, "min_size"),
        ({"labels": ["one"]}, "1 labels, but the model has 6"),
    ):
        with pytest.raises(InputError, match=message):
            deploycc.export("maskrcnn-tiny", tmp_path / "bundle", **options)
    assert not [*tmp_path.iterdir()]


def test_the_saved_source_cannot_run_code(bundle_copy, tmp_path):
    class Touches:
        def __reduce__(self):
            return pathlib.Path.touch, (tmp_path / "ran",)

    manifest = Bundle.open(bundle_copy).manifest
    torch.save(Touches(), bundle_copy / "source.pt")
    manifest.files["source.pt"] = describe_file(bundle_copy / "source.pt", "", "")
    write_manifest(bundle_copy, manifest)
    with pytest.raises(InputError, match="cannot be read"):
        source_of(Bundle.open(bundle_copy))
    assert not (tmp_path / "ran").exists()
