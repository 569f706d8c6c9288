"""Deployable modules: dense layers joined by ops, with fixed-size outputs and no Python control flow.

Each names its outputs in `OUTPUTS`, and its inputs in `INPUTS` if they are not the usual two.
"""


def input_names(module: object) -> tuple[str, ...]:
    return getattr(module, "INPUTS", ("images", "image_sizes"))
