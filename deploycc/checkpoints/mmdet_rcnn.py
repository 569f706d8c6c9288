"""Build the Mask or Faster R-CNN of an MMDetection 2 or 3 checkpoint."""

import math
from pathlib import Path
from typing import Any

import torch
from torch import nn

from deploycc.checkpoints import mmdet, rcnn, weights
from deploycc.checkpoints.mmdet_config import MmSection, class_names, find_config
from deploycc.checkpoints.mmdet_input import read_input
from deploycc.checkpoints.rcnn import BOX, MASK
from deploycc.checkpoints.read import Checkpoint, State
from deploycc.checkpoints.section import Section
from deploycc.errors import InputError
from deploycc.models.built_rcnn import Head, Normalization, RcnnSettings
from deploycc.models.trunk import Levels, Trunk
from deploycc.ops import BoxCoding, BoxNms, Proposals, PyramidRoiAlign

_NAMES = {
    r"^roi_head\.shared_head": "backbone.body",
    r"^(backbone.*)\.gn(\d)": r"\1.bn\2",
    r"^neck\.lateral_convs\.(\d)\.[bg]n": r"backbone.fpn.inner_blocks.\1.1",
    r"^neck\.fpn_convs\.(\d)\.[bg]n": r"backbone.fpn.layer_blocks.\1.1",
    r"rpn_conv\.(?=weight|bias)": "convs.0.conv.",
    "rpn_conv": "convs",
    "rpn_cls": "logits",
    "rpn_reg|fc_reg": "deltas",
    r"^roi_head\.bbox_head": BOX,
    r"^roi_head\.mask_head": MASK,
    r"shared_(convs|fcs)": r"\1",
    r"(convs\.\d+)\.[bg]n": r"\1.norm",
    "fc_cls": "scores",
    "conv_logits": "logits",
}
_ALWAYS = 2**24  # mmcv keeps classes apart by shifting boxes, however many there are.


def recognises(state: State) -> bool:
    return "rpn_head.rpn_cls.weight" in state


def build(checkpoint: Checkpoint, config_path: Path | None) -> nn.Module:
    if not any(name.startswith("roi_head.") for name in checkpoint.state):
        raise InputError(
            f"{checkpoint.path} has no roi_head, so it is an RPN alone or is from MMDetection 1, and neither is "
            "supported. MMDetection's tools/model_converters/upgrade_model_version.py upgrades the latter."
        )
    config, state = find_config(checkpoint, config_path), mmdet.renamed(checkpoint, "P2-P6", _NAMES)
    c4 = any(name.startswith("roi_head.shared_head") for name in checkpoint.state)
    levels: Levels = "C4" if c4 else "P2-P6" if any(name.startswith("neck.") for name in checkpoint.state) else "DC5"
    with weights.reading(checkpoint, "an MMDetection R-CNN"):
        with MmSection("model", config["model"]) as model:
            model.require("type", "MaskRCNN", "FasterRCNN")
            masks = f"{MASK}.logits.weight" in state
            given = read_input(config, model)
            trunk, trunk_norm, pyramid_norm = mmdet.read_backbone(model, state, levels)
            with model.section("test_cfg") as test, test.section("rcnn") as final, model.section("roi_head") as heads:
                heads.require("type", "StandardRoIHead")
                heads.ignore("test_cfg")  # Building the model overwrites it.
                _shared_head(heads, trunk, trunk_norm)
                box_head, coding = _box_head(heads, state, levels)
                final.ignore("mask_thr_binary")
                settings = RcnnSettings(
                    preprocess=given.preprocess,
                    mean=given.mean,
                    std=given.std,
                    trunk=trunk,
                    trunk_norm=trunk_norm,
                    pyramid_norm=pyramid_norm,
                    rpn_convs=rcnn.widths(state, "rpn_head.convs.{}.conv.weight"),
                    proposals=_proposals(model, test, state, levels),
                    box_head=box_head,
                    box_nms=BoxNms(
                        score_threshold=final.get("score_thr"),
                        iou_threshold=mmdet.read_nms(final),
                        max_detections=final.get("max_per_img"),
                        coding=coding,
                        shift_up_to=_ALWAYS,
                        first_label=0,
                    ),
                    drops_empty=False,
                    mask_head=_mask_head(heads, state, levels, box_head.pool) if masks else None,
                    mask_threshold=_mask_threshold(final) if masks else 0.5,
                    names=class_names(checkpoint, box_head.outputs - 1),
                )
                if not masks:
                    heads.require("mask_head", None)
                    heads.ignore("mask_roi_extractor")
        module = rcnn.load(settings, state, checkpoint, bgr=given.bgr)
    model.report("MMDetection")
    return module


def _mask_threshold(final: Section) -> float:
    if (threshold := final.get("mask_thr_binary")) <= 0:
        raise InputError(f"The config's {final.name}.mask_thr_binary asks for soft masks. Set it to 0.5.")
    return threshold


def _coding(head: Section, stds: list[float], min_side: float) -> BoxCoding:
    """A coder that is given has its own default for the stds, which is not its head's."""
    with head.section("bbox_coder", {"target_stds": stds}) as coder:
        coder.require("type", "DeltaXYWHBBoxCoder")
        coder.require("target_means", [0] * 4)
        coder.require("clip_border", True)
        coder.require("add_ctr_clamp", False)
        coder.ignore("ctr_clamp", "use_box_type")
        stds = coder.setting("target_stds", [1] * 4)
    return BoxCoding(weights=[1 / std for std in stds], min_growth=math.log(16 / 1000), min_side=min_side)


def _proposals(model: Section, test: Section, state: State, levels: Levels) -> Proposals:
    strides = rcnn.strides_of(levels)
    with model.section("rpn_head") as head, test.section("rpn") as rpn:
        head.require("type", "RPNHead")
        head.ignore("in_channels", "feat_channels", "num_convs", "num_classes", "reg_decoded_bbox", "test_cfg")
        if not head.get("loss_cls", default={"use_sigmoid": True}).get("use_sigmoid"):
            raise InputError("An RPN with a softmax (rpn_head.loss_cls.use_sigmoid is not True) is not supported.")
        with head.section("anchor_generator") as generator:
            generator.require("type", "AnchorGenerator")
            generator.require("strides", [*strides], default=None)
            generator.require("centers", None)
            generator.ignore("use_box_type")
            ratios, scales = generator.get("ratios"), generator.get("scales", default=None)
            if scales is None:
                base, steps = generator.get("octave_base_scale"), generator.get("scales_per_octave")
                scales = [base * 2 ** (step / steps) for step in range(steps)]
            shapes = [(scale, ratio) for ratio in ratios for scale in scales]
            if not generator.setting("scale_major", True):
                shapes = [(scale, ratio) for scale in scales for ratio in ratios]
            offset, bases = generator.setting("center_offset", 0), generator.get("base_sizes", default=None) or strides
        anchors = [rcnn.cell_anchors([(s * base, ratio) for s, ratio in shapes], offset * base) for base in bases]
        rcnn.check_anchors(state, anchors, levels, "rpn_head.anchor_generator")
        # Early releases of version 2 spell these differently, and cut each level and then the whole.
        rpn.require("nms_across_levels", False)
        most = rpn.get("max_per_img", "max_num", "nms_post")
        rpn.require("nms_post", most)
        return Proposals(
            cell_anchors=anchors,
            strides=strides,
            pre_nms_top_k=rpn.get("nms_pre"),
            post_nms_top_k=most,
            iou_threshold=rpn.get("nms_thr", default=None) or mmdet.read_nms(rpn),
            coding=_coding(head, [1] * 4, rcnn.longer_than(rpn.setting("min_bbox_size", -1))),
        )


def _shared_head(heads: Section, trunk: Trunk, norm: Normalization) -> None:
    """It must be the stage that the backbone would have had."""
    if trunk.levels != "C4":
        heads.require("shared_head", None)
        return
    with heads.section("shared_head") as shared:
        for key, value in {"type": "ResLayer", "stage": 3, "stride": 2, "dilation": 1, "dcn": None}.items():
            shared.require(key, value)
        shared.require("style", "caffe" if trunk.stride_first else "pytorch", default="pytorch")
        shared.agree(depth=trunk.depth)
        if mmdet.read_norm(shared, {"type": "BN"}) != (norm, trunk.norm_eps):
            raise InputError("A shared_head with another norm_cfg than the backbone's is not supported.")


def _pool(heads: Section, key: str, levels: Levels) -> PyramidRoiAlign:
    with heads.section(key) as extractor, extractor.section("roi_layer") as layer:
        extractor.require("type", "SingleRoIExtractor")
        extractor.require("featmap_strides", [*rcnn.strides_of(levels)[:4]], default=None)
        extractor.ignore("out_channels")
        finest, size = extractor.setting("finest_scale", 56), layer.get("output_size", "out_size")
        convention: dict[str, Any] = {"mode": "mmcv_pool"}
        if layer.require("type", "RoIAlign", "RoIPool") == "RoIAlign":
            layer.require("use_torchvision", False)
            convention = {
                "mode": "average" if layer.require("pool_mode", "avg", "max") == "avg" else "max",
                "samples": max(layer.get("sample_num", default=None) or layer.setting("sampling_ratio", 0), 0),
                "aligned": layer.setting("aligned", True),
            }
    (side,) = set(size) if isinstance(size, list) else [size]
    return rcnn.pool(levels, lambda length: torch.floor(torch.log2(length / finest + 1e-6)), side, **convention)


def _head(part: Section, state: State, name: str, pool: PyramidRoiAlign, **more: bool) -> Head:
    part.require("conv_cfg", None)
    part.ignore("in_channels", "conv_out_channels", "roi_feat_size")
    return rcnn.head_of(state, name, pool, mmdet.read_plain_norm(part), **more)


def _box_head(heads: Section, state: State, levels: Levels) -> tuple[Head, BoxCoding]:
    with heads.section("bbox_head") as box:
        box.require("type", "Shared2FCBBoxHead", "Shared4Conv1FCBBoxHead", "ConvFCBBoxHead", "BBoxHead")
        for key in ("num_cls_convs", "num_cls_fcs", "num_reg_convs", "num_reg_fcs"):
            box.require(key, 0)
        for key in ("cls_predictor_cfg", "reg_predictor_cfg"):
            box.require(key, {"type": "Linear"})
        for key, value in {"with_cls": True, "with_reg": True, "predict_box_type": "hbox"}.items():
            box.require(key, value)
        if (loss := box.get("loss_cls", default={}).get("type", "CrossEntropyLoss")) != "CrossEntropyLoss":
            raise InputError(f"A box head with {loss} is not supported, since a loss can replace the softmax.")
        box.ignore("num_shared_convs", "num_shared_fcs", "fc_out_channels", "reg_class_agnostic", "reg_decoded_bbox")
        averaged = box.get("with_avg_pool", default=False)
        head = _head(box, state, BOX, _pool(heads, "bbox_roi_extractor", levels), averaged=averaged)
        box.agree(num_classes=head.outputs - 1)
        return head, _coding(box, [0.1, 0.1, 0.2, 0.2], 0)


def _mask_head(heads: Section, state: State, levels: Levels, box_pool: PyramidRoiAlign) -> Head:
    pool = _pool(heads, "mask_roi_extractor", levels) if heads.get("mask_roi_extractor", default=None) else box_pool
    with heads.section("mask_head") as mask:
        mask.require("type", "FCNMaskHead")
        mask.require("conv_kernel_size", 3)
        mask.require("upsample_cfg", {"type": "deconv", "scale_factor": 2})
        mask.require("predictor_cfg", {"type": "Conv"})
        mask.ignore("num_convs", "num_classes", "class_agnostic")
        return _head(mask, state, MASK, pool)
