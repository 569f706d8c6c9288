"""Where the trunks of the SOLO and PolarMask models come from, and how a model is trained on top of one.

The papers start from an ImageNet trunk. From random weights, minutes of training do not even tell a star from a cross,
so `solov2-tiny` starts from the trunk of `maskrcnn-tiny`, and the other three from that of `solov2-tiny`.
"""

from collections.abc import Callable, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TypeVar

import torch
from torch import Tensor, nn

from deploycc import builtin
from deploycc.builtin import maskrcnn_tiny, solov2_tiny, tiny
from deploycc.models.fcos import Fcos
from deploycc.models.solo import Solo
from models import canvases, recipe, training
from models.canvases import Batch

Model = TypeVar("Model", Solo, Fcos)


def _first_stage(backbone: nn.Module) -> nn.Sequential:
    """The stem and the stage at stride 4."""
    layers = dict(backbone.get_submodule("body").named_children())
    return nn.Sequential(*[*layers.values()][: [*layers].index("layer1") + 1])


def _pixel_losses(backbone: nn.Module, classifier: nn.Module, images: Tensor, batch: Batch) -> dict[str, Tensor]:
    """On each of P2 to P5, the cross-entropy with the shares of a location that the background and each shape cover."""
    shares = torch.zeros(len(images), 1 + len(tiny.SHAPES), images.shape[2] // 2, images.shape[3] // 2)
    for planes, objects in zip(shares, batch.objects, strict=True):
        planes.index_add_(0, objects.labels + 1, objects.masks[:, ::2, ::2].float())
    shares[:, 0] = 1 - shares.sum(1)
    losses = {}
    for level, features in zip(range(2, 6), backbone(images).values(), strict=False):
        shares = nn.functional.avg_pool2d(shares, 2)
        losses[f"p{level}"] = nn.functional.cross_entropy(classifier(features.relu()), shares)
    return losses


def pretrain(model: Solo, steps: int) -> None:
    """Give `model` the stages of `maskrcnn-tiny`, and then teach its backbone each pixel's class for `steps` steps."""
    teacher = recipe.load(maskrcnn_tiny.build(), builtin.weights_of("maskrcnn-tiny")).get_submodule("backbone")
    for stage in range(1, 5):
        name = f"body.layer{stage}"
        model.backbone.get_submodule(name).load_state_dict(teacher.get_submodule(name).state_dict())
    theirs, classifier = (
        _first_stage(teacher).requires_grad_(False),
        nn.Conv2d(tiny.TRUNK.channels, 1 + len(tiny.SHAPES), 1),
    )

    def imitation(ours: nn.Module, batch: Batch) -> dict[str, Tensor]:
        images = model.normalize(batch.images[:2], batch.image_sizes[:2])
        return {"imitation": nn.functional.mse_loss(ours(images), theirs(images))}

    def pixels(_: nn.Module, batch: Batch) -> dict[str, Tensor]:
        return _pixel_losses(model.backbone, classifier, model.normalize(batch.images, batch.image_sizes), batch)

    both = nn.ModuleList([model.backbone, classifier]).to(memory_format=torch.channels_last)
    with TemporaryDirectory() as folder:
        scratch = Path(folder) / "unused"
        # The two stems are built differently, so the first stage has to learn to give what it gave before.
        training.train(
            _first_stage(model.backbone), imitation, canvases.small, max(1, steps // 3), scratch, learning_rate=1e-2
        )
        training.train(both, pixels, canvases.small, steps, scratch)


def inherit(model: Solo | Fcos) -> None:
    """Copy the trunk and the pyramid of the shipped `solov2-tiny`, and for a SOLO its class branch too."""
    parent = recipe.load(solov2_tiny.build(), builtin.weights_of("solov2-tiny"))
    if isinstance(model, Solo):
        parts = [(name, name) for name in ("backbone", "head.cls_convs", "head.conv_cls")]
    else:  # Its pyramid starts a level later.
        blocks = ("backbone.fpn.inner_blocks", "backbone.fpn.layer_blocks")
        parts = [("backbone.body",) * 2, *((f"{name}.{at}", f"{name}.{at + 1}") for name in blocks for at in range(3))]
    for ours, theirs in parts:
        model.get_submodule(ours).load_state_dict(parent.get_submodule(theirs).state_dict())


def fine_tune(model: Model, losses: Callable[[Model, Batch], Mapping[str, Tensor]], steps: int, weights: Path) -> None:
    """As in the papers, the first stage and BatchNorm's statistics stay as they are."""
    _first_stage(model.backbone).requires_grad_(False)
    model.to(memory_format=torch.channels_last)
    training.train(model, losses, canvases.full, steps, weights, frozen_norm=1)
