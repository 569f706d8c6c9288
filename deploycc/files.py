"""Reading and writing users' files."""

import hashlib
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from deploycc.errors import InputError

StrPath = str | os.PathLike[str]
MIB = 2**20


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def check_size(path: StrPath, what: str, size: int, limit: int) -> None:
    if size > limit:
        raise InputError(
            f"The {what} {path} holds {-(-size // MIB):,} MiB, and the limit is {limit // MIB:,} MiB. "
            "Check that it is the right file, or leave out what is not needed."
        )


def check_utf8(path: Path) -> None:
    """For a path that goes to ONNX's libraries, which take only text."""
    try:
        str(path).encode()
    except UnicodeEncodeError:
        raise InputError(f"The path {path} is not UTF-8, so ONNX cannot open it. Rename that folder.") from None


def read_text(path: StrPath, what: str, limit: int = 16 * MIB) -> str:
    try:
        check_size(path, what, Path(path).stat().st_size, limit)
        return Path(path).read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"Cannot read the {what} {path}: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError:
        raise InputError(f"The {what} {path} is not UTF-8 text. Save it as UTF-8.") from None


def is_stream(path: Path) -> bool:
    return path.exists() and not path.is_file() and not path.is_dir()


@contextmanager
def replacing(path: StrPath) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` only once the block has written it whole."""
    target = Path(path)
    if is_stream(target):  # A pipe or a device: /dev/stdout.
        with target.open("wb") as stream:
            yield stream
        return
    target = target.resolve()
    if target.is_dir():
        raise InputError(f"Cannot write {path}: it is a folder. Choose another name.")
    partial = target.with_name(f".deploycc-{secrets.token_hex(8)}.partial")  # The target's name may be the longest.
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        partial.touch()
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Choose another place.") from None
    try:
        with partial.open("wb") as file:
            if target.exists():  # A private file stays private.
                shutil.copymode(target, partial)
            yield file
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
