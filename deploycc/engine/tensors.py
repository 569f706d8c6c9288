"""An engine's inputs and outputs, as its manifest gives them."""

from deploycc.bundle.manifest import AnyManifest, Manifest, Size, TensorManifest
from deploycc.forms import form_of
from deploycc.plans.builder import Spec


def input_specs(manifest: Manifest, canvas: Size | None) -> dict[str, Spec]:
    """One image's part of each. Without a canvas, dimensions that depend on it are None."""
    images, size = Spec("float32", (3, *(canvas or (None, None)))), Spec("int32", (2,))
    return {name: images if name == "images" else size for name in manifest.inputs}


def output_specs(manifest: Manifest, canvas: Size | None) -> dict[str, Spec]:
    """As for `input_specs`."""
    k, form = manifest.postprocess.max_detections, form_of(manifest.postprocess)
    return {
        "count": Spec("int32", (1,)),
        "boxes": Spec("float32", (k, 4)),
        "scores": Spec("float32", (k,)),
        "labels": Spec("int32", (k,)),
        **({form.output: form.spec(canvas)} if form.output else {}),
    }


def input_ranges(manifest: AnyManifest) -> dict[str, list[tuple[int, ...]]]:
    """Each input's least shape, the one to tune for, which is a typical photo's, and its largest."""
    if isinstance(manifest, TensorManifest):
        return {name: spec.shapes() for name, spec in manifest.inputs.items()}
    limits = manifest.limits
    bounds = (1, limits.min_canvas), (1, manifest.preprocess.typical_canvas()), (limits.max_batch, limits.max_canvas)
    return {
        name: [(batch, *input_specs(manifest, canvas)[name].shape) for batch, canvas in bounds]
        for name in manifest.inputs
    }
