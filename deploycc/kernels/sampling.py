"""Where a resize reads along one axis, which goes from `source` pixels to `target`."""

import triton
import triton.language as tl


@triton.jit
def ratio(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.div_rn(tl.cast(a, tl.float32), tl.cast(b, tl.float32))


@triton.jit
def taps_around(position: tl.tensor, source: tl.tensor) -> tl.tuple:
    """The two pixels around a position that is not negative, and the second's weight."""
    near = tl.minimum(position.to(tl.int32), source - 1)
    return near, tl.minimum(near + 1, source - 1), position - near.to(tl.float32)


@triton.jit
def bilinear_taps(at: tl.tensor, source: tl.tensor, target: tl.tensor) -> tl.tuple:
    """With half-pixel centres, as PyTorch rounds them."""
    position = tl.fma(at.to(tl.float32) + 0.5, ratio(source, target), tl.cast(-0.5, tl.float32))
    return taps_around(tl.maximum(position, 0.0), source)


@triton.jit
def corner_position(at: tl.tensor, source: tl.tensor, target: tl.tensor) -> tl.tensor:
    """With the first and the last pixels aligned, as TensorFlow rounds it."""
    return at.to(tl.float32) * ratio(source - 1, tl.maximum(target - 1, 1))


@triton.jit
def blend(a: tl.tensor, b: tl.tensor, weight: tl.tensor) -> tl.tensor:
    return (1 - weight) * a.to(tl.float32) + weight * b.to(tl.float32)
