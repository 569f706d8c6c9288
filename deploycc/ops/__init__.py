"""The irregular steps of a model, each declared once. docs/plugins.md shows how to write your own.

Shapes use B for images, C for channels, H and W for a map's size, R for RoIs an image, K for results an
image and N for rows over all images. Boxes are x1, y1, x2, y2 in pixels of the resized image.
"""

from deploycc.ops.base import Op, PluginOp
from deploycc.ops.body import Body, Value
from deploycc.ops.box_coding import BoxCoding
from deploycc.ops.box_nms import BoxNms
from deploycc.ops.checking import check
from deploycc.ops.class_nms import ClassNms
from deploycc.ops.keypoints import Keypoints
from deploycc.ops.markers import DropPadding, Marker, RestorePadding, Stage
from deploycc.ops.mask_nms import MaskNms
from deploycc.ops.onnx_nms import OnnxNms
from deploycc.ops.panoptic_merge import PanopticMerge
from deploycc.ops.proposals import Proposals
from deploycc.ops.roi_align import PyramidRoiAlign
from deploycc.ops.top_k import LevelTopK
from deploycc.plans.builder import Buffer, PlanBuilder, Spec, ceil_div, power_of_two

__all__ = [
    "Body",
    "BoxCoding",
    "BoxNms",
    "Buffer",
    "ClassNms",
    "DropPadding",
    "Keypoints",
    "LevelTopK",
    "Marker",
    "MaskNms",
    "OnnxNms",
    "Op",
    "PanopticMerge",
    "PlanBuilder",
    "PluginOp",
    "Proposals",
    "PyramidRoiAlign",
    "RestorePadding",
    "Spec",
    "Stage",
    "Value",
    "ceil_div",
    "check",
    "power_of_two",
]
