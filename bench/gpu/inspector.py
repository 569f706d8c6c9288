"""What feeds the pyramid levels to RoIAlign in a built engine, by TensorRT's engine inspector."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from deploycc.bundle.store import Bundle
from deploycc.engine.libraries import ContextFactory, import_library
from deploycc.engine.plugin import register_plugin

# TensorRT's compiler names a kernel after its operations. These ones only move data.
_MOVES = re.compile(r"__myl_(Tran|Move|Resh|Cast)+_")


def layers_of(bundle: Path, name: str) -> list[Any]:
    opened = Bundle.open(bundle)
    record = opened.manifest.engines[name]
    trt = import_library(record.library)
    register_plugin(record.library)
    runtime = trt.Runtime(trt.Logger(trt.Logger.ERROR))
    engine = runtime.deserialize_cuda_engine(opened.file(record.engine).read_bytes())
    context = ContextFactory(record.library, engine)()  # TensorRT-RTX settles its kernels only when it makes one.
    inspector = engine.create_engine_inspector()
    inspector.execution_context = context
    return json.loads(inspector.get_engine_information(trt.LayerInformationFormat.JSON))["Layers"]


def pyramid_levels(layers: Sequence[Any]) -> list[dict[str, Any]]:
    """For each feature map that a RoIAlign reads: the inspector's entry, what made it, and if that only reformats."""
    assert all(isinstance(layer, dict) for layer in layers), "the engine was built without details of its layers"
    makers = {tensor["Name"]: layer for layer in layers for tensor in layer["Outputs"]}
    levels = []
    for layer in layers:
        # A reformat is named after the layer that it feeds, but has only one input.
        if "RoiAlign" in layer["Name"] + layer.get("Metadata", ""):
            for tensor in layer["Inputs"][2:]:
                maker = makers[tensor["Name"]]
                moved = maker["LayerType"] in ("Reformat", "Shuffle") or bool(_MOVES.match(maker["Name"]))
                levels.append({"into": layer["Name"], "tensor": tensor, "from": maker["Name"], "reformatted": moved})
    assert levels, "the inspector shows no RoIAlign plugin"
    return levels
