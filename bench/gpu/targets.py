"""The targets on an H100, for Mask R-CNN R50 at 800 x 1344 and batch 1. Each is measured by one stage."""

from typing import Any

AT_LEAST = {
    "fp16_over_eager": 5,
    "fp16_over_fastest_pytorch": 2,
    "int8_over_fp16": 1.3,
    "proposals_over_torchvision": 10,
    "box_roi_align_over_torchvision": 5,
    "box_nms_over_torchvision": 10,
    "mask_roi_align_over_torchvision": 5,
    "paste_masks_over_torchvision": 20,
    "mask_nms_over_matrix_nms": 5,
}
AT_MOST = {"plugins_ms": 0.3, "fp16_reformatted_levels": 0, "int8_reformatted_levels": 0}


def summary(stages: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """From the findings that bear a target's name."""
    found = {name: value for stage in stages.values() for name, value in stage["findings"].items()}
    targets: dict[str, dict[str, Any]] = {}
    for name, limit in (AT_LEAST | AT_MOST).items():
        value = found.get(name)
        met = value is not None and (value >= limit if name in AT_LEAST else value <= limit)
        verdict = "not measured" if value is None else "met" if met else "missed"
        targets[name] = {"at_least" if name in AT_LEAST else "at_most": limit, "measured": value, "verdict": verdict}
    return targets
