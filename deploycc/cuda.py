"""The little of the CUDA driver API that deploycc uses: the GPU, memory, a stream and graphs."""

import ctypes
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from cuda.bindings import driver
from numpy.typing import NDArray

from deploycc.errors import DeployccError, UnavailableError, first_line


def call(function: Callable[..., Any], *args: Any) -> Any:
    """Call the driver. Returns its result, if it has one, and raises on failure."""
    status, *results = function(*args)
    if status != driver.CUresult.CUDA_SUCCESS:
        raise DeployccError(f"{function.__name__} failed with {status.name}.")
    return results[0] if results else None


def architecture(device: Any) -> int:
    attributes = driver.CUdevice_attribute
    major = call(driver.cuDeviceGetAttribute, attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device)
    minor = call(driver.cuDeviceGetAttribute, attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device)
    return 10 * major + minor


class Gpu(NamedTuple):
    device: Any
    name: str
    sm: int

    def __str__(self) -> str:
        return f"{self.name} (sm {self.sm})"


def require_gpu() -> Gpu:
    """The first GPU that CUDA_VISIBLE_DEVICES lets through."""
    try:
        call(driver.cuInit, 0)
        device = call(driver.cuDeviceGet, 0)
    except (DeployccError, RuntimeError, OSError) as error:
        cause = first_line(error).rstrip(".") if isinstance(error, DeployccError) else "no NVIDIA driver was found"
        raise UnavailableError(f"There is no usable NVIDIA GPU ({cause}).") from None
    return Gpu(device, call(driver.cuDeviceGetName, 256, device).split(b"\0")[0].decode(), architecture(device))


def find_gpu() -> Gpu | None:
    try:
        return require_gpu()
    except UnavailableError:
        return None


class Stream:
    """A stream in the GPU's primary context, which TensorRT and PyTorch share. It owns what is made on it."""

    def __init__(self, gpu: Gpu) -> None:
        self._context = call(driver.cuDevicePrimaryCtxRetain, gpu.device)
        self._lock = threading.RLock()
        with self.active():
            self.handle = int(call(driver.cuStreamCreate, driver.CUstream_flags.CU_STREAM_NON_BLOCKING.value))
        self.release_with(self, driver.cuStreamDestroy, self.handle)

    @contextmanager
    def active(self) -> Iterator[None]:
        """Make the context current on this thread, and keep other threads off the stream."""
        with self._lock:
            call(driver.cuCtxPushCurrent, self._context)
            try:
                yield
            finally:
                driver.cuCtxPopCurrent()

    def release_with(self, owner: object, release: Callable[[Any], Any], handle: Any) -> None:
        """Call `release(handle)` when `owner` is collected. At exit, the driver frees everything itself."""
        weakref.finalize(owner, _release, self._context, release, handle).atexit = False

    def synchronize(self) -> None:
        call(driver.cuStreamSynchronize, self.handle)


def _release(context: Any, release: Callable[[Any], Any], handle: Any) -> None:
    driver.cuCtxPushCurrent(context)
    release(handle)
    driver.cuCtxPopCurrent()


class DeviceMemory:
    def __init__(self, stream: Stream, size: int) -> None:
        self.size = size
        self.address = int(call(driver.cuMemAlloc, max(size, 1)))
        stream.release_with(self, driver.cuMemFree, self.address)


class MirroredMemory(DeviceMemory):
    """Device memory and a pinned twin, `host`. Copies between them are asynchronous."""

    def __init__(self, stream: Stream, size: int) -> None:
        super().__init__(stream, size)
        self._stream = stream
        self._pinned = int(call(driver.cuMemHostAlloc, max(size, 1), 0))
        stream.release_with(self, driver.cuMemFreeHost, self._pinned)
        self.host: NDArray[np.uint8] = np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(self._pinned))

    def upload(self, start: int, size: int) -> None:
        call(driver.cuMemcpyHtoDAsync, self.address + start, self._pinned + start, size, self._stream.handle)

    def download(self, size: int, source: DeviceMemory | None = None) -> None:
        call(driver.cuMemcpyDtoHAsync, self._pinned, (source or self).address, size, self._stream.handle)


class Graph:
    """What `enqueue` puts on the stream, captured once to be replayed with one call."""

    def __init__(self, stream: Stream, enqueue: Callable[[], None]) -> None:
        self._stream = stream
        call(
            driver.cuStreamBeginCapture,
            stream.handle,
            driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL,
        )
        try:
            enqueue()
        finally:
            graph = call(driver.cuStreamEndCapture, stream.handle)
        self._executable = call(driver.cuGraphInstantiate, graph, 0)
        call(driver.cuGraphDestroy, graph)
        stream.release_with(self, driver.cuGraphExecDestroy, self._executable)

    def replay(self) -> None:
        call(driver.cuGraphLaunch, self._executable, self._stream.handle)
