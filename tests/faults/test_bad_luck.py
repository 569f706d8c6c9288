"""Full disks, rival commands, leftovers, names that a terminal would obey, and input past the limits."""

import importlib
import json
import os
import resource
import shutil
import struct
import subprocess
import sys
import zlib
from contextlib import contextmanager
from pathlib import Path

import pytest

import deploycc
from deploycc import builtin
from deploycc.bundle import store
from deploycc.bundle.store import Bundle, describe_file, write_manifest
from deploycc.bundle.transaction import transaction
from deploycc.files import replacing
from deploycc.plans.compile import compile_kernel
from deploycc.plans.schema import Kernel
from deploycc.runtime.backends.tensorrt import choose_engine
from tests.support.kept import BUNDLE, PICTURE, content


@contextmanager
def no_file_over(size):
    """Writes then fail part of the way, as on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_a_full_disk_leaves_the_bundle_and_earlier_results(run, bundle, tmp_path):
    (tmp_path / "found.json").write_text("earlier")
    with no_file_over(200):
        calibrating = run("calibrate", bundle, "--images", PICTURE, "--no-guard", status=1)
        predicting = run("predict", bundle, PICTURE, "--json", "found.json", status=1)
    assert "no room to write" in calibrating.stderr and "File too large" in predicting.stderr
    assert content(bundle) == content(BUNDLE) and (tmp_path / "found.json").read_text() == "earlier"
    assert {file.name for file in tmp_path.iterdir()} == {"bundle", "found.json"}


def test_a_full_disk_is_named_when_a_library_reports_it_in_its_own_words(bundle, monkeypatch):
    usage = shutil.disk_usage(bundle)._replace(free=0)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(deploycc.DeployccError, match="no room to write"), transaction(bundle):
        raise RuntimeError("PytorchStreamWriter failed writing file data/0")


def test_results_replace_no_input_and_keep_a_files_permissions(run, bundle, tmp_path):
    shutil.copy(PICTURE, "a.png")
    for name in ("a.png", "bundle/manifest.json"):
        assert "would replace" in run("predict", bundle, PICTURE, "--json", name, status=2).stderr
    assert (tmp_path / "a.png").read_bytes() == PICTURE.read_bytes() and content(bundle) == content(BUNDLE)
    (tmp_path / "private.json").touch(0o600)
    with replacing(tmp_path / "private.json") as file:
        file.write(b"new")
    assert (tmp_path / "private.json").stat().st_mode & 0o777 == 0o600


def test_while_one_command_writes_others_read_the_old_bundle_and_cannot_write(run, bundle):
    with pytest.raises(KeyboardInterrupt), transaction(bundle) as staging:
        (staging / "model.onnx").write_text("half")
        assert "4 detections" in run("predict", bundle, PICTURE).stdout
        for command in (("build-engine",), ("calibrate", "--images", PICTURE), ("export", "maskrcnn-tiny", "-o")):
            assert "Another deploycc command" in run(*command, bundle, status=2).stderr
        assert (staging / "model.onnx").read_text() == "half"
        raise KeyboardInterrupt
    assert content(bundle) == content(BUNDLE)


def export_again(bundle, model=b"another model"):
    """What an export does to the folder."""
    manifest = Bundle.open(bundle).manifest
    with transaction(bundle) as staging:
        (staging / "model.onnx").write_bytes(model)
        files = {"model.onnx": describe_file(staging / "model.onnx", "", "")}
        write_manifest(staging, manifest.model_copy(update={"files": files, "engines": {}}))


def test_a_reader_that_a_write_overtakes_never_mixes_the_two_bundles(bundle, monkeypatch):
    opened, hash_of = Bundle.open(bundle), store.sha256

    def overtaken(path):
        monkeypatch.undo()
        digest = hash_of(path)
        export_again(bundle)
        return digest

    monkeypatch.setattr(store, "sha256", overtaken)
    for name in ("model.onnx", "model.onnx", "calibration.json"):  # While it is hashed, after that, and removed.
        with pytest.raises(deploycc.DeployccError, match="Another command changed"):
            opened.file(name)


def test_an_old_calibration_or_engine_is_never_used_even_if_it_is_put_back(toy_bundle, bundle):
    export_again(bundle, (BUNDLE / "model.onnx").read_bytes())
    assert content(bundle).keys() == {"manifest.json", "model.onnx"}
    for file in (*BUNDLE.glob("*8-cpu.onnx"), BUNDLE / "calibration.json", *toy_bundle.glob("fp16.*")):
        shutil.copy(file, bundle)
    with pytest.raises(deploycc.InputError, match="deploycc calibrate"):
        deploycc.load(bundle, "onnxruntime", "int8")
    with pytest.raises(deploycc.InputError, match="no such engine"):
        choose_engine(Bundle.open(bundle), None, None)


KERNEL = """
import triton
import triton.language as tl
CONSTANT = tl.constexpr({constant})
@triton.jit
def helper(value):
    return value {operator} CONSTANT
@triton.jit
def fill(out, SETTING: tl.constexpr):
    tl.store(out, helper(SETTING))
"""


def test_the_kernel_cache_serves_only_the_same_source_and_settings(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.syspath_prepend(tmp_path)

    def cubin(module, setting=0.5, constant=2, operator="*"):
        """A module for each call, since a process imports each only once."""
        (tmp_path / f"{module}.py").write_text(KERNEL.format(constant=constant, operator=operator))
        importlib.invalidate_caches()
        kernel = Kernel(source=f"{module}:fill", signature={"out": "*fp32"}, constants={"SETTING": setting}, warps=1)
        return compile_kernel(kernel, 86).cubin

    first = cubin("cached_a")
    changed = cubin("cached_b", setting=0.6), cubin("cached_c", constant=3), cubin("cached_d", operator="+")
    assert cubin("cached_e") == first and len({first, *changed}) == len([*(tmp_path / "cache").iterdir()]) == 4


@pytest.mark.parametrize("name", ["model.onnx", "source.pt", "calibration.json", "int8-cpu.onnx"])
def test_one_wrong_bit_in_any_file_is_caught_by_whatever_reads_it(run, bundle, name):
    data = bytearray((bundle / name).read_bytes())
    data[len(data) // 2] ^= 1
    (bundle / name).write_bytes(data)
    options = {"source.pt": ("--backend", "torch"), "model.onnx": ()}.get(name, ("--precision", "int8"))
    assert f"{name} is damaged" in run("predict", bundle, PICTURE, *options, status=2).stderr
    assert name in run("inspect", bundle, status=2).stderr


def test_names_stay_text_in_the_terminal_and_in_results(run, bundle, tmp_path):
    odd = "\x1b]0;title\x07\x9b2J\r\n[red]<b>\u202e$(x)"
    manifest = Bundle.open(bundle).manifest
    origin = manifest.origin.model_copy(update={"model": odd})
    write_manifest(bundle, manifest.model_copy(update={"classes": ("background", odd, odd), "origin": origin}))
    shutil.copy(PICTURE, f"{odd}.png")
    (tmp_path / f"{odd}.jpg").touch()
    predicted = run("predict", bundle, ".", "--show-score", 0, "--json", "out/a.json", "--overlay", "out", status=2)
    assert len(predicted.stdout.splitlines()) == 4 and len(predicted.stderr.splitlines()) == 2
    for said in (predicted.stdout, predicted.stderr, run("inspect", bundle).stdout):
        assert r"\x1b]0;title\x07\x9b2J\r\n[red]<b>\u202e$(x)" in said and said.replace("\n", "").isprintable()
    assert json.loads((tmp_path / "out/a.json").read_text())[0]["file_name"] == f"{odd}.png"


@pytest.mark.usefixtures("traced_once")
def test_a_name_that_is_not_utf8_serves_for_a_checkpoint_and_is_refused_for_a_bundle(run):
    odd = os.fsdecode(b"caf\xe9")
    shutil.copy(builtin.weights_of("maskrcnn-tiny"), f"{odd}.safetensors")
    Path(f"{odd}.py").write_text("from deploycc.builtin.maskrcnn_tiny import build")
    export = ("export", f"{odd}.py:build", "--weights", f"{odd}.safetensors", "-o")
    assert "is not UTF-8" in run(*export, odd, status=2).stderr
    run(*export, "bundle")
    assert r"caf\udce9.py:build" in run("inspect", "bundle").stdout
    assert "is not UTF-8" in run("predict", Path("bundle").rename(odd), PICTURE, status=2).stderr


def png_header(side):
    def chunk(data):
        return struct.pack(">I", len(data) - 4) + data + struct.pack(">I", zlib.crc32(data))

    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0)) + chunk(b"IDAT")


CAPPED = """
import json, resource, sys
from click.testing import CliRunner
import deploycc.evaluate.accuracy, deploycc.exporter.bundle
from deploycc.cli.main import cli
held = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (held + 2**29, held + 2**29))
results = [CliRunner().invoke(cli, words.split(), catch_exceptions=False) for words in sys.argv[1:]]
print(json.dumps([(result.exit_code, result.stderr) for result in results]))
"""


def test_input_past_a_limit_is_refused_within_half_a_gib(bundle, tmp_path):
    (tmp_path / "wide.png").write_bytes(png_header(9000))
    (tmp_path / "vast.png").write_bytes(png_header(1_000_000))
    (tmp_path / "vast").mkdir()
    for name in ("vast.pth", "vast.txt", "vast/manifest.json"):
        (tmp_path / name).touch()
        os.truncate(tmp_path / name, 9 * 2**30)  # Sparse.
    export = "export maskrcnn-tiny -o out"
    cases = {
        "predict bundle wide.png": "80,000,000",
        "predict bundle vast.png": "80,000,000",
        "inspect vast": "limit is 16 MiB",
        "eval bundle --images wide.png --annotations vast.txt": "limit is 2,048 MiB",
        "export vast.pth -o out": "limit is 8,192 MiB",
        f"{export} --labels vast.txt": "limit is 16 MiB",
        f"{export} --max-batch 65": "64",
        f"{export} --max-detections 1000000000": "4096",
        f"{export} --min-size 100000 --max-size 100000": "8192",
    }
    said = subprocess.check_output([sys.executable, "-c", CAPPED, *cases], cwd=tmp_path, text=True)
    for (command, limit), (status, error) in zip(cases.items(), json.loads(said), strict=True):
        assert status == 2 and limit in error, (command, error)
    assert not (tmp_path / "out").exists()
