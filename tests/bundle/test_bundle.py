import json
import os
import signal
import subprocess
import sys

import pytest

import deploycc
from deploycc.bundle.store import Bundle
from deploycc.bundle.transaction import finish_interrupted, transaction


def write(folder, **files):
    for name, text in files.items():
        (folder / name).write_text(text)
    (folder / "manifest.json").write_text(json.dumps({"format_version": 1, "family": "x", "files": files}))


def content(folder):
    return {file.name: file.read_text() for file in folder.iterdir() if file.is_file() and file.suffix != ".json"}


@pytest.fixture
def folder(tmp_path):
    with transaction(tmp_path / "bundle") as staging:
        write(staging, model="old", engine="old")
    (tmp_path / "bundle" / "notes").write_text("mine")
    return tmp_path / "bundle"


OLD, NEW = {"model": "old", "engine": "old", "notes": "mine"}, {"model": "new", "extra": "new", "notes": "mine"}


def test_a_new_export_removes_stale_files_and_keeps_the_users(folder):
    with transaction(folder) as staging:
        write(staging, model="new", extra="new")
    assert content(folder) == NEW


def test_a_failure_leaves_everything_as_it_was(folder):
    for path in (folder, folder.with_name("new")):
        with pytest.raises(KeyboardInterrupt), transaction(path) as staging:
            write(staging, model="new")
            raise KeyboardInterrupt
    assert content(folder) == OLD
    assert os.listdir(folder.parent) == ["bundle"] and len(os.listdir(folder)) == 4  # noqa: PTH208


KILLED = """
import json, os, signal, sys
from pathlib import Path
from deploycc.bundle.transaction import transaction
left = int(sys.argv[2])
def hook(event, _):
    global left
    if event in ("os.rename", "os.remove", "os.rmdir") and (left := left - 1) < 0:
        os.kill(os.getpid(), signal.SIGKILL)
sys.addaudithook(hook)
with transaction(Path(sys.argv[1])) as staging:
    files = {"model": "new", "extra": "new"}
    for name, text in files.items():
        (staging / name).write_text(text)
    (staging / "manifest.json").write_text(json.dumps({"format_version": 1, "family": "x", "files": files}))
"""


@pytest.mark.parametrize("steps", range(6))
def test_a_kill_before_any_step_leaves_the_old_bundle_or_the_new(folder, steps):
    assert subprocess.run([sys.executable, "-c", KILLED, folder, str(steps)]).returncode == -signal.SIGKILL
    finish_interrupted(folder)
    assert content(folder) == (NEW if steps else OLD)
    assert json.loads((folder / "manifest.json").read_text())["files"].items() <= content(folder).items()


def test_a_second_writer_is_refused(folder):
    with transaction(folder) as staging:
        write(staging, model="new", extra="new")
        with pytest.raises(deploycc.InputError, match="Another deploycc command"), transaction(folder):
            pass
    assert content(folder) == NEW


@pytest.mark.parametrize("name", ["photo.jpg", "manifest.json"])
def test_a_folder_that_is_no_bundle_is_never_written_to(tmp_path, name):
    (tmp_path / name).write_text('{"files": []}')
    for path in (tmp_path, tmp_path / name):
        with pytest.raises(deploycc.InputError, match="not a bundle"):
            deploycc.export("maskrcnn-tiny", path)
    assert [file.name for file in tmp_path.iterdir()] == [name]


def test_a_damaged_file_is_caught_by_its_hash(bundle_copy):
    with (bundle_copy / "model.onnx").open("r+b") as file:
        file.seek(1_000_000)
        file.write(b"1234")
    with pytest.raises(deploycc.InputError, match=r"model\.onnx is damaged"):
        deploycc.load(bundle_copy)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda text: text[:100], "is damaged"),
        (lambda text: "[]", "is damaged"),
        (lambda text: text.replace('"format_version": 1', '"format_version": 9'), "version 9.*Upgrade"),
        (lambda text: text.replace('"source.pt"', '"../source.pt"'), "is damaged"),
    ],
)
def test_a_bad_manifest_is_refused(bundle_copy, edit, message):
    manifest = bundle_copy / "manifest.json"
    manifest.write_text(edit(manifest.read_text()))
    with pytest.raises(deploycc.InputError, match=message):
        Bundle.open(bundle_copy)


def test_a_file_of_the_users_is_never_replaced(bundle_copy):
    (bundle_copy / "fp16.engine").write_text("mine")
    with (
        pytest.raises(deploycc.InputError, match=r"fp16\.engine is a file of yours"),
        transaction(bundle_copy) as folder,
    ):
        (folder / "fp16.engine").write_text("built")
    assert (bundle_copy / "fp16.engine").read_text() == "mine"
