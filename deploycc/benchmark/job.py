"""The job that every row does, and the check of its results."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from deploycc.benchmark.report import Check
from deploycc.benchmark.timing import EventClock
from deploycc.bundle.manifest import Precision
from deploycc.data.inputs import Arrays

Work = Callable[[], object]
Steps = dict[str, Callable[[Any], float]]  # Each gives its own milliseconds on one input.


@dataclass
class Calls:
    """One row's ways to run an input."""

    whole: Callable[[Any], object]  # From the host to the host.
    results: Callable[[Any], Any]  # The same, in the form that is checked.
    # Puts a batch of copies on the device, ready for the model, and gives the work of running only the model on them.
    engine: Callable[[Any, int], Work]
    batches: bool = True  # Whether it takes more than one.
    # Called after `results` with the same input and the source model's result: what the row's should be.
    expected: Callable[[Any, Any], Any] = field(default=lambda _, usual: usual)


class Job(ABC):
    """`loaded` is what `deploycc.load` returns, and `source` is the source model of that kind of bundle."""

    title: str
    inputs: Sequence[Any]
    max_batch: int
    made_up = False  # Whether the inputs are random numbers.

    @abstractmethod
    def of_source(self, source: Any) -> Calls: ...

    @abstractmethod
    def of_bundle(self, loaded: Any) -> Calls: ...

    @abstractmethod
    def check(self, source: Any, expected: Sequence[Any], actual: Sequence[Any], precision: Precision) -> Check: ...

    @abstractmethod
    def feed(self, item: Any) -> Arrays:
        """What the portable model takes for one input."""

    @abstractmethod
    def gpu_backend(self, loaded: Any) -> Any:
        """What has the `stream` and the `engine` of a bundle that is loaded on TensorRT."""

    @abstractmethod
    def steps_around(self, loaded: Any) -> tuple[Steps, Steps]:
        """The runtime's work before the model, and after it."""


def replay(backend: Any) -> None:
    """Queue an engine's latest run again."""
    with backend.stream.active():
        backend.engine.run_again()


def beyond_engine(backend: Any, run: Callable[[Any], object]) -> Callable[[Any], float]:
    """The milliseconds that `run` takes on an input, less those of its engine."""
    clock = EventClock(backend.stream)
    return lambda item: max(clock(partial(run, item)) - clock(partial(replay, backend)), 0)
