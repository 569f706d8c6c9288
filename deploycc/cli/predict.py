"""The `predict` command."""

from __future__ import annotations

from collections import Counter
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import click

from deploycc.cli import options
from deploycc.errors import InputError, printable

if TYPE_CHECKING:
    from deploycc.bundle.manifest import Precision
    from deploycc.runtime.predictor import Predictor

_SHOWN_SCORE = 0.5


@click.command()
@options.bundle
@click.argument("images", metavar="IMAGE|DIR...", nargs=-1, required=True, type=options.PATH)
@options.json_file
@click.option(
    "--panoptic",
    type=click.Path(path_type=Path, dir_okay=False),
    help="Write COCO panoptic JSON to this file, and PNGs into a folder of the same name.  "
    "[default for a panoptic model: beside --json, as NAME.panoptic.json]",
)
@click.option("--overlay", type=options.PATH, metavar="DIR", help="Draw the detections into pictures here.")
@click.option(
    "--show-score",
    type=click.FloatRange(0, 1),
    default=_SHOWN_SCORE,
    show_default=True,
    help="The least score that is drawn and named. The JSON has every detection.",
)
@options.run
@options.source
def predict(
    bundle: Path,
    images: tuple[Path, ...],
    json_file: Path | None,
    panoptic: Path | None,
    overlay: Path | None,
    show_score: float,
    backend: str | None,
    precision: Precision | None,
    source: str | None,
    weights: Path | None,
) -> None:
    """Find objects in images."""
    from deploycc.bundle.store import Bundle
    from deploycc.data.images import find_images
    from deploycc.runtime.predictor import load_detector

    files, model = find_images(images), options.torch_source(bundle, backend, source, weights)
    predictor = load_detector(Bundle.open(bundle), backend, precision, source=model)
    predict_files(predictor, files, json_file, overlay, show_score, panoptic)


def predict_files(
    predictor: Predictor,
    files: dict[str, Path],
    json_file: Path | None,
    overlay: Path | None,
    show_score: float = _SHOWN_SCORE,
    panoptic: Path | None = None,
) -> None:
    """An image that cannot be used is named and skipped, and the command fails once the rest are done."""
    from deploycc.bundle.manifest import MANIFEST
    from deploycc.data.images import OVERLAY_SUFFIX, SUFFIXES, contained
    from deploycc.files import is_stream, replacing
    from deploycc.runtime.coco import results_file
    from deploycc.runtime.overlay import draw_overlay
    from deploycc.runtime.panoptic import panoptic_file
    from deploycc.skips import Skips

    things = predictor.bundle.manifest.postprocess.things
    if things is None and panoptic:
        raise InputError("--panoptic is for a panoptic model, and this one finds instances. Use --json.")
    if things is not None and json_file and json_file.suffix:  # /dev/stdout has nothing beside it.
        panoptic = panoptic or json_file.with_suffix(".panoptic.json")
    for target in filter(None, (json_file, panoptic)):  # As after `--json *.jpg`.
        if target.suffix.lower() in SUFFIXES or target.resolve() == (predictor.bundle.folder / MANIFEST).resolve():
            raise InputError(f"JSON would replace {target}, which is named as an input is. Choose another name.")
    say = partial(click.echo, err=bool(json_file and is_stream(json_file)))  # A pipe gets the JSON alone.
    say(f"Predicting with {predictor}")
    skips = Skips(len(files))
    with ExitStack() as stack:
        writers = [stack.enter_context(results_file(json_file, files))] if json_file else []
        if panoptic and things is not None:
            writers.append(stack.enter_context(panoptic_file(panoptic, files, predictor.classes, things)))
        for name, (frame, found) in skips.usable(zip(files, predictor.stream([*files.values()]), strict=True)):
            shown = Counter(predictor.classes[label] for label in found.labels[found.scores >= show_score])
            summary = ", ".join(f"{count} {label}" for label, count in shown.most_common()) or "none"
            say(printable(f"{name}: {len(found)} detections; from {show_score} up: {summary}", keep=""))
            for add in writers:
                add(name, found)
            if overlay:
                with replacing(overlay / f"{contained(name)}{OVERLAY_SUFFIX}") as file:
                    draw_overlay(frame.pixels, found, predictor.classes, show_score).save(file, "PNG", compress_level=1)
    for written in filter(None, (json_file, panoptic, overlay)):
        say(printable(f"Wrote {written}"))
    skips.finish(None)
