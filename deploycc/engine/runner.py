"""Run an engine on fixed device buffers, replaying one CUDA graph for each input shape."""

import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from deploycc.bundle.manifest import Engine
from deploycc.bundle.store import AnyBundle
from deploycc.cuda import DeviceMemory, Gpu, Graph, Stream
from deploycc.engine.libraries import TITLES, ContextFactory, import_library
from deploycc.engine.plugin import register_plugin
from deploycc.errors import DeployccError, UnavailableError

_MAX_SHAPES = 64  # Photos of every aspect ratio give about 40 canvases.

Shapes = tuple[tuple[str, tuple[int, ...]], ...]


class EngineRunner:
    """Make and use it while its stream is active."""

    def __init__(
        self, bundle: AnyBundle, record: Engine, gpu: Gpu, stream: Stream, addresses: Mapping[str, int]
    ) -> None:
        trt = import_library(record.library)
        register_plugin(record.library)
        self._logger = _error_logger(trt)
        self._runtime = trt.Runtime(self._logger)
        self._engine = self._runtime.deserialize_cuda_engine(bundle.file(record.engine).read_bytes())
        if self._engine is None:
            title = TITLES[record.library]
            raise UnavailableError(
                f"{record.engine} was built with {title} {record.version} for {record.targets}, and does not load "
                f"with {title} {trt.__version__} on {gpu}: {self._logger.said()}. Rebuild it here with "
                f"`deploycc build-engine {bundle.folder} --precision {record.precision}`."
            )
        self.library, self._stream, self._addresses = record.library, stream, addresses
        self._capture = record.capturable or (record.plugins > 0 and bundle.manifest.family != "tensors")
        self._new_context = ContextFactory(record.library, self._engine)
        self._memory = DeviceMemory(stream, self._engine.device_memory_size_v2)
        # A graph is valid only while its context is left as it was, so each shape has its own context.
        self._ready: OrderedDict[Shapes, tuple[Any, Callable[[], None]]] = OrderedDict()

    @property
    def captured(self) -> bool:
        """Whether runs replay CUDA graphs."""
        return self._capture

    def bind(self, addresses: Mapping[str, int]) -> None:
        """Use other buffers from now on. The stream must be idle."""
        self._addresses = addresses
        self._ready.clear()

    def output_shapes(self, shapes: Mapping[str, tuple[int, ...]], names: Iterable[str]) -> dict[str, tuple[int, ...]]:
        """For inputs of these shapes. A size that depends on their values is -1."""
        context = self._shaped_context(shapes)
        return {name: tuple(context.get_tensor_shape(name)) for name in names}

    def run(self, /, **shapes: tuple[int, ...]) -> None:
        """Queue one run, with inputs of these shapes."""
        key = tuple(shapes.items())
        if key not in self._ready:
            if len(self._ready) == _MAX_SHAPES:
                self._stream.synchronize()
                self._ready.popitem(last=False)
            self._ready[key] = self._prepare(shapes)
        self._ready.move_to_end(key)
        self._ready[key][1]()

    def run_again(self) -> None:
        """Queue the latest run once more, on what its buffers hold."""
        self._ready[next(reversed(self._ready))][1]()

    def profile_again(self, profiler: Any) -> None:
        """As `run_again`, on a context of its own that reports each layer's time to an `IProfiler`, and wait."""
        context, enqueue = self._prepare(dict(next(reversed(self._ready))), capture=False)
        enqueue()  # The first run of a context does set-up.
        self._stream.synchronize()
        context.profiler = profiler
        enqueue()
        self._stream.synchronize()

    def _shaped_context(self, shapes: Mapping[str, tuple[int, ...]]) -> Any:
        context = self._new_context()
        _require(self._logger, context is not None, "create an execution context")
        for name, shape in shapes.items():
            _require(self._logger, context.set_input_shape(name, shape), f"give {name} the shape {shape}")
        return context

    def _prepare(
        self, shapes: Mapping[str, tuple[int, ...]], *, capture: bool = True
    ) -> tuple[Any, Callable[[], None]]:
        context, logger, stream = self._shaped_context(shapes), self._logger, self._stream

        def enqueue() -> None:
            _require(logger, context.execute_async_v3(stream.handle), "run the engine")

        context.set_device_memory(self._memory.address, self._memory.size)
        for name, address in self._addresses.items():
            _require(logger, context.set_tensor_address(name, address), f"bind {name}")
        if capture and self._capture:
            enqueue()  # The first run after a change of shape does set-up that cannot be captured.
            stream.synchronize()
            try:
                return context, Graph(stream, enqueue).replay
            except DeployccError as error:
                warnings.warn(f"The engine runs without CUDA graphs, so more slowly: {error}", stacklevel=1)
                self._capture = False
        return context, enqueue


def _require(logger: Any, succeeded: object, action: str) -> None:
    if not succeeded:
        raise DeployccError(f"TensorRT could not {action}: {logger.said()}.")


def _error_logger(trt: Any) -> Any:
    """TensorRT reports why a call failed only through its logger."""

    class Logger(trt.ILogger):
        def __init__(self) -> None:
            trt.ILogger.__init__(self)
            self.errors: list[str] = []

        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(trt.ILogger.Severity.ERROR):
                self.errors.append(message.rstrip(". \n"))

        def said(self) -> str:
            errors, self.errors = self.errors, []
            return "; ".join(errors[:3]) or "it gave no reason"

    return Logger()
