"""What deploycc needs from a family of source models. Each family is one subclass, listed in `resolve`."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np
from numpy.typing import NDArray
from torch import nn

from deploycc.bundle.manifest import Family, Postprocess, Preprocess
from deploycc.checkpoints.read import Checkpoint
from deploycc.data.detections import Detections


class Source(ABC):
    """Wraps a module that it owns, in FP32 and in evaluation mode."""

    family: Family
    first_label: Literal[0, 1] = 1  # 1 if label 0 is the background.
    title: ClassVar[str]
    # What each stage marked in the deployable module comes out of, in order, by the start of its name.
    stage_titles: ClassVar[dict[str, str]]

    def __init__(self, module: nn.Module) -> None:
        self.module: Any = module

    @classmethod
    @abstractmethod
    def accepts(cls, module: nn.Module) -> bool: ...

    @staticmethod
    @abstractmethod
    def from_checkpoint(checkpoint: Checkpoint, config: Path | None) -> nn.Module | None:
        """The model with these weights, or None if they are another family's."""

    @classmethod
    def from_name(cls, name: str) -> nn.Module | None:
        """The pretrained model of this name, or None if the name is not this family's."""
        return None

    @abstractmethod
    def override(self, **settings: float | None) -> None:
        """Change any of min_size, max_size, score_threshold and max_detections. None changes nothing."""

    @abstractmethod
    def preprocess(self) -> Preprocess: ...

    @abstractmethod
    def postprocess(self) -> Postprocess: ...

    @abstractmethod
    def class_names(self) -> tuple[str, ...]:
        """A name for each label, for when the user gives none."""

    @abstractmethod
    def deployable(self) -> nn.Module:
        """A module with the engine's inputs, and the outputs named by its `OUTPUTS`."""

    @abstractmethod
    def masks(self, image: NDArray[np.uint8]) -> Any:
        """Pixels to binary masks as a user of the framework would do it: the baseline of benchmarks."""

    @abstractmethod
    def detect(self, image: NDArray[np.uint8]) -> Detections: ...

    def near_misses(self, image: NDArray[np.uint8], shift: float) -> Iterator[Detections]:
        """The detections with the thresholds that results do not show moved down by `shift`, and then up."""
        yield from ()

    @abstractmethod
    def trace(self, image: NDArray[np.uint8]) -> dict[str, NDArray[Any]]:
        """The source's own values for the deployable module's stages and outputs, for a batch of one."""
