"""Open a bundle of either kind."""

from typing import Any

from deploycc.bundle.manifest import Precision
from deploycc.bundle.store import TensorBundle, open_bundle
from deploycc.files import StrPath
from deploycc.runtime.predictor import load_detector
from deploycc.tensors.runner import load_tensors


def load(
    bundle: StrPath,
    backend: str | None = None,
    precision: Precision | None = None,
    *,
    plugins: bool | None = None,
    source: Any = None,
) -> Any:
    """A detector's `Predictor` or a tensor bundle's `Runner`, on `backend` or on the fastest that can run.

    A backend that is named never falls back. `plugins` chooses between engines built with and without them. `source`
    is the model that the bundle was exported from, which the torch backend needs if it has classes of your own.
    """
    if isinstance(opened := open_bundle(bundle), TensorBundle):
        return load_tensors(opened, backend, precision, plugins=plugins, source=source)
    return load_detector(opened, backend, precision, plugins=plugins, source=source)
