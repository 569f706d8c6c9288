"""The minute bundle that `make_kept_bundle` made. It costs no export, so tests of files and faults use it too."""

from pathlib import Path

KEPT = Path(__file__).parents[1] / "kept"
BUNDLE, PICTURE = KEPT / "format-1/bundle", KEPT / "format-1/picture.png"


def content(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}
