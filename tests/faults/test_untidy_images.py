"""Pictures and folders as users have them give what clean ones give."""

import json
import os
import shutil
import unicodedata

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps

import deploycc
from deploycc.bundle.store import Bundle
from deploycc.data.images import find_images, read_frame
from deploycc.sources.saved import source_of
from tests.support.kept import BUNDLE, PICTURE
from tests.support.models import assert_identical, assert_matches, scene

RGB = scene(0, (40, 30))
GREY = RGB[..., 0]
pytestmark = pytest.mark.filterwarnings("error::UserWarning:PIL.Image")


@pytest.fixture(scope="module")
def predictor():
    return deploycc.load(BUNDLE, "onnxruntime")


def pixels(image):
    return read_frame(image, Bundle.open(BUNDLE).manifest).pixels


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif"])
def test_every_exif_orientation(tmp_path, suffix):
    for orientation in range(1, 9):
        path, exif = tmp_path / f"{orientation}.{suffix}", Image.Exif()
        exif[0x0112] = orientation
        Image.fromarray(RGB).save(path, exif=exif)
        expected = np.asarray(ImageOps.exif_transpose(Image.open(path)))
        assert expected.shape[:2] == ((40, 30) if orientation > 4 else (30, 40))
        assert np.array_equal(pixels(path), expected) and np.array_equal(pixels(Image.open(path)), expected)


@pytest.mark.parametrize(
    ("name", "mode", "options"),
    [
        ("a.BMP", "RGB", {}),
        ("a.TIFF", "RGB", {"compression": "tiff_lzw"}),
        ("a.tif", "CMYK", {}),
        ("a.WebP", "RGBA", {"lossless": True}),
        ("png in disguise.jpg", "RGB", {"format": "PNG"}),
    ],
)
def test_lossless_formats(tmp_path, name, mode, options):
    Image.fromarray(RGB).convert(mode).save(tmp_path / name, **options)
    assert np.array_equal(pixels(*find_images(tmp_path).values()), RGB)


def test_jpegs_progressive_and_cmyk(tmp_path):
    for name, mode, progressive in (("plain", "RGB", False), ("progressive", "RGB", True), ("cmyk", "CMYK", False)):
        Image.fromarray(RGB).convert(mode).save(tmp_path / f"{name}.jpg", quality=98, progressive=progressive)
    assert np.array_equal(pixels(tmp_path / "progressive.jpg"), pixels(tmp_path / "plain.jpg"))
    assert np.abs(pixels(tmp_path / "cmyk.jpg").astype(int) - RGB).mean() < 2


def test_palettes_with_transparency_and_grey_with_alpha(tmp_path):
    palette = Image.fromarray(RGB).quantize(16)
    expected = np.reshape(palette.getpalette(), (-1, 3))[np.asarray(palette)]
    palette.save(tmp_path / "a.png", transparency=bytes(range(16)))
    palette.save(tmp_path / "a.gif", transparency=0)
    assert all(np.array_equal(pixels(path), expected) for path in tmp_path.iterdir())
    assert (pixels(Image.fromarray(GREY).convert("LA")) == GREY[..., None]).all()


@pytest.mark.parametrize(("suffix", "colour"), [("png", True), ("tif", True), ("tif", False), ("pgm", False)])
def test_sixteen_bits_as_opencv_writes_them(tmp_path, suffix, colour):
    cv2.imwrite(tmp_path / f"a.{suffix}", (RGB[..., ::-1] if colour else GREY).astype(np.uint16) * 257)
    assert (pixels(tmp_path / f"a.{suffix}") == (RGB if colour else GREY[..., None])).all()


def test_views_are_read_as_what_they_show(predictor):
    clean = np.asarray(Image.open(PICTURE))
    views = [
        np.ascontiguousarray(clean[..., ::-1])[..., ::-1],
        np.ascontiguousarray(clean.transpose(2, 0, 1)).transpose(1, 2, 0),
        clean.repeat(2, 0)[::2],
    ]
    expected, *others = predictor.predict([clean, *views])
    assert len(expected)
    for other in others:
        assert_identical(expected, other)


@pytest.mark.parametrize("size", [(1, 1), (3, 2), (600, 20), (20, 600)])
def test_very_small_and_very_thin_pictures_match_the_source(predictor, size):
    image = scene(0, size)
    expected, (found,) = source_of(predictor.bundle).detect(image), predictor.predict([image])
    assert len(found) == len(expected) > 0 and found.masks.shape[1:] == image.shape[:2]
    assert_matches(expected, found, predictor.bundle.manifest.postprocess)


def test_fifty_megapixels(run, tmp_path):
    Image.fromarray(cv2.resize(np.asarray(Image.open(PICTURE)), (8192, 6144))).save(tmp_path / "large.jpg")
    run("predict", BUNDLE, "large.jpg", PICTURE, "--json", "found.json", "--backend", "onnxruntime")
    records = json.loads((tmp_path / "found.json").read_text())
    large, small = (next(record for record in records if record["image_id"] == at) for at in (1, 2))
    assert large["segmentation"]["size"] == [6144, 8192] and large["category_id"] == small["category_id"]
    assert np.array(large["bbox"]) * 120 / 8192 == pytest.approx(small["bbox"], abs=1)


def test_a_folder_as_a_desktop_leaves_it(run, tmp_path):
    photos = tmp_path / "photos"
    names = ["A B.PNG", "in/x.png", "x.png", "写真/фото.png", unicodedata.normalize("NFD", "é.png"), "n" * 235 + ".png"]
    strays = [".DS_Store", "._x.png", "Thumbs.db", "desktop.ini", "__MACOSX/._x.png", ".ipynb_checkpoints/x.png"]
    for name in (*names, *strays, os.fsdecode(b"latin \xe9.png"), "../elsewhere/y.png"):
        (photos / name).parent.mkdir(parents=True, exist_ok=True)
        (photos / name).write_bytes(b"stray" if name in strays else PICTURE.read_bytes())
    (photos / "linked").symlink_to(tmp_path / "elsewhere")
    (photos / "in/circle").symlink_to(photos)
    for _ in range(2):  # The second run must not take the first's overlays for photos.
        run("predict", BUNDLE, photos, "--json", "found.json", "--overlay", photos / "drawn")
        found = {}
        for record in json.loads((tmp_path / "found.json").read_text()):
            found.setdefault(record["file_name"], []).append(record["bbox"])
        assert found.keys() == {*names, "latin \\xe9.png", "linked/y.png"}
        assert all(boxes == found["x.png"] for boxes in found.values())
    assert len([*(photos / "drawn").rglob("*.png")]) == len(found)


def test_no_image_is_lost_when_one_path_is_anothers_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "d/d").mkdir(parents=True)
    for name in ("x.jpg", "d/x.jpg", "d/d/x.jpg"):
        (tmp_path / name).touch()
    assert [*find_images(["x.jpg", "d", "x.jpg"])] == ["x.jpg", "d/d/x.jpg", "d/x.jpg"]


def test_one_unreadable_image_in_a_thousand(run, tmp_path):
    Image.fromarray(RGB).save(tmp_path / "0.png")
    for at in range(1, 1000):
        shutil.copyfile(tmp_path / "0.png", tmp_path / f"{at}.png")
    (tmp_path / "500.png").write_bytes(PICTURE.read_bytes()[:500])
    said = run("predict", BUNDLE, ".", "--json", "found.json", "--backend", "onnxruntime", status=2).stderr
    assert "1 of 1000 images were skipped" in said and "500.png cannot be read" in said
    assert {record["image_id"] for record in json.loads((tmp_path / "found.json").read_text())} == {*range(1000)} - {
        500
    }


@pytest.mark.parametrize(
    ("command", "result"),
    [
        ("verify", "matches the source model on 1 images"),
        ("calibrate --no-guard", "from 1 images"),
        ("bench --seconds 0 --quick --baseline eager --backend onnxruntime", "vs eager"),
    ],
)
def test_every_command_goes_on_without_an_unreadable_image(run, bundle, tmp_path, command, result):
    (photos := tmp_path / "photos").mkdir()
    (photos / "bad.jpg").touch()
    said = run(*command.split(), bundle, "--images", photos, status=2)
    assert "bad.jpg cannot be read" in said.stderr and not said.stdout
    shutil.copy(PICTURE, photos)
    said = run(*command.split(), bundle, "--images", photos, status=2)
    assert "1 of 2 images were skipped" in said.stderr and "bad.jpg" in said.stderr and result in said.stdout


def test_a_mismatch_outranks_an_unreadable_image(run, tmp_path):
    shutil.copy(PICTURE, tmp_path)
    (tmp_path / "bad.jpg").touch()
    said = run("verify", BUNDLE, "--images", ".", "--source", "maskrcnn-tiny", status=1)
    assert "DOES NOT MATCH" in said.stdout and "bad.jpg cannot be read" in said.stderr


def test_a_phones_heic_is_named_and_postscript_is_never_handed_to_a_program(run, tmp_path):
    (tmp_path / "IMG_1.HEIC").write_bytes(b"\0\0\0\x18ftypheic\0\0\0\0mif1heic")
    Image.fromarray(RGB).save(tmp_path / "page.jpg", "EPS")
    assert run("predict", BUNDLE, ".", status=2).stderr.count("not in a known format") == 2


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp", "bmp", "gif"])
def test_a_damaged_picture_is_read_or_refused(tmp_path, predictor, suffix):
    path, exif = tmp_path / f"a.{suffix}", Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(RGB[:8, :8]).save(path, exif=exif)
    whole = path.read_bytes()

    @settings(max_examples=40)
    @given(st.integers(0, min(len(whole), 150) - 1), st.binary(max_size=2))
    def check(at, new):
        path.write_bytes(whole[:at] + new + whole[at + 1 :])
        try:
            read = read_frame(path, predictor.bundle.manifest).pixels
        except deploycc.InputError as error:
            assert path.name in str(error)
        else:
            assert (read.dtype, read.ndim, read.shape[2]) == (np.uint8, 3, 3)

    check()
