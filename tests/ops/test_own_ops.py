import json
import runpy
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
import triton
import triton.language as tl

import deploycc
from deploycc import DeployccError, InputError, ops
from deploycc.exporter import user_ops
from deploycc.ops import Op, PluginOp, Spec, check
from deploycc.ops.nodes import op_of

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples" / "own_op.py"
GAIN = tl.constexpr(3.0)


@triton.jit
def gained(value):
    return value * GAIN


@triton.jit
def pair_sums(out, x, pairs, shift: tl.constexpr = 0, BLOCK: tl.constexpr = 32):
    at = tl.arange(0, BLOCK)
    total = tl.load(x + 2 * at, at < pairs) + tl.load(x + 2 * at + 1, at < pairs)
    tl.store(out + at + shift, gained(total), at < pairs)


class BoxNms(PluginOp):
    """Three times the sum of each pair, under a built-in op's name."""

    shift: int = 0
    branches: bool = False

    def outputs(self, x):
        return [Spec(x.dtype, (x.shape[0] // 2,))]

    def reference(self, x):
        sums = x[0:-1:2] + x[1::2]
        return [sums + sums + sums if self.branches and x.shape[0] > 100 else 3 * sums]

    def launches(self, plan, inputs, outputs):
        plan.launch(pair_sums, [1], x=inputs[0], pairs=outputs[0].shape[0], out=outputs[0], shift=self.shift)


class Calls(torch.nn.Module):
    def __init__(self, op):
        super().__init__()
        self.op = op

    def forward(self, x):
        return self.op(x + 1)[0]


@pytest.fixture(autouse=True)
def two_architectures(monkeypatch):
    monkeypatch.setattr(user_ops, "KNOWN_ARCHITECTURES", (75, 86))


@pytest.fixture
def shared_interpreter(interpreter, monkeypatch):
    monkeypatch.setattr("deploycc.ops.checking.Interpreter", lambda: nullcontext(interpreter))


def test_the_docs_show_the_example():
    shown = EXAMPLE.read_text().split('"""\n\n', 1)[1]
    assert f"```python\n{shown}```" in (ROOT / "docs" / "plugins.md").read_text()


def test_the_example_builds_and_its_bundle_needs_none_of_its_code(tmp_path, monkeypatch, shared_interpreter):
    bundle = tmp_path / "bundle"
    monkeypatch.setattr(sys, "argv", [str(EXAMPLE), str(bundle)])
    monkeypatch.setattr("deploycc.engine.build.DEFAULT_ARCHITECTURES", (86,))
    torch.manual_seed(0)
    script = runpy.run_path(str(EXAMPLE), run_name="__main__")
    engine = (bundle / "fp16.engine").read_bytes()
    assert b'"op":"user:Snake","inputs":[{"dtype":"float16"' in engine
    assert not any(b"own_op" in file.read_bytes() or b"tl.sin" in file.read_bytes() for file in bundle.iterdir())
    assert script["Snake"].__module__ == "__main__"

    elsewhere = f"""
import sys, numpy, deploycc
print(deploycc.build_engine({str(bundle)!r}, precision="fp32", sm=[75]).name)
x = numpy.ones((1, 3, 17, 20), "float32")
print(deploycc.load({str(bundle)!r}, "onnxruntime", "fp16").run(x=x)["output"].shape, "torch" in sys.modules)
try:
    deploycc.load({str(bundle)!r}, "interpreter").run(x=x)
except deploycc.InputError as error:
    print(error)
"""
    said = subprocess.run([sys.executable, "-c", elsewhere], capture_output=True, text=True, check=True).stdout
    assert said.startswith("fp32.engine\n(1, 2, 15, 18) False\nThe kernel 'snake' is a user's own")


def test_check_passes_a_right_kernel_and_finds_a_wrong_one(shared_interpreter):
    x = torch.arange(9.0)
    check(BoxNms(), x)
    with pytest.raises(DeployccError, match="wrote outside"):
        check(BoxNms(shift=1), x)
    with pytest.raises(DeployccError, match=r"BoxNms differ from its reference in output 0.*(?s:.*)8 / 40"):
        check(BoxNms(), torch.ones(80))

    class Misdeclared(BoxNms):
        def outputs(self, x):
            return [Spec("float16", (4,))]

    with pytest.raises(DeployccError, match=r"declares \[\('float16', \(4,\)\)\], but its reference returns"):
        check(Misdeclared(), x)


def test_a_users_op_is_never_taken_for_another():
    def define(number):
        class Twin(BoxNms):
            def reference(self, x):
                return [x[:1] * number]

        return Twin()

    assert [op(torch.ones(2))[0].item() for op in [define(1), define(2)]] == [1, 2]
    assert type(Op.loads(BoxNms().dumps())) is BoxNms and Op._kinds["BoxNms"] is ops.BoxNms
    with pytest.raises(InputError, match="The reference of the op Gone is its owner's code"):
        Op.loads('{"op": "user:Gone"}')


@pytest.mark.parametrize(
    ("kernel", "arguments", "message"),
    [
        (pair_sums, {}, "missing a required argument: 'pairs'"),
        (pair_sums, {"pairs": 0.5}, "pairs of pair_sums cannot be a float"),
        (pair_sums, {"pairs": 1, "BLOCK": ...}, "BLOCK of pair_sums cannot be a Size"),
        (triton.heuristics({})(pair_sums), {"pairs": 1}, "only decorator"),
    ],
)
def test_a_launch_that_cannot_work_is_refused(kernel, arguments, message):
    class Wrong(BoxNms):
        def launches(self, plan, inputs, outputs):
            given = {name: inputs[0].shape[0] if value is ... else value for name, value in arguments.items()}
            plan.launch(kernel, [1], x=inputs[0], out=outputs[0], **given)

    with pytest.raises(InputError, match=message):
        Wrong().plan(Spec("float32", (None,)))
    with pytest.raises(InputError, match="tensor of type bool"):
        Wrong().plan(Spec("bool", (None,)))


def test_an_op_with_no_onnx_form_still_builds_and_says_what_cannot_run(tmp_path):
    with pytest.warns(UserWarning, match="BoxNms has no ONNX form.*branches on a size"):
        bundle = deploycc.export(Calls(BoxNms(branches=True)), tmp_path / "bundle", inputs={"x": "4..64"})
    assert b'"op":"user:BoxNms"' in deploycc.build_engine(bundle, sm=[86]).read_bytes()
    with pytest.raises(InputError, match="BoxNms has no ONNX form, so ONNX Runtime"):
        deploycc.load(bundle, "onnxruntime")
    with pytest.raises(InputError, match=r"branches on a size.*Leave out --no-plugins"):
        deploycc.build_engine(bundle, plugins=False)

    # A bundle that names a module as its kernel is refused.
    (stored,) = filter(None, map(op_of, onnx.load(bundle / "model.onnx").graph.node))
    fields = json.loads(stored.dumps())
    fields["plans"][0]["kernels"][0]["source"] = "tests.support.models:toy_model"
    with pytest.raises(InputError, match="must not name a module"):
        Op.loads(json.dumps(fields))


def test_a_written_body_is_kept(tmp_path):
    class Written(BoxNms):
        def body(self, g, x):
            return [(g.Slice(x, [0], [-1], [0], [2]) + g.Slice(x, [1], [2**31], [0], [2])) * 3.0]

    bundle = deploycc.export(Calls(Written(branches=True)), tmp_path / "bundle", inputs={"x": "4..64"})
    result = deploycc.load(bundle, "onnxruntime").run(x=np.arange(7, dtype=np.float32))
    assert result["output"].tolist() == [9, 21, 33]
