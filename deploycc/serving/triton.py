"""Write a model for Triton Inference Server's TensorRT backend. docs/triton.md describes the files."""

import re
import shlex
import shutil
import tempfile
from pathlib import Path
from typing import NamedTuple

from deploycc.bundle.manifest import Engine, EnginePrecision, Manifest
from deploycc.bundle.store import Bundle, write_manifest
from deploycc.engine.plugin_library import REGISTER, plugin_library
from deploycc.engine.tensors import input_ranges, input_specs, output_specs
from deploycc.errors import InputError
from deploycc.files import StrPath
from deploycc.runtime.backends.tensorrt import choose_engine

REBUILD = "rebuild.sh"
_GRAPH, _PLAN = "graph.onnx", "1/model.plan"
_TYPES = {"float32": "TYPE_FP32", "int32": "TYPE_INT32"}
_ODD = re.compile(r"^[^A-Za-z0-9]|[^A-Za-z0-9._-]")  # A name is a folder, part of a URL, and a string in the config.


class Model(NamedTuple):
    folder: Path
    engine: Engine
    command: list[str]  # Starts the server.


def package(
    bundle: StrPath,
    repository: StrPath,
    *,
    name: str | None = None,
    precision: EnginePrecision | None = None,
    plugins: bool | None = None,
    plugin_dir: StrPath | None = None,
) -> Model:
    """Add a model to `repository`, which is made if it is new. The model appears whole or not at all."""
    opened = Bundle.open(bundle)
    engine = choose_engine(opened, precision, plugins)
    if name is None:
        name = _ODD.sub("_", opened.folder.resolve().name).lstrip("._-") or "model"
    if not name or _ODD.search(name):
        raise InputError(f"{name!r} cannot name a model. Use letters and digits, and after the first also . _ and -.")
    folder = Path(repository).absolute() / name
    if folder.exists():
        raise InputError(f"{folder} exists, so it is left alone. Remove it, or choose another --name.")
    if ";" in str(folder):
        raise InputError(f"Triton would split the path {folder} at its semicolon. Choose another place.")

    copies = {
        _PLAN: opened.file(engine.engine),
        _GRAPH: opened.file(engine.onnx),
        "client.py": Path(__file__).with_name("triton_client.py"),
    }
    command = ["tritonserver", f"--model-repository={folder.parent}"]
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=folder.parent) as parent:
        partial = Path(parent, name)
        (partial / _PLAN).parent.mkdir(parents=True)
        if engine.plugins:
            with plugin_library(REGISTER, plugin_dir) as library:
                shutil.copy(library, partial)
            command.append(f"--backend-config=tensorrt,plugins={folder / REGISTER}")
        for target, source in copies.items():
            shutil.copyfile(source, partial / target)
        write_manifest(partial, opened.manifest.model_copy(update={"files": {}, "engines": {}}))
        (partial / "config.pbtxt").write_text(_config(name, opened.manifest))
        (partial / REBUILD).write_text(_rebuild_script(opened.manifest, engine))
        partial.rename(folder)
    return Model(folder, engine, command)


def _config(name: str, manifest: Manifest) -> str:
    limits = manifest.limits
    canvas = limits.max_canvas if limits.min_canvas == limits.max_canvas else None
    lines = [
        f'name: "{name}"',
        'platform: "tensorrt_plan"',
        f"max_batch_size: {limits.max_batch}",
        *(
            f'{kind} {{ name: "{tensor}" data_type: {_TYPES[dtype]} dims: {[dim or -1 for dim in shape]} }}'
            for kind, specs in (("input", input_specs), ("output", output_specs))
            for tensor, (dtype, shape) in specs(manifest, canvas).items()
        ),
        "# Only requests with the same canvas share a batch, so a result does not depend on other requests.",
        "dynamic_batching { }",
        "# One instance on each GPU.",
        "instance_group { kind: KIND_GPU count: 1 }",
    ]
    return "\n".join(lines) + "\n"


def _rebuild_script(manifest: Manifest, engine: Engine) -> str:
    ranges = input_ranges(manifest)
    flags = [f"--onnx={_GRAPH}", "--saveEngine=rebuilt.plan", "--stronglyTyped", "--noTF32", "--skipInference"]
    flags += [f"--staticPlugins=./{REGISTER}"] * (engine.plugins > 0)
    for at, bound in enumerate(("min", "opt", "max")):
        shapes = (f"{name}:{'x'.join(map(str, shapes[at]))}" for name, shapes in ranges.items())
        flags.append(f"--{bound}Shapes={','.join(shapes)}")
    lines = [
        "#!/bin/sh",
        f"# Builds {_PLAN} for this machine's GPU and TensorRT. Run it where the server runs.",
        "set -eu",
        'cd "$(dirname "$0")"',
        'PATH="$PATH:/usr/src/tensorrt/bin"',
        " \\\n    ".join(["trtexec", *map(shlex.quote, flags)]),
        f"mv rebuilt.plan {_PLAN}",
    ]
    return "\n".join(lines) + "\n"
