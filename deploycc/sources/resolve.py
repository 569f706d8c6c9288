"""Turn the MODEL that a user names into a source model."""

import copy
import importlib.util
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import NamedTuple

from pydantic import ValidationError
from torch import Tensor, nn

from deploycc import builtin
from deploycc.bundle.manifest import Origin
from deploycc.checkpoints import deeplab2_files
from deploycc.checkpoints.read import Checkpoint
from deploycc.errors import InputError, first_line, invalid_fields
from deploycc.files import StrPath, sha256
from deploycc.sources.base import Source
from deploycc.sources.families import FAMILIES, NAMES

_SUPPORTED = "deploycc supports " + "; ".join(family.title for family in FAMILIES)

Model = StrPath | nn.Module


class Resolved(NamedTuple):
    source: Source
    origin: Origin
    classes: tuple[str, ...]


@contextmanager
def checked_settings() -> Iterator[None]:
    """Report a model setting that is out of range as the user's input, which it is."""
    try:
        yield
    except ValidationError as error:
        raise InputError(f"A setting of the model is not supported ({invalid_fields(error)}). Change it.") from None


def resolve(model: Model, weights: StrPath | None = None, config: StrPath | None = None) -> Resolved:
    """`model` is a module, a checkpoint, a model name or a factory. A module is copied, never changed."""
    name = type(model).__name__ if isinstance(model, nn.Module) else str(model)
    checkpoint = Path(weights) if weights is not None else None
    classes: tuple[str, ...] = ()
    module: nn.Module | None = None
    if isinstance(model, nn.Module):
        module = copy.deepcopy(_unwrap(model))
    elif Path(model).is_file() or (name not in builtin.MODELS and deeplab2_files.is_checkpoint(Path(model))):
        if checkpoint:
            raise InputError(f"{name} is a file, so --weights has no use. Give one checkpoint.")
        checkpoint, name = Path(model), Path(model).name
    elif name in builtin.MODELS:
        recipe = importlib.import_module(builtin.MODELS[name])
        module, classes, checkpoint = recipe.build(), recipe.CLASSES, checkpoint or builtin.weights_of(name)
    elif factory := re.fullmatch(r"(.+):(\w+)", name):
        module = _unwrap(_call_factory(factory[1], factory[2]))
        name = Path(name).name
    elif not (name in NAMES and checkpoint):
        module = next((found for family in FAMILIES if (found := family.from_name(name))), None)
        if module is None:
            raise InputError(
                f"{name} is not a file or a known model. Give a checkpoint, a `file.py:function` that returns "
                f"the model, an .onnx file, or one of {', '.join([*NAMES, *builtin.MODELS])}."
            )

    if module is None:
        assert checkpoint
        module = _from_checkpoint(checkpoint, config)
    elif config is not None:
        raise InputError(f"--config is for checkpoints. {name} brings its own settings: change them there.")
    elif checkpoint:
        Checkpoint(checkpoint).load_into(module)
    source = wrap(module)
    if checkpoint and deeplab2_files.is_checkpoint(checkpoint):
        checkpoint = deeplab2_files.weights_file(checkpoint)
    origin = Origin(model=name, weights_sha256=sha256(checkpoint) if checkpoint else None)
    return Resolved(source, origin, classes or source.class_names())


def wrap(module: nn.Module) -> Source:
    family = next((family for family in FAMILIES if family.accepts(module)), None)
    if family is None:
        if type(module).__module__.startswith("mmdet."):
            raise InputError("A live MMDetection model cannot be read. Give its checkpoint and its config.")
        raise InputError(
            f"{type(module).__name__} is not a supported model of a detection family. To compile it with raw tensors "
            f"in and out, give its shapes: `--input pixels=1..8,3,224,224`, or in Python `inputs=`. {_SUPPORTED}."
        )
    with checked_settings():
        return family(_for_inference(module))


def resolve_module(model: Model, weights: StrPath | None = None) -> tuple[nn.Module, Origin]:
    """A module of any class, or a factory's. A module is copied, never changed."""
    if isinstance(model, nn.Module):
        module, name = copy.deepcopy(_unwrap(model)), type(_unwrap(model)).__name__
    elif factory := re.fullmatch(r"(.+):(\w+)", str(model)):
        module, name = _unwrap(_call_factory(factory[1], factory[2])), Path(model).name
    else:
        raise InputError(
            f"--input is for a module or an .onnx file, and {model} is neither. Give a `file.py:function` that "
            "returns the module, and a checkpoint as --weights; or for a detection model, leave --input out."
        )
    if weights is not None:
        Checkpoint(Path(weights)).load_into(module)
    return _for_inference(module), Origin(model=name, weights_sha256=sha256(Path(weights)) if weights else None)


def _for_inference(module: nn.Module) -> nn.Module:
    module = module.cpu().float().eval()
    buffers = {name for name, _ in module.named_buffers() if not name.endswith(("weight", "bias", "_mean", "_var"))}
    for name, value in module.state_dict().items():
        # A buffer may hold infinity on purpose, as an attention mask does.
        if isinstance(value, Tensor) and (value.isnan().any() or (name not in buffers and value.isinf().any())):
            raise InputError(f"The weight {name} holds NaN or infinity. Use a checkpoint from before it diverged.")
    return module


def _unwrap(module: nn.Module) -> nn.Module:
    """The model inside `torch.compile` and the data-parallel wrappers."""
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return _unwrap(module.module)
    inner = dict(module.named_children()).get("_orig_mod")
    return module if inner is None else _unwrap(inner)


def _from_checkpoint(path: Path, config: StrPath | None) -> nn.Module:
    if path.suffix in (".onnx", ".py"):
        cure = "the checkpoint that it came from" if path.suffix == ".onnx" else f"`{path}:function`"
        raise InputError(f"{path} is not a checkpoint. Give {cure}.")
    checkpoint = Checkpoint(path)
    for family in FAMILIES:
        if (found := family.from_checkpoint(checkpoint, None if config is None else Path(config))) is not None:
            return found
    first = next(iter(checkpoint.state))
    raise InputError(
        f"{path} is not a supported model: its first weight is {first}. {_SUPPORTED}. "
        "For any other, give a `file.py:function` that builds it, with --input, and this file as --weights."
    )


def _call_factory(where: str, function: str) -> nn.Module:
    """Imports resolve as if Python had been started on the file, or in the current folder."""
    file = Path(where) if where.endswith(".py") else None
    if file and not file.is_file():
        raise InputError(f"{file} does not exist. Check the path.")
    folder = str(file.resolve().parent if file else Path.cwd())
    sys.path.insert(0, folder)
    try:
        with redirect_stdout(sys.stderr):
            if file:
                spec = importlib.util.spec_from_file_location(f"_deploycc_factory_{file.stem}", file)
                assert spec and spec.loader
                code = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
                spec.loader.exec_module(code)
            else:
                code = importlib.import_module(where)
            model = getattr(code, function)()
    except Exception as error:
        raise InputError(
            f"{where}:{function} failed with {type(error).__name__}: {first_line(error)}. "
            "It must take no arguments and return the model."
        ) from error
    finally:
        sys.path.remove(folder)
    if not isinstance(model, nn.Module):
        raise InputError(f"{where}:{function} returned a {type(model).__name__}. It must return an nn.Module.")
    return model
