"""The maximum of each heatmap after bicubic resizing to its box, without storing the resized map."""

import triton
import triton.language as tl

from deploycc.kernels.common import NO_KEY, key_index, key_score, load_box, load_boxes, pack_key
from deploycc.kernels.sampling import ratio


@triton.jit
def _side(low: tl.tensor, high: tl.tensor, LONGEST: tl.constexpr) -> tl.tensor:
    return tl.where(high - low > 1, tl.minimum(high - low, LONGEST), 1.0)


@triton.jit
def _cubic_tap(at: tl.tensor, target: tl.tensor, SOURCE: tl.constexpr, TAP: tl.constexpr) -> tl.tuple:
    """One of the four cells that a pixel reads, and its weight: Keys's kernel with a = -0.75."""
    position = ratio(SOURCE, target) * (at.to(tl.float32) + 0.5) - 0.5
    cell = tl.floor(position) + (TAP - 1)
    far = tl.abs(position - cell)
    weight = (1.25 * far - 2.25) * far * far + 1 if TAP % 3 else ((-0.75 * far + 3.75) * far - 6) * far + 3
    return tl.minimum(tl.maximum(cell.to(tl.int32), 0), SOURCE - 1), weight


@triton.jit
def find_peaks(
    heatmaps: tl.tensor,  # [N, J, H, W]
    boxes: tl.tensor,  # [N, 4]
    image_index: tl.tensor,  # [N]
    peaks: tl.tensor,  # [N, J, BANDS] keys, which index the resized map
    J: tl.constexpr,
    BANDS: tl.constexpr,
    LONGEST: tl.constexpr,
    H: tl.constexpr,
    W: tl.constexpr,
    BLOCK_W: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A tile of rows is resized down by four loads, and then across by four gathers."""
    joint, band = tl.program_id(0), tl.program_id(1)
    if tl.load(image_index + joint // J) >= 0:
        x1, y1, x2, y2 = load_box(boxes, joint // J)
        width, height = tl.ceil(_side(x1, x2, LONGEST)).to(tl.int32), tl.ceil(_side(y1, y2, LONGEST)).to(tl.int32)
        heatmaps += joint.to(tl.int64) * (H * W)
        cell, best = tl.arange(0, BLOCK_W), tl.full((ROWS,), NO_KEY, tl.int64)
        top = band * ROWS
        while top < height:
            y, rows = top + tl.arange(0, ROWS), tl.zeros((ROWS, BLOCK_W), tl.float32)
            for tap in tl.static_range(4):
                row, weight = _cubic_tap(y[:, None], height, H, tap)
                rows += weight * tl.load(heatmaps + row * W + cell[None, :], (cell < W)[None, :], 0.0).to(tl.float32)
            left = 0
            while left < width:
                x, values = left + tl.arange(0, COLUMNS)[None, :], tl.full((ROWS, COLUMNS), 0, tl.float32)
                for tap in tl.static_range(4):
                    column, share = _cubic_tap(x, width, W, tap)
                    values += share * tl.gather(rows, tl.broadcast_to(column, (ROWS, COLUMNS)), 1)
                value, at = tl.max(tl.where(x < width, values, -float("inf")), 1, return_indices=True)
                best = tl.maximum(best, tl.where(y < height, pack_key(value, y * width + left + at), NO_KEY))
                left += COLUMNS
            top += BANDS * ROWS
        tl.store(peaks + joint * BANDS + band, tl.max(best, 0))


@triton.jit
def place_peaks(
    peaks: tl.tensor,
    boxes: tl.tensor,
    image_index: tl.tensor,
    total: tl.tensor,  # N * J
    out: tl.tensor,  # [N, J, 3]
    J: tl.constexpr,
    BANDS: tl.constexpr,
    LONGEST: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    joint = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    real = tl.load(image_index + joint // J, joint < total, -1) >= 0
    key = tl.max(tl.load(peaks + joint[:, None] * BANDS + tl.arange(0, BANDS)[None, :], real[:, None], 0), 1)
    x1, y1, x2, y2 = load_boxes(boxes, joint // J, real)
    width, height = _side(x1, x2, LONGEST), _side(y1, y2, LONGEST)
    columns = tl.ceil(width).to(tl.int32)
    x = ((key_index(key) % columns).to(tl.float32) + 0.5) * tl.div_rn(width, tl.ceil(width)) + x1
    y = ((key_index(key) // columns).to(tl.float32) + 0.5) * tl.div_rn(height, tl.ceil(height)) + y1
    tl.store(out + 3 * joint, tl.where(real, x, 0.0), joint < total)
    tl.store(out + 3 * joint + 1, tl.where(real, y, 0.0), joint < total)
    tl.store(out + 3 * joint + 2, tl.where(real, key_score(key), 0.0), joint < total)
