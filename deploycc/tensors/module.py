"""Call any module with named tensors."""

import dataclasses
import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from deploycc.data.inputs import Arrays
from deploycc.errors import InputError
from deploycc.tensors.source import TensorSource


def _leaves(value: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[str, Tensor]]:
    """Tensors, named by their keys and positions."""
    if isinstance(value, Tensor):
        yield "_".join(path if path and not path[0].isdigit() else ("output", *path)), value
        return
    if hasattr(value, "_asdict"):
        value = value._asdict()
    elif dataclasses.is_dataclass(value) and not isinstance(value, Mapping):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _leaves(item, (*path, str(key)))
    elif value is not None:
        raise InputError(
            f"The model returns a {type(value).__name__} as {'_'.join(path) or 'its result'}, and an engine returns "
            "only tensors. Turn that result off, or wrap the model in a module that leaves it out."
        )


class Flat(nn.Module):
    """Tensors in and a tuple out. Inputs go by keyword if `forward` has all their names, and otherwise in order."""

    def __init__(self, model: nn.Module, names: Sequence[str]) -> None:
        super().__init__()
        self.model, self._names = model, names
        parameters = inspect.signature(model.forward).parameters
        self._by_keyword = all(name in parameters for name in names)
        if not self._by_keyword and any(
            name in parameters and [*parameters].index(name) != at for at, name in enumerate(names)
        ):
            raise InputError(
                f"The model's forward takes {', '.join(parameters)}, and the inputs are {', '.join(names)}. "
                "Use its names for all of them, or give them in its order."
            )
        self.eval()

    def named(self, *tensors: Tensor) -> dict[str, Tensor]:
        result = (
            self.model(**dict(zip(self._names, tensors, strict=True))) if self._by_keyword else self.model(*tensors)
        )
        outputs: dict[str, Tensor] = {}
        for name, tensor in _leaves(result):
            while name in outputs or name in self._names:
                name += "_out"
            outputs[name] = tensor
        if not outputs:
            raise InputError("The model returns no tensor. Return one, or a tuple or a dict of them.")
        return outputs

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.named(*tensors).values())


class ModuleSource(TensorSource):
    framework = "PyTorch"

    def __init__(self, module: nn.Module, names: Sequence[str]) -> None:
        self.module, self.flat, self._names = module, Flat(module, names), names

    @torch.no_grad()
    def _run(self, inputs: Arrays) -> Arrays:
        outputs = self.flat.named(*(torch.tensor(inputs[name]) for name in self._names))  # It may write to them.
        return {name: tensor.detach().numpy().copy() for name, tensor in outputs.items()}
