"""What the CPU benchmarks share: running a command at its full cost, and writing results down."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Container, Iterable, Mapping
from pathlib import Path
from typing import Any

import click

from deploycc import machine

EXISTING = click.Path(exists=True, resolve_path=True, path_type=Path)


def measure_program(*command: object, **environment: str) -> dict[str, float]:
    """Wall time, CPU time, and the peak memory of its largest process. That peak starts at this process's own."""
    start = time.perf_counter()
    process = subprocess.Popen([*map(str, command)], stdout=sys.stderr, env=os.environ | environment)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise click.ClickException(f"This failed: {' '.join(map(str, command))}")
    return {
        "seconds": round(time.perf_counter() - start, 2),
        "cpu_seconds": round(usage.ru_utime + usage.ru_stime, 2),
        "peak_gib": round(usage.ru_maxrss / 2**20, 2),
    }


def measure(*arguments: object, cache: Path) -> dict[str, float]:
    """Of a deploycc command that keeps its compiled kernels in `cache`."""
    return measure_program(sys.executable, "-m", "deploycc", *arguments, TRITON_CACHE_DIR=str(cache))


def recorded(output: Path) -> dict[str, Any]:
    return json.loads(output.read_text()) if output.exists() else {}


def record(output: Path, results: Mapping[str, Any], keep: Container[str] | None = None) -> None:
    """Add to a file of results, so that a run of only some steps loses nothing. `keep` limits what stays in it."""
    earlier = {name: value for name, value in recorded(output).items() if keep is None or name in keep}
    about = {"hardware": machine.hardware(), "versions": machine.versions()}
    output.write_text(json.dumps({**about, **earlier, **about, **results}, indent=2) + "\n")


def markdown(columns: Iterable[object], rows: Iterable[Iterable[object]]) -> str:
    head = [*columns]
    lines: Iterable[Iterable[object]] = (head, ["---"] * len(head), *rows)
    return "".join("| " + " | ".join(str(cell).replace("|", r"\|") for cell in line) + " |\n" for line in lines)
