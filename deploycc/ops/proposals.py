"""Region proposals: the best anchors of each level, decoded, clipped and thinned by NMS."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any, Self

from pydantic import Field, model_validator

from deploycc.ops import suppression
from deploycc.ops.base import PluginOp
from deploycc.ops.body import Body, Value
from deploycc.ops.box_coding import BoxCoding
from deploycc.ops.top_k import TopKSearch, longest
from deploycc.plans.builder import Buffer, PlanBuilder, Spec, ceil_div
from deploycc.plans.schema import Layout, channel_group

if TYPE_CHECKING:
    from torch import Tensor

_KERNELS = "deploycc.kernels.proposals"
Count = Annotated[int, Field(ge=1, le=16384)]


class Proposals(PluginOp):
    """canvas [B, 3, H, W], image_sizes [B, 2], *heads -> count [B, 1], boxes [B, K, 4], logits [B, K].

    There is a head [B, 5A, h, w] for each level: A objectness logits, then four deltas for each anchor. Only
    the canvas's shape is read.
    """

    cell_anchors: tuple[tuple[tuple[float, float, float, float], ...], ...]  # [levels, A, 4], around (0, 0)
    pre_nms_top_k: Count  # For each level.
    post_nms_top_k: Count  # K, for each image.
    iou_threshold: float = Field(ge=0, le=1)
    min_score: float = 0.0  # The least sigmoid of a logit that is kept.
    coding: BoxCoding = BoxCoding()
    strides: tuple[int, ...] = ()  # Between each level's anchors. If empty, torchvision's H // h and W // w.

    @model_validator(mode="after")
    def _same_anchor_count(self) -> Self:
        if len({len(level) for level in self.cell_anchors}) != 1:
            raise ValueError("every level must have the same number of anchors a cell")
        return self

    @property
    def per_cell(self) -> int:
        return len(self.cell_anchors[0])

    def _strides(self, level: int, down: Any, across: Any) -> tuple[Any, Any]:
        return (self.strides[level],) * 2 if self.strides else (down, across)

    def half_inputs(self, inputs: int) -> range:
        return range(2, inputs)

    def outputs(self, *inputs: Spec | Buffer) -> list[Spec]:
        batch, k = inputs[0].shape[0], self.post_nms_top_k
        return [Spec("int32", (batch, 1)), Spec("float32", (batch, k, 4)), Spec("float32", (batch, k))]

    def reference(self, *inputs: Tensor) -> list[Tensor]:
        import torch

        canvas, image_sizes, *heads = inputs
        results = []
        for image, image_size in enumerate(image_sizes):
            levels = []
            for level, head in enumerate(heads):
                cells = head[image].float().permute(1, 2, 0)
                height, width = cells.shape[:2]
                logits = cells[..., : self.per_cell].flatten()
                top = logits.argsort(descending=True, stable=True)[: self.pre_nms_top_k]
                cell, shape = top // self.per_cell, top % self.per_cell
                down, across = self._strides(level, canvas.shape[2] // height, canvas.shape[3] // width)
                x, y = cell % width * across, cell // width * down
                anchors = torch.stack([x, y, x, y], 1) + cells.new_tensor(self.cell_anchors[level])[shape]
                deltas = cells[..., self.per_cell :].reshape(-1, 4)[top]
                boxes, usable = self.coding.decode(anchors, deltas, image_size)
                usable &= logits[top].sigmoid() >= self.min_score
                levels.append((boxes[usable], logits[top][usable], torch.full_like(top, level)[usable]))
            boxes, logits, segments = map(torch.cat, zip(*levels, strict=True))
            best = suppression.best_after_nms(boxes, logits, segments, self.iou_threshold, self.post_nms_top_k)
            results.append((boxes[best], logits[best]))
        return suppression.pad_results(results, self.post_nms_top_k)

    def body(self, g: Body, *inputs: Value) -> list[Value]:
        canvas, image_sizes, *heads = inputs
        a, k = self.per_cell, self.pre_nms_top_k
        levels = []
        for level, (head, cell_anchors) in enumerate(zip(heads, self.cell_anchors, strict=True)):
            height, width = head.size(2), head.size(3)
            flat = g.Transpose(head.slice(1, 0, a), perm=[0, 2, 3, 1]).reshape(0, -1)
            logits, top = suppression.top_k_body(g, flat.to("float32"), k)
            cell = top // a
            shape, row = top - cell * a, cell // width
            down, across = self._strides(level, canvas.size(2) // height, canvas.size(3) // width)
            x, y = (cell - row * width) * across, row * down
            shifts = g.Concat(*(shift.unsqueeze(1) for shift in (x, y, x, y)), axis=1).to("float32")
            anchors = shifts + g.Transpose(g.Gather(cell_anchors, shape), perm=[0, 2, 1])
            channels = (shape * 4).unsqueeze(1) + [[a + i] for i in range(4)]
            places = (channels * (height * width) + cell.unsqueeze(1)).reshape(0, -1)
            deltas = g.GatherElements(head.reshape(0, -1), places, axis=1).to("float32")
            levels.append((logits.unsqueeze(1), anchors.unsqueeze(2), deltas.reshape(0, 4, 1, k)))
        logits, anchors, deltas = (g.Concat(*parts, axis=-2) for parts in zip(*levels, strict=True))
        boxes, usable = self.coding.decode_body(g, anchors, deltas, image_sizes)
        logits = g.Where(usable & (g.Sigmoid(logits) >= self.min_score), logits, suppression.DEAD)
        logits = suppression.nms_body(
            g, boxes.reshape(-1, k, 4), logits.reshape(-1, k), self.iou_threshold, k, ordered=True
        )
        logits = logits.reshape(-1, len(heads) * k)
        return suppression.best_body(g, boxes.reshape(0, -1, 4), logits, self.post_nms_top_k)[:3]

    def launches(self, plan: PlanBuilder, inputs: Sequence[Buffer], outputs: Sequence[Buffer]) -> None:
        canvas, image_sizes, *heads = inputs
        a, k = self.per_cell, self.pre_nms_top_k
        batch, levels = canvas.shape[0], len(heads)
        segments = batch * levels
        words = ceil_div(k, 32)
        search = TopKSearch(plan, segments, longest([head.shape[2] * head.shape[3] * a for head in heads]), k)
        keys = plan.scratch("int64", segments, k)
        boxes = plan.scratch("float32", batch, levels * k, 4)
        matrix = plan.scratch("int32", segments, words, k)
        sweep = suppression.Sweep(plan, batch, levels, k)

        layouts: tuple[Layout, ...] = (heads[0].channels_last, "linear")
        for layout in layouts:
            plan.variant(dict.fromkeys(heads, layout))
            pyramid: dict[str, Any] = {
                "heads": heads,
                "heights": [head.shape[2] for head in heads],
                "widths": [head.shape[3] for head in heads],
                "pitch": 0 if layout == "linear" else channel_group(5 * a, layout),
            }
            search.launch(pyramid, a)
            plan.launch(
                f"{_KERNELS}:rank_and_decode",
                search.ranking_grid,
                **pyramid,
                canvas_height=canvas.shape[2],
                canvas_width=canvas.shape[3],
                image_sizes=image_sizes,
                **search.results,
                keys=keys,
                boxes=boxes,
                A=a,
                K=k,
                CELL_ANCHORS=tuple(x for level in self.cell_anchors for anchor in level for x in anchor),
                STRIDES=self.strides[:levels] or (0,) * levels,
                MIN_SCORE=self.min_score,
                **self.coding.constants(),
                BLOCK=search.BLOCK,
            )
            compare = f"{suppression.NMS_KERNELS}:overlap_matrix"
            tile = plan.tile(compare, BLOCK=(128, 64, 256))
            plan.launch(
                compare,
                (ceil_div(k, tile["BLOCK"]), words, segments),
                boxes=boxes,
                found=search.found,
                matrix=matrix,
                K=k,
                IOU_THRESHOLD=suppression.fp32_threshold(self.iou_threshold),
                **tile,
            )
            sweep.launch(keys, search.found, matrix, self.post_nms_top_k)
            suppression.launch_merge(plan, sweep.kept, sweep.counts, boxes, outputs)
