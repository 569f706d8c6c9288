"""Each family at full size on this machine's CPU: `python -m bench.families FOLDER PHOTO...`.

FOLDER is what the scripts in bench/oracles wrote for these photos: for each model a folder with its checkpoint and its
framework's results. A folder with a deeplab2 checkpoint is timed too. Bundles that are there already are used again.
`--oracle` times an R-CNN beside Detectron2 or MMDetection itself, in place of deploycc's own module.
"""

import os
import subprocess
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import click
import numpy as np

import deploycc
from bench.commands import EXISTING, measure, record, recorded
from bench.oracles.results import detections_of
from deploycc.benchmark.profile import profile
from deploycc.benchmark.run import job_for
from deploycc.benchmark.timing import interleave
from deploycc.data.images import read_frame
from deploycc.evaluate.match import TOLERANCES, compare_with_source
from deploycc.sources.saved import source_of

STEPS = ("parity", "engine", "calibrate", "memory", "speed")


def parity(model: Path, bundle: Path, photos: tuple[Path, ...]) -> dict[str, Any]:
    """ONNX Runtime in FP32 against the framework itself."""
    predictor, results = deploycc.load(bundle, "onnxruntime"), []
    source = source_of(predictor.bundle)
    for photo, found in zip(photos, predictor.predict(photos), strict=True):
        expected = detections_of(np.load(model / f"{photo.stem}.npz"), found.image_size)
        limits = predictor.bundle.manifest.postprocess, TOLERANCES["fp32"]
        # As in `verify`, but it is our module that runs again with its thresholds moved.
        near_misses = source.near_misses(read_frame(photo, predictor.bundle.manifest).pixels, limits[1].score)
        results.append(compare_with_source(found, expected, near_misses, *limits))
    return {name: sum(getattr(each, name) for each in results) for name in ("matched", "unmatched", "left_out")} | {
        "worst_score": max(max(each.score_errors) for each in results),
        "worst_box": max(max(each.box_errors) for each in results),
        "least_mask_iou": min(min(each.mask_ious) for each in results),
    }


@contextmanager
def _framework(name: str, photos: Sequence[Path], python: Path, trained: Path) -> Iterator[Callable[[int], object]]:
    """It runs in its own environment, and is told which photo to take."""
    command: list[str | Path] = [python, "-m", "bench.oracles.rcnn_oracle", "serve", "-", trained, *photos]
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=os.environ | {"MODELS": name}, **pipes) as server:

        def run(at: int) -> int:
            assert server.stdin and server.stdout
            print(at, file=server.stdin, flush=True)
            return int(server.stdout.readline())

        yield run


def speed(name: str, bundle: Path, photos: Sequence[Path], oracle: tuple[Path, Path] | None) -> dict[str, Any]:
    """Pixels to full-size masks, taking turns. `deploycc bench` would not time INT8, which seeded weights fail."""
    predictors = {
        "fp32": deploycc.load(bundle, "onnxruntime", "fp32"),
        "int8": deploycc.load(bundle, "onnxruntime", "int8"),
    }
    opened, photos = predictors["fp32"].bundle, photos if oracle else photos[:1]
    pixels, source = [read_frame(photo, opened.manifest).pixels for photo in photos], source_of(opened)

    def ours(predictor: deploycc.Predictor, at: int) -> object:
        return predictor.predict([pixels[at]])[0].masks

    with _framework(name, photos, *oracle) if oracle else nullcontext(lambda at: source.masks(pixels[at])) as baseline:
        rows = {"framework" if oracle else "eager": baseline, **{p: partial(ours, x) for p, x in predictors.items()}}
        times = interleave(rows, range(len(photos)), 20 if oracle else 14)
    first = next(iter(times.values()))
    results: dict[str, Any] = {
        row: {"p50_ms": np.median(ms), "speedup": np.median(first / ms)} for row, ms in times.items()
    }
    if not oracle and (found := profile(predictors["fp32"], job_for(opened, photos[0])[0])):
        stages = {stage.name: round(stage.ms, 1) for stage in found.stages}
        results["fp32"] |= {"outside_dense_share": found.outside_dense_share, "stages_ms": stages}
    return results


def _step(step: str, model: Path, photos: tuple[Path, ...], oracle: tuple[Path, Path] | None) -> Any:
    bundle, cache = model.with_name(f"{model.name}.bundle"), model.with_name(".kernels")
    checkpoint, config = next(model.glob("model.p*"), None), next(model.glob("config.yaml"), None)
    if not bundle.exists():
        deploycc.export(checkpoint or model, bundle, config=config, max_batch=1)
    if step == "parity":
        return parity(model, bundle, photos) if checkpoint else None
    if step == "engine":
        return {"mib": round(deploycc.build_engine(bundle, sm=[86]).stat().st_size / 2**20)}
    if step == "calibrate":  # Ranges from one photo are enough for timing.
        return {"int8_share": deploycc.calibrate(bundle, photos[0], guard=False).rows[-1].int8_share}
    if step == "memory":
        return {"predict_gib": measure("predict", bundle, *photos, "--backend", "onnxruntime", cache=cache)["peak_gib"]}
    return speed(model.name, bundle, photos, oracle)


@click.command(help=__doc__)
@click.argument("folder", type=EXISTING)
# Links are not resolved: the oracles name each result after the photo as it was given.
@click.argument("photos", type=click.Path(exists=True, path_type=Path), nargs=-1, required=True)
@click.option("--model", "models", multiple=True, help="Only these.")
@click.option("--step", "steps", type=click.Choice(STEPS), multiple=True, default=STEPS)
@click.option("--oracle", type=(Path, Path), metavar="PYTHON TRAINED", help="As for bench.oracles.rcnn_oracle.")
@click.option("--json", "output", type=click.Path(path_type=Path), default="bench/results/families.json")
def main(
    folder: Path,
    photos: tuple[Path, ...],
    models: tuple[str, ...],
    steps: tuple[str, ...],
    oracle: tuple[Path, Path] | None,
    output: Path,
) -> None:
    for name in models or sorted(path.name for path in folder.iterdir() if path.is_dir() and "." not in path.name):
        for step in steps:
            if (result := _step(step, folder / name, photos, oracle)) is not None:
                record(output, {name: recorded(output).get(name, {}) | {step: result}})
                click.echo(f"{name} {step}: {result}")


if __name__ == "__main__":
    main()
