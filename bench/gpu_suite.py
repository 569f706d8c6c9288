"""Everything that needs a GPU, in 9.5 minutes and with no network: `python -m bench.gpu_suite`.

Each stage runs in a process of its own, since one bad kernel spoils a CUDA context for good. The JSON file is
rewritten after every stage, and a stage that fails keeps what it had measured.
"""

import importlib
import json
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from deploycc import machine
from deploycc.cuda import Stream, require_gpu
from deploycc.errors import DeployccError
from deploycc.worker import Worker

# The seconds that each stage has. What one leaves unused goes to the next.
STAGES = {
    "kernels": 110,
    "cpp_plans": 35,
    "graph": 35,
    "engine": 110,
    "families": 90,
    "cpp_example": 40,
    "timings": 45,
    "engine_timings": 100,
}


def run_stage(name: str, folder: Path, checkpoint: Path | None, toy: bool, progress: Callable[[str], None]) -> None:
    """Runs in the stage's process."""
    import torch

    from bench.gpu.rig import Rig

    # Timings leave PyTorch at its best, and checks need FP32 to mean FP32.
    torch.backends.cudnn.allow_tf32 = torch.backends.cudnn.benchmark = name.endswith("timings")
    with Stream(require_gpu()).active():
        for finding in importlib.import_module(f"bench.gpu.{name}").run(Rig(folder, checkpoint, toy)):
            progress(json.dumps(finding))


def run_suite(
    output: Path,
    stages: dict[str, int],
    checkpoint: Path | None = None,
    *,
    toy: bool = False,
    entry: str = "bench.gpu_suite:run_stage",
) -> bool:
    results: dict[str, Any] = {}
    weights = checkpoint.name if checkpoint else "seeded"
    report = {
        "hardware": machine.hardware(),
        "versions": machine.versions(),
        "timed_weights": weights,
        "stages": results,
    }
    output.parent.mkdir(parents=True, exist_ok=True)
    deadline = time.monotonic()
    for name, seconds in stages.items():
        start, deadline = time.monotonic(), deadline + seconds
        lines: list[str] = []
        result: dict[str, Any] = {"passed": True}
        with tempfile.TemporaryDirectory() as folder, Worker(f"The {name} stage", {}) as worker:
            watchdog = threading.Timer(deadline - start, worker.kill)
            watchdog.start()
            try:
                worker.call(entry, name, Path(folder), checkpoint, toy, progress=lines.append)
            except DeployccError as error:
                result = {
                    "passed": False,
                    "error": "Out of time." if time.monotonic() >= deadline else str(error),
                }
            finally:
                watchdog.cancel()
        results[name] = result | {
            "seconds": round(time.monotonic() - start, 1),
            "findings": dict(map(json.loads, lines)),
        }
        output.write_text(json.dumps(report, indent=2) + "\n")
        click.echo(f"{name}: {'passed' if result['passed'] else 'FAILED. ' + result['error']}")
    return all(result["passed"] for result in results.values())


@click.command(help=__doc__)
@click.option("--json", "output", type=click.Path(path_type=Path), default="bench/results/gpu.json", show_default=True)
@click.option("--stage", "names", type=click.Choice([*STAGES]), multiple=True, help="Run only these.")
@click.option("--checkpoint", type=click.Path(exists=True, path_type=Path), help="A trained R50 to time.")
def main(output: Path, names: tuple[str, ...], checkpoint: Path | None) -> None:
    try:
        require_gpu()
    except DeployccError as error:
        raise click.UsageError(f"{error} This suite needs one.") from None
    stages = {name: sum(STAGES.values()) // len(names) for name in names} or STAGES
    raise SystemExit(0 if run_suite(output, stages, checkpoint) else 1)


if __name__ == "__main__":
    main()
