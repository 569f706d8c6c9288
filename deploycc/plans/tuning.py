"""Tile sizes and warps for each GPU architecture. `python -m bench.kernels --sweep` writes the table.

A plan has one grid for all its kernel images, so it is written with one architecture's choices. They change only
its speed: it still runs, with the same results, on every architecture that it is compiled for.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path

TABLE = Path(__file__).with_name("tuned.json")  # By sm, then by launch, then by tile dimension or "warps".

Choices = Mapping[str, Mapping[str, int]]


@dataclass(frozen=True)
class Tuning:
    choices: Choices
    offered: dict[str, dict[str, tuple[int, ...]]] = field(default_factory=dict)  # What plans have asked for.

    def choose(self, launch: str, name: str, options: Sequence[int]) -> int:
        """The first option is the default. A choice that a plan of these shapes does not offer is passed over."""
        self.offered.setdefault(launch, {})[name] = tuple(options)
        chosen = self.choices.get(launch, {}).get(name, options[0])
        return chosen if chosen in options else options[0]


_current: ContextVar[Tuning | None] = ContextVar("tuning", default=None)


def current() -> Tuning:
    return _current.get() or Tuning({})


@contextmanager
def tuned(choices: Choices) -> Iterator[Tuning]:
    """Plans that are written inside take these choices."""
    tuning = Tuning(choices)
    token = _current.set(tuning)
    try:
        yield tuning
    finally:
        _current.reset(token)


def choices_for(architectures: Sequence[int], local: int | None = None) -> Choices:
    """Those of this machine's GPU if it is among `architectures`, and otherwise of the newest that has any."""
    table = json.loads(TABLE.read_text())
    wanted = [local] if local in architectures else sorted(architectures, reverse=True)
    return next((table[str(sm)] for sm in wanted if str(sm) in table), {})
