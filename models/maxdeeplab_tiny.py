"""The recipe for `maxdeeplab-tiny`: `python -m models.maxdeeplab_tiny` trains it and scores the result."""

import tempfile
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from deploycc.builtin import maxdeeplab_tiny
from deploycc.builtin.maxdeeplab_tiny import SETTINGS
from deploycc.evaluate.panoptic_quality import PanopticQuality, Segmentation
from deploycc.models.axial_attention import Bottleneck
from deploycc.models.dual_path import DualPathTransformer
from deploycc.models.max_deeplab import MASK_STRIDE
from deploycc.sources.max_deeplab import MaxDeepLabSource
from models import pq_loss, recipe, scenes, training

STEPS = 4800
_SEGMENTS = 9  # The background and up to eight objects.
_WEIGHTS = {
    "dice": 3.0,
    "class": 3.0,
    "void": 1.0,
    "mask_id": 1.0,
    "discrimination": 1.0,
    "semantic": 1.0,
    "pooled": 2.0,
}
# The first steps train the encoder alone to tell the shapes apart, where the paper starts from ImageNet.
_ENCODER_SHARE = 0.25
# Small canvases hold as many objects for less work. The last steps use the real one.
_SMALL_SIDE, _SMALL_SHARE = 97, 0.87
_ASPECTS = (0.75, 0.75, 0.75, 0.5625, 0.667, 1.0)
_POOL, _USES = 16, 4  # A scene returns after _POOL steps, turned and recoloured: drawing it costs more than that.


class Batch(NamedTuple):
    images: Tensor  # [B, 3, R, R]
    image_sizes: Tensor  # [B, 2]
    classes: Tensor  # [B, N]
    segments: Tensor  # [B, R, R] in 0..N-1. Segment 0 is the background, which takes the padding too.
    encoder_only: bool


class _Trainee(nn.Module):
    """The model, with the semantic heads that only training has."""

    def __init__(self) -> None:
        super().__init__()
        self.model = maxdeeplab_tiny.build()
        self.semantic = nn.ModuleList(nn.Conv2d(4 * SETTINGS.filters[i], SETTINGS.classes, 1) for i in (1, 2, 3, 0))
        for module in self.model.modules():  # Residual branches start small, and masks start undecided.
            if isinstance(module, Bottleneck):
                nn.init.constant_(module.expand.get_parameter("norm.weight"), 0.3)
            elif isinstance(module, DualPathTransformer):
                nn.init.constant_(module.pixel_expand.get_parameter("norm.weight"), 0.1)
        nn.init.constant_(self.model.mask_norm.weight, 1.5)


def truth_of(scene: scenes.Scene) -> Segmentation:
    """The background is the first segment, and the objects follow."""
    segments = np.ones(scene.image.shape[:2], np.uint8)
    for number, mask in enumerate(scene.masks, 2):
        segments[mask] = number
    return Segmentation(segments, np.concatenate([[SETTINGS.classes], scene.labels]))


@lru_cache(maxsize=512)
def _scene(seed: tuple[int, ...], side: int) -> tuple[NDArray[np.uint8], Segmentation]:
    """Twice as large as the model sees it."""
    rng = np.random.default_rng(seed)
    aspect = rng.choice(_ASPECTS)
    short = round(side * (aspect if side == SETTINGS.size else rng.choice([1.0, 1.0, 0.85])))
    scene = scenes.generate(seed, 2 * side, 2 * short, zoom=2 * aspect * SETTINGS.size / 256)
    return scene.image, truth_of(scene)


def _batch(step: int, steps: int) -> Batch:
    side, count = (_SMALL_SIDE, 12) if step < _SMALL_SHARE * steps else (SETTINGS.size, 8)
    rng = np.random.default_rng((recipe.TRAIN, step))
    images, segments = np.zeros((count, side, side, 3), np.float32), np.zeros((count, side, side), np.uint8)
    sizes, classes = np.zeros((count, 2), np.int32), np.zeros((count, _SEGMENTS), np.int64)
    for index in range(count):
        image, truth = _scene((recipe.TRAIN, step // (_POOL * _USES), step % _POOL, index + 1), side)
        # Every other pixel, either way: the model's own resize skips pixels too, and leaves edges as jagged.
        every_other = tuple(slice(None, None, stride) for stride in rng.choice([-2, 2], 2))
        image, owners = image[every_other][:, :, rng.permutation(3)], truth.segments[every_other] - 1
        if rng.random() < 0.4:
            image, owners = image.swapaxes(0, 1), owners.T
        sizes[index] = height, width = owners.shape
        images[index, :height, :width], segments[index, :height, :width] = image, owners
        classes[index, : len(truth.labels)] = truth.labels - 1
    images += rng.uniform(0, 4) * rng.standard_normal(images.shape[1:], np.float32)
    return Batch(
        images=torch.from_numpy(images).permute(0, 3, 1, 2),
        image_sizes=torch.from_numpy(sizes),
        classes=torch.from_numpy(classes),
        segments=torch.from_numpy(segments),
        encoder_only=step < _ENCODER_SHARE * steps,
    )


def _losses(trainee: _Trainee, batch: Batch) -> dict[str, Tensor]:
    def masks_at(stride: int) -> Tensor:
        return (batch.segments[:, ::stride, ::stride].flatten(1)[:, None] == torch.arange(_SEGMENTS)[:, None]).float()

    def resized(maps: Tensor, stride: int) -> Tensor:
        side = (batch.images.shape[2] - 1) // stride + 1
        return functional.interpolate(maps, side, mode="bilinear", align_corners=True).flatten(2)

    model, masks, losses = trainee.model, masks_at(MASK_STRIDE), {}
    normalized = model.normalize(batch.images, batch.image_sizes).contiguous(memory_format=torch.channels_last)
    if batch.encoder_only:
        features: tuple[Tensor, ...] = model.encode(normalized)[1:]
    else:
        class_logits, mask_logits, embeddings, features = model.predict(normalized)
        # On the real canvas, masks are also trained between their logits, which sharpens their outlines.
        stride = 2 if batch.images.shape[2] == SETTINGS.size else MASK_STRIDE
        mask_logits = resized(mask_logits.permute(0, 3, 1, 2), stride)
        losses = pq_loss.pq_style(class_logits, mask_logits, batch.classes, masks_at(stride))
        losses["discrimination"] = pq_loss.instance_discrimination(embeddings.flatten(1, 2), masks)
    maps = [resized(head(x.relu()), MASK_STRIDE) for head, x in zip(trainee.semantic, features, strict=False)]
    losses["semantic"] = torch.stack([pq_loss.semantic(x, batch.classes, masks) for x in maps]).mean()
    objects = batch.classes[:, 1:], masks[:, 1:]
    losses["pooled"] = torch.stack([pq_loss.pooled_class(x, *objects) for x in maps]).mean()
    return {name: _WEIGHTS[name] * loss for name, loss in losses.items()}


def learn(steps: int, weights: Path) -> None:
    trainee = _Trainee().to(memory_format=torch.channels_last)
    with tempfile.TemporaryDirectory() as folder:
        training.train(
            trainee,
            _losses,
            lambda step: _batch(step, steps),
            steps,
            Path(folder) / weights.name,
            learning_rate=5e-3,
            frozen_norm=0,
        )
    training.save_checkpoint(trainee.model, weights)


def evaluate(weights: Path, count: int) -> recipe.Figures:
    """Panoptic quality on `count` held-out scenes."""
    source = MaxDeepLabSource(recipe.load(maxdeeplab_tiny.build(), weights))
    quality = PanopticQuality(things=range(1, SETTINGS.things + 1))
    for scene, pixels in recipe.held_out(count):
        found = source.detect(pixels)
        quality.add(truth_of(scene), Segmentation(found.segments, found.labels))
    return quality.figures()


main = recipe.command("maxdeeplab-tiny", STEPS, learn, evaluate)

if __name__ == "__main__":
    main()
