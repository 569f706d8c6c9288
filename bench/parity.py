"""How closely each CPU backend follows torchvision: `python -m bench.parity CHECKPOINT IMAGES...`."""

import tempfile
from pathlib import Path
from typing import Any

import click

import deploycc
from bench.commands import EXISTING, record, recorded
from deploycc.bundle.manifest import Precision
from deploycc.data.images import find_images

# Short and long side, backend, precision, and how many photos, spread evenly over those given.
RUNS: tuple[tuple[int, int, str, Precision, int | None], ...] = (
    (400, 640, "onnxruntime", "fp32", None),
    (400, 640, "onnxruntime", "fp16", None),
    (800, 1333, "onnxruntime", "fp32", 10),
    (224, 320, "interpreter", "fp32", 2),
    (224, 320, "interpreter", "fp16", 1),
)


@click.command(help=__doc__)
@click.argument("checkpoint", type=EXISTING)
@click.argument("images", type=EXISTING, nargs=-1, required=True)
@click.option("--json", "output", type=Path, default="bench/results/parity.json", show_default=True)
@click.option("--backend", "only", help="Repeat only this backend's runs, and keep the file's others.")
def main(checkpoint: Path, images: tuple[Path, ...], output: Path, only: str | None) -> None:
    files = [*find_images(images).values()]
    earlier = recorded(output).get("runs", []) if only else []
    runs: list[dict[str, Any]] = [run for run in earlier if run["backend"] != only]
    with tempfile.TemporaryDirectory() as folder:
        for short, long, backend, precision, count in (run for run in RUNS if only in (None, run[2])):
            if not (bundle := Path(folder) / str(short)).exists():
                deploycc.export(checkpoint, bundle, min_size=short, max_size=long)
            chosen = files[:: max(1, len(files) // count)][:count] if count else files
            report = deploycc.verify(bundle, chosen, backend=backend, precision=precision)
            click.echo(f"{short}/{long}: {report}")
            runs.append(
                {
                    "size": [short, long],
                    "photos": len(chosen),
                    **report.model_dump(exclude={"images", "tolerance"}),
                }
            )
    record(output, {"runs": runs})
    raise SystemExit(any(run["verdict"] != "match" for run in runs))


if __name__ == "__main__":
    main()
