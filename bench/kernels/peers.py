"""What each op replaces: torchvision's own code where it has some, and otherwise plain PyTorch. For one image."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.image_list import ImageList
from torchvision.models.detection.roi_heads import RoIHeads, paste_masks_in_image
from torchvision.models.detection.rpn import RegionProposalNetwork, concat_box_prediction_layers
from torchvision.ops import MultiScaleRoIAlign, batched_nms

from deploycc.bundle.manifest import Resampler, Size
from deploycc.data.detections import Detections
from deploycc.forms.base import Form
from deploycc.ops import BoxNms, ClassNms, LevelTopK, MaskNms, PluginOp, Proposals, PyramidRoiAlign


class Peer(NamedTuple):
    run: Callable[[], Tensor]  # Its main result.
    expected: Tensor

    def check(self) -> None:
        """That it does the same work. It may order ties, and round at thresholds, in its own way."""
        actual, expected = self.run().flatten().cpu(), self.expected.flatten()
        assert abs(len(actual) - len(expected)) <= 0.02 * len(expected), "the peer gives another number of results"
        actual, expected = actual[: len(expected)], expected[: len(actual)]
        same = torch.isclose(actual.float(), expected.float(), 0.02, 0.02) if actual.dtype != torch.bool else None
        wrong = actual != expected if same is None else ~same
        assert wrong.count_nonzero() <= 0.02 * expected.count_nonzero(), "the peer gives other results"


def _reference(op: PluginOp, inputs: Sequence[Tensor], expected: Sequence[Tensor]) -> Peer:
    return Peer(lambda: op.reference(*inputs)[-1], expected[-1])


def _scores(outputs: Sequence[Tensor]) -> Tensor:
    return outputs[2][0, : int(outputs[0])]


def _proposals(op: Proposals, inputs: Sequence[Tensor], expected: Sequence[Tensor]) -> Peer:
    (canvas, sizes), a = inputs[:2], op.per_cell
    heads = [[head[:, part].float().contiguous() for head in inputs[2:]] for part in (slice(a), slice(a, None))]
    generator, size = AnchorGenerator(), sizes.tolist()
    generator.cell_anchors = [*canvas.new_tensor(op.cell_anchors)]
    tops = ({"testing": op.pre_nms_top_k}, {"testing": op.post_nms_top_k})
    rpn = RegionProposalNetwork(generator, None, 1, 0, 1, 1, *tops, op.iou_threshold, op.min_score).eval()

    def run() -> Tensor:
        logits, deltas = concat_box_prediction_layers(*heads)
        boxes = rpn.box_coder.decode(deltas, generator(ImageList(canvas, size), heads[0])).view(1, -1, 4)
        return rpn.filter_proposals(boxes, logits, size, [level.numel() for level in heads[0]])[1][0]

    return Peer(run, _scores(expected).sigmoid())


def _roi_align(op: PyramidRoiAlign, inputs: Sequence[Tensor], expected: Sequence[Tensor]) -> Peer:
    """It is given only the real RoIs, and its features in FP32 and linear, which is all that it computes on."""
    if op.mode != "average" or op.aligned:  # The reference then calls torchvision's op for each level.
        return _reference(op, inputs, expected)
    rois, image_index, *features = inputs
    steps = op.input_steps or itertools.repeat(1.0)
    levels = {
        str(at): (x.float() * step).contiguous() for at, (x, step) in enumerate(zip(features, steps, strict=False))
    }
    pool = MultiScaleRoIAlign([*levels], op.size, op.samples, canonical_scale=round(op.level_areas[2] ** 0.5))
    real = image_index == 0
    boxes, size = [rois[real]], [tuple(round(side / op.scales[0]) for side in features[0].shape[2:])]
    return Peer(lambda: pool(levels, boxes, size), expected[0][real.cpu()].float() * (op.output_step or 1))


def _box_nms(op: BoxNms, inputs: Sequence[Tensor], expected: Sequence[Tensor]) -> Peer:
    logits, deltas, rois = (tensor[0, : int(inputs[3])].float() for tensor in inputs[:3])
    limits = (op.score_threshold, op.iou_threshold, op.max_detections)
    heads, size = RoIHeads(None, None, None, 1, 0, 1, 1, op.coding.weights, *limits), inputs[4].tolist()
    return Peer(lambda: heads.postprocess_detections(logits, deltas, [rois], size)[1][0], _scores(expected))


def _top_k(op: LevelTopK, inputs: Sequence[Tensor], expected: Sequence[Tensor]) -> Peer:
    def run() -> Tensor:
        return torch.cat([level[0].topk(min(op.k, level.shape[1])).values for level in inputs])

    return Peer(run, expected[0][expected[0].isfinite()])


def _class_nms(op: ClassNms, inputs: Sequence[Tensor], expected: Sequence[Tensor]) -> Peer:
    def run() -> Tensor:
        rows, labels = torch.where(inputs[1][0] > 0)
        scores = inputs[1][0, rows, labels]
        return scores[batched_nms(inputs[0][0, rows], scores, labels, op.iou_threshold)[: op.max_detections]]

    return Peer(run, _scores(expected))


def _matrix_nms(op: MaskNms, inputs: Sequence[Tensor], expected: Sequence[Tensor]) -> Peer:
    """SOLO's steps, as MMDetection takes them."""
    chosen = op.selection
    least = torch.cat([inputs[0].new_full((n,), area) for n, area in op.min_areas or [(inputs[0].shape[1], 0)]])

    def run() -> Tensor:
        numbers, labels = torch.where(inputs[0][0] > chosen.score_threshold)
        if not len(numbers):
            return inputs[0].new_zeros(0)
        soft = op.maker.make(inputs[1:], 0, numbers)
        inside = soft > chosen.mask_threshold
        areas = inside.sum((1, 2)).float()
        scores = inputs[0][0, numbers, labels] * (soft * inside).sum((1, 2)) / areas
        (large,) = torch.where(areas > least[numbers])
        if not len(large):
            return scores[large]
        order = large[scores[large].argsort(descending=True)[: chosen.pre_nms_top_k]]
        flat, areas, labels = inside[order].flatten(1).float(), areas[order], labels[order]
        shared = flat @ flat.T
        iou = (shared / (areas[:, None] + areas - shared) * (labels[:, None] == labels)).triu(1)
        scores = scores[order] * torch.exp(-chosen.sigma * (iou**2 - iou.amax(0)[:, None] ** 2)).amin(0)
        best, kept = scores.topk(min(chosen.max_detections, len(scores)))
        soft[order[kept]]  # The results' masks.
        return best[best >= chosen.min_score]

    return Peer(run, _scores(expected))


_PEERS: dict[type, Callable[[Any, Sequence[Tensor], Sequence[Tensor]], Peer]] = {
    Proposals: _proposals,
    PyramidRoiAlign: _roi_align,
    BoxNms: _box_nms,
    LevelTopK: _top_k,
    ClassNms: _class_nms,
    MaskNms: _matrix_nms,
}


def of_op(op: PluginOp, inputs: Sequence[Tensor], expected: Sequence[Tensor]) -> Peer:
    """An op with no better peer is timed beside its own reference."""
    return _PEERS.get(type(op), _reference)(op, inputs, expected)


def of_resize(pixels: Tensor, size: Size, resampler: Resampler, expected: Tensor) -> Peer | None:
    """The others' resamplers do not run on a GPU."""

    def run() -> Tensor:
        resized = functional.interpolate(pixels.permute(2, 0, 1)[None].float(), size, mode="bilinear")
        return functional.pad(resized, (0, expected.shape[2] - size[1], 0, expected.shape[1] - size[0]))

    return Peer(run, expected) if resampler == "torch" else None


def of_paste(form: Form, shapes: Tensor, size: Size, expected: Detections) -> Peer | None:
    """For torchvision's masks and SOLO's. The other forms have no peer in PyTorch."""
    if form.name not in ("box_masks", "map_masks") or expected.masks is None:
        return None
    masks, boxes = shapes[: len(expected), None], shapes.new_tensor(expected.boxes)
    source, threshold = expected.masks.shape[1:], form.settings.mask_threshold

    def run() -> Tensor:
        if form.name == "box_masks":
            return paste_masks_in_image(masks, boxes, source) > threshold
        canvas = functional.interpolate(masks, scale_factor=form.settings.mask_stride, mode="bilinear")
        return functional.interpolate(canvas[..., : size[0], : size[1]], source, mode="bilinear") > threshold

    return Peer(run, torch.from_numpy(expected.masks))
