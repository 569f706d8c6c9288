"""The model that a tensor bundle came from, as a function from named arrays to named arrays."""

from __future__ import annotations

from abc import ABC, abstractmethod
from pathlib import Path
from typing import TYPE_CHECKING, Any

from deploycc.bundle.store import TensorBundle
from deploycc.data.inputs import Arrays
from deploycc.errors import InputError, first_line
from deploycc.files import StrPath

if TYPE_CHECKING:
    import onnx

ONNX_FILE = "source.onnx"


class TensorSource(ABC):
    framework: str

    @abstractmethod
    def _run(self, inputs: Arrays) -> Arrays: ...

    def __call__(self, inputs: Arrays) -> Arrays:
        try:
            return self._run(inputs)
        except InputError:
            raise
        except Exception as error:
            given = ", ".join(f"{name} {list(values.shape)} {values.dtype}" for name, values in inputs.items())
            raise InputError(
                f"The model itself fails in {self.framework} on {given}: {first_line(error).rstrip('.')}. "
                "Give inputs and ranges that it takes. A range such as 64..512/32 keeps to multiples of 32."
            ) from error


class OnnxSource(TensorSource):
    framework = "ONNX Runtime"

    def __init__(self, model: Path | onnx.ModelProto) -> None:
        from deploycc.runtime.backends.onnxruntime import Session

        try:
            self._session = Session(model)
        except Exception as error:
            raise InputError(
                f"ONNX Runtime cannot load the model, so nothing could be verified against it: {first_line(error)}"
            ) from error

    def _run(self, inputs: Arrays) -> Arrays:
        return self._session.run(inputs)


def is_onnx(model: object) -> bool:
    return isinstance(model, str | Path) and Path(model).suffix.lower() == ".onnx"


def tensor_source(bundle: TensorBundle, model: Any = None, weights: StrPath | None = None) -> TensorSource:
    """The given module, factory or ONNX file, or else the model that the bundle keeps."""
    if isinstance(model, TensorSource):
        return model
    if is_onnx(model):
        from deploycc.surgery.foreign import runnable
        from deploycc.tensors.onnx_file import read_onnx

        return OnnxSource(runnable(read_onnx(Path(model))))
    if model is None and bundle.manifest.origin.saved_as == ONNX_FILE:
        return OnnxSource(bundle.file(ONNX_FILE))
    from deploycc.sources.resolve import resolve_module
    from deploycc.sources.saved import saved_module
    from deploycc.tensors.module import ModuleSource

    module = saved_module(bundle) if model is None else resolve_module(model, weights)[0]
    return ModuleSource(module, [*bundle.manifest.inputs])
