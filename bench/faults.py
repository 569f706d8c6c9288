"""Memory over 10,000 calls, and real commands killed or short of room: `python -m bench.faults`."""

import resource
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click
import numpy as np
from numpy.typing import NDArray
from PIL import Image

import deploycc
from bench.commands import record
from deploycc import builtin
from deploycc.bundle.store import Bundle

KEPT = Path(__file__).parents[1] / "tests/kept/format-1"
MODEL = "tests.support.make_kept_bundle:minute_model"
MOST_GROWTH_MIB = 5


def memory_over_calls(
    predictor: deploycc.Predictor, images: Sequence[Path | NDArray[np.uint8]], calls: int, readings: int
) -> list[float]:
    """Resident MiB, after each of so many equal shares of the calls."""
    resident = []
    for _ in range(readings):
        for call in range(calls // readings):
            assert predictor.predict([images[call % len(images)]])[0].masks is not None
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        resident.append(round(pages * resource.getpagesize() / 2**20, 1))
    return resident


def _files(bundle: Path) -> dict[str, str]:
    """The hashes of a bundle that is whole and predicts."""
    opened = Bundle.open(bundle)
    assert not any(map(opened.problem, opened.manifest.files))
    assert {file.name for file in bundle.glob("[!.]*")} == {"manifest.json", *opened.manifest.files}
    assert len(deploycc.load(bundle, "onnxruntime").predict([KEPT / "picture.png"])[0])
    return {name: entry.sha256 for name, entry in opened.manifest.files.items()}


def _survive(words: Sequence[object], bundle: Path) -> dict[str, Any]:
    """Kill the command as its first file appears, give it no room, and then let it finish over what those left."""
    command, before = [sys.executable, "-m", "deploycc", *map(str, words)], _files(bundle)
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None and not any(bundle.glob(".staging/*")):
            time.sleep(0.001)
        process.kill()
    killed = {"status": process.returncode, "unchanged": _files(bundle) == before}

    def limit() -> None:
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))

    cramped = subprocess.run(command, capture_output=True, text=True, preexec_fn=limit)
    said = cramped.stderr.splitlines()[-1].replace(str(bundle), "BUNDLE")
    no_room = {"status": cramped.returncode, "said": said, "unchanged": _files(bundle) == before}
    assert killed["unchanged"] and no_room["unchanged"] and "Traceback" not in cramped.stderr, cramped.stderr
    subprocess.run(command, check=True, capture_output=True)
    assert not any(bundle.glob(".*"))
    return {"killed": killed, "no room": no_room, "files afterwards": sorted(_files(bundle))}


@click.command(help=__doc__)
@click.option("--json", "output", type=Path, default="bench/results/faults.json", show_default=True)
def main(output: Path) -> None:
    picture = Image.open(KEPT / "picture.png")
    images: list[Path | NDArray[np.uint8]] = [KEPT / "picture.png", np.zeros((50, 50, 3), np.uint8)]
    images += [np.asarray(picture.resize((width, 280 - width))) for width in range(40, 240, 5)]
    resident = memory_over_calls(deploycc.load(KEPT / "bundle", "onnxruntime"), images, 10_000, 10)
    results: dict[str, Any] = {"resident MiB after each 1,000 calls": resident}
    with tempfile.TemporaryDirectory() as folder:
        bundle = shutil.copytree(KEPT / "bundle", Path(folder, "bundle"))
        for words in (  # Each outdates what the one before it made.
            ("build-engine", bundle, "--precision", "int8", "--sm", 86),
            ("calibrate", bundle, "--images", builtin.IMAGES, "--method", "minmax", "--no-guard"),
            ("export", MODEL, "-o", bundle, "--max-detections", 3),
        ):
            results[words[0]] = _survive(words, bundle)
    record(output, results, keep=())
    click.echo(output.read_text())
    if resident[-1] - resident[0] > MOST_GROWTH_MIB:
        raise click.ClickException("Memory grows from call to call.")


if __name__ == "__main__":
    main()
