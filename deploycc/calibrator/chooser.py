"""Choose each layer's precision: by rule first, and then by moving layers out of INT8 until the guard passes."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Literal

import onnx

from deploycc.bundle.calibration import Calibration, Target
from deploycc.bundle.manifest import AnyManifest, Precision
from deploycc.calibrator import layers
from deploycc.calibrator.guard import METRICS, ON_CPU, Ap, Judge, fewest, metrics_of
from deploycc.calibrator.probe import Probe
from deploycc.calibrator.ranges import choose_range
from deploycc.calibrator.recipe import Recipe
from deploycc.calibrator.report import GUARD_REASON, TITLES, Layer, Placement, Row
from deploycc.calibrator.statistics import gather_statistics
from deploycc.calibrator.tensor_guard import TensorJudge
from deploycc.errors import DeployccError
from deploycc.precision.layers import dense_layers
from deploycc.tensors.samples import Sample

_FALLBACK: dict[Target, Literal["fp16", "fp32"]] = {"tensorrt": "fp16", "onnxruntime": "fp32"}


class Chooser:
    def __init__(
        self,
        model: onnx.ModelProto,
        manifest: AnyManifest,
        recipe: Recipe,
        judge: Judge | TensorJudge | None,
        max_drop: float,
    ) -> None:
        self._model, self._manifest, self._recipe, self._judge = model, manifest, recipe, judge
        self._max_drop, self._metric = max_drop, METRICS[metrics_of(manifest)[-1]]

    def _probe(self) -> Probe:
        return Probe(self._model, self._manifest)

    def _measure(self, precision: Precision, calibration: Calibration, note: str = "") -> Ap | None:
        return self._judge.measure(precision, calibration, note) if self._judge else None

    def _drop(self, ap: Ap | None) -> float:
        return self._judge.reference.held - ap.held if self._judge and self._judge.reference and ap else 0.0

    def _check_fp16(self, calibration: Calibration) -> Ap | None:
        if self._drop(half := self._measure("fp16", calibration)) > self._max_drop:
            raise DeployccError(
                f"FP16 alone loses {self._drop(half):.1f} {self._metric}, more than the {self._max_drop:g} allowed, so "
                "the bundle is unchanged. Build in FP32, or raise --max-drop."
            )
        return half

    def _search(
        self, target: Target, names: Sequence[str], harm: Callable[[], Mapping[str, float]], calibration: Calibration
    ) -> tuple[list[str], int, Ap | None]:
        """The layers, the most harmful first; how many of them must leave INT8; and the accuracy then."""

        def ranked(count: int) -> list[str]:
            return sorted(names, key=lambda name: -harm()[name]) if count else [*names]

        @cache
        def without(count: int) -> Ap | None:
            trial = calibration.model_copy(update={"int8_layers": {target: tuple(ranked(count)[count:])}})
            return self._measure(ON_CPU[target], trial, f" less {count} layers" * (count > 0))

        moved = fewest(lambda count: self._drop(without(count)) <= self._max_drop, len(names) - 1) if names else None
        if moved is None:
            found = "suits no layer"
            if names:
                loss = f"{self._drop(without(0)):.1f} {self._metric}"
                found = f"loses {loss}, and over {self._max_drop:g} even with one layer"
            raise DeployccError(
                f"INT8 for {TITLES[target]} {found}, so the bundle is unchanged. Try more samples or another "
                "--method, raise --max-drop, or use --precision fp16."
            )
        return ranked(moved), moved, without(moved)

    def choose(
        self, samples: Sequence[Sample], few: Sequence[Sample], *, int8: bool
    ) -> tuple[Calibration, tuple[Row, ...], tuple[Layer, ...]]:
        """Ranges come from `samples`. The costlier measurements use only `few` of them."""
        recipe, probe, targets = self._recipe, self._probe(), [*ON_CPU] * int8
        dense, statistics = dense_layers(probe.graph), gather_statistics(probe, samples)
        wide = layers.find_overflows(self._probe, statistics, few, recipe.fp16_headroom)
        ranges = {name: choose_range(values, recipe.method, recipe.percentile) for name, values in statistics.items()}
        calibration = Calibration(ranges=ranges, wide=tuple(wide))
        rows = [
            Row(title="FP32", ap=self._judge and self._judge.reference),
            Row(title="FP16", ap=self._check_fp16(calibration)),
        ]

        placements: dict[str, dict[Target, Placement]] = {name: {} for name in dense}
        for name, nodes in dense.items():
            for target in targets:
                reason = layers.why_not_int8(nodes, target, statistics, recipe) or ""
                placements[name][target] = Placement(precision=_FALLBACK[target] if reason else "int8", reason=reason)
            if overflow := layers.overflow_of(nodes, wide):
                placements[name]["tensorrt"] = Placement(precision="fp32", reason=f"FP16 would overflow: {overflow}")
        candidates = [name for name in dense if any(each.precision == "int8" for each in placements[name].values())]
        sensitivity = layers.measure_sensitivity(self._probe(), candidates, calibration, few) if candidates else {}
        costs = {name: layers.multiply_adds(nodes, statistics) for name, nodes in dense.items()}
        shares = {name: cost / (sum(costs.values()) or 1) for name, cost in costs.items()}

        @cache
        def harm() -> Mapping[str, float]:
            """AP is too coarse to rank layers by, but raw outputs are not. Squared errors add up."""
            if not isinstance(self._judge, TensorJudge):
                return sensitivity
            effects = self._judge.effects(sensitivity, calibration, few)
            return {name: error**2 / max(costs[name], 1) for name, error in effects.items()}

        chosen: dict[Target, tuple[str, ...]] = {}
        for target in targets:
            names = [name for name in candidates if placements[name][target].precision == "int8"]
            ranked, moved, ap = self._search(target, names, harm, calibration)
            for name in ranked[:moved]:
                placements[name][target] = Placement(precision=_FALLBACK[target], reason=GUARD_REASON)
            chosen[target] = tuple(ranked[moved:])
            share = sum(shares[name] for name in chosen[target])
            rows.append(Row(title=f"INT8, {TITLES[target]}", ap=ap, int8_share=share))
        placed = (
            Layer(
                name=name.removesuffix(".weight"),
                share=shares[name],
                sensitivity=sensitivity.get(name),
                placements=placements[name],
            )
            for name in dense
        )
        return calibration.model_copy(update={"int8_layers": chosen}), tuple(rows), tuple(placed)
