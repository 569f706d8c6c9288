"""Everything that needs a GPU, with no network: `python -m bench.gpu_suite`. Each stage ends within 9 minutes.

Each stage runs in a process of its own, since one bad kernel spoils a CUDA context for good. The JSON file is
rewritten after every stage. It keeps what a failed stage had measured, and what earlier runs of other stages found
on the same hardware with the same versions and weights.
"""

import importlib
import json
import os
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from bench.commands import EXISTING
from bench.gpu import targets
from deploycc import machine
from deploycc.cuda import require_gpu
from deploycc.errors import DeployccError
from deploycc.worker import Worker

STAGE_SECONDS = 540
STAGES = (
    "kernels",
    "cpp_plans",
    "graph",
    "engine",
    "families",
    "cpp_example",
    "kernel_timings",
    "timings",
    "engine_timings",
    "baselines",
)


def run_stage(name: str, folder: Path, options: dict[str, Any], progress: Callable[[str], None]) -> None:
    """Runs in the stage's process. `options` are those of `Rig`."""
    from bench.gpu.rig import Rig, gpu_session

    with gpu_session(timing=name.endswith(("timings", "baselines"))):
        for finding in importlib.import_module(f"bench.gpu.{name}").run(Rig(folder, **options)):
            progress(json.dumps(finding))


def _run_alone(name: str, seconds: float, entry: str, options: dict[str, Any]) -> dict[str, Any]:
    start, result = time.monotonic(), dict[str, Any](passed=True)
    lines: list[str] = []
    with tempfile.TemporaryDirectory() as folder, Worker(f"The {name} stage", {}) as worker:
        watchdog = threading.Timer(seconds, worker.kill)
        watchdog.start()
        try:
            worker.call(entry, name, Path(folder), options, progress=lines.append)
        except DeployccError as error:
            result = {"passed": False, "error": "Out of time." if time.monotonic() - start >= seconds else str(error)}
        finally:
            watchdog.cancel()
    return result | {"seconds": round(time.monotonic() - start, 1), "findings": dict(map(json.loads, lines))}


def run_suite(
    output: Path, stages: dict[str, int], *, entry: str = "bench.gpu_suite:run_stage", **options: Any
) -> bool:
    """`stages` gives each one's seconds. A missed target is reported, but only a stage that fails makes this false."""
    weights = options["checkpoint"].name if options.get("checkpoint") else "seeded"
    setting = {"hardware": machine.hardware(), "versions": machine.versions(), "timed_weights": weights}
    earlier = json.loads(output.read_text()) if output.exists() else {}
    results = earlier["stages"] if all(earlier.get(key) == value for key, value in setting.items()) else {}
    output.parent.mkdir(parents=True, exist_ok=True)
    for name, seconds in stages.items():
        results[name] = result = _run_alone(name, seconds, entry, options)
        report = {**setting, "targets": targets.summary(results), "stages": results}
        output.write_text(json.dumps(report, indent=2) + "\n")
        click.echo(f"{name}: {'passed' if result['passed'] else 'FAILED. ' + result['error']}")
    for name, target in targets.summary(results).items():
        click.echo(
            f"{name}: {target['verdict']}" + ("" if target["measured"] is None else f", {target['measured']:.3g}")
        )
    return all(results[name]["passed"] for name in stages)


@click.command(help=__doc__)
@click.option("--json", "output", type=click.Path(path_type=Path), default="bench/results/gpu.json", show_default=True)
@click.option("--stage", "names", type=click.Choice(STAGES), multiple=True, help="Run only these.")
@click.option("--checkpoint", type=EXISTING, help="A trained R50 to time.")
@click.option("--images", type=EXISTING, help="Photos that it finds objects in.")
def main(output: Path, names: tuple[str, ...], checkpoint: Path | None, images: Path | None) -> None:
    try:
        require_gpu()
    except DeployccError as error:
        raise click.UsageError(f"{error} This suite needs one.") from None
    if not checkpoint and (data := os.environ.get("DEPLOYCC_TEST_DATA")):
        checkpoint, images = Path(data, "maskrcnn_r50_fpn.pth"), images or Path(data, "pennfudan/val")
    stages = dict.fromkeys(names or STAGES, STAGE_SECONDS)
    raise SystemExit(0 if run_suite(output, stages, checkpoint=checkpoint, images=images) else 1)


if __name__ == "__main__":
    main()
