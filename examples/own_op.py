"""From a Triton kernel to a TensorRT engine. Run it as `python examples/own_op.py BUNDLE`."""

import sys

import torch
import triton
import triton.language as tl

import deploycc
from deploycc.ops import PluginOp, Spec, ceil_div, check


@triton.jit
def snake(x, alpha, out, size, pixels, C: tl.constexpr, EPSILON: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(x + at, at < size).to(tl.float32)
    a = tl.load(alpha + at // pixels % C)
    wave = tl.sin(a * value)
    tl.store(out + at, value + wave * wave / (a + EPSILON), at < size)


class Snake(PluginOp):
    """x [B, C, H, W], alpha [C] -> x + sin(alpha x)^2 / alpha."""

    epsilon: float = 1e-9

    def outputs(self, x, alpha):
        return [Spec(x.dtype, x.shape)]

    def reference(self, x, alpha):
        a = alpha[:, None, None]
        return [(x + torch.sin(a * x) ** 2 / (a + self.epsilon)).to(x.dtype)]

    def launches(self, plan, inputs, outputs):
        (x, alpha), (out,) = inputs, outputs
        batch, channels, height, width = x.shape
        size = batch * channels * height * width
        plan.launch(
            snake,
            [ceil_div(size, 1024)],
            x=x,
            alpha=alpha,
            out=out,
            size=size,
            pixels=height * width,
            C=channels,
            EPSILON=self.epsilon,
            BLOCK=1024,
        )

    def half_inputs(self, inputs):
        return range(1)  # x may be FP16.


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = torch.nn.Conv2d(3, 8, 3), torch.nn.Conv2d(8, 2, 1)
        self.alpha = torch.nn.Parameter(torch.linspace(0.5, 2, 8))

    def forward(self, x):
        (y,) = Snake()(self.first(x), self.alpha)
        return self.last(y)


if __name__ == "__main__":
    check(Snake(), torch.randn(2, 8, 9, 11), torch.rand(8) + 0.5)
    bundle = deploycc.export(Model(), sys.argv[1], inputs={"x": "1..4,3,16..64,16..64"})
    print(deploycc.build_engine(bundle, precision="fp16"))
