"""Print and save what a job found."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Self, TypeVar

import click

from deploycc.errors import SkippedImagesError, printable

if TYPE_CHECKING:
    from deploycc.record import Record

R = TypeVar("R")


class Reports:
    """A block that runs jobs. If one has skipped images, the block still runs to its end, and then fails."""

    def __init__(self) -> None:
        self._skipped: SkippedImagesError | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        if self._skipped and failure:
            click.echo(self._skipped, err=True)
        elif self._skipped:
            raise self._skipped

    def of(self, job: Callable[[], R]) -> R:
        try:
            return job()
        except SkippedImagesError as error:
            self._skipped = error
            return error.report

    def show(self, job: Callable[[], R]) -> R:
        click.echo(printable(report := self.of(job)))
        return report


def save_report(report: Record, path: Path | None) -> None:
    from deploycc.files import replacing

    if path:
        with replacing(path) as file:
            file.write(report.model_dump_json(indent=2).encode() + b"\n")
