"""Compare the range methods with no guard: `python -m calibration.compare_methods BUNDLE TRAIN VAL VAL.json`.

AP on a small set moves by chance about as much as methods differ. So each method is also scored against the FP32
model's own detections, where it is steadier, and that is what chooses a recipe's default.
"""

import json
from pathlib import Path
from typing import Any

import click
import onnx

from bench.commands import EXISTING
from deploycc import machine
from deploycc.bundle.calibration import Calibration
from deploycc.bundle.manifest import MODEL, Precision
from deploycc.bundle.store import Bundle
from deploycc.calibrator import METHODS
from deploycc.calibrator.guard import ON_CPU, agreement_truths, detect_with
from deploycc.calibrator.layers import why_not_int8
from deploycc.calibrator.probe import Probe
from deploycc.calibrator.ranges import choose_range
from deploycc.calibrator.recipe import Recipe
from deploycc.calibrator.statistics import gather_statistics
from deploycc.data.images import find_images
from deploycc.evaluate.accuracy import score_detections
from deploycc.evaluate.annotations import read_annotations
from deploycc.precision.layers import dense_layers


@click.command(help=__doc__)
@click.argument("bundle", type=EXISTING)
@click.argument("train", type=EXISTING)
@click.argument("val", type=EXISTING)
@click.argument("annotations", type=EXISTING)
@click.option(
    "--json", "output", type=click.Path(path_type=Path), default="calibration/methods.json", show_default=True
)
def main(bundle: Path, train: Path, val: Path, annotations: Path, output: Path) -> None:
    opened = Bundle.open(bundle)
    recipe, probe = Recipe.of(opened.manifest.family), Probe(onnx.load(opened.file(MODEL)), opened.manifest)
    statistics, dense = gather_statistics(probe, [*find_images([train]).values()]), dense_layers(probe.graph)
    layers = {
        target: tuple(name for name, nodes in dense.items() if not why_not_int8(nodes, target, statistics, recipe))
        for target in ON_CPU
    }
    truths = read_annotations(annotations, find_images([val]), opened.manifest.classes)
    paths = [truth.path for truth in truths]
    reference = [*detect_with(opened, "fp32", Calibration(), paths)]
    agreed, rows = agreement_truths(paths, reference), []

    def record(method: str | None, precision: Precision, found: Any) -> None:
        found = [*found]
        scores = (score_detections(each, found, opened.manifest) for each in (truths, agreed))
        ap, agreement = ({kind: round(values["AP"] or 0, 2) for kind, values in each.items()} for each in scores)
        rows.append({"method": method, "precision": precision, "ap": ap, "agreement": agreement})
        click.echo(rows[-1])

    record(None, "fp32", reference)
    for method in METHODS:
        ranges = {name: choose_range(values, method, recipe.percentile) for name, values in statistics.items()}
        for precision in ON_CPU.values():
            record(
                method, precision, detect_with(opened, precision, Calibration(ranges=ranges, int8_layers=layers), paths)
            )
    output.write_text(json.dumps({"versions": machine.versions(), "rows": rows}, indent=2) + "\n")


if __name__ == "__main__":
    main()
