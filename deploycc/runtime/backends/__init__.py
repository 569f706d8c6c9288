"""The ways to run a bundle. Each module is imported only when its backend is used."""

from collections.abc import Callable
from typing import TypeVar, get_args

from deploycc.errors import InputError, UnavailableError

T = TypeVar("T")

BACKENDS = ("tensorrt", "onnxruntime", "torch", "interpreter")


def open_fastest(open_on: Callable[[str], T], backend: str | None, precision: str | None) -> T:
    """What `open_on` gives for `backend`, or if none is named for the fastest that can run."""
    from deploycc import progress
    from deploycc.bundle.manifest import Precision

    if backend not in (None, *BACKENDS):
        raise InputError(f"There is no backend {backend!r}. Choose from {', '.join(BACKENDS)}.")
    if precision not in (None, *get_args(Precision)):
        raise InputError(f"The precision {precision!r} is not supported. Choose from {', '.join(get_args(Precision))}.")
    if backend is None:
        from deploycc.cuda import find_gpu

        if find_gpu():
            try:
                return open_on("tensorrt")
            except UnavailableError as error:
                progress.note(f"Not using the GPU. {error}")
    return open_on(backend or "onnxruntime")
