"""The recipe for `maskrcnn-tiny`: `python -m models.maskrcnn_tiny` trains it and scores the result."""

from functools import partial
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor
from torchvision.models.detection import MaskRCNN
from torchvision.transforms.functional import to_tensor

from deploycc.builtin import maskrcnn_tiny
from models import recipe, scenes, training

Batch = tuple[list[Tensor], list[dict[str, Tensor]]]

STEPS = 10_000

_DEMO_SEEDS = (28, 29, 66, 44)  # chosen to look good and segment well; never scored
# (side, scenes) of a batch. Small canvases are cheap; the large ones supply objects for P4 and P5.
_CANVASES = ((128, 5), (160, 4), (128, 5), (192, 3), (160, 4), (256, 2))


def _batch(step: int) -> Batch:
    """Scenes of one size, with the objects as large as the network sees them after its resize."""
    rng = np.random.default_rng((recipe.TRAIN, step))
    side, count = _CANVASES[step % len(_CANVASES)]
    # One side falls short of a multiple of 32, so the model meets the padding that inference adds.
    width, height = rng.permutation([side, side - int(rng.integers(16))]).tolist()
    images, targets = [], []
    for index in range(count):
        scene = scenes.generate((recipe.TRAIN, step, index + 1), width, height)
        image = to_tensor(scene.image)
        if rng.random() < 0.3:
            image = (image + rng.uniform(0, 0.03) * torch.randn(image.shape)).clamp(0, 1)
        images.append(image)
        labelled = {"boxes": scene.boxes, "labels": scene.labels, "masks": scene.masks.view(np.uint8)}
        targets.append({name: torch.from_numpy(array) for name, array in labelled.items()})
    return images, targets


def _batch_with_blank(step: int) -> Batch:
    """`_batch`, plus one image of a single colour when the canvas is large."""
    images, targets = _batch(step)
    if max(images[0].shape) >= 192:
        images.append(torch.rand(3, 1, 1).expand_as(images[0]))
        targets.append({name: tensor[:0] for name, tensor in targets[0].items()})
    return images, targets


def _losses(model: MaskRCNN, batch: Batch) -> dict[str, Tensor]:
    images, targets = batch
    model.transform.min_size = (min(images[0].shape[1:]),)  # makes the model's resize the identity
    losses: dict[str, Tensor] = model(images, targets)
    return losses


def _trainee(rois: int) -> MaskRCNN:
    """A model that samples `rois` proposals an image, at most 12 of them objects: the heads cost per RoI."""
    model = maskrcnn_tiny.build()
    model.rpn._pre_nms_top_n["training"] = 100
    model.rpn._post_nms_top_n["training"] = 100
    model.rpn.proposal_matcher.high_threshold = 0.6
    model.rpn.fg_bg_sampler.batch_size_per_image = 128
    model.roi_heads.fg_bg_sampler.batch_size_per_image = rois
    model.roi_heads.fg_bg_sampler.positive_fraction = 12 / rois
    return model.to(memory_format=torch.channels_last)


def _learn(steps: int, weights: Path) -> None:
    torch.manual_seed(0)
    training.train(_trainee(rois=32), _losses, _batch, steps, weights)


def _refine(steps: int, weights: Path) -> None:
    """Continue from the checkpoint of `_learn(steps)` for a tenth as long, to suppress false positives.

    `_learn` samples few negatives, and leaves a flat vivid image looking faintly like one huge object.
    """
    torch.manual_seed(1)
    model = _trainee(rois=96)
    model.load_state_dict(load_file(weights))
    training.train(
        model,
        _losses,
        lambda step: _batch_with_blank(steps + step),
        max(1, steps // 10),
        weights,
        learning_rate=3e-4,
        frozen_norm=1,
    )


def write_demo_images(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for index, (seed, size) in enumerate(zip(_DEMO_SEEDS, recipe.PICTURE_SIZES, strict=True)):
        (folder / f"scene-{index}.jpg").write_bytes(recipe.picture(recipe.DEMO, seed, size, objects=7)[1])


def learn(steps: int, weights: Path) -> None:
    """Train for `steps` steps and a tenth as many more. The demo pictures go in images/, beside the weights."""
    write_demo_images(weights.parent / "images")
    _learn(steps, weights)
    _refine(steps, weights)


evaluate = partial(recipe.average_precisions, maskrcnn_tiny.build, first_label=1)
main = recipe.command("maskrcnn-tiny", STEPS, learn, evaluate)

if __name__ == "__main__":
    main()
