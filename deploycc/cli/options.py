"""Options that several commands take."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from deploycc.calibrator import METHODS
from deploycc.runtime.backends import BACKENDS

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


def _by_name(_context: click.Context, _option: click.Parameter, given: tuple[str, ...]) -> dict[str, str]:
    inputs = {name: shape for name, _, shape in (each.rpartition("=") for each in given)}
    if "" in inputs or len(inputs) < len(given):
        raise click.BadParameter("give each input once, as NAME=SHAPE, such as pixels=1..8,3,224,224.")
    return inputs


def samples(text: str, *, required: bool = False) -> Decorator:
    text = f"{text} A tensor bundle also takes .npz and .npy files."
    return click.option("--images", "--samples", "images", type=PATH, required=required, metavar="DIR", help=text)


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
    click.option(
        "--input",
        "inputs",
        multiple=True,
        callback=_by_name,
        metavar="NAME=SHAPE[:TYPE]",
        help="An input of any module or ONNX file, such as pixels=1..8,3,224,224; repeat for more.",
    ),
    click.option(
        "--normalize",
        metavar="HOW",
        help="How a photo becomes that input: imagenet, 0..1, -1..1, 0..255, or MEAN/STD for pixels in 0..1.",
    ),
    click.option("--bgr", is_flag=True, help="That input's channels are blue, green, red."),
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
        help="The AP that may be lost on held-out images, or raw outputs' error in percent.  [default: the family's]",
    ),
    click.option("--guard/--no-guard", default=True, help="Whether to measure accuracy and hold it to --max-drop."),
)


def open_source(bundle: Path, source: str | None, weights: Path | None) -> Any:
    """The model that the `source` options name, or that the bundle keeps."""
    from deploycc.bundle.store import TensorBundle, open_bundle

    if isinstance(opened := open_bundle(bundle), TensorBundle):
        from deploycc.tensors.source import tensor_source

        return tensor_source(opened, source, weights)
    from deploycc.sources.saved import source_of

    return source_of(opened, source, weights)


def torch_source(bundle: Path, backend: str | None, source: str | None, weights: Path | None) -> Any:
    """That model, for the one backend that runs it."""
    return open_source(bundle, source, weights) if backend == "torch" else None
