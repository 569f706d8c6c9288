"""COCO files in the manner of each labelling tool, rebuilt here from their layouts, and `eval` on them."""

import json
import shutil
import unicodedata
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import deploycc
from deploycc import progress
from deploycc.bundle.manifest import Postprocess
from deploycc.bundle.store import Bundle
from deploycc.data.detections import Detections
from deploycc.evaluate import accuracy
from deploycc.evaluate.annotations import read_annotations
from deploycc.evaluate.average_precision import check_objects, score
from deploycc.runtime.coco import encode_mask, records
from deploycc.runtime.overlay import draw_overlay
from tests.support.kept import BUNDLE, PICTURE

CLASSES = ("background", "cat", "crème brûlée")
NAME = "été 1.jpg"
SQUARE = [10, 10, 30, 10, 30, 30, 10, 30]
RUNS = {"size": [50, 100], "counts": [510, *[20, 30] * 19, 20, 3520]}


@pytest.fixture
def read(tmp_path):
    Image.new("RGB", (100, 50)).save(tmp_path / NAME)

    def reader(image=(), item=(), category=(), more=(), files=None, **options):
        content = {
            "categories": [*more, {"id": 1, "name": CLASSES[2], **dict(category)}],
            "images": [{"id": 1, "file_name": NAME, "width": 100, "height": 50, **each} for each in image or [{}]],
            "annotations": [
                {"image_id": 1, "category_id": 1, "bbox": [10, 10, 20, 20], "segmentation": [SQUARE], "area": 400}
                | each
                for each in item or [{}]
            ],
        }
        text = json.dumps(content, indent="\t", ensure_ascii=False, sort_keys=True)
        (tmp_path / "a.json").write_text(text + "\n\n", encoding="utf-8-sig", newline="\r\n")
        return read_annotations(tmp_path / "a.json", files or {NAME: tmp_path / NAME}, CLASSES, **options)

    return reader


TOOLS = {
    "CVAT": {
        "image": [{"license": 0, "flickr_url": "", "date_captured": 0, "file_name": f"default/{NAME}"}],
        "item": [{"segmentation": RUNS, "area": 400.0, "iscrowd": 0, "attributes": {"occluded": False}}],
    },
    "Label Studio": {
        "image": [{"id": 0, "file_name": "/data/upload/3/%C3%A9t%C3%A9%201.jpg", "width": None, "height": None}],
        "item": [{"id": 0, "image_id": 0, "category_id": 0, "ignore": 0}],
        "category": {"id": 0},
    },
    "Roboflow": {
        "more": [{"id": 0, "name": CLASSES[2], "supercategory": "none"}],
        "item": [{"bbox": [10, 10, "20.00", "20.00"]}],
        "image": [{"extra": {"name": "original.jpg"}}],
    },
    "labelme on Windows": {
        "more": [{"id": 0, "name": "_background_", "supercategory": None}],
        "image": [{"file_name": f"JPEGImages\\{NAME}", "url": None, "width": 100.0}],
        "category": {"name": "Crème_Brûlée"},
    },
    "macOS": {
        "image": [{"file_name": unicodedata.normalize("NFD", NAME)}],
        "category": {"name": unicodedata.normalize("NFD", CLASSES[2])},
    },
    "a flat polygon, no box and ids as text": {
        "item": [{"segmentation": SQUARE, "bbox": [], "area": 0, "image_id": "1", "category_id": "1", "iscrowd": None}]
    },
    "only run lengths": {"item": [{"segmentation": RUNS, "bbox": None, "area": None}]},
    "a box drawn backwards": {"item": [{"bbox": [30, 30, -20, -20]}]},
}


@pytest.mark.parametrize("tool", TOOLS)
def test_each_tools_file_gives_what_a_clean_one_gives(read, tool):
    (truth,), (clean,) = read(**TOOLS[tool]), read()
    assert (truth.path, truth.size) == (clean.path, (50, 100))
    assert truth.objects[0] | {"segmentation": None} == clean.objects[0] | {"segmentation": None}
    mask = encode_mask(np.array([10, 10]), np.ones((20, 20), bool), (50, 100))
    found = {"category_id": 2, "score": 1, "bbox": [10, 10, 20, 20], "segmentation": mask}
    assert [each["AP"] for each in score([truth], [[found]]).values()] == pytest.approx([100, 100])


@pytest.mark.parametrize(
    ("item", "message"),
    [
        ({"segmentation": RUNS | {"size": [100, 50]}}, "mask of 50 x 100 in an image of 100 x 50"),
        ({"segmentation": RUNS | {"counts": [5, 5]}}, "do not add up"),
        ({"segmentation": [[*SQUARE, 1]]}, "odd number"),
        ({"segmentation": [[*SQUARE, 1e12, 0]]}, "not a COCO annotations file"),
        ({"bbox": [0, 0, float("nan"), 1]}, "not a COCO annotations file"),
        ({"bbox": [], "segmentation": []}, f"{NAME} has no `bbox`"),
    ],
)
def test_what_pycocotools_would_misread_is_refused(read, item, message):
    with pytest.raises(deploycc.InputError, match=message):
        read(item=[item])


def test_namesakes_pair_by_their_folders_and_never_share_a_file(read):
    images = [{"id": at, "file_name": f"C:\\data\\{folder}\\x.jpg"} for at, folder in enumerate("ab", 1)]
    files = {f"{folder}/x.jpg": Path(f"val/{folder}/x.jpg") for folder in "ba"}
    assert [truth.path.parent.name for truth in read(images, files=files)] == ["a", "b"]
    only_b = {"x.jpg": Path("val/b/x.jpg")}
    assert [truth.objects for truth in read(images, files=only_b, partial=True)] == [[]]
    with pytest.raises(deploycc.InputError, match=r"a\\x\.jpg.*is not among the images"):
        read(images, files=only_b)
    with pytest.raises(deploycc.InputError, match="namesake"):
        read(images, files={"x.jpg": Path("val/x.jpg")})


def test_eval_names_unusable_images_and_scores_the_rest(run, tmp_path):
    (found,) = deploycc.load(BUNDLE, "onnxruntime").predict([PICTURE])
    content = {
        "images": [{"id": at, "file_name": f"{at}.png", "width": 120, "height": 90} for at in range(3)],
        "categories": [{"id": label, "name": CLASSES[label]} for label in (1, 2)],
        "annotations": [record for at in range(3) for record in records(found, "", at)],
    }
    (tmp_path / "a.json").write_text(json.dumps(content))
    (tmp_path / "0.png").write_text("no picture")
    shutil.copy(PICTURE, tmp_path / "1.png")
    Image.new("RGB", (90, 120)).save(tmp_path / "2.png")
    options = ("--images", ".", "--annotations", "a.json", "--backend", "onnxruntime", "--json", "ap.json")
    said = run("eval", BUNDLE, *options, status=2).stderr
    assert all(part in said for part in ("2 of 3 images were skipped", "0.png cannot be read", "2.png is 90 x 120"))
    report = json.loads((tmp_path / "ap.json").read_text())
    assert (report["images"], report["bbox"]["AP"], report["segm"]["AP"]) == pytest.approx((1, 100, 100))


def posed(points):
    boxes, no_windows = np.array([[10, 10, 30, 30]], np.float32), np.zeros((0, 4), np.int32)
    keypoints = np.array([[(x, y, 5) for x, y in points]], np.float32)
    return Detections(boxes, np.ones(1), np.array([2]), no_windows, (), (50, 100), keypoints=keypoints, has_masks=False)


@pytest.mark.parametrize(("count", "sigmas", "expected"), [(17, [], None), (3, [], 70), (3, [0.05] * 3, 50)])
def test_keypoint_ap(read, monkeypatch, count, sigmas, expected):
    """Each point is 1.6 px off in an area of 400. OKS is exp(-1.6^2 / (2 * 400 * (2 sigma)^2)): 0.84, then 0.73."""
    points = [(12 + at, 20) for at in range(count)]
    person, unposed = {"keypoints": [value for point in points for value in (*point, 2)]}, {"bbox": [80, 30, 9, 9]}
    truths = read(item=[person, unposed | {"segmentation": []}], category={"sigmas": sigmas})
    settings = Postprocess(score_threshold=0, max_detections=1, form="keypoints", keypoints=count)
    manifest = Bundle.open(BUNDLE).manifest.model_copy(update={"postprocess": settings})

    def ap(found):
        scores = accuracy.score_detections(truths, [found], manifest)
        assert scores.keys() == {"bbox", "keypoints"}
        return scores["keypoints"]["AP"]

    assert ap(posed(points)) == pytest.approx(100)
    assert expected is None or ap(posed(np.add(points, (0, 1.6)))) == pytest.approx(expected)
    monkeypatch.setattr(progress, "note", (notes := []).append)
    check_objects(truths, settings)
    assert len(notes) == (count != 17 and not sigmas)
    with pytest.raises(deploycc.InputError, match="model's 5 keypoints"):
        check_objects(truths, settings.model_copy(update={"keypoints": 5}))


def test_an_overlay_shows_each_keypoint():
    points, black = [(20, 25), (90, 45)], np.zeros((50, 100, 3), np.uint8)
    drawn = np.asarray(draw_overlay(black, posed(points), CLASSES, 0.5))
    assert all(drawn[y, x].any() for x, y in points) and not drawn[45, 80].any()
