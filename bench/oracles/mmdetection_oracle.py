"""Run MMDetection 3, or PolarMask's head, on seeded weights. Run it in an environment that has mmdet.

    python -m bench.oracles.mmdetection_oracle full FOLDER CHECKOUT PHOTO...    # for bench.families
    python -m bench.oracles.mmdetection_oracle small tests/recorded CHECKOUT    # for the tests

CHECKOUT is PolarMask's repository. MODELS, a list with commas, limits either to those.
"""

import json
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from bench.oracles.polarmask import PolarMask
from bench.oracles.seeded import seeded_state

CONFIGS = {
    "solo": "solo/solo_r50_fpn_1x_coco.py",
    "decoupled-solo": "solo/decoupled-solo_r50_fpn_1x_coco.py",
    "decoupled-solo-light": "solo/decoupled-solo-light_r50_fpn_3x_coco.py",
    "solov2": "solov2/solov2_r50_fpn_1x_coco.py",
    "solov2-light": "solov2/solov2-light_r18_fpn_ms-3x_coco.py",
    "fcos": "fcos/fcos_r50-caffe_fpn_gn-head_1x_coco.py",
    "fcos-normbbox": "fcos/fcos_r50-caffe_fpn_gn-head-center-normbbox-centeronreg-giou_1x_coco.py",
    "polarmask": "configs/polarmask/4gpu/polar_768_1x_r50.py",
    "polarmask-bounds": "configs/polarmask/4gpu/polar_768_1x_r50.py",
}
_CANDIDATES = 1500  # Class scores above the threshold on the first picture, before SOLO keeps only the peaks.
_SMALL_SCALE, _SMALL_DETECTIONS = (256, 160), 12


def small_picture() -> Any:
    """A picture that ships with deploycc, thinned out by slicing, which every Pillow does alike."""
    return np.array(Image.open(Path(__file__).parents[2] / "deploycc/builtin/images/scene-0.jpg"))[::5, ::5]


def _open(name: str, checkout: Path, small: bool) -> tuple[Any, Any, Callable[[Any], dict[str, Any]]]:
    """The config, the model, and a function from BGR pixels to its results."""
    import mmdet
    from mmdet.apis import inference_detector, init_detector
    from mmengine import Config

    polar = name.startswith("polarmask")
    config = Config.fromfile((checkout if polar else Path(mmdet.__file__).parent / ".mim/configs") / CONFIGS[name])
    if polar:
        config.model.bbox_head.mask_nms = name.endswith("bounds")
        if small:
            config.data.test.img_scale, config.test_cfg.max_per_img = _SMALL_SCALE, _SMALL_DETECTIONS
            config.test_cfg.nms_pre = 100
        polarmask = PolarMask(checkout, config).eval()
        return config, polarmask, polarmask.detect
    if small:
        config.test_dataloader.dataset.pipeline[1].scale = _SMALL_SCALE
        config.model.test_cfg.update(max_per_img=_SMALL_DETECTIONS, nms_pre=100)
    model = init_detector(config.copy(), device="cpu")

    def detect(bgr: Any) -> dict[str, Any]:
        found = inference_detector(model, bgr).pred_instances
        return {key.replace("bboxes", "boxes"): value.numpy() for key, value in found.items()}

    return config, model, detect


def _seed(model: Any, detect: Callable[[Any], object], bgr: Any, threshold: float) -> dict[str, Any]:
    """Load seeded weights. Returns the arguments of `seeded_state` that give them."""
    shapes = {name: [*value.shape] for name, value in model.state_dict().items() if value.is_floating_point()}

    def load(class_bias: float) -> None:
        state = seeded_state(shapes, class_bias)
        model.load_state_dict({name: torch.from_numpy(value) for name, value in state.items()}, strict=False)

    load(-100)
    logits: list[Any] = []
    layer = next(module for name, module in model.named_modules() if name.endswith(("conv_cls", "polar_cls")))
    with layer.register_forward_hook(lambda _layer, _input, output: logits.append(output.flatten())):
        detect(bgr)
    class_bias = round(float(np.log(threshold / (1 - threshold)) - torch.cat(logits).topk(_CANDIDATES)[0][-1] - 100), 2)
    load(class_bias)
    return {"shapes": shapes, "class_bias": class_bias}


def packed(found: dict[str, Any]) -> dict[str, Any]:
    return found | ({"masks": np.packbits(found["masks"], axis=2)} if "masks" in found else {})


def inference_settings(config: Any) -> dict[str, Any]:
    if "data" in config:
        return {"model": config.model, "test_cfg": config.test_cfg, "data": {"test": config.data.test}}
    return {"model": config.model, "test_pipeline": config.test_dataloader.dataset.pipeline}


def record(name: str, folder: Path, checkout: Path, photos: list[Path]) -> None:
    """With no photos, the small recording."""
    from mmengine.logging import MessageHub
    from mmengine.runner import save_checkpoint

    config, model, detect = _open(name, checkout, small=not photos)
    pictures = [np.array(Image.open(path).convert("RGB")) for path in photos] or [small_picture()]
    pictures = [np.ascontiguousarray(picture[..., ::-1]) for picture in pictures]
    seed = _seed(model, detect, pictures[0], (config.model.get("test_cfg") or config.test_cfg).score_thr)
    if not photos:
        about = json.dumps({"config": inference_settings(config), **seed}).encode()
        np.savez_compressed(folder / f"{name}.npz", about=about, **packed(detect(pictures[0])))
        return
    (folder / name).mkdir(exist_ok=True)
    hub = MessageHub.get_instance(name)
    hub.update_scalar("loss", np.float64(1.5))  # As training leaves it.
    meta = {"config" if "data" in config else "cfg": config.pretty_text}
    content = {"meta": meta, "state_dict": model.state_dict(), "message_hub": hub.state_dict()}
    save_checkpoint(content, str(folder / name / "model.pth"))
    for path, picture in zip(photos, pictures, strict=True):
        start = time.perf_counter()
        found = detect(picture)
        np.savez_compressed(folder / name / f"{path.stem}.npz", **packed(found))
        print(name, path.name, len(found["scores"]), f"detections in {time.perf_counter() - start:.1f} s", flush=True)


if __name__ == "__main__":
    size, output, polarmask_checkout, *files = sys.argv[1:]
    for model_name in os.getenv("MODELS", ",".join(CONFIGS)).split(","):
        record(model_name, Path(output), Path(polarmask_checkout), [*map(Path, files)] if size == "full" else [])
