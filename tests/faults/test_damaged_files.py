"""Any damage to a manifest, a plan or a config gives a clear refusal or a usable value, and never a hang."""

import copy
import json
from contextlib import suppress

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from deploycc import InputError
from deploycc.bundle.store import open_bundle
from deploycc.checkpoints import deeplab2_config
from deploycc.checkpoints.python_config import read_config
from deploycc.checkpoints.settings import read_settings, validated
from deploycc.checkpoints.torchvision_rcnn import Config
from deploycc.engine.tensors import output_specs
from deploycc.ops.resize_pad import resize_plan
from deploycc.plans.reader import read_plans
from deploycc.plans.schema import Plan
from tests.support.kept import BUNDLE

MANIFEST = json.loads((BUNDLE / "manifest.json").read_text())
SETTINGS = {"norm_eps": 1e-5, "anchor_sizes": [[16], [32]], "image_mean": [0.5, 0.5, 0.5], "min_size": 640}
ODD_VALUES = st.sampled_from(
    [None, True, -1, 0, 7, 2**31, 10**400, 0.5, float("nan"), float("inf"), "", "x", "../x", "/x", "\0", [], {}, [[1]]]
)


def places(value, path=()):
    yield path
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from places(value[key], (*path, key))


@st.composite
def changed(draw, original):
    """With one value replaced or removed."""
    *path, last = draw(st.sampled_from([*places(original)][1:]))
    result = parent = copy.deepcopy(original)
    for key in path:
        parent = parent[key]
    if draw(st.integers(0, 4)):
        parent[last] = draw(ODD_VALUES)
    else:
        del parent[last]
    return result


@st.composite
def spliced(draw, text, words=()):
    """With a few stretches of bytes replaced."""
    data = text.encode()
    pieces = st.sampled_from([*"[]{}():,=.-\"'\\\n\t *&!#", *words]).map(str.encode) | st.binary(max_size=3)
    for _ in range(draw(st.integers(1, 3))):
        at = draw(st.integers(0, len(data)))
        data = data[:at] + draw(pieces) + data[at + draw(st.sampled_from([0, 1, 5, len(data)])) :]
    return data


def damaged(original, dump=json.dumps, words=()):
    return changed(original).map(lambda value: dump(value).encode()) | spliced(dump(original), words)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("damaged")


@settings(max_examples=400)
@given(damaged(MANIFEST))
def test_a_manifest(folder, data):
    (folder / "manifest.json").write_bytes(data)
    with suppress(InputError):
        manifest = open_bundle(folder).manifest
        names = [*manifest.files, manifest.origin.saved_as or "x"]
        assert all((folder / name).resolve().parent == folder for name in names)
        canvas = manifest.preprocess.typical_canvas()
        assert all(side <= most for side, most in zip(canvas, manifest.limits.max_canvas, strict=True))
        assert manifest.classes[manifest.first_label] is not None and output_specs(manifest, canvas)


@settings(max_examples=300)
@given(damaged(resize_plan().model_dump(mode="json")))
def test_a_plan(data):
    with suppress(InputError):
        plan = read_plans(Plan, data)
        slots = len(plan.inputs + plan.outputs + plan.scratch)
        for variant in plan.variants:
            assert len(variant.layouts) == len(plan.inputs + plan.outputs)
            for launch in variant.launches:
                assert 0 <= launch.kernel < len(plan.kernels)
                assert all(0 <= getattr(argument, "slot", 0) < slots for argument in launch.arguments)


@settings(max_examples=300)
@given(damaged(SETTINGS, yaml.safe_dump, ["!!int ", "!!bool ", "!!timestamp ", "!!set ", "<<: ", "&a ", "*a", "? "]))
def test_a_yaml_config(folder, data):
    (folder / "config.yaml").write_bytes(data)
    with suppress(InputError):
        assert isinstance(validated(Config, read_settings(folder / "config.yaml")).min_size, int)


PYTHON = "_base_ = ['base.py']\nn = 2 * 8\nmodel = dict(head={'a': [n, -1]}, **{{_base_.b}})\nmodel.head.a[0] = 1 / n\n"


@settings(max_examples=300)
@given(spliced(PYTHON, ["model", "_base_", "n", "0", "\nmodel.head = model\n", "\\0", "\n_base_ = 1\n"]))
def test_a_python_config(folder, data):
    (folder / "base.py").write_text("b = dict(c=1)")
    (folder / "config.py").write_bytes(data)
    with suppress(InputError):
        assert json.dumps(read_config(folder / "config.py"), default=str, skipkeys=True).startswith("{")


@settings(max_examples=200)
@given(spliced('model_options { backbone { name: "max_deeplab_s" } }\neval_dataset_options { crop_size: 641 }'))
def test_a_deeplab2_config(folder, data):
    (folder / "config.textproto").write_bytes(data)
    with suppress(InputError):
        assert isinstance(deeplab2_config.read_config(folder / "config.textproto"), dict)


def doubling(first, step):
    return "\n".join([first, *(step.format(new=f"a{at + 1}", old=f"a{at}") for at in range(45))])


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.yaml", doubling("a0: &a0 [1]", "{new}: &{new} [*{old}, *{old}]"), "expands"),
        ("a.yaml", doubling("a0: &a0 {x: 1}", "{new}: &{new} {{<<: [*{old}, *{old}]}}"), "expands"),
        ("a.yaml", "\n", "is empty"),
        ("a.yaml", "a: &a [*a]", "contains itself"),
        ("a.yaml", "a: " + "[" * 100_000, "too deeply"),
        ("a.yaml", "a: 1\nb: 2\na: 3", "a is set a second time on line 3"),
        ("a.yaml", "a: !!python/object/apply:os.getcwd []", "not YAML"),
        ("a.py", doubling("a0 = dict(x=1)", "{new} = dict(x={old}, y={old})"), "expands"),
        ("a.py", "a = dict()\na.b = a", "contains itself"),
        ("a.py", "a = " + "1 + " * 2000 + "1", "too deeply|not valid Python"),
        ("a.py", "a = " + "[" * 100_000, "not valid Python"),
        ("a.textproto", "a { " * 100_000, "config"),
        ("manifest.json", "[" * 100_000, "is damaged"),
    ],
    ids=lambda value: value[:20],
)
def test_what_would_never_end_or_would_be_misread_is_refused(tmp_path, name, text, message):
    (path := tmp_path / name).write_text(text)
    readers = {".yaml": read_settings, ".py": read_config, ".textproto": deeplab2_config.read_config}
    with pytest.raises(InputError, match=message):
        readers.get(path.suffix, lambda _: open_bundle(tmp_path))(path)


@pytest.mark.parametrize(
    "text",
    [
        json.dumps(SETTINGS, indent="\t", sort_keys=True),
        "# Réglages\n---\nmin_size: 640  \n\nnorm_eps: 1e-5\nanchor_sizes:\n- [16]\n- !!python/tuple [32]\n"
        "image_mean: [&half .5, *half, *half]\n",
    ],
    ids=["json", "yaml"],
)
def test_configs_as_editors_save_them(tmp_path, text):
    (tmp_path / "config").write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert read_settings(tmp_path / "config") == SETTINGS
