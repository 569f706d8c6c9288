import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from deploycc.data.detections import Detections
from deploycc.data.images import find_images
from deploycc.errors import InputError
from deploycc.evaluate.panoptic import read_panoptic
from deploycc.evaluate.panoptic_quality import PanopticQuality, Segmentation
from deploycc.runtime.panoptic import panoptic_file

CLASSES = ("void", "cat", "dog", "sky")
# What panopticapi's pq_compute gives for the files that `write_perturbed` makes, by seed.
RECORDED = Path(__file__).parents[1] / "recorded" / "max_deeplab_panopticapi.json"


def strip(text, labels, crowds=()):
    return Segmentation(np.array([[*map(int, text)]]), np.array(labels, int), crowds)


def figures(*pairs):
    quality = PanopticQuality(things={1, 2})
    for truth, found in pairs:
        quality.add(truth, found)
    return quality.figures()


def detections(segmentation):
    masks = segmentation.segments == np.arange(1, len(segmentation.labels) + 1)[:, None, None]
    return Detections.from_masks(None, np.ones(len(masks), np.float32), segmentation.labels, masks, panoptic=True)


def test_figures_are_means_over_labels_of_sums_over_images():
    first = strip("11112222", [1, 3]), strip("11122222", [1, 3])  # IoU 3/4 and 4/5.
    second = strip("1122", [1, 1]), strip("1111", [2])  # Two cats missed, and a false dog.
    assert figures(first, second) == pytest.approx(
        {"PQ_things": 37.5 / 2, "SQ_things": 75 / 2, "RQ_things": 50 / 2, "PQ_stuff": 80, "SQ_stuff": 80}
        | {"RQ_stuff": 100, "PQ": (37.5 + 80) / 3, "SQ": (75 + 80) / 3, "RQ": 150 / 3}
    )


@pytest.mark.parametrize(
    ("truth", "found", "pq"),
    [
        (strip("1111", [1]), strip("1100", [1]), 0),  # Exactly a half is no match.
        (strip("1100", [1]), strip("1111", [1]), 100),  # Void is left out of the union.
        (strip("11100", [1]), strip("11222", [1, 1]), 200 / 3),  # Mostly on void: not false.
        (strip("11110", [1]), strip("11122", [1, 1]), 50),  # Half on void: false.
        (strip("11222", [1, 1], [1]), strip("11220", [1, 1]), 100),  # On a crowd of its own label.
        (strip("11222", [1, 2], [1]), strip("11220", [1, 1]), 200 / 3),  # On another label's.
        (strip("11", [1]), strip("11", [1, 2]), 100),  # A row without pixels.
    ],
)
def test_void_and_crowds(truth, found, pq):
    assert figures((truth, found))["PQ"] == pytest.approx(pq)


def test_nothing_to_score_gives_no_figure():
    assert figures((strip("00", []), strip("00", []))) == {}


def write_perturbed(data, path, seed):
    """Predictions that are the truth moved, with some segments relabelled, dropped or split. Returns both."""
    source = data / "panoptic"
    categories = json.loads((source / "panoptic.json").read_text())["categories"]
    classes, files = ("void", *(category["name"] for category in categories)), find_images(source / "images")
    truths, rng = read_panoptic(source / "panoptic.json", files, classes), np.random.default_rng(seed)
    with panoptic_file(path, files, classes, things=80) as add:
        for truth in truths:
            real = truth.read()
            segments, labels = np.roll(real.segments, (seed, -2 * seed), (0, 1)), real.labels.tolist()
            for row, luck in enumerate(rng.random(len(labels))):
                mask = segments == row + 1
                if luck < 0.1:
                    labels[row] = labels[row - 1]
                elif luck < 0.2:
                    segments[mask] = 0
                elif luck < 0.35 or row in real.crowds:
                    labels.append(labels[row])
                    segments[mask & (np.arange(mask.shape[1]) > np.quantile(mask.nonzero()[1], 0.6))] = len(labels)
            segments[segments == 0] = len(labels) + 1 if seed % 2 else 0
            add(truth.path.name, detections(Segmentation(segments, np.array([*labels, 2]))))
    return truths, read_panoptic(path, files, classes)


@pytest.mark.parametrize("seed", range(4))
def test_pq_agrees_with_panopticapi_on_perturbed_coco_labels(data, tmp_path, seed):
    quality = PanopticQuality(things=range(1, 81))
    for truth, found in zip(*write_perturbed(data, tmp_path / "found.json", seed), strict=True):
        quality.add(truth.read(), found.read())
    assert quality.figures() == pytest.approx(json.loads(RECORDED.read_text())[seed], abs=1e-9)


@pytest.fixture
def written(tmp_path):
    """One image's results, which are also valid annotations."""
    (tmp_path / "images").mkdir()
    Image.new("RGB", (5, 1)).save(tmp_path / "images" / "7.png")
    files = find_images(tmp_path / "images")
    with panoptic_file(tmp_path / "found.json", files, CLASSES, things=2) as add:
        add("7.png", detections(strip("20112", [2, 3])))
    return tmp_path / "found.json", files


def test_results_are_written_in_cocos_format(written):
    path, _ = written
    content = json.loads(path.read_text())
    (annotation,) = content["annotations"]
    dog, sky = annotation["segments_info"]
    assert (annotation["image_id"], annotation["file_name"]) == (7, "7.png")
    assert (dog["category_id"], dog["area"], dog["bbox"], sky["bbox"]) == (2, 2, [2, 0, 2, 1], [0, 0, 5, 1])
    assert [(c["id"], c["isthing"]) for c in content["categories"]] == [(1, 1), (2, 1), (3, 0)]
    ids = np.array(Image.open(path.with_name("found") / "7.png")) @ [1, 256, 65536]
    assert ids.tolist() == [[sky["id"], 0, dog["id"], dog["id"], sky["id"]]]


def test_pngs_never_replace_an_input_or_each_other_or_leave_their_folder(written, tmp_path):
    _, files = written
    with pytest.raises(InputError, match="would replace"), panoptic_file(tmp_path / "images.json", files, CLASSES, 2):
        pass
    names = {name: tmp_path / name for name in ("a.jpg", "a.png", "../b.jpg")}
    with panoptic_file(tmp_path / "out.json", names, CLASSES, 2) as add:
        for name in names:
            add(name, detections(strip("00", [])))
    assert [*find_images(tmp_path / "out")] == ["_/b.jpg.png", "a.jpg.png", "a.png.png"]


@pytest.mark.parametrize("folder", ["found", "segments", "other"])
def test_the_pngs_are_found_and_categories_pair_by_name(written, folder):
    path, files = written
    path.with_name("found").rename(path.with_name(folder))
    (truth,) = read_panoptic(path, files, ("void", "Dog", "cat", "grass", "sky"))
    assert (truth.read().segments.tolist(), truth.read().labels.tolist()) == ([[2, 0, 1, 1, 2]], [1, 4])


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda c: c["annotations"][0].pop("segments_info"), "not a COCO panoptic"),
        (lambda c: c["annotations"].clear(), "0 annotations of 7.png"),
        (lambda c: c["annotations"][0].update(file_name="8.png"), "such as 8.png"),
        (lambda c: c["annotations"][0]["segments_info"].pop(), "does not list"),
        (
            lambda c: c["annotations"][0]["segments_info"].append({"id": 5, "category_id": 1}),
            "no pixel of the segment 5",
        ),
        (lambda c: c["annotations"][0]["segments_info"].extend(c["annotations"][0]["segments_info"]), "the same id"),
        (lambda c: c["images"][0].update(width=6), "is 5 x 1"),
        (lambda c: c["categories"][1].update(name="wolf"), "'wolf' is not a class"),
    ],
)
def test_faulty_annotations_are_refused(written, spoil, message):
    path, files = written
    content = json.loads(path.read_text())
    spoil(content)
    path.write_text(json.dumps(content))
    with pytest.raises(InputError, match=message):
        read_panoptic(path, files, CLASSES)[0].read()
