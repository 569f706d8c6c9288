"""Run Detectron2's and MMDetection's R-CNNs. Run it in an environment that has both.

    python -m bench.oracles.rcnn_oracle small tests/recorded            # for the tests
    python -m bench.oracles.rcnn_oracle full FOLDER TRAINED PHOTO...    # for bench.rcnn
    python -m bench.oracles.rcnn_oracle serve - TRAINED PHOTO...        # bench.rcnn starts this, to time it

TRAINED is a torchvision Mask R-CNN R50 with 91 labels, whose weights the full "fpn" models take. The others are seeded.
MODELS, a list with commas, limits the run to those.
"""

import json
import os
import sys
from contextlib import ExitStack, redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from bench.oracles.mmdetection_oracle import packed, small_picture
from bench.oracles.rcnn_frameworks import FRAMEWORKS, MODELS
from bench.oracles.seeded import seeded_state

# The spread that a layer's outputs are given, by the end of its name.
_SPREADS = {
    ("stem.conv1", "backbone.conv1"): 1.0,
    ("objectness_logits", "rpn_cls", "cls_score", "fc_cls"): 1.5,
    ("anchor_deltas", "rpn_reg"): 0.3,
    ("bbox_pred", "fc_reg"): 1.0,
    ("mask_head.predictor", "conv_logits"): 3.0,
}


def _load(model: Any, state: dict[str, Any]) -> None:
    model.load_state_dict({name: torch.as_tensor(value) for name, value in state.items()}, strict=False)


def _seed(oracle: Any, bgr: Any) -> dict[str, Any]:
    """Load seeded weights, with each output centred and spread on this picture. Returns `seeded_state`'s arguments."""
    shapes = {name: [*value.shape] for name, value in oracle.model.state_dict().items() if value.is_floating_point()}
    _load(oracle.model, seeded_state(shapes))
    layers: dict[str, Any] = {}
    names = {module: name for name, module in oracle.model.named_modules()}
    spreads = {module: spread for ends, spread in _SPREADS.items() for module in names if names[module].endswith(ends)}

    def adjust(layer: Any, inputs: Any) -> None:
        if names[layer] not in layers:
            out = layer.forward(*inputs).transpose(0, 1).flatten(1)
            gain = float(f"{spreads[layer] / out.std(1).mean():.3g}")
            layer.weight.data *= gain
            if layer.bias is not None:
                layer.bias.data = gain * (layer.bias.data - out.mean(1))
            layers[names[layer]] = gain, None if layer.bias is None else [round(b, 3) for b in layer.bias.tolist()]

    with ExitStack() as hooks:
        for layer in spreads:
            hooks.enter_context(layer.register_forward_pre_hook(adjust))
        oracle.detect(bgr)
    _load(oracle.model, seeded_state(shapes, layers=layers))
    return {"shapes": shapes, "layers": layers}


def _take_trained(model: Any, path: Path) -> None:
    """Pair the layers of each part in the order in which they run, and move the background from first to last."""
    from torchvision.models.detection import maskrcnn_resnet50_fpn

    trained = maskrcnn_resnet50_fpn(weights=None, weights_backbone=None).eval()
    trained.load_state_dict(torch.load(path, map_location="cpu"))

    def layers(module: Any) -> list[Any]:
        def place(name: str, layer: Any) -> tuple[int, ...]:
            if "rpn" in name or "roi_head" in name:
                return 2, "mask" in name, "roi_head" in name, name.endswith(("fc_cls", "fc_reg"))
            if "fpn" in name or "neck" in name:
                return 1, "lateral" in name or "inner" in name
            return 0, layer.weight.ndim == 1, "shortcut" in name or "downsample" in name

        found = [(name, layer) for name, layer in module.named_modules() if hasattr(layer, "weight")]
        return [layer for _, layer in sorted(found, key=lambda item: place(*item))]

    for target, source in zip(layers(model), layers(trained), strict=True):
        for name in ("weight", "bias", "running_mean", "running_var"):
            if (value := getattr(source, name, None)) is not None:
                own = getattr(target, name)
                own.data.copy_(value.roll(-1, 0) if len(own) == 91 else value[len(value) - len(own) :])


def main(mode: str, output: Path, *files: Path) -> None:
    photos = [np.array(Image.open(path).convert("RGB")) for path in files[1:]] or [small_picture()]
    photos = [np.ascontiguousarray(photo[..., ::-1]) for photo in photos]
    for name in os.getenv("MODELS", ",".join(MODELS)).split(","):
        framework, variant = name.split("-")
        with redirect_stdout(sys.stderr):
            oracle = FRAMEWORKS[framework](variant, mode == "small")
        if variant == "fpn" and mode != "small":
            _take_trained(oracle.model, files[0])
        else:
            seed = _seed(oracle, photos[0])
        if mode == "small":
            about = json.dumps({"config": oracle.config(), **seed}).encode()
            np.savez_compressed(output / f"{name}.npz", about=about, **packed(oracle.detect(photos[0])))
        elif mode == "full":
            (output / name).mkdir(parents=True, exist_ok=True)
            oracle.save(output / name)
            for path, photo in zip(files[1:], photos, strict=True):
                np.savez_compressed(output / name / f"{path.stem}.npz", **packed(oracle.detect(photo)))
        else:
            for line in sys.stdin:  # A photo's position.
                print(len(oracle.detect(photos[int(line)])["scores"]), flush=True)


if __name__ == "__main__":
    main(sys.argv[1], *map(Path, sys.argv[2:]))
