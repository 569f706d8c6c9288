"""What calibration costs and what INT8 loses: `python -m bench.int8_targets CHECKPOINT TRAIN VAL VAL.json OTHER`.

The model is exported at 400/640 and calibrated on TRAIN with the defaults. AP is measured on VAL, and agreement
with FP32 on the photos in OTHER. Memory is compared on the built-in model, with TRAIN and with ten copies of it.
"""

import tempfile
from pathlib import Path
from typing import Any

import click

import deploycc
from bench.commands import EXISTING, measure, record
from deploycc.bundle.manifest import Precision
from deploycc.calibrator.guard import agreement_truths
from deploycc.data.images import find_images
from deploycc.evaluate.accuracy import detect_each, score_detections
from deploycc.evaluate.annotations import read_annotations

PRECISIONS: tuple[Precision, ...] = ("fp32", "fp16", "int8-tensorrt", "int8")


@click.command(help=__doc__)
@click.argument("checkpoint", type=EXISTING)
@click.argument("train", type=EXISTING)
@click.argument("val", type=EXISTING)
@click.argument("annotations", type=EXISTING)
@click.argument("other", type=EXISTING)
@click.option("--json", "output", type=click.Path(path_type=Path), default="bench/results/int8.json", show_default=True)
def main(checkpoint: Path, train: Path, val: Path, annotations: Path, other: Path, output: Path) -> None:
    def note(name: str, value: Any) -> None:
        record(output, {name: value})
        click.echo(f"{name}: {value}")

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        bundle, tiny, cache = folder / "bundle", folder / "tiny", folder / "kernels"
        measure("export", checkpoint, "-o", bundle, "--min-size", 400, "--max-size", 640, cache=cache)
        note("calibrate", measure("calibrate", bundle, "--images", train, cache=cache))

        # Before this process loads a model, since a child's peak memory starts at its parent's.
        measure("export", "maskrcnn-tiny", "-o", tiny, cache=cache)
        for copies in (1, 10):
            (photos := folder / f"{copies} copies").mkdir()
            for at, file in enumerate([*find_images([train]).values()] * copies):
                (photos / f"{at}{file.suffix}").symlink_to(file)
            options = ("--images", photos, "--max-drop", 100)
            note(f"calibrate maskrcnn-tiny, {at + 1} images", measure("calibrate", tiny, *options, cache=cache))

        others = [*find_images([other]).values()]
        for precision in PRECISIONS:
            predictor = deploycc.load(bundle, "onnxruntime", precision)
            truths = read_annotations(annotations, find_images([val]), predictor.classes)
            found, manifest = [*detect_each(predictor, others, "Detecting")], predictor.bundle.manifest
            if precision == "fp32":
                agreed = agreement_truths(others, found)
            scores = (
                score_detections(truths, detect_each(predictor, [t.path for t in truths], "Detecting"), manifest),
                score_detections(agreed, found, manifest),
            )
            ap, agreement = ({kind: round(values["AP"] or 0, 2) for kind, values in each.items()} for each in scores)
            note(precision, {"ap": ap, "agreement": agreement})


if __name__ == "__main__":
    main()
