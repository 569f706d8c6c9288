"""Commands that describe a bundle or the machine."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import click

from deploycc.cli import options
from deploycc.errors import DeployccError, InputError, UnavailableError, printable

if TYPE_CHECKING:
    from deploycc.bundle.manifest import Engine, Manifest
    from deploycc.bundle.store import TensorBundle


def _show(lines: list[tuple[str, object]]) -> None:
    width = max(len(name) for name, _ in lines)
    for name, value in lines:
        click.echo(printable(f"{name:{width}}  {value}", keep=""))


def describe_engine(engine: Engine) -> str:
    from deploycc.engine.libraries import TITLES

    kernels = f"; kernels for sm {', '.join(map(str, engine.architectures))}"
    return (
        f"{engine.precision} with {engine.plugins or 'no'}{' embedded' * engine.embeds_plugins} plugins, "
        f"by {TITLES[engine.library]} {engine.version} "
        f"for {engine.targets}{kernels * bool(engine.plugins or engine.kernels)}"
    )


def _detector_lines(manifest: Manifest) -> list[tuple[str, object]]:
    from deploycc.engine.tensors import input_ranges, output_specs

    pre, post, limits = manifest.preprocess, manifest.postprocess, manifest.limits
    names = manifest.classes[manifest.first_label :]
    nms = f", NMS at IoU {post.iou_threshold}" * (post.iou_threshold is not None)
    resize = (
        "{1} x {0}".format(*pre.fixed_size)
        if pre.fixed_size
        else f"short side {pre.min_size}, long side at most {pre.max_size}"
    )
    inputs = {
        name: [f"{low}..{high}" if low < high else low for low, high in zip(least[1:], most[1:], strict=True)]
        for name, (least, _, most) in input_ranges(manifest).items()
    }
    sides = iter(f"{side} / {post.mask_stride}" if post.mask_stride else side for side in "HW")
    outputs = {name: [dim or next(sides) for dim in spec.shape] for name, spec in output_specs(manifest, None).items()}
    return [
        ("classes", f"{len(names)}: {', '.join(names[:8])}{', ...' * (len(names) > 8)}"),
        ("resize", f"{resize}; padded to a multiple of {pre.pad_multiple}"),
        ("keeps", f"scores above {post.score_threshold}{nms}, the best {post.max_detections}"),
        ("limits", f"batch {limits.max_batch}, {limits.max_pixels:,} pixels an image"),
        *(
            (title, ", ".join(f"{name} [B, {', '.join(map(str, dims))}]" for name, dims in tensors.items()))
            for title, tensors in (("inputs", inputs), ("outputs", outputs))
        ),
    ]


def _tensor_lines(bundle: TensorBundle) -> list[tuple[str, object]]:
    from deploycc.bundle.manifest import SURGERY

    manifest = bundle.manifest
    padded = {name: f", real up to {each.count} on axis {each.axis}" for name, each in manifest.padded.items()}
    surgery = [] if bundle.problem(SURGERY) else bundle.file(SURGERY).read_text(encoding="utf-8").splitlines()
    return [
        *(("input", f"{name} {spec}") for name, spec in manifest.inputs.items()),
        *(("output", f"{name} {spec}{padded.get(name, '')}") for name, spec in manifest.outputs.items()),
        ("photos", manifest.photos or "not taken, as --normalize was not given"),
        *(("surgery", line) for line in surgery),
    ]


@click.command()
@options.bundle
def inspect(bundle: Path) -> None:
    """Describe BUNDLE and check its files."""
    from deploycc.bundle.calibration import REPORT
    from deploycc.bundle.store import TensorBundle, open_bundle

    opened = open_bundle(bundle)
    manifest = opened.manifest
    problems = {name: opened.problem(name) for name in manifest.files}
    _show(
        [
            ("family", f"{manifest.family}, from {manifest.origin.model}"),
            *(_tensor_lines(opened) if isinstance(opened, TensorBundle) else _detector_lines(opened.manifest)),
            ("calibration", f"see {bundle / REPORT}" if REPORT in manifest.files else "none"),
            *([("engine", describe_engine(e)) for e in manifest.engines.values()] or [("engine", "none built")]),
            *(
                ("file", f"{name}, {entry.bytes / 2**20:.1f} MiB: {problems[name] or 'intact'}")
                for name, entry in manifest.files.items()
            ),
        ]
    )
    if broken := [name for name, problem in problems.items() if problem]:
        raise InputError(f"Damaged or missing: {', '.join(broken)}. Copy or export the bundle again.")


@click.command()
def doctor() -> None:
    """Show what this machine can build and run."""
    from deploycc import machine
    from deploycc.cuda import find_gpu
    from deploycc.engine.libraries import TITLES, choose_builder
    from deploycc.ops.resize_pad import resize_plan
    from deploycc.plans.compile import compile_plans
    from deploycc.worker import Worker

    def can_export() -> str:
        with Worker("PyTorch", {}) as worker:
            worker.call("deploycc.machine:check_import", "deploycc.exporter.bundle")
        return "yes"

    def can_build() -> str:
        library = choose_builder(gpu)
        with Worker(TITLES[library], {}) as worker:
            worker.call("deploycc.machine:check_import", library)
        compile_plans([resize_plan()], [gpu.sm if gpu else 80], "a test kernel")
        return f"yes, with {TITLES[library]}"

    gpu, hardware = find_gpu(), machine.hardware()
    lines: list[tuple[str, object]] = [(name, found or "not installed") for name, found in machine.versions().items()]
    lines += [("CPU", f"{hardware['cpu']}, {hardware['cores']} cores"), ("GPU", gpu or "none")]
    broken = False
    for name, check in (("export", can_export), ("build engines", can_build)):
        try:
            lines.append((name, check()))
        except DeployccError as error:
            broken |= not isinstance(error, UnavailableError)
            lines.append((name, f"no: {str(error).strip().splitlines()[-1]}"))
    lines.append(("run engines", "yes" if gpu else "no: that needs an NVIDIA GPU. Bundles run here in onnxruntime."))
    _show(lines)
    click.get_current_context().exit(int(broken))
