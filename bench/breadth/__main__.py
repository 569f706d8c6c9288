"""Every family from 320 px to 4K, in batches of 1 to 8 and with 0 to 1000 detections: `python -m bench.breadth`.

It takes the built-in models, or else each MODEL, which is a bundle or anything that `deploycc export` takes. A bundle
is left as it is. Results go to a JSON file, and as Markdown tables to stdout.
"""

import json
import os
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

from bench.breadth.pictures import SIZES, USUAL, write_folder
from bench.breadth.tables import tables
from bench.commands import EXISTING, measure, measure_program, record
from deploycc import builtin
from deploycc.bundle.manifest import MANIFEST
from deploycc.bundle.store import Bundle
from deploycc.cuda import find_gpu
from deploycc.worker import Worker

_CROWDED = "maskrcnn-tiny"  # Exported once more, to keep 1000 detections.
_SOURCE_START = (
    "import sys; from deploycc.bundle.store import Bundle; from deploycc.data.images import read_frame; "
    "from deploycc.sources.saved import source_of; bundle = Bundle.open(sys.argv[1]); "
    "source_of(bundle).masks(read_frame(sys.argv[2], bundle.manifest).pixels)"
)


@dataclass
class Run:
    """This process never loads a model, since its children's peak memory would start at its own."""

    folder: Path
    photo: Path
    seconds: float
    cpu_time: bool

    def __post_init__(self) -> None:
        self.mixed = write_folder(self.folder / "mixed", self.photo, dict.fromkeys(SIZES, 5))
        self.gpu = find_gpu()

    def command(self, *arguments: object) -> dict[str, float]:
        return measure(*arguments, cache=self.folder / "kernels")

    def python(self, function: str, bundle: Path, *arguments: object) -> dict[str, Any]:
        settings = {"bundle": bundle, "photo": self.photo, "seconds": self.seconds, "cpu_time": self.cpu_time}
        with Worker("The benchmark", {}) as worker:
            return worker.call(f"bench.breadth.library:{function}", settings, *arguments)

    def make(self, model: str, bundle: Path) -> dict[str, dict[str, float]]:
        return {
            "export": self.command("export", model, "-o", bundle, "--max-batch", 8),
            "calibrate, no guard": self.command("calibrate", bundle, "--images", self.photo.parent, "--no-guard"),
            "build FP16": self.command("build-engine", bundle, "--sm", self.gpu.sm if self.gpu else 86),
        }

    def use(self, bundle: Path) -> dict[str, dict[str, float]]:
        one, results = self.mixed / f"{USUAL} 0.jpg", ("--json", self.folder / "results.json")
        return {
            "predict 1": self.command("predict", bundle, one, *results),
            "source model, 1": measure_program(sys.executable, "-c", _SOURCE_START, bundle, one),
            "predict 20, all sizes": self.command("predict", bundle, self.mixed, *results),
        }

    def cpp(self, bundle: Path) -> dict[str, Any]:
        from bench.gpu import cpp_probe

        build, times = cpp_probe.build_tree(optimized=True), {}
        for size in SIZES:
            status, said = cpp_probe.run_example(build, bundle, self.mixed / f"{size} 0.jpg", "--time", "50")
            if status:
                raise click.ClickException(said)
            times[size] = json.loads(said.splitlines()[-1])
        return times


@click.command(help=__doc__)
@click.argument("models", metavar="[MODEL]...", nargs=-1)
@click.option(
    "--photo", type=EXISTING, help="Time this one, and calibrate on its folder.  [default: a built-in picture]"
)
@click.option("--seconds", type=float, default=0.3, show_default=True, help="The least time for each comparison.")
@click.option(
    "--folder-images", type=click.IntRange(min=0), default=1000, show_default=True, help="For the first model."
)
@click.option("--cpu-time", is_flag=True, help="Compare Python's calls by CPU time, as on a machine that is busy.")
@click.option("--json", "output", type=click.Path(path_type=Path), default="bench/results/breadth.json")
def main(
    models: tuple[str, ...], photo: Path | None, seconds: float, folder_images: int, cpu_time: bool, output: Path
) -> None:
    results: dict[str, dict[str, Any]] = {}
    with tempfile.TemporaryDirectory() as name:
        run = Run(folder := Path(name), photo or min(builtin.IMAGES.iterdir()), seconds, cpu_time)
        many = write_folder(folder / "many", run.photo, {"1080p": folder_images}) if folder_images else None
        no_cpp = "it needs a GPU" if not run.gpu else None if os.getenv("TENSORRT_ROOT") else "it needs TENSORRT_ROOT"
        for at, model in enumerate(models or builtin.MODELS):
            given = (Path(model) / MANIFEST).is_file()
            bundle = Path(model) if given else folder / str(at)
            commands = {} if given else run.make(model, bundle)
            manifest = Bundle.open(bundle).manifest
            found = {"commands": commands | run.use(bundle)} | run.python("everything", bundle, None if at else many)
            if model == _CROWDED:
                run.command("export", f"{Path(__file__).with_name('crowd.py')}:model", "-o", folder / "crowd")
                if run.gpu:
                    run.command("build-engine", folder / "crowd", "--sm", run.gpu.sm)
                found["crowds"]["most"] = run.python("only_a_crowd", folder / "crowd")
            if not no_cpp and manifest.engines:
                found["cpp"] = run.cpp(bundle)
            results[model if Path(model).name in results else Path(model).name] = found
            record(output, {"clock": "cpu" if cpu_time else "wall", "cpp_not_measured": no_cpp, "models": results})
    click.echo("\n".join(filter(None, tables(results))))
    if no_cpp:
        click.echo(f"C++ was not measured: {no_cpp}.")


if __name__ == "__main__":
    main()
