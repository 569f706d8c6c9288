"""Progress on stderr. It is silent until the command line turns it on."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from rich.console import Console
from rich.text import Text

from deploycc.errors import printable

T = TypeVar("T")

# Markup is off so that file and class names stay text.
console = Console(stderr=True, quiet=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def note(text: str) -> None:
    console.print(printable(text))


@contextmanager
def step(title: str) -> Iterator[Callable[[str], None]]:
    """Show a running step and then its time. Yields a function that sets the detail shown beside it."""
    start, title = time.perf_counter(), printable(title)
    if console.is_terminal and not console.quiet:
        with console.status(Text(title)) as status:
            yield lambda detail: status.update(Text(f"{title}: {printable(detail)}"))
        console.print(f"{title} ({time.perf_counter() - start:.1f} s)")
        return

    shown = start

    def log(detail: str) -> None:
        nonlocal shown
        if time.perf_counter() - shown > 5:  # A log gets a sign of life, not every update.
            shown = time.perf_counter()
            console.print(f"  {printable(detail)}")

    console.print(f"{title} ...")
    yield log
    console.print(f"  done in {time.perf_counter() - start:.1f} s")


def track(items: Iterable[T], title: str, total: int) -> Iterator[T]:
    """`items`, as a step that counts them."""
    with step(title) as detail:
        for done, item in enumerate(items, 1):
            yield item
            detail(f"{done} of {total}")
