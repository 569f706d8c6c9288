"""An exact top k for any k and any number of values. TensorRT's own stops at 3840."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial, reduce
from typing import TYPE_CHECKING, Any

from pydantic import Field

from deploycc.ops import suppression
from deploycc.ops.base import PluginOp
from deploycc.ops.body import Body, Value
from deploycc.plans.builder import Buffer, PlanBuilder, Spec, ceil_div, combine

if TYPE_CHECKING:
    from torch import Tensor

_KERNELS = "deploycc.kernels.top_k"


def longest(sizes: Sequence[Any]) -> Any:
    return reduce(partial(combine, "max"), sizes)


def flat_heads(rows: Sequence[Buffer]) -> dict[str, Any]:
    """Tensors [B, n] as the kernels' heads: n x 1 cells of one value each."""
    return {"heads": rows, "heights": [row.shape[1] for row in rows], "widths": [1] * len(rows), "pitch": 1}


class TopKSearch:
    """The launches that gather a few more than the best `k` keys of each segment. The caller's kernel ranks them."""

    BLOCK = 16

    def __init__(self, plan: PlanBuilder, segments: Any, most_values: Any, k: int) -> None:
        self._plan, self._segments, self._most, self._k = plan, segments, most_values, k
        self._groups = ceil_div(2 * k, 256) * 256
        capacity = ceil_div(most_values, self._groups) * k
        self._maxima, self._floors = plan.scratch("int64", segments, self._groups), plan.scratch("int64", segments)
        self.found = plan.scratch("int32", segments)
        candidates = plan.scratch("int64", segments, capacity)
        self.results: dict[str, Any] = {"found": self.found, "candidates": candidates, "capacity": capacity}
        self.ranking_grid = (ceil_div(3 * k, 2 * self.BLOCK), segments)

    def launch(self, heads: dict[str, Any], per_cell: int = 1) -> None:
        plan, segments, groups = self._plan, self._segments, self._groups
        # The usual k of 500 and of 1000 get 64 programs a segment, so that none has many rounds of loads.
        source, block = f"{_KERNELS}:group_maxima", {1024: 16, 2048: 32}.get(groups, 64)
        block = plan.tile(source, BLOCK=(block, block // 2, block * 2))["BLOCK"]
        plan.launch(
            source,
            (groups // block, segments),
            warps=8,
            **heads,
            maxima=self._maxima,
            floors=self._floors,
            found=self.found,
            A=per_cell,
            GROUPS=groups,
            BLOCK=block,
            DEPTH=2048 // block,
        )
        source = f"{_KERNELS}:find_floor"
        tile = plan.tile(source, BLOCK=(16, 8, 32))
        plan.launch(
            source,
            (groups // tile["BLOCK"], segments),
            maxima=self._maxima,
            floors=self._floors,
            K=self._k,
            GROUPS=groups,
            **tile,
        )
        source = f"{_KERNELS}:gather_candidates"
        tile = plan.tile(source, BLOCK=(2048, 1024, 4096))
        plan.launch(
            source,
            (ceil_div(self._most, tile["BLOCK"]), segments),
            warps=8,
            **heads,
            floors=self._floors,
            **self.results,
            A=per_cell,
            **tile,
        )


class LevelTopK(PluginOp):
    """*levels [B, n] -> values and indices [B, levels x k]: the best k of each level in turn, best first.

    Indices count along the levels joined end to end. Past a level's n, values are -infinity and indices 0.
    """

    k: int = Field(ge=1, le=16384)

    def outputs(self, *inputs: Spec | Buffer) -> list[Spec]:
        shape = (inputs[0].shape[0], len(inputs) * self.k)
        return [Spec("float32", shape), Spec("int32", shape)]

    def reference(self, *inputs: Tensor) -> list[Tensor]:
        import torch

        values = inputs[0].new_full((len(inputs[0]), len(inputs), self.k), suppression.DEAD)
        indices, start = torch.zeros_like(values, dtype=torch.int32), 0
        for at, level in enumerate(inputs):
            k = min(self.k, level.shape[1])
            for image, (row, least) in enumerate(zip(level, level.topk(k).values[:, -1], strict=True)):
                (few,) = torch.where(~(row < least))  # A stable sort orders ties by index, which `topk` does not.
                top = few[row[few].argsort(descending=True, stable=True)[:k]]
                values[image, at, :k], indices[image, at, :k] = row[top], top + start
            start += level.shape[1]
        return [values.flatten(1), indices.flatten(1)]

    def body(self, g: Body, *inputs: Value) -> list[Value]:
        values, indices, start = [], [], g.constant([0])
        for level in inputs:
            best, top = suppression.top_k_body(g, level, self.k)
            values.append(best)
            indices.append(g.Where(g.arange(g.constant([self.k])) < level.size(1), top + start, 0))
            start = start + level.size(1)
        return [g.Concat(*values, axis=1), g.Concat(*indices, axis=1).to("int32")]

    def launches(self, plan: PlanBuilder, inputs: Sequence[Buffer], outputs: Sequence[Buffer]) -> None:
        heads = flat_heads(inputs)
        search = TopKSearch(plan, inputs[0].shape[0] * len(inputs), longest(heads["heights"]), self.k)
        plan.variant()
        search.launch(heads)
        plan.launch(
            f"{_KERNELS}:write_top",
            search.ranking_grid,
            lengths=heads["heights"],
            **search.results,
            values=outputs[0],
            indices=outputs[1],
            K=self.k,
            BLOCK=search.BLOCK,
        )
