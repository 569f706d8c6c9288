"""Add a TensorRT engine to a bundle. This needs only the bundle: no checkpoint, no PyTorch, and no GPU."""

import re
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import get_args

import onnx

from deploycc import progress
from deploycc.bundle.calibration import read_calibration
from deploycc.bundle.manifest import MODEL, Engine, EnginePrecision, Manifest
from deploycc.bundle.store import describe_file, open_bundle, write_manifest
from deploycc.bundle.transaction import transaction
from deploycc.cuda import find_gpu
from deploycc.engine.libraries import TITLES, builder_environment, check_targets, choose_builder
from deploycc.engine.operators import check_operators
from deploycc.engine.plugin_library import PLUGINS, plugin_library
from deploycc.errors import InputError
from deploycc.files import StrPath
from deploycc.forms.plans import RuntimePlans
from deploycc.plans.compile import DEFAULT_ARCHITECTURES, compile_plans, compilers
from deploycc.plans.schema import PLUGIN_NAME
from deploycc.plans.tuning import choices_for, tuned
from deploycc.surgery.passes import engine_model
from deploycc.worker import Worker

# With these, the host must wait for the GPU in the middle of a run.
_UNCAPTURABLE = frozenset({"If", "Loop", "NonMaxSuppression", "NonZero", "Scan"})


def _write_runtime_plans(path: Path, manifest: Manifest, architectures: Sequence[int]) -> None:
    plans = {name: plan for name, plan in RuntimePlans.make(manifest) if plan}
    compiled = compile_plans([*plans.values()], architectures, "resizing and pasting kernels")
    path.write_text(RuntimePlans(**dict(zip(plans, compiled, strict=True))).model_dump_json())


@compilers()
def build_engine(
    bundle: StrPath,
    *,
    precision: EnginePrecision = "fp16",
    sm: Sequence[int] = (),
    plugins: bool = True,
    embed_plugins: bool = False,
    plugin_dir: StrPath | None = None,
) -> Path:
    """Build an engine for the GPU architectures `sm`, by default all the usual ones. Returns its path.

    With `plugin_dir`, which `build_plugins` wrote, the C++ plugin library takes the place of Python's adapter.
    `embed_plugins` puts that library into the engine, and builds it first if there is no `plugin_dir`.
    """
    in_cpp = embed_plugins or plugin_dir is not None
    if in_cpp and not plugins:
        raise InputError("An engine without plugins has no use for the plugin library. Leave out --no-plugins.")
    if precision not in get_args(EnginePrecision):
        raise InputError(f"The precision {precision!r} is not supported. Choose int8, fp16 or fp32.")
    path = open_bundle(bundle).folder
    gpu = find_gpu()
    library = choose_builder(gpu)
    check_targets(library, sm, gpu)
    architectures = sorted(set(sm) or {*DEFAULT_ARCHITECTURES, *([gpu.sm] if gpu else [])})
    name = precision + "-no-plugins" * (not plugins) + "-embedded" * embed_plugins
    files = {"engine": f"{name}.engine", "onnx": f"{name}.onnx"}

    with plugin_library(PLUGINS, plugin_dir) if in_cpp else nullcontext() as adapter, transaction(path) as folder:
        opened = open_bundle(path)  # Again, now that no other command can change it.
        manifest = opened.manifest
        calibration = read_calibration(opened, precision)
        with tuned(choices_for(architectures, gpu.sm if gpu else None)):
            model = engine_model(onnx.load(opened.file(MODEL)), precision, calibration, architectures, plugins=plugins)
            count = sum(node.op_type == PLUGIN_NAME for node in model.graph.node)
            if isinstance(manifest, Manifest):
                capturable, files["kernels"] = count > 0, f"{name}.kernels.json"
                _write_runtime_plans(folder / files["kernels"], manifest, architectures)
            else:
                check_operators(model, library)
                capturable = _UNCAPTURABLE.isdisjoint(node.op_type for node in model.graph.node)
        onnx.save(model, folder / files["onnx"])
        del model

        with (
            progress.step(f"Building the {name} engine with {TITLES[library]}") as detail,
            builder_environment(library) as environment,
            Worker(TITLES[library], environment) as worker,
        ):
            job = (
                library,
                folder / files["onnx"],
                folder / files["engine"],
                manifest,
                count,
                sorted(set(sm)),
                adapter,
                embed_plugins,
                capturable,
            )
            version, targets = worker.call("deploycc.engine.builder:build", *job, progress=detail)

        if missed := [str(each) for each in sm if str(each) not in re.findall(r"\d+", targets)]:
            progress.note(
                f"{TITLES[library]} built for {targets}, and not for sm {', '.join(missed)}. "
                "For that, build on such a GPU, with full TensorRT."
            )
        engine = Engine(
            precision=precision,
            plugins=count,
            library=library,
            version=version,
            targets=targets,
            architectures=tuple(architectures),
            capturable=capturable,
            embeds_plugins=embed_plugins,
            **files,
        )
        entries = {
            file: describe_file(
                folder / file, files["onnx"] if kind == "engine" else MODEL, f"{TITLES[library]} {version}"
            )
            for kind, file in files.items()
        }
        changes = {"files": manifest.files | entries, "engines": manifest.engines | {name: engine}}
        write_manifest(folder, manifest.model_copy(update=changes))
    return path / engine.engine
