"""Clocks, and taking turns on them."""

import random
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np
from cuda.bindings import driver
from numpy.typing import NDArray

from deploycc.cuda import Stream, call

Key = TypeVar("Key")
Times = NDArray[np.float64]  # Milliseconds, round by round and within a round in the order of the inputs.
Clock = Callable[[Callable[[], object]], float]  # Does some work, and gives the milliseconds that it took.


def wall_clock(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return 1e3 * (time.perf_counter() - start)


class EventClock:
    """CUDA events on either side of the work. The stream is idle at first, so the host's part counts too."""

    def __init__(self, stream: Stream, handle: int | None = None) -> None:
        """`handle` is the stream that the work uses, if that is another in the same context, such as PyTorch's."""
        self._stream, self._handle = stream, stream.handle if handle is None else handle
        with stream.active():
            self._events = [call(driver.cuEventCreate, 0) for _ in range(2)]
        for event in self._events:
            stream.release_with(self, driver.cuEventDestroy, event)

    def __call__(self, work: Callable[[], object]) -> float:
        start, end = self._events
        with self._stream.active():
            call(driver.cuStreamSynchronize, self._handle)
            call(driver.cuEventRecord, start, self._handle)
            call(driver.cuEventSynchronize, start)  # Some drivers hold work back until it is waited for.
            work()
            call(driver.cuEventRecord, end, self._handle)
            call(driver.cuEventSynchronize, end)
            return call(driver.cuEventElapsedTime, start, end)


def take_turns(
    measures: Mapping[Key, Callable[[Any], float]], inputs: Sequence[Any], seconds: float, *, warm: bool = False
) -> dict[Key, Times]:
    """What each measure gives for each input, over whole rounds for at least `seconds`.

    Measures take turns, so drift hits all alike. Their order is shuffled, so none always inherits another's caches
    and spinning threads. Unless they are `warm`, a first round is left out.
    """
    times: dict[Key, list[float]] = {key: [] for key in measures}
    shuffled = partial(random.Random(0).sample, [*measures], len(measures))

    def one_round() -> None:
        for item in inputs:
            for key in shuffled():
                times[key].append(measures[key](item))

    if not warm:
        one_round()
    deadline = time.perf_counter() + seconds
    one_round()
    while measures and time.perf_counter() < deadline:
        one_round()
    return {key: np.array(values[0 if warm else len(inputs) :]) for key, values in times.items()}


def timed(run: Callable[[Any], object], clock: Clock = wall_clock) -> Callable[[Any], float]:
    return lambda item: clock(partial(run, item))


def interleave(
    contenders: Mapping[Key, Callable[[Any], object]], inputs: Sequence[Any], seconds: float
) -> dict[Key, Times]:
    """`take_turns` on the wall clock."""
    return take_turns({key: timed(run) for key, run in contenders.items()}, inputs, seconds)


def speedup(slower: Times, faster: Times) -> float:
    """The median ratio over pairs of calls on the same input."""
    calls = max(len(slower), len(faster))
    return float(np.median(np.resize(slower, calls) / np.resize(faster, calls)))
