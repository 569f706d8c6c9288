"""Options that several commands take."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from deploycc.calibrator import METHODS
from deploycc.runtime.backends import BACKENDS

if TYPE_CHECKING:
    from deploycc.record import Record

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]

PATH = click.Path(path_type=Path)
BUILT = click.Choice(["int8", "fp16", "fp32"])
_COUNT = click.IntRange(min=1)


def _together(*decorators: Decorator) -> Decorator:
    def apply(function: Callable[..., Any]) -> Callable[..., Any]:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return apply


bundle = click.argument("bundle", type=PATH)
json_file = click.option(
    "--json",
    "json_file",
    type=click.Path(path_type=Path, dir_okay=False),
    help="Write the results to this file.",
)
export = _together(
    click.argument("model"),
    click.option("-o", "--output", type=PATH, required=True, metavar="BUNDLE", help="The bundle folder to write."),
    click.option("--weights", type=PATH, help="A checkpoint to load into a named or factory model."),
    click.option("--config", type=PATH, help="YAML or JSON with the settings that a checkpoint does not hold."),
    click.option("--min-size", type=_COUNT, help="Resize the short side to this.  [default: the model's]"),
    click.option("--max-size", type=_COUNT, help="Keep the long side within this.  [default: the model's]"),
    click.option("--max-batch", type=_COUNT, help="The most images in one engine run.  [default: 4]"),
    click.option(
        "--score-threshold",
        type=click.FloatRange(0, 1),
        help="Keep scores above this.  [default: the model's]",
    ),
    click.option("--max-detections", type=_COUNT, help="The most for an image.  [default: the model's]"),
    click.option("--labels", type=PATH, help="A text file of class names, one a line."),
)
build = _together(
    click.option("--precision", type=BUILT, default="fp16", show_default=True),
    click.option(
        "--sm",
        type=int,
        multiple=True,
        help="A GPU architecture; repeat for more.  [default: 75 80 86 89 90 100 120]",
    ),
    click.option("--no-plugins", is_flag=True, help="Build from standard operators only."),
)
plugin_dir = click.option(
    "--plugin-dir",
    type=PATH,
    metavar="DIR",
    help="What `build-plugins` wrote. Without it, the C++ plugin library is built when it is needed.",
)
run = _together(
    click.option("--backend", type=click.Choice(BACKENDS), help="[default: the fastest that can run]"),
    click.option(
        "--precision",
        type=click.Choice([*BUILT.choices, "int8-tensorrt"]),
        help="The last is an INT8 engine's arithmetic, on the CPU.  [default: the fastest engine's; fp32 on the CPU]",
    ),
)
source = _together(
    click.option("--source", metavar="MODEL", help="The source model, if the bundle could not keep it."),
    click.option("--weights", type=PATH, help="A checkpoint to load into --source."),
)
calibrate = _together(
    click.option("--method", type=click.Choice(METHODS), help="How ranges are chosen.  [default: the family's]"),
    click.option("--annotations", type=PATH, help="COCO JSON for the guard.  [default: the FP32 model's detections]"),
    click.option(
        "--max-drop",
        type=click.FloatRange(min=0),
        metavar="AP",
        help="The mask AP that may be lost on held-out images.  [default: the family's]",
    ),
    click.option("--guard/--no-guard", default=True, help="Whether to measure accuracy and hold it to --max-drop."),
)


def torch_source(bundle: Path, backend: str | None, source: str | None, weights: Path | None) -> Any:
    """What the `source` options name, for the one backend that runs it."""
    if backend != "torch":
        return None
    from deploycc.bundle.store import Bundle
    from deploycc.sources.saved import source_of

    return source_of(Bundle.open(bundle), source, weights)


def save_report(report: Record, path: Path | None) -> None:
    from deploycc.files import replacing

    if path:
        with replacing(path) as file:
            file.write(report.model_dump_json(indent=2).encode() + b"\n")
