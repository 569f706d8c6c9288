"""Build the Mask or Faster R-CNN of a Detectron2 checkpoint. A key that its config omits has Detectron2's default."""

import re
from pathlib import Path
from typing import Any

import torch
from torch import nn

from deploycc.bundle.manifest import Preprocess
from deploycc.checkpoints import rcnn, weights
from deploycc.checkpoints.detectron2_config import D2Section, read_yaml
from deploycc.checkpoints.rcnn import BOX, MASK
from deploycc.checkpoints.read import Checkpoint, State
from deploycc.checkpoints.resnet import trunk_of
from deploycc.checkpoints.section import Section
from deploycc.errors import InputError
from deploycc.models.built_rcnn import Head, Normalization, RcnnSettings
from deploycc.models.trunk import Levels, Trunk
from deploycc.ops import BoxCoding, BoxNms, Proposals, PyramidRoiAlign
from deploycc.ops.suppression import TORCHVISION_SHIFT_LIMIT

_NAMES = {
    r"^backbone\.bottom_up\.|^roi_heads\.(?=res5)": "backbone.",
    r"^backbone\.stem\.": "backbone.body.",
    **{rf"^backbone\.res{stage + 1}\.": f"backbone.body.layer{stage}." for stage in range(1, 5)},
    r"^(backbone.*)conv(\d)\.norm": r"\1bn\2",
    r"shortcut\.norm": "downsample.1",
    "shortcut": "downsample.0",
    **{f"fpn_lateral{level + 2}": f"fpn.inner_blocks.{level}.0" for level in range(4)},
    **{f"fpn_output{level + 2}": f"fpn.layer_blocks.{level}.0" for level in range(4)},
    r"(_blocks\.\d)\.0\.norm": r"\1.1",
    r"^proposal_generator\.": "",
    r"^rpn_head\.conv\.conv(\d)": r"rpn_head.convs.\1.conv",
    r"^rpn_head\.conv\.": "rpn_head.convs.0.conv.",
    "objectness_logits": "logits",
    "anchor_deltas": "deltas",
    **{rf"^roi_heads\.box_head\.conv{i + 1}\.": f"{BOX}.convs.{i}.conv." for i in range(16)},
    **{rf"^roi_heads\.box_head\.fc{i + 1}\.": f"{BOX}.fcs.{i}." for i in range(16)},
    **{rf"^roi_heads\.mask_head\.mask_fcn{i + 1}\.": f"{MASK}.convs.{i}.conv." for i in range(16)},
    r"conv\.norm": "norm",
    r"^roi_heads\.box_predictor\.cls_score": f"{BOX}.scores",
    r"^roi_heads\.box_predictor\.bbox_pred": f"{BOX}.deltas",
    r"^roi_heads\.mask_head\.deconv": f"{MASK}.upsample",
    r"^roi_heads\.mask_head\.predictor": f"{MASK}.logits",
}
_FROM_THE_CONFIG = re.compile(r"pixel_mean|pixel_std|anchor_generator\.cell_anchors")  # Older files saved these.
_POOLERS: dict[str, dict[str, Any]] = {"ROIAlignV2": {"aligned": True}, "ROIAlign": {}, "ROIPool": {"mode": "pool"}}
_BATCH_NORMS = ("FrozenBN", "BN", "SyncBN", "nnSyncBN", "naiveSyncBN", "naiveSyncBN_N")
_GROUPS = 32


def recognises(state: State) -> bool:
    """Caffe2's names are recognised only to be refused."""
    return "proposal_generator.rpn_head.objectness_logits.weight" in state or "cls_score_w" in state


def build(checkpoint: Checkpoint, config_path: Path | None) -> nn.Module:
    if "cls_score_w" in checkpoint.state:
        raise InputError(
            f"{checkpoint.path} has Caffe2's names, from the first Detectron, which is not supported. "
            "Load it in Detectron2 and save it from there."
        )
    if config_path is None:
        raise InputError(
            f"{checkpoint.path} is a Detectron2 model, and its weights do not show RESNETS.STRIDE_IN_1X1, PIXEL_MEAN, "
            "PIXEL_STD, INPUT.FORMAT, the anchors or POOLER_TYPE. Give its YAML config with --config: the "
            "config.yaml that training wrote, or the model zoo's."
        )
    config = read_yaml(config_path)
    state = {k: v for k, v in weights.renamed(checkpoint, _NAMES).items() if not _FROM_THE_CONFIG.match(k)}
    with weights.reading(checkpoint, "a Detectron2 R-CNN"):
        if "MODEL" not in config or config.get("VERSION", 2) != 2:
            raise InputError(f"{config_path} is not a Detectron2 config of VERSION 2 with a MODEL. Give one.")
        assumed: dict[str, Any] = {}
        model, given, test = (D2Section(name, config.get(name, {}), assumed) for name in ("MODEL", "INPUT", "TEST"))
        with model, given, test:
            bgr = given.setting("FORMAT", "BGR") == "BGR"
            settings = _settings(model, given, test, state, bgr)
        module = rcnn.load(settings, state, checkpoint, bgr=bgr)
    model.report("Detectron2")
    return module


def _settings(model: Section, given: Section, test: Section, state: State, bgr: bool) -> RcnnSettings:
    model.require("META_ARCHITECTURE", "GeneralizedRCNN")
    model.require("KEYPOINT_ON", False)
    model.require("LOAD_PROPOSALS", False)
    model.ignore("DEVICE", "WEIGHTS", "RETINANET", "SEM_SEG_HEAD", "PANOPTIC_FPN")
    model.ignore("ROI_KEYPOINT_HEAD", "ROI_BOX_CASCADE_HEAD")  # Of heads that are refused if they are in use.
    given.require("FORMAT", "BGR", "RGB")
    given.ignore("CROP", "RANDOM_FLIP", "MASK_FORMAT")
    test.ignore("EXPECTED_RESULTS", "EVAL_PERIOD", "KEYPOINT_OKS_SIGMAS", "PRECISE_BN")
    with test.section("AUG", {}) as augmentation:
        augmentation.require("ENABLED", False)
        augmentation.ignore("MIN_SIZES", "MAX_SIZE", "FLIP")

    with model.section("ROI_HEADS", {}) as heads:
        c4 = heads.require("NAME", "Res5ROIHeads", "StandardROIHeads") == "Res5ROIHeads"
        levels: Levels = "P2-P6" if "backbone.fpn.inner_blocks.0.0.weight" in state else "C4" if c4 else "DC5"
        maps = {"P2-P6": ["p2", "p3", "p4", "p5", "p6"], "C4": ["res4"], "DC5": ["res5"]}[levels]
        heads.require("IN_FEATURES", maps[:4], default=["res4"])
        heads.agree(NUM_CLASSES=len(state[f"{BOX}.scores.weight"]) - 1)
        heads.ignore("PROPOSAL_APPEND_GT")
        thresholds = max(heads.setting("SCORE_THRESH_TEST", 0.05), 0), heads.setting("NMS_THRESH_TEST", 0.5)
    trunk, trunk_norm, pyramid_norm = _trunk(model, state, levels)
    with model.section("ROI_BOX_HEAD", {}) as box:
        box_head = _head(box, state, BOX, _pool(box, levels), averaged=c4)
        box.require("NAME", "FastRCNNConvFCHead", "")
        box.require("USE_SIGMOID_CE", False)
        box.ignore("NUM_FC", "FC_DIM", "CLS_AGNOSTIC_BBOX_REG")
        coding = BoxCoding(weights=box.setting("BBOX_REG_WEIGHTS", (10, 10, 5, 5)), min_side=0)
    model.agree(MASK_ON=(masks := f"{MASK}.logits.weight" in state))
    mask_head = None
    if masks:
        with model.section("ROI_MASK_HEAD", {}) as mask:
            mask.require("NAME", "MaskRCNNConvUpsampleHead")
            mask.ignore("CLS_AGNOSTIC_MASK", "POOLER_RESOLUTION", "POOLER_SAMPLING_RATIO", "POOLER_TYPE")
            mask_head = _head(mask, state, MASK, box_head.pool if c4 else _pool(mask, levels))
    model.ignore("ROI_MASK_HEAD")

    mean, std = model.setting("PIXEL_MEAN", [103.53, 116.28, 123.675]), model.setting("PIXEL_STD", [1, 1, 1])
    return RcnnSettings(
        preprocess=Preprocess(
            min_size=given.setting("MIN_SIZE_TEST", 800),
            max_size=given.setting("MAX_SIZE_TEST", 1333),
            pad_multiple=32 if levels == "P2-P6" else 1,
            rounding="two_steps",
            resampler="pillow",
        ),
        mean=mean[::-1] if bgr else mean,
        std=std[::-1] if bgr else std,
        trunk=trunk,
        trunk_norm=trunk_norm,
        pyramid_norm=pyramid_norm,
        rpn_convs=rcnn.widths(state, "rpn_head.convs.{}.conv.weight"),
        proposals=_proposals(model, state, levels, maps),
        box_head=box_head,
        box_nms=BoxNms(
            score_threshold=thresholds[0],
            iou_threshold=thresholds[1],
            max_detections=test.setting("DETECTIONS_PER_IMAGE", 100),
            coding=coding,
            shift_up_to=TORCHVISION_SHIFT_LIMIT,
            first_label=0,
        ),
        drops_empty=True,
        mask_head=mask_head,
    )


def _norm(part: Section, default: str = "") -> Normalization:
    part.require("NORM", *dict.fromkeys((default, *_BATCH_NORMS, "GN", "")))
    kind = part.setting("NORM", default)
    return "batch" if kind in _BATCH_NORMS else _GROUPS if kind else "none"


def _fill_statistics(state: State) -> None:
    """Early files have frozen batch norm as a scale and a bias alone. Detectron2 gives it these."""
    scales = [name for name, value in state.items() if re.match(r"backbone\.body.*weight", name) and value.ndim == 1]
    for name in scales:
        state.setdefault(name.replace("weight", "running_mean"), torch.zeros_like(state[name]))
        state.setdefault(name.replace("weight", "running_var"), torch.ones_like(state[name]))


def _trunk(model: Section, state: State, levels: Levels) -> tuple[Trunk, Normalization, Normalization]:
    stages, pyramid = ["res2", "res3", "res4", "res5"], levels == "P2-P6"
    with model.section("BACKBONE", {}) as backbone:
        backbone.require("NAME", f"build_resnet{'_fpn' * pyramid}_backbone", default="build_resnet_backbone")
    with model.section("RESNETS", {}) as resnet:
        resnet.require("DEFORM_ON_PER_STAGE", [False] * 4)
        resnet.require("RES5_DILATION", 2 if levels == "DC5" else 1, default=1)
        resnet.ignore("OUT_FEATURES", "DEFORM_MODULATED", "DEFORM_NUM_GROUPS")
        resnet.ignore("WIDTH_PER_GROUP", "RES2_OUT_CHANNELS", "STEM_OUT_CHANNELS")  # The weights show these.
        trunk = trunk_of(state, levels=levels, stride_first=resnet.setting("STRIDE_IN_1X1", True))
        resnet.agree(DEPTH=trunk.depth, NUM_GROUPS=trunk.groups)
        if (norm := _norm(resnet, "FrozenBN")) == "batch" and "backbone.body.bn1.running_mean" not in state:
            if resnet.get("NORM", default=None) is None:
                raise InputError(
                    "The weights have no batch statistics, so they are GroupNorm's or an early frozen batch norm's. "
                    "Set MODEL.RESNETS.NORM to GN or FrozenBN in the config."
                )
            _fill_statistics(state)
    if not pyramid:
        model.ignore("FPN")
        return trunk, norm, "none"
    with model.section("FPN", {}) as fpn:
        fpn.require("IN_FEATURES", stages)
        fpn.require("FUSE_TYPE", "sum")
        fpn.agree(OUT_CHANNELS=trunk.channels)
        return trunk, norm, _norm(fpn)


def _proposals(model: Section, state: State, levels: Levels, maps: list[str]) -> Proposals:
    strides = rcnn.strides_of(levels)
    with model.section("ANCHOR_GENERATOR", {}) as generator:
        generator.require("NAME", "DefaultAnchorGenerator")
        generator.ignore("ANGLES")
        offset = generator.setting("OFFSET", 0.0)

        def by_level(key: str, default: list[float]) -> Any:
            values = generator.setting(key, [default])
            values = values if isinstance(values[0], list) else [values]
            return values * len(strides) if len(values) == 1 else values

        shapes = zip(by_level("SIZES", [32, 64, 128, 256, 512]), by_level("ASPECT_RATIOS", [0.5, 1, 2]), strict=True)
        anchors = [[(size, ratio) for size in sizes for ratio in ratios] for sizes, ratios in shapes]
    rcnn.check_anchors(state, anchors, levels, "MODEL.ANCHOR_GENERATOR.SIZES and ASPECT_RATIOS")
    with model.section("PROPOSAL_GENERATOR", {}) as kind, model.section("RPN", {}) as rpn:
        kind.require("NAME", "RPN")
        rpn.require("HEAD_NAME", "StandardRPNHead")
        rpn.require("IN_FEATURES", maps, default=["res4"])
        rpn.ignore("BOUNDARY_THRESH", "CONV_DIMS")
        return Proposals(
            cell_anchors=[rcnn.cell_anchors(own, offset * t) for own, t in zip(anchors, strides, strict=True)],
            strides=strides,
            pre_nms_top_k=rpn.setting("PRE_NMS_TOPK_TEST", 6000),
            post_nms_top_k=rpn.setting("POST_NMS_TOPK_TEST", 1000),
            iou_threshold=rpn.setting("NMS_THRESH", 0.7),
            coding=BoxCoding(
                weights=rpn.setting("BBOX_REG_WEIGHTS", (1, 1, 1, 1)),
                min_side=rcnn.longer_than(kind.setting("MIN_SIZE", 0)),
            ),
        )


def _pool(head: Section, levels: Levels) -> PyramidRoiAlign:
    head.require("POOLER_TYPE", *_POOLERS)
    return rcnn.pool(
        levels,
        lambda side: torch.floor(4 + torch.log2(side / 224 + 1e-8)) - 2,
        head.setting("POOLER_RESOLUTION", 14),
        samples=max(head.setting("POOLER_SAMPLING_RATIO", 0), 0),
        **_POOLERS[head.setting("POOLER_TYPE", "ROIAlignV2")],
    )


def _head(part: Section, state: State, name: str, pool: PyramidRoiAlign, **more: bool) -> Head:
    part.ignore("NUM_CONV", "CONV_DIM")
    return rcnn.head_of(state, name, pool, _norm(part), **more)
