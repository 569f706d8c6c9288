"""What torchvision's detection models share. The source model is torchvision's own module."""

import sys
from abc import abstractmethod
from collections.abc import Callable, Mapping
from contextlib import ExitStack, redirect_stdout
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torchvision.models import get_model

from deploycc.bundle.manifest import Preprocess
from deploycc.errors import InputError, first_line
from deploycc.models.trunk import named_maps
from deploycc.sources.base import Source
from deploycc.sources.classes import default_names


class TorchvisionSource(Source):
    names: ClassVar[tuple[str, ...]]  # Of its pretrained models.
    _classes: int

    @classmethod
    def from_name(cls, name: str) -> nn.Module | None:
        if name not in cls.names:
            return None
        try:
            with redirect_stdout(sys.stderr):  # torchvision announces the download on stdout.
                return get_model(name, weights="DEFAULT")
        except (OSError, RuntimeError) as error:
            raise InputError(
                f"torchvision could not get the weights of {name} ({first_line(error)}). "
                "Download them elsewhere, and give that file as the model."
            ) from None

    @abstractmethod
    def _selector(self) -> Any:
        """The part that has `score_thresh` and `detections_per_img`."""

    def override(self, **settings: float | None) -> None:
        transform, selector = self.module.transform, self._selector()
        places = {
            "min_size": (transform, "min_size"),
            "max_size": (transform, "max_size"),
            "score_threshold": (selector, "score_thresh"),
            "max_detections": (selector, "detections_per_img"),
        }
        for name, value in settings.items():
            if value is not None:
                setattr(*places[name], (value,) if name == "min_size" else value)

    def preprocess(self) -> Preprocess:
        transform = self.module.transform
        return Preprocess(
            min_size=transform.min_size[-1],
            max_size=transform.max_size,
            fixed_size=transform.fixed_size and transform.fixed_size[::-1],
            pad_multiple=transform.size_divisible,
        )

    def class_names(self) -> tuple[str, ...]:
        return default_names(self._classes, self.first_label)

    @torch.no_grad()
    def _run(self, image: NDArray[np.uint8]) -> dict[str, Tensor]:
        pixels = torch.tensor(image, device=next(self.module.parameters()).device)
        return self.module([pixels.permute(2, 0, 1).contiguous() / 255])[0]

    def _trace(
        self, image: NDArray[np.uint8], heads: Mapping[nn.Module, Callable[[Any], dict[str, Tensor]]]
    ) -> dict[str, NDArray[Any]]:
        """`heads` name the stages in the output of each part after the backbone."""
        readers: dict[nn.Module, Any] = {
            self.module.transform: lambda out: {"input": out[0].tensors},
            self.module.backbone: lambda out: {f"features/{name}": value for name, value in named_maps(out).items()},
            **heads,
        }
        seen: dict[str, Tensor] = {}
        with ExitStack() as hooks:
            for part in readers:
                hooks.enter_context(part.register_forward_hook(lambda part, _, out: seen.update(readers[part](out))))
            self._run(image)
        return {name: value.cpu().numpy() for name, value in seen.items()}
