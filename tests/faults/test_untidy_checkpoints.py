"""Checkpoints as training leaves them give the weights that a bare state dict gives."""

import argparse
import collections
import datetime
import enum
import pickle
import sys
import types
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from deploycc import InputError, progress
from deploycc.checkpoints.read import Checkpoint

STATE = {"backbone.a.weight": torch.arange(4.0), "head.weight": torch.ones(2, 3)}


class Schedule(enum.Enum):
    COSINE = 1


class Settings(dict):
    """As yacs's CfgNode, EasyDict and Lightning's AttributeDict are."""


def prefixed(prefix, state=STATE):
    return {prefix + name: value for name, value in state.items()}


@pytest.fixture
def save(tmp_path):
    def write(content, name="model.pth", **options):
        with (tmp_path / name).open("wb") as file:
            torch.save(content, file, **options)
        return Checkpoint(tmp_path / name)

    return write


def assert_read(checkpoint):
    torch.testing.assert_close(checkpoint.state, STATE)


def optimizer_state():
    layer = nn.Linear(1, 1)
    optimizer = torch.optim.Adam(layer.parameters())
    layer(torch.ones(1)).backward()
    optimizer.step()
    return optimizer.state_dict(), torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 2]).state_dict()


@pytest.mark.parametrize(
    "content",
    [
        {"model": "maskrcnn_resnet50_fpn", "state_dict": STATE},
        {"model": {"state_dict": STATE}},
        {"net": STATE, "epoch": 3, "loss": torch.ones(())},
        {"model": STATE, "model_ema": prefixed("module.", {k: 2 * v for k, v in STATE.items()})},
        {"model": STATE, "trainer": {"iteration": 9, "hooks": {"LRScheduler": {"last_epoch": 9}}}, "iteration": 9},
        prefixed("module._orig_mod.model.module."),
        {name.replace("backbone.", "backbone._orig_mod."): value for name, value in STATE.items()},
    ],
    ids=["named model", "nested", "another key", "with an average", "Detectron2", "nested prefixes", "a compiled part"],
)
def test_containers_and_prefixes(save, content):
    assert_read(save(content))


@pytest.mark.parametrize("name", ["model", "model._orig_mod", "detector"])
def test_a_lightning_module_with_more_than_the_model(save, monkeypatch, name):
    monkeypatch.setattr(progress, "note", (notes := []).append)
    state = prefixed(f"{name}.") | {"criterion.weight": torch.ones(3), "val_map.total": torch.zeros(())}
    assert_read(save({"state_dict": state, "pytorch-lightning_version": "2.5.0"}, "last.ckpt"))
    assert "criterion, val_map" in notes[0]


def test_a_modules_own_names_say_which_weights_are_meant(save):
    inner = nn.Sequential(nn.Linear(2, 2))
    outer = nn.ModuleDict({"model": inner, "head": nn.Linear(2, 1)})
    saved = {name: value + 1 for name, value in outer.state_dict().items()}
    save({"state_dict": prefixed("module.", saved)}).load_into(outer)
    torch.testing.assert_close(dict(outer.state_dict()), saved)
    for name in ("model", "net"):
        weights = {key: value + 1 for key, value in inner.state_dict().items()}
        save({"state_dict": prefixed(f"{name}.", weights) | {"loss.weight": torch.ones(1)}}).load_into(inner)
        torch.testing.assert_close(dict(inner.state_dict()), weights)
    with pytest.raises(InputError, match="does not fit"):
        save(saved | {"extra.weight": torch.ones(1)}).load_into(outer)


@pytest.mark.parametrize("zipped", [True, False], ids=["zip", "before PyTorch 1.6"])
def test_what_training_logs_beside_the_weights(save, zipped):
    logs = {
        "optimizer and scheduler": optimizer_state(),
        "args": argparse.Namespace(output=Path("runs"), lr=np.float32(0.1)),
        "best": {np.int64(3): np.float64(0.4), Path("a"): np.arange(3)},
        "counts": (collections.Counter("aab"), collections.defaultdict(list, loss=[1.0]), collections.deque([1, 2])),
    }
    if zipped:
        logs["more"] = (Settings(a=Settings(b=1)), Schedule.COSINE, datetime.datetime(2020, 1, 1), range(3), len)
    assert_read(save({"model": STATE, **logs}, _use_new_zipfile_serialization=zipped))


def test_an_objects_class_is_never_imported_or_called(save, monkeypatch, tmp_path):
    """The classes have the shape of omegaconf's, whose nodes point back at their parents."""
    source = "class DictConfig:\n    def __setstate__(self, state): raise SystemExit('it ran')\n"
    exec(source, vars(library := types.ModuleType("some_config_library")))
    config, node = library.DictConfig(), library.DictConfig()
    vars(config).update(_content={"lr": node}, _metadata={"type": dict, "cache": collections.defaultdict(dict)})
    vars(node).update(_parent=config, _val=0.1)
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, library.__name__, library)
        checkpoint = save({"state_dict": STATE, "hyper_parameters": config})
    (tmp_path / "some_config_library.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    assert_read(checkpoint)
    assert library.__name__ not in sys.modules


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_saved_on_a_gpu(save, tmp_path, dtype):
    on_cpu = save({name: value.to(dtype) for name, value in STATE.items()}).path
    with zipfile.ZipFile(on_cpu) as old, zipfile.ZipFile(tmp_path / "gpu.pth", "w") as new:
        for name in old.namelist():  # A storage's device is a string in the pickle, after its length.
            new.writestr(name, old.read(name).replace(b"\3\0\0\0cpu", b"\6\0\0\0cuda:7"))
    assert b"cuda:7" in (tmp_path / "gpu.pth").read_bytes()
    assert_read(Checkpoint(tmp_path / "gpu.pth"))


@pytest.mark.parametrize("name", ["m.SafeTensors", "m.safetensor", "m.pth", "m.pkl", "m.safetensors", "m"])
def test_the_format_is_told_by_content_under_any_name(save, tmp_path, name):
    assert_read(save(STATE, name))
    save_file(STATE, tmp_path / name)
    assert_read(Checkpoint(tmp_path / name))
    (tmp_path / name).write_bytes(pickle.dumps({"model": {key: value.numpy() for key, value in STATE.items()}}, 2))
    assert_read(Checkpoint(tmp_path / name))


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (nn.Linear(1, 1), {}, "whole pickled model.*state_dict"),
        ({"model": nn.Linear(1, 1), "criterion": STATE}, {}, "whole pickled model.*state_dict"),
        (nn.Linear(1, 1), {"_use_new_zipfile_serialization": False}, "could run code.*state_dict"),
        (STATE, {"pickle_protocol": 4}, "is pickled in a way.*state_dict"),
        ({"student": STATE, "teacher": STATE}, {}, r"several state dicts \(student, teacher\)"),
        (prefixed("student.") | prefixed("teacher."), {}, r"several models \(student, teacher\)"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_ambiguous_or_needs_code_is_refused_with_the_way_on(save, content, options, message):
    with pytest.raises(InputError, match=message):
        assert_read(save(content, **options))


def zip_of(*names):
    def write(path):
        with zipfile.ZipFile(path, "w") as archive:
            for name in names:
                archive.writestr(name, "")

    return write


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda p: p.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"), "git lfs pull"),
        (lambda p: p.write_text("\n<!DOCTYPE html><title>Virus scan warning</title>"), "web page.*Download it again"),
        (zip_of("run/model.pth"), "Unpack it"),
        (zip_of("m/data.pkl", "m/constants.pkl"), "TorchScript"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_saved_under_a_checkpoints_name_is_told_apart(tmp_path, write, message):
    write(tmp_path / "model.pth")
    with pytest.raises(InputError, match=rf"model\.pth .*{message}"):
        assert_read(Checkpoint(tmp_path / "model.pth"))
