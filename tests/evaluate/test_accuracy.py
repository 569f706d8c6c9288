import json
from pathlib import Path

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import deploycc
from deploycc.evaluate.annotations import read_annotations
from deploycc.evaluate.average_precision import score
from deploycc.runtime.coco import encode_mask, records

CLASSES = ("background", "cat", "teddy bear")
FILES = {name: Path(name) for name in ("a.jpg", "b.jpg")}
SQUARE = [[10, 10, 30, 10, 30, 30, 10, 30]]


@pytest.fixture
def read(tmp_path):
    def reader(annotations=(), categories=((7, "Cat"),), classes=CLASSES, names=("a.jpg", "b.jpg"), files=FILES):
        content = {
            "images": [{"id": at, "file_name": name, "width": 100, "height": 50} for at, name in enumerate(names)],
            "categories": [{"id": key, "name": name} for key, name in categories],
            "annotations": [
                {"id": 0, "image_id": 0, "category_id": 7, "bbox": [10, 10, 20, 20], **a} for a in annotations
            ],
        }
        (tmp_path / "a.json").write_text(json.dumps(content), encoding="utf-8-sig")
        return read_annotations(tmp_path / "a.json", files, classes)

    return reader


def detection(x, confidence=0.9):
    mask = encode_mask(np.array([x, 10]), np.ones((20, 20), bool), (50, 100))
    return {"category_id": 1, "score": confidence, "bbox": [x, 10, 20, 20], "segmentation": mask}


def aps(truths, *found, kinds=("bbox", "segm")):
    return {kind: round(values["AP"], 3) for kind, values in score(truths, found, kinds).items()}


@pytest.mark.parametrize(
    "shape",
    [
        SQUARE,
        [[1, 1, 2, 2], *SQUARE],
        detection(10)["segmentation"],
        {"size": [50, 100], "counts": [510, *[20, 30] * 19, 20, 3520]},
    ],
    ids=["polygon", "with a stray line", "compressed", "plain run lengths"],
)
def test_each_way_to_write_a_mask(read, shape):
    assert aps(read([{"segmentation": shape}]), [detection(10)], []) == {"bbox": 100, "segm": 100}


def test_a_false_detection_counts_on_an_empty_image_but_not_in_a_crowd(read):
    crowd = {"iscrowd": 1, "bbox": [60, 10, 20, 20], "segmentation": detection(60)["segmentation"]}
    truths = read([{"segmentation": SQUARE}, crowd])
    assert aps(truths, [detection(10), detection(60, 0.99)], []) == {"bbox": 100, "segm": 100}
    assert aps(truths, [detection(10)], [detection(60, 0.99)]) == {"bbox": 50, "segm": 50}
    assert aps(truths, [], []) == {"bbox": 0, "segm": 0}


def test_boxes_alone_and_keypoints(read):
    assert aps(read([{}]), [detection(10)], []) == {"bbox": 100}
    points = [value for at in range(17) for value in (10 + at, 20, 2)]
    truths = read([{"keypoints": points}])
    for shift, expected in ((0, 100), (30, 0)):
        found = [detection(10) | {"keypoints": [value + shift for value in points]}]
        assert aps(truths, found, [], kinds=["keypoints"]) == {"keypoints": expected}


@pytest.mark.parametrize(
    ("categories", "classes", "label"),
    [
        ([(0, "unused parent"), (7, "Teddy_Bear")], CLASSES, 2),
        ([(7, "anything")], ("background", "class 1"), 1),
        ([(key, str(key)) for key in range(1, 9)], ("background", *(f"class {key}" for key in range(1, 9))), 7),
    ],
)
def test_categories_map_to_labels(read, categories, classes, label):
    assert read([{}], categories, classes)[0].objects[0]["category_id"] == label


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"categories": [(7, "dog")]}, "'dog' is not a class"),
        ({"classes": ("background", "cat", "Cat")}, "ambiguous"),
        ({"categories": [(7, "cat"), (8, "cat")], "annotations": [{}, {"category_id": 8}]}, "ambiguous"),
        ({"classes": ("background", "class 1", "class 2")}, "no class names.*--labels"),
        ({"categories": []}, "not listed"),
        ({"annotations": [{"image_id": 9}]}, "image id 9"),
        ({"annotations": [{"bbox": "wide"}]}, "not a COCO annotations file"),
        ({"names": ["c.jpg"]}, "c.jpg.*is not among the images"),
        ({"files": {name: Path(name) for name in ("x/a.jpg", "y/a.jpg")}}, "fits several"),
    ],
)
def test_what_cannot_be_paired_is_refused(read, options, message):
    with pytest.raises(deploycc.InputError, match=message):
        read(**{"annotations": [{}], **options})


def test_eval_equals_pycocotools_run_by_hand(tiny_bundle, scenes):
    images, annotations = scenes
    found = deploycc.load(tiny_bundle, "onnxruntime").predict(sorted(images.iterdir()))
    results = [
        r | {"category_id": 50 - r["category_id"]} for at, each in enumerate(found) for r in records(each, "", at)
    ]
    truth = COCO(annotations)
    truth.dataset["info"] = {}
    report = deploycc.evaluate_coco(tiny_bundle, images, annotations, backend="onnxruntime")
    for kind in ("bbox", "segm"):
        evaluator = COCOeval(truth, truth.loadRes(results), kind)
        evaluator.evaluate(), evaluator.accumulate(), evaluator.summarize()
        assert getattr(report, kind)["AP"] == pytest.approx(100 * evaluator.stats[0]) and evaluator.stats[0] > 0.6


def test_an_image_of_another_size_than_annotated_is_named(tiny_bundle, scenes, tmp_path):
    content = json.loads(scenes[1].read_text())
    content["images"][1]["width"] = 999  # It has no masks, whose own size would give it away sooner.
    (tmp_path / "a.json").write_text(json.dumps(content))
    with pytest.raises(deploycc.InputError, match=r"01\.png is 320 x 256 .* annotated as 999 x 256"):
        deploycc.evaluate_coco(tiny_bundle, scenes[0], tmp_path / "a.json")
