"""How much memory one row takes in a process that holds them all.

It is the peak while the row runs, less what is in use once the row has been freed. So it counts weights, buffers and
scratch, and leaves out the libraries and the other rows.
"""

import ctypes
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from cuda.bindings import driver

from deploycc.cuda import Stream, call


class Meter(ABC):
    def __init__(self) -> None:
        self._bytes = 0

    @abstractmethod
    def _settled(self) -> int:
        """The bytes in use once allocators have given back what they only cache."""

    @abstractmethod
    def _peak(self, work: Callable[[], object]) -> int: ...

    def watch(self, work: Callable[[], object]) -> None:
        """Count what `work` needs only while it runs."""
        self._settled()
        self._bytes += self._peak(work) - self._settled()

    @contextmanager
    def count_freed(self) -> Iterator[None]:
        """Count what the block frees, and discount what it keeps."""
        before = self._settled()
        yield
        self._bytes += before - self._settled()

    @property
    def mib(self) -> float | None:
        return max(self._bytes, 0) / 2**20


def resident(field: str = "VmRSS") -> int:
    """This process's resident bytes, or with VmHWM their peak."""
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


class HostMeter(Meter):
    _has_peak = True

    def _settled(self) -> int:
        ctypes.CDLL(None).malloc_trim(0)
        return resident()

    def _peak(self, work: Callable[[], object]) -> int:
        try:
            Path("/proc/self/clear_refs").write_text("5")  # Resets VmHWM.
        except OSError:  # Some containers' kernels lack it.
            self._has_peak = False
        work()
        return resident("VmHWM")

    @property
    def mib(self) -> float | None:
        return super().mib if self._has_peak else None


class GpuMeter(Meter):
    """It reads the whole GPU's use. PyTorch's allocator and our runtime keep all that they took, and so their peak."""

    def __init__(self, stream: Stream) -> None:
        super().__init__()
        self._stream = stream

    def _used(self) -> int:
        with self._stream.active():
            return -call(driver.cuMemGetInfo)  # The free bytes, negated: only differences are used.

    def _settled(self) -> int:
        torch.cuda.empty_cache()
        return self._used()

    def _peak(self, work: Callable[[], object]) -> int:
        work()
        return self._used()
