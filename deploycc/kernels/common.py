"""Sort keys and box arithmetic that the kernels share."""

import triton
import triton.language as tl

# A key is an int64 that orders candidates: higher score first, then lower index. No two are equal, so every
# selection has one answer, whatever order the GPU works in. Real keys are never negative.
NO_KEY = tl.constexpr(-1)


@triton.jit
def pack_key(score: tl.tensor, index: tl.tensor) -> tl.tensor:
    """`score` is any FP32 value; NaN sorts first, as in PyTorch. `index` is in 0..2^31-1."""
    bits = tl.where(score == 0, 0, score.to(tl.int32, bitcast=True))  # -0.0 ties with 0.0.
    bits = tl.where(score != score, 0x7FC00000, bits)
    ordered = bits ^ ((bits >> 31) & 0x7FFFFFFF)  # Negative floats order backwards as integers.
    return ((ordered.to(tl.int64) + 0x80000000) << 31) | (0x7FFFFFFF - index).to(tl.int64)


@triton.jit
def key_score(key: tl.tensor) -> tl.tensor:
    ordered = ((key >> 31) - 0x80000000).to(tl.int32)
    return (ordered ^ ((ordered >> 31) & 0x7FFFFFFF)).to(tl.float32, bitcast=True)


@triton.jit
def key_index(key: tl.tensor) -> tl.tensor:
    return 0x7FFFFFFF - (key & 0x7FFFFFFF).to(tl.int32)


@triton.jit
def pick(items: tl.tuple, index: tl.tensor) -> tl.tensor:
    """`items[index]` for an index known only at run time, so that one launch serves every pyramid level."""
    chosen = items[0]
    for i in tl.static_range(1, len(items)):
        chosen = tl.where(index == i, items[i], chosen)
    return chosen


@triton.jit
def load_boxes(boxes: tl.tensor, rows: tl.tensor, mask: tl.tensor) -> tl.tuple:
    """The four columns of `boxes[rows]` as FP32, with one wide load a row."""
    tile = tl.load(boxes + rows[:, None] * 4 + tl.arange(0, 4)[None, :], mask[:, None], 0.0).to(tl.float32)
    xs, ys = tl.split(tl.reshape(tile, (rows.shape[0], 2, 2)))
    x1, x2 = tl.split(xs)
    y1, y2 = tl.split(ys)
    return x1, y1, x2, y2


@triton.jit
def load_box(boxes: tl.tensor, row: tl.tensor) -> tl.tuple:
    box = boxes + row * 4
    return tl.load(box), tl.load(box + 1), tl.load(box + 2), tl.load(box + 3)


@triton.jit
def store_boxes(boxes: tl.tensor, rows: tl.tensor, box: tl.tuple, mask: tl.tensor) -> None:
    tile = tl.reshape(tl.join(tl.join(box[0], box[2]), tl.join(box[1], box[3])), (rows.shape[0], 4))
    tl.store(boxes + rows[:, None] * 4 + tl.arange(0, 4)[None, :], tile, mask[:, None])


@triton.jit
def _decode_axis(
    low: tl.tensor, high: tl.tensor, shift: tl.tensor, growth: tl.tensor, limit: tl.tensor, CAP: tl.constexpr
) -> tl.tuple:
    size = high - low
    centre = shift * size + (low + 0.5 * size)
    # `where`, unlike `minimum`, keeps a NaN, so that the size test drops the box as PyTorch's does.
    half = 0.5 * (tl.exp(tl.where(growth > CAP[1], CAP[1], tl.where(growth < CAP[0], CAP[0], growth))) * size)
    low, high = centre - half, centre + half
    low = tl.where(low < 0, 0.0, tl.where(low > limit, limit, low))
    high = tl.where(high < 0, 0.0, tl.where(high > limit, limit, high))
    return low, high


@triton.jit
def decode_boxes(
    box: tl.tuple,
    delta: tl.tuple,
    image_size: tl.tensor,
    WEIGHTS: tl.constexpr,
    GROWTH: tl.constexpr,  # The least and the largest dw and dh.
    MIN_SIDE: tl.constexpr,
) -> tl.tuple:
    """Apply deltas and clip to the image, whose height and width `image_size` points at.

    Returns the boxes and whether each is large enough to keep.
    """
    height, width = tl.load(image_size).to(tl.float32), tl.load(image_size + 1).to(tl.float32)
    dx, dy = tl.div_rn(delta[0], WEIGHTS[0]), tl.div_rn(delta[1], WEIGHTS[1])
    dw, dh = tl.div_rn(delta[2], WEIGHTS[2]), tl.div_rn(delta[3], WEIGHTS[3])
    x1, x2 = _decode_axis(box[0], box[2], dx, dw, width, GROWTH)
    y1, y2 = _decode_axis(box[1], box[3], dy, dh, height, GROWTH)
    return (x1, y1, x2, y2), (x2 - x1 >= MIN_SIDE) & (y2 - y1 >= MIN_SIDE)


@triton.jit
def iou_limit(threshold: tl.tensor) -> tl.tuple:
    """For `exceeds`: minus the threshold, in two halves of 12 bits, and half the gap to the next FP32 value."""
    whole = tl.cast(threshold, tl.float32)
    bits = whole.to(tl.int32, bitcast=True)
    high = (bits & -4096).to(tl.float32, bitcast=True)
    return -high, high - whole, (bits & 0x7F800000).to(tl.float32, bitcast=True) * 2.0**-24


@triton.jit
def exceeds(a: tl.tuple, b: tl.tuple, limit: tl.tuple) -> tl.tensor:
    """Whether IoU, rounded to FP32 as PyTorch's is, lies above the threshold.

    A GPU divides exactly only with a branch, and calls a subroutine for the usual numerator of 0. But the quotient
    rounds above t just when shared - t x union > half a gap x union. With both factors in halves, as in Dekker's
    product, each term is exact, and so is each sum wherever the answer is close.
    """
    width = tl.maximum(tl.minimum(a[2], b[2]) - tl.maximum(a[0], b[0]), 0.0)
    shared = width * tl.maximum(tl.minimum(a[3], b[3]) - tl.maximum(a[1], b[1]), 0.0)
    union = (a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - shared
    union = tl.abs(union)  # It is negative only if a box is inside out, and so shares nothing.
    high = (union.to(tl.int32, bitcast=True) & -4096).to(tl.float32, bitcast=True)
    low = union - high
    excess = tl.fma(high, limit[1], tl.fma(low, limit[0], tl.fma(high, limit[0], shared)))
    return tl.fma(low, limit[1], excess) > union * limit[2]
