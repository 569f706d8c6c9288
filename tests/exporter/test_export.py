import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch import nn
from torchvision.models.detection import MaskRCNN, maskrcnn_resnet50_fpn_v2
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.models.detection.mask_rcnn import MaskRCNNPredictor
from torchvision.ops import FrozenBatchNorm2d, MultiScaleRoIAlign

import deploycc
from bench.gpu.rig import seeded_r50
from deploycc.bundle.store import Bundle
from deploycc.data.images import Frame
from deploycc.ops import PyramidRoiAlign
from deploycc.ops.nodes import op_of
from deploycc.ops.resize_pad import resize_pad
from deploycc.runtime.backends.onnxruntime import Session
from deploycc.runtime.backends.torch import TorchBackend
from deploycc.sources.resolve import resolve
from tests.support.models import SCENES, assert_matches, scene, tiny_model


def test_the_model_passes_the_checker_and_keeps_the_engine_interface(tiny_bundle):
    onnx.checker.check_model(tiny_bundle / "model.onnx", full_check=True)
    assert b"site-packages" not in (tiny_bundle / "model.onnx").read_bytes()
    session = onnxruntime.InferenceSession(tiny_bundle / "model.onnx")
    assert {x.name: x.shape for x in session.get_inputs() + session.get_outputs()} == {
        "images": ["batch", 3, "height", "width"],
        "image_sizes": ["batch", 2],
        "count": ["batch", 1],
        "boxes": ["batch", 30, 4],
        "scores": ["batch", 30],
        "labels": ["batch", 30],
        "masks": ["batch", 30, 28, 28],
    }


@pytest.fixture
def batch():
    images = np.stack([resize_pad(image, (240, 300), (256, 320)) for image in (scene(0), scene(0) * 0, scene(1))])
    return {"images": images, "image_sizes": np.array([[240, 300]] * 3, np.int32)}


def test_a_batch_equals_its_images_alone_and_padding_is_zero(tiny_bundle, batch):
    session = Session(tiny_bundle / "model.onnx")
    together = session.run(batch)
    assert (together["count"][:, 0] > 0).tolist() == [True, False, True]
    batch["images"][..., 300:] = 255  # What the padding holds makes no difference.
    for at, (count,) in enumerate(together["count"]):
        alone = session.run({name: value[at : at + 1] for name, value in batch.items()})
        for name in ("boxes", "scores", "labels", "masks"):
            np.testing.assert_allclose(together[name][at], alone[name][0], atol=1e-3)
            assert not together[name][at, count:].any()


def test_the_mask_head_sees_only_real_rows(tiny_bundle, batch):
    model = onnx.load(tiny_bundle / "model.onnx")
    pooled = [node.output[0] for node in model.graph.node if isinstance(op_of(node), PyramidRoiAlign)][-1]
    model.graph.output.append(onnx.helper.make_empty_tensor_value_info(pooled))
    results = Session(model).run(batch)
    assert len(results[pooled]) == results["count"].sum() < 90


def test_v2_from_a_checkpoint_matches_torchvision(tmp_path):
    sizes = {"min_size": 128, "max_size": 192}
    model = seeded_r50(maskrcnn_resnet50_fpn_v2, num_classes=4, rpn_post_nms_top_n_test=50, **sizes)
    torch.save({"model": model.state_dict()}, tmp_path / "v2.pth")
    (tmp_path / "config.json").write_text('{"rpn_post_nms_top_n_test": 50}')
    source = resolve(tmp_path / "v2.pth", config=tmp_path / "config.json").source
    source.override(**sizes)
    (found,) = TorchBackend(source, None).detect([Frame.of(scene(), source.preprocess())])
    assert_matches(resolve(model).source.detect(scene()), found, source.postprocess())


class OwnBackbone(nn.Module):
    """One feature map, layers that torchvision's backbones lack, and a branch on the image's size."""

    out_channels = 12

    def __init__(self):
        super().__init__()
        norm = FrozenBatchNorm2d(8, eps=0.0)
        norm.running_var.fill_(1e-4)
        self.layers = nn.Sequential(
            nn.Conv2d(3, 8, 5, 4, 2), norm, nn.SiLU(), nn.Conv2d(8, 12, 3, 2, 1), nn.GroupNorm(3, 12), nn.GELU()
        )

    def forward(self, images):
        return self.layers(images if images.shape[2] > 40 else -images)


def own_model(**options):
    torch.manual_seed(0)
    model = MaskRCNN(
        OwnBackbone(),
        min_size=[64, 100],
        max_size=150,
        image_mean=[0.3, 0.5, 0.7],
        image_std=[0.5, 0.2, 0.3],
        size_divisible=8,
        rpn_anchor_generator=AnchorGenerator(((16, 40),), ((0.5, 1.0),)),
        rpn_pre_nms_top_n_test=60,
        rpn_post_nms_top_n_test=25,
        rpn_nms_thresh=0.6,
        rpn_score_thresh=0.3,
        box_roi_pool=MultiScaleRoIAlign(["0"], (3, 5), 0),
        box_head=TwoMLPHead(12 * 15, 16),
        box_predictor=FastRCNNPredictor(16, 3),
        box_score_thresh=0.2,
        box_nms_thresh=0.3,
        box_detections_per_img=12,
        bbox_reg_weights=(5, 6, 3, 4),
        mask_roi_pool=MultiScaleRoIAlign(["0"], 6, 1),
        mask_head=nn.Sequential(nn.Conv2d(12, 8, 3, padding=1), nn.GroupNorm(2, 8)),
        mask_predictor=MaskRCNNPredictor(8, 8, 3),
        **options,
    )
    model.rpn.head.cls_logits.weight.data *= 300
    return model


def test_a_live_module_with_its_own_backbone_and_settings(small_scene, tmp_path):
    model = own_model()
    bundle = deploycc.export(model, tmp_path / "bundle", labels=["cat", "dog"])
    manifest = Bundle.open(bundle).manifest
    assert manifest.classes == ("background", "cat", "dog") and manifest.origin.saved_as is None
    for backend, precision in (("onnxruntime", "fp32"), ("torch", "fp32"), ("interpreter", "fp32")):
        report = deploycc.verify(bundle, small_scene, backend=backend, precision=precision, source=model)
        assert report.matches and report.matched > 5
    assert deploycc.build_engine(bundle, sm=[86]).is_file()

    with pytest.raises(deploycc.InputError, match="--source"):
        deploycc.verify(bundle, SCENES[0])
    with pytest.raises(deploycc.InputError, match="too thin"):  # Its backbone would take the other branch.
        deploycc.load(bundle).predict([scene(0, (600, 100))])
    with pytest.raises(deploycc.InputError, match=r"PyramidRoiAlign cannot be built without plugins.*adaptive"):
        deploycc.build_engine(bundle, plugins=False)


def test_a_fixed_size(tmp_path):
    model = tiny_model()
    model.transform.fixed_size = (300, 200)
    bundle = deploycc.export(model, tmp_path / "bundle", score_threshold=0.3, max_detections=5)
    report = deploycc.verify(bundle, SCENES, backend="onnxruntime")
    assert report.matches and report.matched == 20
    assert deploycc.build_engine(bundle, sm=[86]).is_file()
