"""Compile the kernels of launch plans ahead of time. No GPU is needed."""

import os
import queue
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar

from deploycc import progress
from deploycc.errors import InputError
from deploycc.plans.schema import Kernel, KernelImage, Plan
from deploycc.plans.sources import kernel_function, receive, sources_of
from deploycc.worker import Worker

DEFAULT_ARCHITECTURES = (75, 80, 86, 89, 90, 100, 120)
KNOWN_ARCHITECTURES = (*DEFAULT_ARCHITECTURES, 87, 103, 121)
# Line tables would put the build machine's paths into every engine.
_ENVIRONMENT = {"TRITON_INTERPRET": "0", "TRITON_DISABLE_LINE_INFO": "1"}
_MAX_COMPILERS = 8
_running: ContextVar[list[Worker] | None] = ContextVar("compilers", default=None)


def compile_plans(plans: Sequence[Plan], architectures: Sequence[int], what: str = "plugin kernels") -> list[Plan]:
    """The same plans with a kernel image for each architecture. Triton caches images on disk by content."""
    for sm in architectures:
        if sm not in KNOWN_ARCHITECTURES:
            raise InputError(
                f"sm {sm} is not a GPU architecture that deploycc compiles for. "
                f"Choose from {', '.join(map(str, sorted(KNOWN_ARCHITECTURES)))}."
            )
    kernels = [kernel for plan in plans for kernel in plan.kernels]
    # Plans often share a kernel, and two compilers that start on it together would both do the work.
    jobs = {(_identity(k), sm): (k, sm) for k in kernels for sm in architectures if sm not in k.images}
    title = f"Compiling {what} for sm {', '.join(map(str, architectures))}"
    compiled = dict(zip(jobs, _compile([*jobs.values()], title), strict=True)) if jobs else {}

    def with_images(kernel: Kernel) -> Kernel:
        images = {sm: kernel.images.get(sm) or compiled[_identity(kernel), sm] for sm in architectures}
        return kernel.model_copy(update={"images": images})

    return [plan.model_copy(update={"kernels": tuple(map(with_images, plan.kernels))}) for plan in plans]


def _identity(kernel: Kernel) -> str:
    return repr((kernel.source, kernel.signature, kernel.constants, kernel.warps))


@contextmanager
def compilers() -> Iterator[list[Worker]]:
    """Within the block, compiler processes stay up between calls. Each takes a second to start."""
    if (running := _running.get()) is not None:
        yield running
        return
    token = _running.set(running := [])
    try:
        yield running
    finally:
        _running.reset(token)
        for worker in running:
            worker.close()


def _compile(jobs: Sequence[tuple[Kernel, int]], title: str) -> list[KernelImage]:
    sources = sources_of(kernel for kernel, _ in jobs)
    count = min(len(os.sched_getaffinity(0)), _MAX_COMPILERS, len(jobs))
    idle: queue.SimpleQueue[Worker] = queue.SimpleQueue()

    def compile_one(job: tuple[Kernel, int]) -> KernelImage:
        worker = idle.get()
        try:
            if sources:
                worker.call(f"{receive.__module__}:receive", sources)
            return worker.call(f"{__name__}:compile_kernel", *job)
        finally:
            idle.put(worker)

    with ThreadPoolExecutor(count) as pool, compilers() as running:
        running += [Worker("The Triton compiler", _ENVIRONMENT) for _ in range(count - len(running))]
        for worker in running:
            idle.put(worker)
        try:
            return list(progress.track(pool.map(compile_one, jobs), title, len(jobs)))
        except BaseException:
            while running:  # One may have crashed, and the others' jobs are no longer wanted.
                running.pop().close()
            raise


def compile_kernel(kernel: Kernel, sm: int) -> KernelImage:
    """Runs in a compiler process."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    function = kernel_function(kernel.source)
    run_time = [name for name in function.arg_names if name not in kernel.constants]
    if run_time != list(kernel.signature):
        raise ValueError(f"{kernel.source} takes {run_time}, but its plan passes {list(kernel.signature)}")

    signature: dict[str, str | tuple[str, ...]] = {}
    aligned: list[tuple[int, ...]] = []
    for index, name in enumerate(function.arg_names):
        kind = kernel.signature.get(name, "constexpr")
        if isinstance(kind, str):
            signature[name] = kind.removesuffix(":16")
            aligned += [(index,)] * kind.endswith(":16")
        else:
            signature[name] = tuple(item.removesuffix(":16") for item in kind)
            aligned += [(index, at) for at, item in enumerate(kind) if item.endswith(":16")]
    source = ASTSource(function, signature, kernel.constants, {at: [["tt.divisibility", 16]] for at in aligned})
    # Without fused multiply-adds, box arithmetic rounds as it does in PyTorch and in the interpreter.
    options = {"num_warps": kernel.warps, "enable_fp_fusion": False}
    try:
        compiled = triton.compile(source, target=GPUTarget("cuda", sm, 32), options=options)
    except triton.CompilationError as error:
        cause = error.__cause__ if isinstance(error.__cause__, triton.CompilationError) else error
        raise InputError(f"Triton cannot compile the kernel {function.__name__} for sm {sm}: {cause}") from None

    metadata = compiled.metadata
    if metadata.global_scratch_size or metadata.profile_scratch_size:
        raise ValueError(f"{kernel.source} needs Triton's own scratch memory, which plans do not provide")
    parameters = re.search(r"\.entry \w+\((.*?)\)", compiled.asm["ptx"], re.DOTALL)
    assert parameters
    return KernelImage(
        cubin=compiled.asm["cubin"],
        entry=metadata.name,
        shared_bytes=metadata.shared,
        parameters=parameters[1].count(".param"),
    )
