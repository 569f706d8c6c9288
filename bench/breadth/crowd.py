"""A factory for `deploycc export`: the built-in Mask R-CNN with limits so loose that it keeps 1000 detections."""

from torch import nn

from deploycc.sources.resolve import resolve


def model() -> nn.Module:
    source = resolve("maskrcnn-tiny").source
    source.override(score_threshold=0, max_detections=1000)
    source.module.rpn._pre_nms_top_n["testing"] = source.module.rpn._post_nms_top_n["testing"] = 1000
    return source.module
