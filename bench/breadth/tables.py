"""The breadth benchmark's results as Markdown."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from bench.commands import markdown
from deploycc.benchmark.table import figure

Models = Mapping[str, Mapping[str, Any]]


def _beside(cell: Mapping[str, Any]) -> str:
    differs = f", {cell['unmatched']} unmatched" * bool(cell["unmatched"])
    return f"{figure(cell['ours'])} ({cell['source'] / cell['ours']:.1f}x{differs})"


def _grid(title: str, models: Models, part: str, show: Callable[[str, Any], str]) -> str:
    columns = [*dict.fromkeys(column for each in models.values() for column in each.get(part) or ())]
    rows = (
        [name, *(show(column, cell) if (cell := each[part].get(column)) else "-" for column in columns)]
        for name, each in models.items()
        if each.get(part)
    )
    return f"{title}:\n\n{markdown(['Model', *columns], rows)}" if columns else ""


def tables(models: Models) -> Iterator[str]:
    speedup = "with the speed-up over the source model"
    yield _grid("Commands, in seconds", models, "commands", lambda _, cell: figure(cell["seconds"]))
    yield _grid(f"Pixels to masks by photo size, in ms, {speedup}", models, "sizes", lambda _, cell: _beside(cell))
    yield _grid("Pixels to COCO records by photo size, in ms", models, "sizes", lambda _, cell: figure(cell["json"]))
    yield _grid(
        f"Images a second by batch size, {speedup}",
        models,
        "batches",
        lambda batch, cell: f"{figure(1e3 * int(batch) / cell['ours'])} ({cell['source'] / cell['ours']:.1f}x)",
    )
    yield _grid(
        f"Detections, and ms from pixels to masks, {speedup}",
        models,
        "crowds",
        lambda _, cell: f"{cell['detections']}: {_beside(cell)}",
    )
    yield _grid(
        "Pasting / full-size masks / COCO records by number of detections, in ms on the host",
        models,
        "after_the_model",
        lambda _, cell: " / ".join(map(figure, cell.values())),
    )
    yield _grid(
        "Share of time outside the dense layers", models, "stages", lambda _, cell: f"{cell['outside_dense_share']:.0%}"
    )
    yield _grid("The C++ example by photo size, in ms", models, "cpp", lambda _, cell: figure(cell["p50_ms"]))
    title = "A folder of 1080p JPEG files, in ms an image. `waiting` is the decoding that inference did not hide"
    yield _grid(title, models, "folder", lambda _, cell: str(cell) if isinstance(cell, int) else figure(cell))
