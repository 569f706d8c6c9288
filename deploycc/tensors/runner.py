"""Load a tensor bundle on a backend, and run it."""

from collections.abc import Callable
from typing import Any, NoReturn

from deploycc.bundle.calibration import read_calibration
from deploycc.bundle.manifest import MODEL, Precision
from deploycc.bundle.store import TensorBundle
from deploycc.data.inputs import Arrays
from deploycc.errors import DeployccError, InputError, UnavailableError, first_line
from deploycc.runtime.backends import open_fastest
from deploycc.surgery.padding import trim
from deploycc.tensors.samples import Sample, read_sample
from deploycc.tensors.source import ONNX_FILE, tensor_source


class Runner:
    """A loaded tensor bundle. It may be shared between threads."""

    def __init__(
        self, bundle: TensorBundle, backend: str, precision: Precision, device: str, execute: Callable[[Arrays], Arrays]
    ) -> None:
        self.bundle, self.backend, self.precision, self.device = bundle, backend, precision, device
        self.inputs, self.outputs = bundle.manifest.inputs, bundle.manifest.outputs
        self.execute = execute  # The backend itself, which checks nothing and leaves padding in.

    def __str__(self) -> str:
        return f"{self.backend} {self.precision} on {self.device}"

    def run(self, sample: Sample = None, /, **inputs: Any) -> Arrays:
        """NumPy outputs by name. Give arrays or tensors by name, a dict of them, an .npz file, or for a model with one
        input its array or a photo."""
        if sample is not None and inputs:
            raise InputError("run takes one sample, or inputs by name, but not both.")
        arrays = read_sample(inputs if sample is None else sample, self.bundle.manifest)
        try:
            outputs = self.execute(arrays)
            return outputs if self.backend == "torch" else trim(outputs, self.bundle.manifest.padded)
        except DeployccError:
            raise
        except Exception as error:
            given = ", ".join(f"{name} {list(values.shape)}" for name, values in arrays.items())
            raise DeployccError(f"{self} fails on {given}: {first_line(error)}") from error

    def predict(self, *_: object) -> NoReturn:
        raise InputError(f"{self.bundle.folder} returns raw tensors, not detections. Call `run` instead.")


def load_tensors(
    bundle: TensorBundle,
    backend: str | None = None,
    precision: Precision | None = None,
    *,
    plugins: bool | None = None,
    source: Any = None,
) -> Runner:
    """As `deploycc.load`, for a tensor bundle."""

    def on(name: str) -> Runner:
        if name == "tensorrt":
            from deploycc.tensors.gpu import TensorEngine

            engine = TensorEngine(bundle, precision, plugins)
            return Runner(bundle, name, engine.precision, engine.device, engine)
        chosen = precision or "fp32"
        if name == "onnxruntime":
            from deploycc.runtime.backends.onnxruntime import open_session

            return Runner(bundle, name, chosen, "CPU", open_session(bundle, chosen).run)
        if name == "interpreter":
            return Runner(bundle, name, chosen, "CPU, Triton's interpreter", _interpreted(bundle, chosen))
        if chosen != "fp32":
            raise UnavailableError(f"The torch backend is the FP32 reference. For {precision}, choose another.")
        if bundle.manifest.origin.saved_as == ONNX_FILE:
            raise UnavailableError("This bundle came from an ONNX file, so it has no module. Choose another backend.")
        return Runner(bundle, name, chosen, "CPU", tensor_source(bundle, source))

    return open_fastest(on, backend, precision)


def _interpreted(bundle: TensorBundle, precision: Precision) -> Callable[[Arrays], Arrays]:
    import onnx

    from deploycc.plans.interpreter import Interpreter
    from deploycc.runtime.backends.interpreter import PluginGraph
    from deploycc.surgery.graph import to_graph
    from deploycc.surgery.passes import lower_for_tensorrt

    graph = to_graph(onnx.load(bundle.file(MODEL)))
    lower_for_tensorrt(graph, precision, read_calibration(bundle, precision), architectures=())
    pieces = PluginGraph(graph, Interpreter().run)

    def execute(inputs: Arrays) -> Arrays:
        values = pieces.run(inputs)
        return {name: values[name] for name in bundle.manifest.outputs}

    return execute
