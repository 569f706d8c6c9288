"""Mask NMS: thresholding, area and maskness, pairwise mask IoU, and Matrix or greedy suppression within each class."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, NonNegativeInt, PositiveInt

from deploycc.errors import InputError
from deploycc.ops import suppression
from deploycc.ops.base import PluginOp
from deploycc.ops.body import Body, Value
from deploycc.ops.mask_makers import DynamicMasks, GivenMasks, MaskMaker
from deploycc.ops.top_k import TopKSearch, flat_heads
from deploycc.plans.builder import Buffer, PlanBuilder, Spec, ceil_div, power_of_two
from deploycc.record import Record

if TYPE_CHECKING:
    from torch import Tensor

_KERNELS = "deploycc.kernels.mask_nms"
_CHUNK = 64  # How many soft masks a CPU holds while it measures them.
MAX_MASKS = 16384  # One thread block lists an image's masks.


class MaskSelection(Record):
    """The steps in their order, with SOLO's defaults."""

    score_threshold: float = Field(default=0.1, ge=0, le=1)  # A (mask, class) pair above it is a candidate.
    mask_threshold: float = Field(default=0.5, ge=0, le=1)
    pre_nms_top_k: int = Field(default=500, ge=1, le=4096)  # By score x maskness, the mean inside the binary mask.
    # With U the IoU of a better mask i of the same class, and c the largest such IoU that i has itself, Matrix NMS
    # multiplies a score by the least f(U) / f(c). `gaussian` is f(u) = exp(-sigma u^2) and `linear` is 1 - u.
    method: Literal["gaussian", "linear", "greedy"] = "gaussian"
    sigma: float = Field(default=2.0, ge=0)
    iou_threshold: float = Field(default=0.5, ge=0, le=1)  # `greedy` drops a mask above it with a kept one.
    min_score: float = Field(default=0.05, ge=0, le=1)  # After suppression.
    max_detections: int = Field(default=100, ge=1, le=4096)  # K


class MaskNms(PluginOp):
    """scores [B, N, classes], *the maker's inputs
    -> count [B, 1], boxes [B, K, 4], scores [B, K], labels [B, K], masks [B, K, h, w].

    Masks come out soft, as they were made. A box is its binary mask's bounds, times `stride`.
    """

    maker: MaskMaker = GivenMasks()
    selection: MaskSelection = MaskSelection()
    # Runs of (how many masks, an area): a candidate's binary mask must have more pixels than that. By default, any.
    min_areas: tuple[tuple[PositiveInt, NonNegativeInt], ...] = ()
    stride: PositiveInt = 1
    side_multiple: PositiveInt = 1  # A promise that h and w are multiples of this, which allows wide loads.

    @property
    def starts_half(self) -> bool:
        return isinstance(self.maker, DynamicMasks)

    def half_inputs(self, inputs: int) -> range:
        return range(1, 1 + len(self.maker.half_inputs(inputs - 1)))

    def _area_limits(self) -> NDArray[np.float32]:
        """For each mask, or one for all."""
        return np.concatenate([np.full(n, area, np.float32) for n, area in self.min_areas or [(1, 0)]])

    def outputs(self, *inputs: Spec | Buffer) -> list[Spec]:
        batch, k = inputs[0].shape[0], self.selection.max_detections
        masks = Spec("float32", (batch, k, *self.maker.sized_like(inputs[1:]).shape[2:]))
        return [*suppression.detection_specs(batch, k), masks]

    def reference(self, *inputs: Tensor) -> list[Tensor]:
        results = [self._one_image(scores, inputs[1:], image) for image, scores in enumerate(inputs[0])]
        return suppression.pad_results(results, self.selection.max_detections)

    def _one_image(self, scores: Tensor, ingredients: Sequence[Tensor], image: int) -> list[Tensor]:
        import torch

        chosen = self.selection
        (wanted,) = torch.where((scores > chosen.score_threshold).any(1))
        measured = []
        for numbers in wanted.split(_CHUNK):
            soft = self.maker.make(ingredients, image, numbers)
            inside = soft > chosen.mask_threshold
            measured.append((inside, inside.sum((1, 2)).float(), torch.where(inside, soft, 0).sum((1, 2))))
        inside, areas, sums = map(torch.cat, zip(*measured, strict=True))
        large = areas > scores.new_tensor(self._area_limits()).expand(len(scores))[wanted]
        rows, labels = torch.where((scores[wanted] > chosen.score_threshold) & large[:, None])
        scores = scores[wanted[rows], labels] * (sums / areas)[rows]
        top = scores.argsort(descending=True, stable=True)[: chosen.pre_nms_top_k]
        rows, labels, scores = rows[top], labels[top], scores[top]

        inside, areas = inside[rows], areas[rows]
        flat = inside.flatten(1).float()
        shared = flat @ flat.T
        iou = (shared / (areas[:, None] + areas - shared) * (labels[:, None] == labels)).triu(1)
        scores = self._suppress(iou, scores) if len(scores) else scores
        best = scores.argsort(descending=True, stable=True)[: chosen.max_detections]
        best = best[scores[best] >= chosen.min_score]
        spans = [inside[best].any(axis).int() for axis in (1, 2)]
        corners = [span.argmax(1) for span in spans] + [span.shape[1] - span.flip(1).argmax(1) for span in spans]
        soft = self.maker.make(ingredients, image, wanted[rows[best]])
        return [torch.stack(corners, 1).float() * self.stride, scores[best], labels[best].int(), soft]

    def _suppress(self, iou: Tensor, scores: Tensor) -> Tensor:
        """`iou[i, j]` is 0 unless i is better and of the same class. A mask that is dropped gets -1."""
        import torch

        chosen, own = self.selection, iou.amax(0)[:, None]
        if chosen.method == "gaussian":
            return scores * torch.exp(chosen.sigma * (own * own - iou * iou)).amin(0)
        if chosen.method == "linear":  # A copy of a better mask, whose f(c) is 0, adds nothing to that one's effect.
            return scores * torch.where(own < 1, (1 - iou) / (1 - own), 1).amin(0)
        kept = torch.ones_like(scores, dtype=torch.bool)
        for at, beats in enumerate(iou > suppression.fp32_threshold(chosen.iou_threshold)):
            kept &= ~(beats & kept[at])
        return torch.where(kept, scores, -1)

    def body(self, g: Body, *inputs: Value) -> list[Value]:
        if g.static:
            raise InputError("standard operators cannot make masks for candidates alone")

        def one_image(image: Value) -> list[Value]:
            return self._image_body(g, g.Gather(inputs[0], image), self.maker.select_image(g, inputs[1:], image))

        types = ["int32", "float32", "float32", "int32", "float32"]
        count, boxes, scores, labels, masks = g.for_each(inputs[0].size(0), types, one_image)
        return [count, boxes, scores, labels, masks]

    def _measure_body(self, g: Body, chunks: Value, ingredients: Sequence[Value]) -> list[Value]:
        """For masks numbered [chunks, _CHUNK]: the binary masks [n, h w], and their areas and sums [n, 1]."""

        def measure(chunk: Value) -> list[Value]:
            soft = self.maker.make_body(g, ingredients, g.Gather(chunks, chunk))
            kept = g.ThresholdedRelu(soft, alpha=self.selection.mask_threshold)
            inside = g.Ceil(kept)
            return [inside.to("uint8"), g.ReduceSum(inside, [1]), g.ReduceSum(kept, [1])]

        return [
            g.Flatten(part, axis=2) for part in g.for_each(chunks.size(0), ["uint8", "float32", "float32"], measure)
        ]

    def _image_body(self, g: Body, scores: Value, ingredients: Sequence[Value]) -> list[Value]:
        chosen, classes = self.selection, scores.size(1)
        wanted = g.Squeeze(g.NonZero(g.ReduceMax(scores, [1], keepdims=0) > chosen.score_threshold), [0])
        # Mask 0 fills up the last chunk, and a row goes on with a score of -1 if need be, so no tensor is empty.
        total = wanted.size(0)
        padded = g.Max((total + (_CHUNK - 1)) // _CHUNK, 1) * _CHUNK
        wanted = g.Pad(wanted, g.shape(0, padded - total))
        inside, areas, sums = self._measure_body(g, wanted.reshape(-1, _CHUNK), ingredients)
        limits = g.Gather(g.Expand(self._area_limits(), scores.size(0)), wanted).unsqueeze(1)
        scores = g.Gather(scores, wanted)
        alive = (scores > chosen.score_threshold) & (areas > limits) & (g.arange(padded) < total).unsqueeze(1)
        rows = g.Clip(g.ReduceSum(alive.to("int64")).reshape(1), 1, chosen.pre_nms_top_k)
        scores, top = g.TopK(g.Where(alive, scores * (sums / areas), -1.0).reshape(-1), rows, outputs=2)
        places = top // classes
        labels, areas, inside = top - places * classes, g.Gather(areas.reshape(-1), places), g.Gather(inside, places)

        shared = g.MatMulInteger(inside, g.Transpose(inside)).to("float32")
        iou = shared / g.Max(areas.unsqueeze(1) + areas - shared, 1.0)
        scores = self._suppress_body(g, g.Trilu(g.Where(g.Equal(labels.unsqueeze(1), labels), iou, 0.0), 1), scores)

        k, size = chosen.max_detections, g.Shape(self.maker.sized_like(ingredients), start=-2)
        scores, best = g.TopK(scores, g.Min(rows, k), outputs=2)
        best = g.Compress(best, scores >= chosen.min_score)
        count = best.size(0)
        shape = g.shape(count, size)
        binary = g.Reshape(g.Gather(inside, best), shape, allowzero=1)
        spans = [g.ReduceMax(binary, [axis], keepdims=0) for axis in (1, 2)]
        corners = [g.ArgMax(span, axis=1, select_last_index=last) + last for last in (0, 1) for span in spans]
        boxes = (g.Concat(*corners, axis=1) * self.stride).to("float32")
        masks = g.Reshape(
            self.maker.make_body(g, ingredients, g.Gather(g.Gather(wanted, places), best)), shape, allowzero=1
        )
        results = boxes, g.Slice(scores, [0], count), g.Gather(labels, best).to("int32"), masks
        missing = g.shape(0, g.constant([k]) - count)
        return [count.to("int32"), *(g.Pad(result, missing, None, [0]) for result in results)]

    def _suppress_body(self, g: Body, iou: Value, scores: Value) -> Value:
        chosen, own = self.selection, g.ReduceMax(iou, [0], keepdims=0).unsqueeze(1)
        if chosen.method == "greedy":
            beats = (iou > suppression.fp32_threshold(chosen.iou_threshold)).to("float32")
            kept = suppression.settle_body(g, g.Transpose(beats).unsqueeze(0), (scores >= 0.0).unsqueeze(0))
            return g.Where(g.Squeeze(kept, [0]), scores, -1.0)
        if chosen.method == "gaussian":
            ratios = g.Exp((own * own - iou * iou) * chosen.sigma)
        else:
            ratios = g.Where(own < 1.0, (iou - 1.0) / (own - 1.0), 1.0)
        return scores * g.ReduceMin(ratios, [0], keepdims=0)

    def launches(self, plan: PlanBuilder, inputs: Sequence[Buffer], outputs: Sequence[Buffer]) -> None:
        scores, *ingredients = inputs
        chosen, (batch, n, classes) = self.selection, scores.shape
        if n > MAX_MASKS:
            raise InputError(f"The mask NMS plugin takes at most {MAX_MASKS} masks an image, not {n}. Use fewer cells.")
        height, width = self.maker.sized_like(ingredients).shape[2:]
        top, k, words = chosen.pre_nms_top_k, chosen.max_detections, ceil_div(height * width, 32)
        greedy, maker = chosen.method == "greedy", self.maker.kernel_arguments(ingredients)

        def make_masks(kernel: str, masks: int, most_sharers: int, **arguments: Any) -> None:
            source = f"{_KERNELS}:{kernel}"
            tile = plan.tile(source, BLOCK_MASKS=(32, 64), BLOCK_PIXELS=(128, 64, 256))
            sharers = min(ceil_div(masks, tile["BLOCK_MASKS"]), most_sharers)
            grid = (ceil_div(height * width, tile["BLOCK_PIXELS"]) * sharers, batch)
            alignment = math.gcd(self.side_multiple**2, 16)
            plan.launch(source, grid, warps=8, **maker, **arguments, N=n, **tile, ALIGNMENT=alignment, SHARERS=sharers)

        wanted, listed = plan.scratch("int32", batch, n), plan.scratch("int32", batch, n + 1)
        extents, sums = plan.scratch("int32", batch, n, 5), plan.scratch("int64", batch, n)
        bits = plan.scratch("int32", batch, n, words)
        rescored = plan.scratch("float32", batch, n * classes)
        search = TopKSearch(plan, batch, n * classes, top)
        ranked, keys, alive = (
            plan.scratch("int32", batch, top),
            plan.scratch("int64", batch, top),
            plan.scratch("int32", batch),
        )
        overlaps = (
            plan.scratch("int32", batch, ceil_div(top, 32), top) if greedy else plan.scratch("float32", batch, top, top)
        )
        largest = plan.scratch("int32", batch, top)
        sweep = suppression.Sweep(plan, batch, 1, top)
        winners = plan.scratch("int32", batch, k)
        pairs: dict[str, Any] = {"N": n, "CLASSES": classes}
        rows = max(1, 1024 // power_of_two(classes))

        plan.variant()
        plan.launch(
            f"{_KERNELS}:mark_wanted",
            (ceil_div(n, rows), batch),
            scores=scores,
            wanted=wanted,
            extents=extents,
            sums=sums,
            alive=alive,
            **pairs,
            SCORE_THRESHOLD=chosen.score_threshold,
            BLOCK=rows,
            BLOCK_CLASSES=power_of_two(classes),
        )
        plan.launch(
            f"{_KERNELS}:list_wanted", (batch,), warps=8, wanted=wanted, listed=listed, N=n, BLOCK=power_of_two(n)
        )
        measures: dict[str, Any] = {"listed": listed, "extents": extents, "sums": sums, "bits": bits}
        make_masks("measure_masks", n, 8, **measures, MASK_THRESHOLD=chosen.mask_threshold)
        plan.launch(
            f"{_KERNELS}:rescore",
            (ceil_div(n * classes, 1024), batch),
            scores=scores,
            extents=extents,
            sums=sums,
            rescored=rescored,
            alive=alive,
            **pairs,
            SCORE_THRESHOLD=chosen.score_threshold,
            MIN_AREAS=tuple(value for run in self.min_areas or [(n, 0)] for value in run),
            BLOCK=1024,
        )
        search.launch(flat_heads([rescored]))
        plan.launch(
            f"{_KERNELS}:rank_candidates",
            search.ranking_grid,
            **search.results,
            ranked=ranked,
            keys=keys,
            largest=largest,
            TOP=top,
            BLOCK=search.BLOCK,
        )
        plan.launch(
            f"{_KERNELS}:mask_overlaps",
            (top, ceil_div(top, 32), batch),
            warps=8,
            bits=bits,
            words=words,
            width=width,
            extents=extents,
            ranked=ranked,
            alive=alive,
            overlaps=overlaps,
            largest=largest,
            **pairs,
            TOP=top,
            GREEDY=greedy,
            IOU_THRESHOLD=suppression.fp32_threshold(chosen.iou_threshold),
            **plan.tile(f"{_KERNELS}:mask_overlaps", BLOCK_WORDS=(64, 32, 128)),
        )
        if greedy:
            sweep.launch(keys, alive, overlaps, k)
        else:
            plan.launch(
                f"{_KERNELS}:decay_scores",
                (top, batch),
                warps=max(1, min(8, power_of_two(top) // 128)),
                keys=keys,
                alive=alive,
                overlaps=overlaps,
                largest=largest,
                kept=sweep.kept,
                kept_counts=sweep.counts,
                TOP=top,
                LINEAR=chosen.method == "linear",
                SIGMA=chosen.sigma,
                BLOCK=power_of_two(top),
            )
        plan.launch(
            f"{_KERNELS}:write_detections",
            (ceil_div(max(top, k), 8), batch),
            kept=sweep.kept,
            kept_counts=sweep.counts,
            ranked=ranked,
            extents=extents,
            winners=winners,
            out_count=outputs[0],
            out_boxes=outputs[1],
            out_scores=outputs[2],
            out_labels=outputs[3],
            **pairs,
            TOP=top,
            K=k,
            MIN_SCORE=chosen.min_score,
            STRIDE=self.stride,
            BLOCK=8,
        )
        make_masks("write_masks", k, k, winners=winners, out_masks=outputs[4], K=k)
