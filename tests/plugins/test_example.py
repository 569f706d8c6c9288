"""The example program: on the simulated GPU against `deploycc predict`, and as it is where there is no GPU."""

import ctypes
import json
import shutil

import numpy as np
import pytest
from PIL import ExifTags, Image

from bench.gpu.cpp_probe import run_example
from deploycc import builtin
from deploycc.bundle.store import Bundle
from deploycc.data.images import find_images, read_frame
from tests.plugins import simulation
from tests.plugins.simulation import with_mock_engine
from tests.support.commands import invoke
from tests.support.models import scene
from tests.support.simulate import no_gpu, simulate

pytestmark = no_gpu


@pytest.fixture(autouse=True)
def example_is_built(build):
    if not (build / "bin/deploycc_predict").exists():
        pytest.skip("unverified: the example needs libjpeg, libpng and libexif")


def both_results(build, bundle, *paths):
    _, engine = simulation.install(build, bundle)
    engine.alter = lambda outputs: outputs.update(count=outputs["count"].clip(max=4))  # Each mask is interpreted.
    python, cpp = bundle / "python.json", bundle / "new folder/cpp.json"
    invoke("predict", bundle, *paths, "--backend", "tensorrt", "--json", python)
    status, said = simulation.run_example(build, bundle, *paths, "--json", cpp)
    assert status == 0, said
    return json.loads(python.read_text()), json.loads(cpp.read_text())


@pytest.mark.parametrize("model", [*builtin.MODELS, "fcos", "keypoints"])
def test_every_family_gives_the_json_of_deploycc_predict(build, builtin_bundle, model, tmp_path):
    bundle, pictures = with_mock_engine(builtin_bundle(model), tmp_path / "bundle"), tmp_path / "pictures"
    pictures.mkdir()
    Image.fromarray(scene(0, (141, 106))).save(pictures / "007.jpg", quality=95)
    Image.fromarray(scene(1, (128, 96))).save(pictures / "42.png")  # The two share a batch.
    python, cpp = simulate(both_results, build, bundle, pictures)
    assert {record["image_id"] for record in python} == {7, 42}
    assert cpp == python


def decoded(build, bundle, paths):
    """The example's exit status, its output, its records, and the pixels of each image that it uploads."""
    driver, engine = simulation.install(build, bundle)
    uploads, check_range = [], driver.check_range

    def noting(blocks, address, size):
        if blocks is driver.pinned and size % 256:  # Of what is copied, only these images are not padded.
            uploads.append(ctypes.string_at(address, size))
        check_range(blocks, address, size)

    def one_empty_detection(outputs):
        for name, values in outputs.items():
            values.fill({"count": 1, "boxes": -100}.get(name, 0))

    driver.check_range, engine.alter = noting, one_empty_detection
    status, said = simulation.run_example(build, bundle, *paths, "--json", bundle / "out.json")
    return status, said, json.loads((bundle / "out.json").read_text()), uploads


@pytest.mark.filterwarnings("ignore:Palette images")
def test_files_are_found_named_and_decoded_as_in_python(build, toy_bundle, tmp_path):
    good, other, picture = tmp_path / "good", tmp_path / "other", Image.fromarray(scene(0, (37, 35)))
    for folder in (good / "sub", good / ".hidden", other):
        folder.mkdir(parents=True)
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = orientation
        picture.save(good / f"turned {orientation}.{'png' if orientation == 6 else 'JPG'}", exif=exif)
    for mode in ("L", "CMYK"):
        picture.convert(mode).save(good / f'sub/"{mode}" é.jpeg', progressive=True)
    translucent = Image.merge("RGBA", [*picture.split(), picture.convert("L")])
    for mode in ("1", "LA", "P", "RGBA"):
        translucent.convert(mode).save(good / f"sub-{mode}.png")
    Image.fromarray(np.asarray(picture)[..., 0].astype(np.uint16) * 256 + 255).save(good / "deep.png")
    for path in (good / ".hidden/a.png", good / "a.overlay.png", good / "twice.png", other / "twice.png"):
        picture.save(path)
    (other / "cut.jpg").write_bytes((good / "turned 1.JPG").read_bytes()[:-200])
    (other / "cut.png").write_bytes((good / "twice.png").read_bytes()[:-200])
    (other / "empty.png").touch()
    Image.new("1", (9000, 9000)).save(other / "huge.png")
    Image.new("1", (9000, 2)).save(other / "thin.png")

    bundle = with_mock_engine(toy_bundle, tmp_path / "bundle")
    status, said, records, uploads = simulate(decoded, build, bundle, [good, other])
    skipped = [line for line in said.splitlines() if line.startswith("Skipped")]
    causes = [
        "cut.jpg. It cannot be read",
        "cut.png. It cannot be read",
        "neither JPEG nor PNG",
        "limit of",
        "too thin",
    ]
    assert status == 2 and all(cause in line for cause, line in zip(causes, skipped, strict=True))
    files = find_images([good, other])
    usable = {name: at for at, name in enumerate(files, 1) if files[name].parent != other or "twice" in name}
    assert [(record["file_name"], record["image_id"]) for record in records] == [*usable.items()]
    assert len(usable) == 17
    for name, record in zip(usable, records, strict=True):
        expected = read_frame(files[name], Bundle.open(bundle).manifest).pixels
        assert record["segmentation"]["size"] == [*expected.shape[:2]] and expected.tobytes() in uploads, name
        uploads.remove(expected.tobytes())


def modules_in(build):
    """The kinds of TensorRT whose real library the runtime was linked to."""
    return {path.stem.removeprefix("libdeploycc_") for path in build.glob("lib/libdeploycc_tensorrt*.so")}


def with_the_real_tensorrt(build, bundle):
    simulation.install_driver(simulation.Driver).learn_kernels(bundle)
    return simulation.run_example(build, bundle, builtin.IMAGES)


def test_the_real_tensorrt_on_a_driver_that_it_cannot_use_gives_an_error_and_no_crash(build, toy_bundle, tmp_path):
    if not modules_in(build):
        pytest.skip("unverified: the runtime is not linked to a TensorRT")
    manifest = shutil.copytree(toy_bundle, tmp_path / "bundle") / "manifest.json"
    manifest.write_text(manifest.read_text().replace('"tensorrt_rtx"', f'"{min(modules_in(build))}"'))
    status, said = simulate(with_the_real_tensorrt, build, manifest.parent)
    assert status == 1 and "driver is too old for TensorRT" in said, said


def test_a_bad_bundle_or_machine_gives_an_error_and_no_crash(build, toy_bundle, tmp_path):
    bundle = shutil.copytree(toy_bundle, tmp_path / "moved")
    manifest, engine, results = bundle / "manifest.json", bundle / "fp16.engine", tmp_path / "results.json"
    results.write_text("earlier")

    def error(*options):
        status, said = run_example(build, bundle, builtin.IMAGES, "--json", results, *options)
        assert status == 1 and results.read_text() == "earlier", said
        return said

    assert run_example(build, "--help")[0] == 0
    assert [run_example(build, bundle, *words)[0] for words in ([], ["a.jpg", "--time", "x"], ["a", "-x"])] == [2] * 3
    assert "build-engine" in error("--precision", "int8")
    built, original = modules_in(build), manifest.read_text()
    for library in ("tensorrt", "tensorrt_rtx"):  # A module that is built opens the real library.
        manifest.write_text(original.replace('"tensorrt_rtx"', f'"{library}"'))
        words = ("No NVIDIA driver", "Install") if library in built else (f"libdeploycc_{library}.so", "TENSORRT_ROOT")
        assert all(word in error() for word in words)
    engine.write_bytes(engine.read_bytes()[:1000])
    assert "fp16.engine is cut off after 1000 of" in error()
    manifest.write_text(original.replace('"format_version": 1', '"format_version": 2'))
    assert "format version 2" in error()
    manifest.write_text(original[:500])
    assert "manifest.json is damaged (it is cut off" in error()
