"""For test_iou.py. Only the interpreter's process imports it."""

import triton
import triton.language as tl

from deploycc.kernels.common import exceeds, iou_limit, load_boxes


@triton.jit
def compare(a, b, threshold, out, COUNT: tl.constexpr):
    row = tl.arange(0, COUNT)
    above = exceeds(load_boxes(a, row, row >= 0), load_boxes(b, row, row >= 0), iou_limit(tl.load(threshold)))
    tl.store(out + row, above.to(tl.int32))
