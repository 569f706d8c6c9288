"""A tensor bundle's engine on a GPU."""

import math
from collections.abc import Mapping

import numpy as np

from deploycc.bundle.manifest import Precision
from deploycc.bundle.store import TensorBundle
from deploycc.cuda import MirroredMemory, Stream
from deploycc.data.inputs import Arrays
from deploycc.engine.runner import EngineRunner
from deploycc.errors import UnavailableError
from deploycc.plans.builder import power_of_two
from deploycc.runtime.backends.tensorrt import backend_gpu, choose_engine

_Shape = tuple[int, ...]


class TensorEngine:
    """Calls from several threads take turns. Buffers grow with the shapes that are used."""

    def __init__(self, bundle: TensorBundle, precision: Precision | None, plugins: bool | None) -> None:
        gpu = backend_gpu()
        record, manifest = choose_engine(bundle, precision, plugins), bundle.manifest  # type: ignore[arg-type]
        self.precision, self.device = record.precision, gpu.name
        self._outputs = [*manifest.outputs]
        self._types = {name: np.dtype(spec.dtype) for name, spec in (manifest.inputs | manifest.outputs).items()}
        self._memory: dict[str, MirroredMemory] = {}
        self._shapes: dict[tuple[_Shape, ...], dict[str, _Shape]] = {}
        self.stream = Stream(gpu)
        with self.stream.active():
            self.engine = EngineRunner(bundle, record, gpu, self.stream, {})

    def _reserve(self, given: Mapping[str, _Shape]) -> dict[str, _Shape]:
        """Make room for a run with these input shapes. Returns every tensor's."""
        if (key := tuple(given.values())) not in self._shapes:
            shapes = {**given, **self.engine.output_shapes(given, self._outputs)}
            if open_ended := [name for name, shape in shapes.items() if min(shape, default=0) < 0]:
                raise UnavailableError(
                    f"The shape of {', '.join(open_ended)} depends on the input's values, and the tensorrt backend "
                    "needs it beforehand. Make the model pad it to a fixed size, or use another backend."
                )
            sizes = {name: math.prod(shape) * self._types[name].itemsize for name, shape in shapes.items()}
            small = [name for name in sizes if name not in self._memory or self._memory[name].size < sizes[name]]
            if small:
                self._memory |= {name: MirroredMemory(self.stream, power_of_two(max(sizes[name], 1))) for name in small}
                self.engine.bind({name: memory.address for name, memory in self._memory.items()})
            self._shapes[key] = shapes
        return self._shapes[key]

    def __call__(self, inputs: Arrays) -> Arrays:
        with self.stream.active():
            self.stream.synchronize()  # An interrupted call may have left copies from pinned memory in flight.
            given = {name: values.shape for name, values in inputs.items()}
            host = {
                name: np.ndarray(shape, self._types[name], self._memory[name].host)
                for name, shape in self._reserve(given).items()
            }
            for name, values in inputs.items():
                host[name][...] = values
                self._memory[name].upload(0, values.nbytes)
            self.engine.run(**given)
            for name in self._outputs:
                self._memory[name].download(host[name].nbytes)
            self.stream.synchronize()
            return {name: host[name].copy() for name in self._outputs}
