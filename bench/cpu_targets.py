"""The CPU targets, for Mask R-CNN R50 at 800/1333: `python -m bench.cpu_targets CHECKPOINT PHOTOS TRAIN`.

It times the first 8 of PHOTOS, calibrates on 16 of TRAIN, and prints Markdown tables. The `costs` step times each
command. The `speed` step runs `deploycc bench` and holds its rows to the targets.
"""

import statistics
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import click

from bench.commands import EXISTING, markdown, measure, record
from deploycc.benchmark import BASELINES
from deploycc.benchmark.report import Report
from deploycc.benchmark.table import tables
from deploycc.bundle.calibration import INT8_CPU_MODEL
from deploycc.data.images import find_images

STEPS = ("costs", "speed")
SPEEDUPS = {
    ("fp32", "eager"): 1.7,
    ("fp32", "stock ONNX export"): 1,
    ("int8", "eager"): 5,
    ("int8", "stock ONNX export"): 2.5,
}
OUTSIDE_DENSE_SHARE = 0.1  # At most, in FP32, for every family.
_CALIBRATION_IMAGES = 16


def speed(bundle: Path, photos: Path, baselines: Sequence[str], seconds: float) -> Report:
    """`deploycc bench` for ONNX Runtime at batch 1, in a process of its own."""
    with tempfile.TemporaryDirectory() as name:
        report, chosen = Path(name) / "bench.json", (f"--baseline={each}" for each in baselines)
        options = ("--images", photos, "--backend", "onnxruntime", "--batch", 1, "--seconds", seconds, "--json", report)
        measure("bench", bundle, *options, *chosen, cache=Path(name))
        return Report.model_validate_json(report.read_text())


def dense_limits(report: Report) -> dict[str, dict[str, float]]:
    """By precision, the share of time outside the dense layers, and the speed-up over eager if that took none."""
    return {
        row.precision: {"outside_share": share, "cap": row.speedup / (1 - share)}
        for row in report.rows
        if row.profile and (share := row.profile.outside_dense_share) < 1
    }


def targets(report: Report) -> Iterator[dict[str, Any]]:
    for (precision, baseline), least in SPEEDUPS.items():
        ours, theirs = report.row("onnxruntime", precision), report.row(baseline)
        ratio = round(ours.speedup / theirs.speedup, 2) if ours and theirs else None
        name = f"{precision.upper()} over {baseline}"
        yield {"name": name, "measured": ratio, "target": f"at least {least}", "met": ratio and ratio >= least}
    for precision, limits in dense_limits(report).items():
        share, held = limits["outside_share"], precision == "fp32"
        yield {"name": f"{precision.upper()} dense layers alone over eager", "measured": round(limits["cap"], 2)}
        target = {"target": f"at most {OUTSIDE_DENSE_SHARE}", "met": share <= OUTSIDE_DENSE_SHARE} if held else {}
        yield {"name": f"{precision.upper()} share outside the dense layers", "measured": round(share, 3)} | target


def _calibrate(bundle: Path, train: Path, cache: Path) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as name:
        for at, file in enumerate([*find_images(train).values()][:_CALIBRATION_IMAGES]):
            Path(name, f"{at}{file.suffix}").symlink_to(file)
        return measure("calibrate", bundle, "--images", name, "--no-guard", cache=cache)


def _costs(checkpoint: Path, train: Path, photos: Path, bundle: Path) -> dict[str, dict[str, float]]:
    with tempfile.TemporaryDirectory() as name:
        folder, photo = Path(name), next(iter(find_images(photos).values()))
        cache = folder / "kernels"
        return {
            "--help": {"seconds": statistics.median(measure("--help", cache=cache)["seconds"] for _ in range(9))},
            "demo, no kernels cached": measure("demo", "-o", folder / "demo", cache=folder / "demo-kernels"),
            "export": measure("export", checkpoint, "-o", bundle, cache=cache),
            "predict, one photo": measure("predict", bundle, photo, "--backend", "onnxruntime", cache=cache),
            "build-engine fp16, no kernels cached": measure("build-engine", bundle, cache=cache),
            "build-engine fp16, kernels cached": measure("build-engine", bundle, cache=cache),
            "build-engine fp32": measure("build-engine", bundle, "--precision", "fp32", cache=cache),
            f"calibrate, {_CALIBRATION_IMAGES} photos, no guard": _calibrate(bundle, train, cache),
            "build-engine int8": measure("build-engine", bundle, "--precision", "int8", cache=cache),
        }


@click.command(help=__doc__)
@click.argument("checkpoint", type=EXISTING)
@click.argument("photos", type=EXISTING)
@click.argument("train", type=EXISTING)
@click.option("--step", "steps", type=click.Choice(STEPS), multiple=True, default=STEPS)
@click.option("--bundle", type=click.Path(path_type=Path), help="Keep the bundle here. `speed` alone uses it as it is.")
@click.option(
    "--baseline", "baselines", type=click.Choice(BASELINES), multiple=True, default=["onnx"], show_default=True
)
@click.option("--seconds", type=float, default=60, show_default=True)
@click.option("--json", "output", type=click.Path(path_type=Path), default="bench/results/cpu.json", show_default=True)
def main(
    checkpoint: Path,
    photos: Path,
    train: Path,
    steps: tuple[str, ...],
    bundle: Path | None,
    baselines: tuple[str, ...],
    seconds: float,
    output: Path,
) -> None:
    with nullcontext("") if bundle else tempfile.TemporaryDirectory() as name:
        bundle, cache = bundle or Path(name) / "bundle", Path(name) / "kernels"
        if "costs" in steps:
            record(output, {"costs": (costs := _costs(checkpoint, train, photos, bundle))}, keep=("targets", "bench"))
            rows = ([name, each["seconds"], each.get("peak_gib", "")] for name, each in costs.items())
            click.echo(markdown(["Command", "Seconds", "Largest process, GiB"], rows))
        if "speed" not in steps:
            return
        if not bundle.exists():
            measure("export", checkpoint, "-o", bundle, cache=cache)
        if not (bundle / INT8_CPU_MODEL).exists():
            _calibrate(bundle, train, cache)
        report = speed(bundle, photos, sorted({"onnx", *baselines}), seconds)
    found = [*targets(report)]
    record(output, {"targets": found, "bench": report.model_dump(exclude={"hardware", "versions"})}, keep=["costs"])
    for table in tables(report):
        click.echo(f"{table.title}:\n\n{markdown(table.columns, table.rows)}")
    verdicts = {True: "met", False: "NOT MET", None: "not measured"}
    rows = (
        [each["name"], each["measured"], each.get("target", ""), verdicts.get(each.get("met", ""), "")]
        for each in found
    )
    click.echo(markdown(["", "Measured", "Target", ""], rows))


if __name__ == "__main__":
    main()
