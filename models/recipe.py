"""What every recipe shares: the splits, the held-out pictures, scoring and the command line."""

import io
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import click
import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from pycocotools import mask as rle
from safetensors.torch import load_file
from torch import nn

from deploycc import builtin
from deploycc.evaluate.annotations import Truth
from deploycc.evaluate.average_precision import score
from deploycc.runtime.coco import records
from deploycc.sources.resolve import wrap
from models import scenes

Figures = Mapping[str, float]  # By name, such as "mask AP", on a scale of 0 to 100.

# Every seed starts with its split, so no held-out or demo scene is ever trained on.
TRAIN, HELD_OUT, DEMO = range(3)
PICTURE_SIZES = ((640, 480), (512, 384), (375, 500), (720, 405))  # Width, height.


def picture(split: int, seed: int, size: tuple[int, int], objects: int | None = None) -> tuple[scenes.Scene, bytes]:
    """A full-size scene and its JPEG file."""
    scene = scenes.generate((split, seed), *size, zoom=min(size) / 256, objects=objects)
    file = io.BytesIO()
    Image.fromarray(scene.image).save(file, "JPEG", quality=90, subsampling=0, optimize=True)
    return scene, file.getvalue()


def held_out(count: int) -> Iterator[tuple[scenes.Scene, NDArray[np.uint8]]]:
    """The first `count` held-out scenes, each with its pixels [H, W, 3] as read back from JPEG."""
    for index in range(count):
        scene, jpeg = picture(HELD_OUT, index, PICTURE_SIZES[index % len(PICTURE_SIZES)])
        yield scene, np.array(Image.open(io.BytesIO(jpeg)))


def load(model: nn.Module, weights: Path) -> nn.Module:
    model.load_state_dict(load_file(weights))
    return model.eval()


def _truth(scene: scenes.Scene, first_label: int) -> Truth:
    objects = [
        {
            "category_id": int(label) - 1 + first_label,
            "bbox": [x0, y0, x1 - x0, y1 - y0],
            "segmentation": rle.encode(np.asfortranarray(mask, np.uint8)),
            "area": int(mask.sum()),
            "iscrowd": 0,
        }
        for label, (x0, y0, x1, y1), mask in zip(scene.labels, scene.boxes.tolist(), scene.masks, strict=True)
    ]
    return Truth(path=Path(), size=(scene.image.shape[0], scene.image.shape[1]), objects=objects)


def average_precisions(build: Callable[[], nn.Module], weights: Path, count: int, first_label: int = 0) -> Figures:
    """COCO's box and mask AP on `count` held-out scenes. `first_label` is the model's label for the first shape."""
    source, truths, found = wrap(load(build(), weights)), [], []
    for scene, pixels in held_out(count):
        truths.append(_truth(scene, first_label))
        found.append([*records(source.detect(pixels), "", 0)])
    scores = score(truths, found)
    return {
        f"{name} {metric}": scores[kind][metric] or 0.0
        for name, kind in (("box", "bbox"), ("mask", "segm"))
        for metric in ("AP", "AP50", "AP75")
    }


def command(
    name: str, steps: int, learn: Callable[[int, Path], None], evaluate: Callable[[Path, int], Figures]
) -> click.Command:
    """The command line of the built-in model `name`, which by default trains for `steps` steps.

    `learn(steps, weights)` writes the file `weights`, and `evaluate(weights, count)` scores it on held-out scenes.
    """
    shipped = builtin.weights_of(name)

    @click.command(help=f"Train {name}, write its weights and score them.", context_settings={"show_default": True})
    @click.option("--steps", type=click.IntRange(0), default=steps, help="0 only scores the weights already there.")
    @click.option(
        "--output",
        type=click.Path(file_okay=False, path_type=Path),
        default=shipped.parent,
        show_default="deploycc/builtin",
        help="Folder for the weights.",
    )
    @click.option("--eval-scenes", type=click.IntRange(1), default=400, help="Held-out scenes to score.")
    def main(steps: int, output: Path, eval_scenes: int) -> None:
        weights = output / shipped.name
        if not steps and not weights.is_file():
            raise click.UsageError(f"--steps 0 scores existing weights, but there are none at {weights}")
        torch.set_num_threads(1)  # The thread count changes the order of sums, and with it the weights.
        if steps:
            torch.manual_seed(0)
            learn(steps, weights)
        figures = "  ".join(f"{metric} {value:.1f}" for metric, value in evaluate(weights, eval_scenes).items())
        click.echo(f"{figures}  ({eval_scenes} held-out scenes)")

    return main
