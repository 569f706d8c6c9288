"""Compile timm's ResNet-50 and DETR from examples/, and compare them with PyTorch on real photos.

`python -m bench.tensor_models CALIBRATION PHOTOS` needs the `examples` extra, and downloads both models. They are
calibrated on the first folder and verified on the second. Engines are built, and simulated on the CPU.
"""

import json
import tempfile
from importlib.metadata import version
from pathlib import Path
from typing import Any

import click
import numpy as np

import deploycc
from bench.commands import EXISTING, record
from bench.int8_targets import PRECISIONS
from deploycc import machine, progress
from deploycc.bundle.store import TensorBundle
from deploycc.data.images import find_images
from deploycc.data.inputs import Arrays
from deploycc.tensors.compare import TOLERANCES, compare
from deploycc.tensors.samples import read_sample
from deploycc.tensors.source import tensor_source

EXAMPLES = Path(__file__).parents[1] / "examples"
MODELS = {"resnet50": {"pixels": "1..8,3,224,224"}, "detr": {"pixel_values": "1..2,3,320..480,320..480"}}


def _confident(logits: Any) -> Any:
    """DETR's label for each query, or -1 where no class has a probability over a half. The last class is "nothing"."""
    odds = np.exp(logits - logits.max(-1, keepdims=True))
    return np.where(odds[..., :-1].max(-1) > odds.sum(-1) / 2, odds[..., :-1].argmax(-1), -1)


def agreement(expected: list[Arrays], actual: list[Arrays]) -> dict[str, float]:
    """In what a user reads off the outputs."""

    def joined(name: str) -> list[Any]:
        return [np.concatenate([each[name] for each in side]) for side in (expected, actual)]

    if "output" in expected[0]:
        theirs, ours = (logits.argmax(-1) for logits in joined("output"))
        return {"same_top_1": int((theirs == ours).sum()), "of": len(theirs)}
    theirs, ours = map(_confident, joined("logits"))
    found = theirs >= 0
    shifts = np.abs(np.subtract(*joined("pred_boxes"))).max(-1)[found]
    return {
        "same_confident_queries": int((theirs == ours)[found].sum()),
        "of": int(found.sum()),
        "added": int((ours >= 0)[~found].sum()),
        "median_box_shift": float(np.median(shifts)),  # As a share of the image's side.
    }


def measure(name: str, bundle: Path, calibration: list[Path], photos: list[Path]) -> dict[str, Any]:
    factory = f"{EXAMPLES / name}.py:build"
    deploycc.export(factory, bundle, inputs=MODELS[name], normalize="imagenet")
    report = deploycc.calibrate(bundle, calibration)
    click.echo(report)
    engines = [deploycc.build_engine(bundle, precision="fp16"), deploycc.build_engine(bundle, precision="int8")]
    opened = TensorBundle.open(bundle)
    source, samples = tensor_source(opened, factory), [read_sample(photo, opened.manifest) for photo in photos]
    expected = [*map(source, samples)]
    results: dict[str, Any] = {
        "inputs": MODELS[name],
        "calibration_photos": len(calibration),
        "photos": len(photos),
        "int8_share_of_multiply_adds": {row.title: row.int8_share for row in report.rows if row.int8_share},
        "engine_mib": {engine.stem: round(engine.stat().st_size / 2**20, 1) for engine in engines},
        "built_by": opened.manifest.engines["fp16"].library,
    }
    for precision in PRECISIONS:
        actual = [*map(deploycc.load(bundle, "onnxruntime", precision).run, samples)]
        differences = compare(zip(map(str, photos), expected, actual, strict=True))
        results[precision] = {
            "verifies": all(each.within(TOLERANCES[precision]) for each in differences.values()),
            "error": {output: each.error for output, each in differences.items()},
            "worst_photo_error": max(each.sample_error for each in differences.values()),
            **agreement(expected, actual),
        }
    return results


@click.command(help=__doc__)
@click.argument("calibration", type=EXISTING)
@click.argument("photos", type=EXISTING)
@click.option("--model", "names", type=click.Choice([*MODELS]), multiple=True, default=[*MODELS])
@click.option("--count", default=25, show_default=True, help="The most photos to take from each folder.")
@click.option("--json", "output", type=Path, default="bench/results/tensors.json", show_default=True)
def main(calibration: Path, photos: Path, names: tuple[str, ...], count: int, output: Path) -> None:
    progress.console.quiet = False
    versions = machine.versions() | {name: version(name) for name in ("timm", "transformers")}
    tuning = [*find_images(calibration).values()][:count]
    unseen = [path for path in find_images(photos).values() if path not in tuning][:count]
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            result = measure(name, Path(folder, name), tuning, unseen)
        record(output, {"versions": versions, name: result})
        click.echo(json.dumps(result, indent=2))


if __name__ == "__main__":
    main()
