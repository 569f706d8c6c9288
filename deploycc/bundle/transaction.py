"""Change a bundle all at once, so that a failure or a kill at any point leaves it whole.

New files and the new manifest are written to a hidden folder in the bundle. Renaming that folder commits
them. They are then moved into place, by this process or, if it is killed, by the next that opens the bundle.
Files that the manifest does not list belong to the user, and are left alone.
"""

import errno
import fcntl
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from deploycc.bundle.manifest import MANIFEST
from deploycc.errors import DeployccError, InputError
from deploycc.files import MIB, check_utf8

_STAGING = ".staging"
_COMMITTED = ".committed"


def _listed_files(folder: Path) -> set[str] | None:
    """The files that the folder's manifest lists, or None if it has none of ours."""
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        return set(manifest["files"]) if {"format_version", "family"} <= manifest.keys() else None
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError):
        return None


@contextmanager
def _locked(folder: Path, *, wait: bool) -> Iterator[int]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except BlockingIOError:
            raise InputError(f"Another deploycc command is writing {folder}. Wait for it to end.") from None
        yield descriptor
    finally:
        os.close(descriptor)


def _move_into_place(folder: Path) -> None:
    """Safe to repeat from any point, because the manifest moves last."""
    committed = folder / _COMMITTED
    if committed.is_symlink() or not committed.is_dir():
        return
    if (new := _listed_files(committed)) is not None:
        obsolete = (_listed_files(folder) or set()) - new
        for file in folder.iterdir():
            if file.name in obsolete:
                file.unlink()
        for file in sorted(committed.iterdir(), key=lambda file: file.name == MANIFEST):
            file.replace(folder / file.name)
    shutil.rmtree(committed)


def finish_interrupted(folder: Path) -> None:
    if (folder / _COMMITTED).exists():
        with _locked(folder, wait=True):
            _move_into_place(folder)


def check_destination(path: Path) -> None:
    """Refuse to write over anything but a bundle or an empty folder."""
    check_utf8(path.resolve())
    if not path.exists():
        return
    if not path.is_dir() or (
        _listed_files(path) is None and {file.name for file in path.iterdir()} - {_STAGING, _COMMITTED}
    ):
        raise InputError(f"{path} exists and is not a bundle, so it is left alone. Choose a new or empty folder.")


def _out_of_room(error: BaseException, folder: Path) -> bool:
    """PyTorch, TensorRT and worker processes report a full disk in words of their own, so the disk is asked too."""
    full = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    return full or (folder.exists() and shutil.disk_usage(folder).free < MIB)


@contextmanager
def transaction(path: Path) -> Iterator[Path]:
    """Yields a folder for the new manifest and the files that change. The bundle is made if it is new."""
    check_destination(path)
    path = path.resolve()
    folder = path if path.exists() else path.with_name(f".{path.name}.partial")
    staging = folder / _STAGING
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot create {path}: {error.strerror}. Choose another place.") from None
    with _locked(folder, wait=False) as descriptor:
        try:
            _move_into_place(folder)
            shutil.rmtree(staging, ignore_errors=True)
            staging.mkdir()
            yield staging
            ours = {MANIFEST, *(_listed_files(folder) or ())}
            for file in staging.iterdir():
                if file.name not in ours and os.path.lexists(folder / file.name):
                    raise InputError(f"{path / file.name} is a file of yours, and deploycc needs its name. Move it.")
                with file.open("rb") as written:
                    os.fsync(written.fileno())
            staging.rename(folder / _COMMITTED)
            os.fsync(descriptor)
            _move_into_place(folder)
            if folder != path:
                folder.rename(path)
        except Exception as error:
            if not isinstance(error, InputError) and _out_of_room(error, folder):
                raise DeployccError(f"There is no room to write {path}. Free some, and run this again.") from error
            raise
        finally:
            shutil.rmtree(staging if folder == path else folder, ignore_errors=True)
