"""A job goes on without the images or samples that it cannot use, and fails only once it has its result."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TypeVar

from deploycc.errors import InputError, SkippedImagesError

K = TypeVar("K")
T = TypeVar("T")
R = TypeVar("R")


def attempt(read: Callable[[T], R], item: T) -> R | InputError:
    try:
        return read(item)
    except InputError as error:
        return error


class Skips:
    def __init__(self, total: int, *, patience: int | None = None) -> None:
        """If all `total` items fail, or the first `patience`, there is no result to wait for."""
        self._total, self._hopeless = total, min(total, patience or total)
        self.problems: list[InputError] = []

    def usable(self, results: Iterable[tuple[K, R | InputError]]) -> Iterator[tuple[K, R]]:
        for seen, (key, result) in enumerate(results, 1):
            if not isinstance(result, InputError):
                yield key, result
                continue
            self.problems.append(result)
            if len(self.problems) == seen == self._hopeless:
                self.refuse()

    def readable(self, items: Mapping[str, T], read: Callable[[T], R]) -> Iterator[tuple[str, R]]:
        return self.usable((name, attempt(read, item)) for name, item in items.items())

    def refuse(self) -> None:
        """Too little is left to go on with. If that is for skipping, say why."""
        if self.problems:
            raise InputError("\n".join(dict.fromkeys(map(str, self.problems))))

    def finish(self, report: R) -> R:
        """A result that leaves something out comes inside an error, so that it is never taken for whole."""
        if self.problems:
            raise SkippedImagesError(self.problems, self._total, report)
        return report
