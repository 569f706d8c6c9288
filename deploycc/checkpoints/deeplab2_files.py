"""Find and read a TensorFlow checkpoint: `PREFIX.index` and `PREFIX.data-*`, loose or in a .tar.gz archive."""

import importlib.util
import shutil
import tarfile
import tempfile
import zlib
from pathlib import Path, PurePosixPath
from typing import Any

from numpy.typing import NDArray

from deploycc.errors import InputError, first_line
from deploycc.worker import Worker

_ARCHIVES = (".tar.gz", ".tgz")
_INDEX, _DATA = ".index", ".data-"
_VALUE = "/.ATTRIBUTES/VARIABLE_VALUE"


def _is_archive(path: Path) -> bool:
    return path.name.endswith(_ARCHIVES) and path.is_file()


def _indexes(path: Path) -> list[Path]:
    """The index files that the path could mean."""
    if path.is_dir():
        return sorted(file for file in path.glob(f"*{_INDEX}") if not file.name.startswith("."))
    index = path.parent / (path.name.removesuffix(_INDEX).partition(_DATA)[0] + _INDEX)
    return [index] if index.is_file() else []


def is_checkpoint(path: Path) -> bool:
    """Whether this is a checkpoint's prefix, one of its files, its folder, or an archive."""
    return _is_archive(path) or bool(_indexes(path))


def _locate(path: Path, shown: Path) -> tuple[Path, list[Path]]:
    """The prefix and the data files."""
    prefixes = [index.with_suffix("") for index in _indexes(path)]
    if not prefixes:
        raise InputError(f"{shown} holds no TensorFlow checkpoint. Give one with a {_INDEX} file and {_DATA}* files.")
    if len(prefixes) > 1:
        names = ", ".join(prefix.name for prefix in prefixes)
        cure = "Give" if path == shown else "Unpack it, and give"
        raise InputError(f"{shown} holds several checkpoints: {names}. {cure} the path of one.")
    (prefix,) = prefixes
    data = [file for file in prefix.parent.iterdir() if file.name.startswith(prefix.name + _DATA)]
    if not data:
        raise InputError(f"{shown} lacks the weights, {prefix.name}{_DATA}*. Put them beside {prefix.name}{_INDEX}.")
    return prefix, sorted(data)


def weights_file(path: Path) -> Path:
    """The file to hash: the archive, or else the largest data file."""
    return path if _is_archive(path) else max(_locate(path, path)[1], key=lambda file: file.stat().st_size)


def unpack(path: Path, folder: Path) -> None:
    """Only the checkpoint's own files, and by their last name alone, so that nothing lands outside the folder."""
    try:
        with tarfile.open(path, "r|*") as archive:
            for member in archive:
                name = PurePosixPath(member.name).name
                wanted = member.isfile() and (name.endswith(_INDEX) or _DATA in name) and not name.startswith(".")
                if wanted and (content := archive.extractfile(member)):
                    if (folder / name).exists():
                        raise InputError(f"{path} holds several files named {name}. Unpack it, and give one of them.")
                    with (folder / name).open("wb") as file:
                        shutil.copyfileobj(content, file)
    except (tarfile.TarError, zlib.error, EOFError, OSError) as error:
        raise InputError(f"{path} cannot be unpacked ({first_line(error)}). Copy or download it again.") from None


def read_variables(path: Path) -> dict[str, NDArray[Any]]:
    """Every variable by its path of attributes, except an optimiser's slots."""
    if importlib.util.find_spec("tensorflow") is None:
        raise InputError(
            f"{path} is a TensorFlow checkpoint, and reading one needs TensorFlow. "
            "Install it with `pip install 'deploycc[deeplab]'`."
        )
    with tempfile.TemporaryDirectory() as folder:
        if _is_archive(path):
            unpack(path, Path(folder))
        prefix, _ = _locate(Path(folder) if _is_archive(path) else path, path)
        # TensorFlow and Triton each bring their own LLVM, and can crash a process that loads both.
        with Worker("TensorFlow", {"CUDA_VISIBLE_DEVICES": ""}) as worker:
            return worker.call(f"{__name__}:read_in_tensorflow", prefix.resolve(), path)


def read_in_tensorflow(prefix: Path, shown: Path) -> dict[str, NDArray[Any]]:
    """Runs in a child process."""
    import tensorflow as tf

    try:
        reader = tf.train.load_checkpoint(str(prefix))
        keys = [key for key in reader.get_variable_to_shape_map() if key.endswith(_VALUE)]
        return {key.removesuffix(_VALUE): reader.get_tensor(key) for key in keys if ".OPTIMIZER_SLOT" not in key}
    except (tf.errors.OpError, IndexError, RuntimeError, ValueError) as error:
        raise InputError(f"{shown} is damaged or incomplete ({first_line(error)}). Copy it again.") from None
