import json

import numpy as np
from PIL import Image
from pycocotools import mask as coco_mask

from deploycc.builtin.maskrcnn_tiny import CLASSES
from deploycc.data.detections import Detections
from deploycc.runtime.panoptic import panoptic_file
from models.scenes import generate


def write_scenes(folder, count, seed=7):
    """Returns the images' folder and the annotations file. Category ids are not the model's labels.

    The same scenes' panoptic annotations go into panoptic.json.
    """
    (folder / "images").mkdir(parents=True)
    segments = {}
    content = {
        "images": [],
        "annotations": [],
        "categories": [{"id": 50 - label, "name": name.title()} for label, name in enumerate(CLASSES) if label],
    }
    for at in range(count):
        scene = generate((7, seed, at), 320, 256, objects=0 if at == 1 else 6)
        Image.fromarray(scene.image).save(folder / "images" / f"{at:02}.png")
        masks = np.concatenate([scene.masks, ~scene.masks.any(0, keepdims=True)])
        labels = np.array([*scene.labels, len(CLASSES)])
        segments[f"{at:02}.png"] = Detections.from_masks(None, np.ones(len(masks)), labels, masks, panoptic=True)
        content["images"].append({"id": at, "file_name": f"{at:02}.png", "width": 320, "height": 256})
        for label, mask, (x1, y1, x2, y2) in zip(scene.labels.tolist(), scene.masks, scene.boxes.tolist(), strict=True):
            rle = coco_mask.encode(np.asfortranarray(mask, np.uint8))
            content["annotations"].append(
                {
                    "id": len(content["annotations"]) + 1,
                    "image_id": at,
                    "category_id": 50 - label,
                    "bbox": [x1, y1, x2 - x1, y2 - y1],
                    "area": int(mask.sum()),
                    "iscrowd": 0,
                    "segmentation": {"size": rle["size"], "counts": rle["counts"].decode()},
                }
            )
    (folder / "annotations.json").write_text(json.dumps(content))
    files, classes = {name: folder / "images" / name for name in segments}, ("void", *CLASSES[1:], "background")
    with panoptic_file(folder / "panoptic.json", files, classes, len(CLASSES) - 1) as add:
        for name, found in segments.items():
            add(name, found)
    return folder / "images", folder / "annotations.json"
