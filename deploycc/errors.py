"""The errors that deploycc raises on purpose. Each message names the cause and the cure."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pydantic import ValidationError

# Control characters, those that reorder a line, and the bytes of a file name that are not UTF-8.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: object, keep: str = "\n\t") -> str:
    """Text that a terminal shows and does not obey. For a name, which must stay on its line, `keep` nothing."""
    return _UNPRINTABLE.sub(lambda odd: odd[0] if odd[0] in keep else ascii(odd[0])[1:-1], str(text))


class DeployccError(Exception):
    """A job or a check failed."""

    exit_status = 1

    def __str__(self) -> str:
        return printable(super().__str__())  # Messages quote users' names.


class InputError(DeployccError):
    """A file, an option or a model cannot be used as given."""

    exit_status = 2


class UnavailableError(InputError):
    """This machine or this bundle lacks something that a backend needs."""


class SkippedImagesError(InputError):
    """Some images could not be used. `report` is the result on the rest, unless that was written to files."""

    def __init__(self, problems: Sequence[InputError], total: int, report: Any = None) -> None:
        super().__init__(problems, total)
        self.problems, self.total, self.report = problems, total, report

    def __str__(self) -> str:
        return "\n".join([f"{len(self.problems)} of {self.total} images were skipped.", *map(str, self.problems)])


def first_line(error: BaseException) -> str:
    """The gist of another library's exception, for quoting in our own message."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def invalid_fields(error: "ValidationError") -> str:
    """Pydantic's findings on one line."""
    return "; ".join(
        ": ".join(filter(None, [".".join(map(str, problem["loc"])), problem["msg"]])) for problem in error.errors()[:5]
    )
