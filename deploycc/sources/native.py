"""Families that deploycc rebuilds from their weights, so that their framework need not be installed.

The source model is then our own module in eager PyTorch, between the framework's own resizing and pasting. The tests
hold each such module to outputs recorded from its framework.
"""

from abc import abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from deploycc.bundle.manifest import Preprocess
from deploycc.data.detections import Detections
from deploycc.data.images import Frame
from deploycc.data.inputs import model_inputs
from deploycc.models import input_names
from deploycc.models.trace import trace_module
from deploycc.record import Record
from deploycc.sources.base import Source

R = TypeVar("R", bound=Record)


def changed(record: R, **fields: object) -> R:
    """A validated copy. None changes nothing."""
    return record.model_validate(dict(record) | {name: value for name, value in fields.items() if value is not None})


def resized_to(preprocess: Preprocess, min_size: float | None, max_size: float | None) -> Preprocess:
    """A model that stretches every image takes these as its height and width."""
    preprocess = changed(preprocess, min_size=min_size, max_size=max_size)
    return changed(preprocess, fixed_size=preprocess.fixed_size and (preprocess.min_size, preprocess.max_size))


class NativeSource(Source):
    """`architecture(settings)` builds the deployable module, which keeps them as `settings`."""

    architecture: ClassVar[Any]
    settings_type: ClassVar[type[Record]]

    @classmethod
    def accepts(cls, module: nn.Module) -> bool:
        return type(module) is cls.architecture

    @classmethod
    def _built(cls, settings: Record, state: Mapping[str, Tensor]) -> nn.Module:
        module = cls.architecture(settings)
        module.load_state_dict(state, assign=True)
        return module.eval()

    def saved(self) -> dict[str, Any]:
        """Text and tensors only, for `restore`."""
        settings, state = self.module.settings.model_dump_json(), self.module.state_dict()
        return {"architecture": self.architecture.__name__, "settings": settings, "state": state}

    @classmethod
    def restore(cls, saved: Mapping[str, Any]) -> nn.Module:
        return cls._built(cls.settings_type.model_validate_json(saved["settings"]), saved["state"])

    def reconfigure(self, **fields: object) -> None:
        """Change fields of the module's settings."""
        if (settings := changed(self.module.settings, **fields)) != self.module.settings:
            self.module = self._built(settings, self.module.state_dict())

    def preprocess(self) -> Preprocess:
        return self.module.settings.preprocess

    def deployable(self) -> nn.Module:
        return self._built(self.module.settings, {k: v.clone() for k, v in self.module.state_dict().items()})

    @abstractmethod
    def finish(self, frame: Frame, *rows: Tensor) -> Detections:
        """The framework's own steps after the module, given its outputs past `count` for one image.

        All but a panoptic map are cut to the real rows.
        """

    def shifted(self, shift: float) -> dict[str, Any]:
        """The fields of the settings that change for `near_misses`, if any."""
        return {}

    @torch.no_grad()
    def _run(self, image: NDArray[np.uint8], module: nn.Module) -> tuple[Frame, list[Tensor]]:
        frame, device = Frame.of(image, self.preprocess()), next(module.parameters()).device
        inputs = model_inputs([frame])
        count, *outputs = module(*(torch.from_numpy(inputs[name]).to(device) for name in input_names(module)))
        names = self.module.OUTPUTS[1:]
        return frame, [
            x[0] if name == "segments" else x[0, : int(count)] for name, x in zip(names, outputs, strict=True)
        ]

    def detect(self, image: NDArray[np.uint8]) -> Detections:
        frame, rows = self._run(image, self.module)
        return self.finish(frame, *rows)

    def masks(self, image: NDArray[np.uint8]) -> Any:
        return self.detect(image).masks

    def near_misses(self, image: NDArray[np.uint8], shift: float) -> Iterator[Detections]:
        for fields in filter(None, map(self.shifted, (-shift, shift))):
            frame, rows = self._run(
                image, self._built(changed(self.module.settings, **fields), self.module.state_dict())
            )
            yield self.finish(frame, *rows)

    def trace(self, image: NDArray[np.uint8]) -> dict[str, NDArray[Any]]:
        seen = trace_module(self.module, model_inputs([Frame.of(image, self.preprocess())]))
        return {name: value for name, value in seen.items() if name == "boxes" or name not in self.module.OUTPUTS}
