"""Open a bundle, and describe the files that go into one."""

import json
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, Self, TypeVar

from pydantic import ValidationError

from deploycc import __version__
from deploycc.bundle.manifest import FORMAT_VERSION, MANIFEST, AnyManifest, FileEntry, Manifest, TensorManifest
from deploycc.bundle.transaction import finish_interrupted
from deploycc.errors import DeployccError, InputError, invalid_fields
from deploycc.files import StrPath, check_utf8, read_text, sha256

M = TypeVar("M", Manifest, TensorManifest)

_FORM_FIELDS = {
    "box_masks": "mask_size",
    "map_masks": "mask_stride",
    "polygons": "rays",
    "segments": "things",
    "keypoints": "keypoints",
}


@dataclass(frozen=True)
class _Folder(Generic[M]):
    folder: Path
    manifest: M

    def file(self, name: str) -> Path:
        """The path of one of the bundle's files, once its content is checked against the manifest."""
        if problem := self.problem(name):
            raise InputError(f"{self.folder / name} is {problem}. Copy or export the bundle again.")
        return self.folder / name

    def problem(self, name: str) -> str | None:
        """What is wrong with a file, if anything. One that a later command has replaced is not called damaged."""
        if (entry := self.manifest.files.get(name)) is None:
            return "missing"
        path, intact = self.folder / name, False
        with suppress(FileNotFoundError):
            before = path.stat()
            intact = path.is_file() and before.st_size == entry.bytes and sha256(path) == entry.sha256
            if intact and os.path.samestat(before, path.stat()):  # Hashing takes long enough for a write to end.
                return None
        if open_bundle(self.folder).manifest.files.get(name) != entry:
            raise DeployccError(f"Another command changed {self.folder} while it was being read. Open it again.")
        if not path.is_file():
            return "missing"
        return None if intact else "damaged: its hash differs from the manifest's"


class Bundle(_Folder[Manifest]):
    """That of a detection or segmentation model."""

    @classmethod
    def open(cls, path: StrPath) -> Self:
        if isinstance(opened := open_bundle(path), cls):
            return opened
        raise InputError(
            f"{path} is a tensor bundle: it returns raw tensors, and this needs a detector's. Run it with "
            "`deploycc run`, or give its engine to any TensorRT program, such as trtexec or Triton."
        )


class TensorBundle(_Folder[TensorManifest]):
    """That of a model with raw tensors in and out."""

    @classmethod
    def open(cls, path: StrPath) -> Self:
        if isinstance(opened := open_bundle(path), cls):
            return opened
        raise InputError(f"{path} is a detector's bundle, not a tensor bundle. Run it with `deploycc predict`.")


AnyBundle = Bundle | TensorBundle


def open_bundle(path: StrPath) -> AnyBundle:
    folder = Path(path)
    check_utf8(folder)
    finish_interrupted(folder)
    if not (folder / MANIFEST).is_file():
        raise InputError(f"{folder} is not a bundle: it has no {MANIFEST}. Make one with `deploycc export`.")
    try:
        fields = json.loads(read_text(folder / MANIFEST, "manifest"))
        version = fields.get("format_version") if isinstance(fields, dict) else None
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise InputError(
                f"{folder} has format version {version}, and this deploycc reads up to {FORMAT_VERSION}. "
                "Upgrade deploycc."
            )
        if isinstance(fields, dict) and fields.get("family") == "tensors":
            return TensorBundle(folder, TensorManifest.model_validate(fields))
        return Bundle(folder, _coherent(Manifest.model_validate(fields)))
    except (ValueError, RecursionError) as error:
        cause = invalid_fields(error) if isinstance(error, ValidationError) else error
        raise InputError(
            f"{folder / MANIFEST} is damaged ({cause}). Copy the bundle again, or export to a new folder."
        ) from None


def _coherent(manifest: Manifest) -> Manifest:
    """No hash covers the manifest, and people edit it. These slips would otherwise fail in the middle of a run."""
    settings, largest = manifest.postprocess, manifest.preprocess.largest_canvas()
    if (needed := _FORM_FIELDS.get(settings.form)) and getattr(settings, needed) is None:
        raise ValueError(f"postprocess.{needed} is missing")
    if len(manifest.classes) <= manifest.first_label:
        raise ValueError("it names no classes")
    if any(side > most for side, most in zip(largest, manifest.limits.max_canvas, strict=True)):
        raise ValueError("it resizes images to more than its largest canvas")
    return manifest


def describe_file(path: Path, made_from: str, tools: str) -> FileEntry:
    made_by = f"deploycc {__version__}, {tools}"
    return FileEntry(sha256=sha256(path), bytes=path.stat().st_size, made_by=made_by, made_from=made_from)


def write_manifest(folder: Path, manifest: AnyManifest) -> None:
    (folder / MANIFEST).write_text(manifest.model_dump_json(indent=2) + "\n", encoding="utf-8")
