import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as coco_mask

import deploycc
from deploycc import builtin
from deploycc.evaluate import match
from tests.support.kept import content
from tests.support.models import SCENES


def test_help_imports_nothing_heavy():
    code = (
        "import sys; from deploycc.cli.main import cli; cli(['--help'], standalone_mode=False);"
        "assert not {'torch', 'numpy', 'onnx', 'pydantic', 'rich'} & sys.modules.keys()"
    )
    assert "build-engine" in subprocess.check_output([sys.executable, "-c", code], text=True)


def test_predict_writes_coco_results_and_overlays(run, tiny_bundle, tmp_path):
    result = run(
        "predict",
        tiny_bundle,
        builtin.IMAGES,
        "--json",
        "out/found.json",
        "--overlay",
        "drawn",
        "--backend",
        "onnxruntime",
    )
    assert "onnxruntime fp32" in result.stdout
    records = [r for r in json.loads((tmp_path / "out/found.json").read_text()) if r["file_name"] == SCENES[1].name]
    (found,) = deploycc.load(tiny_bundle, "onnxruntime").predict([SCENES[1]])
    assert len(records) == len(found) > 0
    for at, record in enumerate(records):
        x, y, width, height = record["bbox"]
        assert (record["image_id"], record["category_id"], record["score"]) == (2, found.labels[at], found.scores[at])
        assert [x, y, x + width, y + height] == pytest.approx(found.boxes[at])
        assert (coco_mask.decode(record["segmentation"]) == found.masks[at]).all()
    drawn, original = (np.array(Image.open(p)) for p in (tmp_path / "drawn/scene-1.jpg.overlay.png", SCENES[1]))
    changed = (drawn != original).any(2)
    assert changed[found.masks[0]].mean() > 0.99 and changed.mean() < 0.8


def test_an_unreadable_image_is_named_and_the_rest_are_done(run, tiny_bundle, tmp_path):
    shutil.copy(SCENES[0], "b [red]é.jpg")
    (tmp_path / "a.jpg").write_text("not a picture")
    result = run("predict", tiny_bundle, ".", "--json", "found.json", status=2)
    assert "a.jpg cannot be read" in result.stderr and "b [red]é.jpg" in result.stdout
    written = (tmp_path / "found.json").read_text()
    assert {record["file_name"] for record in json.loads(written)} == {"b [red]é.jpg"}
    run("predict", tiny_bundle, "a.jpg", "--json", "found.json", status=2)
    assert (tmp_path / "found.json").read_text() == written


def test_verify_exits_with_1_on_a_mismatch(run, tiny_bundle, tmp_path):
    assert "matches the source model" in run("verify", tiny_bundle, "--images", SCENES[0]).stdout
    untrained = "deploycc.builtin.maskrcnn_tiny:build"
    options = ("--backend", "onnxruntime", "--source", untrained, "--json", "report.json")
    result = run("verify", tiny_bundle, "--images", SCENES[0], *options, status=1)
    assert "First stage that diverges: backbone" in result.stdout
    assert json.loads((tmp_path / "report.json").read_text())["verdict"] == "mismatch"


def test_inspect_and_doctor(run, toy_bundle, bundle_copy):
    assert "fp16 with 4 plugins" in run("inspect", toy_bundle).stdout
    (bundle_copy / "source.pt").unlink()
    assert "missing" in run("inspect", bundle_copy, status=2).stdout
    assert "yes, with TensorRT" in run("doctor").stdout


@pytest.mark.usefixtures("traced_once")
def test_compile_publishes_only_what_verifies(run, bundle_copy, tmp_path, monkeypatch):
    (tmp_path / "labels.txt").write_text("ä\r\nb\r\nc\r\n\r\nd\r\ne\r\nf\r\n", encoding="utf-8-sig")
    command = ("compile", "maskrcnn-tiny", "-o", bundle_copy, "--sm", 86, "--labels", "labels.txt")
    before = content(bundle_copy)
    with monkeypatch.context() as patch:
        patch.setitem(match.TOLERANCES, "fp16", match.TOLERANCES["fp32"].model_copy(update={"box_pixels": 1e-4}))
        assert "was not written" in run(*command, status=1).stderr
    assert content(bundle_copy) == before
    (tmp_path / "photos").mkdir()
    shutil.copy(SCENES[0], "photos")
    (tmp_path / "photos/bad.jpg").touch()  # It is named, and costs nothing else.
    said = run(*command, "--images", "photos", status=2)
    assert "bad.jpg cannot be read" in said.stderr and said.stdout.count("matches the source model on 1 images") == 2
    assert (bundle_copy / "fp16.engine").is_file()
    assert deploycc.load(bundle_copy).classes == ("background", *"äbcdef")


@pytest.mark.usefixtures("traced_once")
def test_int8_from_one_command_and_its_accuracy(run, scenes, tmp_path):
    images, annotations = scenes
    said = run("compile", "maskrcnn-tiny", "-o", "b", "--precision", "int8", "--images", images, "--sm", 86).stdout
    assert "INT8, TensorRT" in said and "does not prove" in said and (tmp_path / "b/int8.engine").is_file()
    options = ("--images", images, "--backend", "onnxruntime")
    assert (
        "int8"
        in run("eval", "b", *options, "--annotations", annotations, "--precision", "int8", "--json", "ap.json").stdout
    )
    assert all(60 < json.loads((tmp_path / "ap.json").read_text())[kind]["AP"] < 100 for kind in ("bbox", "segm"))
    assert "onnxruntime  int8" in run("bench", "b", *options, "--seconds", 0, "--baseline", "eager", "--quick").stdout
    assert "by mse" in run("calibrate", "b", "--images", builtin.IMAGES, "--method", "mse", "--no-guard").stdout


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("export missing.pth -o out", "missing.pth is not a file or a known model"),
        ("export junk.pth -o out", "junk.pth is damaged"),
        ("export maskrcnn-tiny -o out --labels none.txt", "Cannot read the label list"),
        ("export maskrcnn-tiny -o out --config junk.pth", "--config is for checkpoints"),
        ("export maskrcnn-tiny -o .", "is not a bundle"),
        ("compile maskrcnn-tiny -o out --images nowhere", "nowhere does not exist"),
        ("compile maskrcnn-tiny -o out --precision int8", "Give --images"),
        ("calibrate BUNDLE --images .", "holds no images"),
        ("eval BUNDLE --images junk.pth --annotations junk.pth", "not a COCO annotations file"),
        ("predict BUNDLE junk.pth --precision int8", "deploycc calibrate"),
        ("build-engine .", "has no manifest.json"),
        ("build-engine BUNDLE --sm 61", "sm 61"),
        ("predict BUNDLE nowhere.jpg", "nowhere.jpg does not exist"),
        ("predict BUNDLE junk.pth", "cannot be read as an image"),
        ("predict BUNDLE junk.pth --backend tensorrt", "GPU|no such engine"),
        ("verify BUNDLE --images .", "holds no images"),
    ],
)
def test_bad_input_gets_one_message_and_status_2(run, tiny_bundle, tmp_path, command, message):
    (tmp_path / "junk.pth").write_text("junk")
    result = run(*(tiny_bundle if word == "BUNDLE" else word for word in command.split()), status=2)
    (error,) = (line for line in result.stderr.splitlines() if line.startswith("Error:"))
    assert any(part in error for part in message.split("|"))
    assert [file.name for file in tmp_path.iterdir()] == ["junk.pth"]
