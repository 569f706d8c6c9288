"""Run torchvision's Faster and Keypoint R-CNN, for bench.families.

    python -m bench.oracles.torchvision_oracle FOLDER TRAINED PHOTO...

They take what they can from TRAINED, a Mask R-CNN R50 with 91 labels. The keypoint head is seeded.
"""

import sys
from pathlib import Path

import numpy as np
import torch
from torchvision.io import decode_image
from torchvision.models import get_model


@torch.no_grad()
def main(output: Path, trained: Path, *photos: Path) -> None:
    for name in ("faster", "keypoint"):
        torch.manual_seed(0)
        model = get_model(f"{name}rcnn_resnet50_fpn", weights=None, weights_backbone=None, num_classes=91).eval()
        model.load_state_dict(torch.load(trained), strict=False)
        (folder := output / f"torchvision-{name}").mkdir(parents=True, exist_ok=True)
        torch.save(model.state_dict(), folder / "model.pth")
        for photo in photos:
            (found,) = model([decode_image(str(photo), "RGB") / 255])
            if "keypoints" in found:
                found["keypoints"][..., 2] = found.pop("keypoints_scores")
            np.savez(folder / f"{photo.stem}.npz", **found)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
