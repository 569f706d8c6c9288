"""How an MMDetection config prepares an image: OpenCV's resize, normalisation, and zero padding after that."""

from typing import Any, NamedTuple

from deploycc.bundle.manifest import Preprocess
from deploycc.checkpoints.mmdet_config import MmSection
from deploycc.checkpoints.python_config import Config
from deploycc.checkpoints.section import Section
from deploycc.errors import InputError

# Steps that leave a test image as it is. RandomFlip obeys MultiScaleFlipAug's `flip`.
_INERT = ("LoadAnnotations", "PackDetInputs", "RandomFlip", "ImageToTensor", "DefaultFormatBundle", "Collect")


class Input(NamedTuple):
    preprocess: Preprocess
    mean: Any  # Red, green, blue.
    std: Any
    bgr: bool  # Whether the trunk takes blue first.


def read_input(config: Config, model: Section) -> Input:
    found: dict[str, Any] = {}
    with model.section("data_preprocessor", {}) as step:  # Version 3.
        step.require("type", "DetDataPreprocessor")
        step.require("pad_value", 0)
        step.ignore("pad_mask", "mask_pad_value", "pad_seg", "seg_pad_value", "boxtype2tensor", "non_blocking")
        step.ignore("batch_augments")
        swapped = step.get("bgr_to_rgb", default=False) | step.get("rgb_to_bgr", default=False)
        found |= {"mean": step.get("mean", default=[0] * 3), "std": step.get("std", default=[1] * 3), "rgb": swapped}
        found["divisor"] = step.get("pad_size_divisor", default=1)
    if "test" not in config:
        raise InputError(
            "The config has no test_dataloader, data.test or test_pipeline to give the image size. Add one."
        )
    test = MmSection("test dataset", config["test"])
    if scale := test.get("img_scale", default=None):  # Before pipelines, as in PolarMask's repository.
        test.require("flip_ratio", 0)
        found |= {"scale": scale, "keep_ratio": test.get("resize_keep_ratio", default=True)}
        found |= {"divisor": test.get("size_divisor", default=None) or 1}
        with test.section("img_norm_cfg") as step:
            _normalize(step, found)
    else:
        _follow(test.get("pipeline"), found)
    return _input(found)


def _normalize(step: Section, found: dict[str, Any]) -> None:
    found |= {"mean": step.get("mean"), "std": step.get("std"), "rgb": step.get("to_rgb", default=True), "late": True}


def _follow(pipeline: Any, found: dict[str, Any]) -> None:
    for content in pipeline:
        kind = str(MmSection("test pipeline", content).get("type")).removeprefix("mmdet.")
        if kind in _INERT:
            continue
        with MmSection(f"test pipeline's {kind}", content) as step:
            step.ignore("type")
            if kind in ("LoadImageFromFile", "LoadImageFromNDArray", "LoadImageFromWebcam"):
                step.ignore("backend_args", "file_client_args", "imdecode_backend")
                step.require("to_float32", False)
                step.require("color_type", "color")
            elif kind == "MultiScaleFlipAug":
                step.require("flip", False)
                found["scale"] = step.get("img_scale")
                _follow(step.get("transforms"), found)
            elif kind == "Resize" and "keep_ratio" not in found and "late" not in found:
                step.require("backend", "cv2")
                step.require("interpolation", "bilinear")
                found["scale"] = found.get("scale") or step.get("scale", "img_scale")
                found["keep_ratio"] = step.get("keep_ratio", default="scale" not in content)
            elif kind == "Normalize":
                _normalize(step, found)
            elif kind == "Pad" and "late" in found:  # Before normalising, it would pad with another value.
                step.require("pad_val", 0)
                found["divisor"] = step.get("size_divisor")
            else:
                raise InputError(f"The test pipeline's {kind} step is not supported there. Remove it.")


def _input(found: dict[str, Any]) -> Input:
    scale = found.get("scale")
    scale = scale[0] if isinstance(scale, list) and len(scale) == 1 else scale
    if "keep_ratio" not in found or not isinstance(scale, list) or [*map(type, scale)] != [int, int]:
        raise InputError(f"The test pipeline must resize to one (width, height), and gives {scale}. Correct it.")
    height, width = sorted(scale) if found["keep_ratio"] else scale[::-1]
    preprocess = Preprocess(
        min_size=height,
        max_size=width,
        fixed_size=None if found["keep_ratio"] else (height, width),
        pad_multiple=found["divisor"],
        rounding="nearest",
        resampler="opencv",
    )
    mean, std = (found[name] if found["rgb"] else found[name][::-1] for name in ("mean", "std"))
    return Input(preprocess, mean, std, not found["rgb"])
