"""Whether a detection's mask covers pixels of the original image, for each form. deploycc/forms has the rules."""

import triton
import triton.language as tl

from deploycc.kernels.sampling import bilinear_taps, blend, corner_position, ratio, taps_around

BOXES, BOX_MASKS, MAP_MASKS, SEGMENTS, POLYGONS, SAMPLED_MASKS, KEYPOINTS = map(tl.constexpr, range(7))


@triton.jit
def mask_span(low: tl.tensor, high: tl.tensor, limit: tl.tensor, M: tl.constexpr) -> tl.tuple:
    """Along one axis: the origin and size that the zero-ringed mask is resized to, and the visible part."""
    finite = tl.abs(low) + tl.abs(high) < 1e8  # Anything else would overflow the integers below.
    centre = tl.where(finite, (high + low) * 0.5, -2.0)
    half = tl.where(finite, (high - low) * 0.5 * ((M + 2) / M), 0.0)
    origin, last = (centre - half).to(tl.int32), (centre + half).to(tl.int32)
    start = tl.minimum(tl.maximum(origin, 0), limit)
    return origin, tl.maximum(last - origin + 1, 1), start, tl.maximum(tl.minimum(last + 1, limit), start)


@triton.jit
def _ringed(mask: tl.tensor, y: tl.tensor, x: tl.tensor, M: tl.constexpr) -> tl.tensor:
    """A pixel of the mask after it is surrounded with one ring of zeros."""
    return tl.load(mask + (y - 1) * M + x - 1, (y >= 1) & (y <= M) & (x >= 1) & (x <= M), 0.0)


@triton.jit
def _in_box(mask: tl.tensor, sizes: tl.tuple, box: tl.tuple, y: tl.tensor, x: tl.tensor, M: tl.constexpr) -> tl.tensor:
    columns, rows = mask_span(box[0], box[2], sizes[5], M), mask_span(box[1], box[3], sizes[4], M)
    return _read(mask, bilinear_taps(y - rows[0], M + 2, rows[1]), bilinear_taps(x - columns[0], M + 2, columns[1]), M)


@triton.jit
def sampled_span(low: tl.tensor, high: tl.tensor, limit: tl.tensor) -> tl.tuple:
    """Along one axis: the visible pixels of a box and one more on each side."""
    start = tl.where(low > 1, tl.minimum(tl.floor(low) - 1, tl.cast(limit, tl.float32)), 0.0)
    stop = tl.minimum(tl.ceil(high) + 1, tl.cast(limit, tl.float32))
    return start.to(tl.int32), tl.where(high > start - 1, stop, start).to(tl.int32)


@triton.jit
def _sampled_taps(at: tl.tensor, low: tl.tensor, high: tl.tensor, M: tl.constexpr) -> tl.tuple:
    share = tl.div_rn(at.to(tl.float32) + 0.5 - low, high - low)
    position = tl.where(tl.abs(share) == float("inf"), 0.5, share) * M + 0.5
    return taps_around(tl.where(position > 0, tl.minimum(position, M + 1.0), 0.0), M + 2)


@triton.jit
def _read(mask: tl.tensor, rows: tl.tuple, columns: tl.tuple, M: tl.constexpr) -> tl.tensor:
    top, bottom, down = rows
    left, right, across = columns
    above = blend(_ringed(mask, top, left, M), _ringed(mask, top, right, M), across)
    below = blend(_ringed(mask, bottom, left, M), _ringed(mask, bottom, right, M), across)
    return blend(above, below, down)


@triton.jit
def _two_steps(at: tl.tensor, cells: tl.tensor, size: tl.tensor, source: tl.tensor, STRIDE: tl.constexpr) -> tl.tuple:
    """Both resizes along one axis reach three consecutive cells at most: the first, and the weight of each."""
    near, far, weight = bilinear_taps(at, size, source)
    first, second, share = bilinear_taps(near, cells, cells * STRIDE)
    third, fourth, other = bilinear_taps(far, cells, cells * STRIDE)
    middle = tl.where(second > first, (1 - weight) * share, 0.0) + tl.where(third > first, weight * (1 - other), 0.0)
    middle += tl.where(fourth == first + 1, weight * other, 0.0)
    last = tl.where(fourth > first + 1, weight * other, 0.0)
    return first, (1 - middle - last, middle, last)


@triton.jit
def _on_map(mask: tl.tensor, sizes: tl.tuple, y: tl.tensor, x: tl.tensor, STRIDE: tl.constexpr) -> tl.tensor:
    top, down = _two_steps(y, sizes[0], sizes[2], sizes[4], STRIDE)
    left, across = _two_steps(x, sizes[1], sizes[3], sizes[5], STRIDE)
    total = tl.zeros(x.shape, tl.float32)
    for i in tl.static_range(3):
        row = mask + tl.minimum(top + i, sizes[0] - 1) * sizes[1]
        for j in tl.static_range(3):
            total += down[i] * across[j] * tl.load(row + tl.minimum(left + j, sizes[1] - 1))
    return total


@triton.jit
def _nearest(at: tl.tensor, size: tl.tensor, source: tl.tensor) -> tl.tensor:
    position = corner_position(at, size, source)
    whole = position.to(tl.int32)
    return tl.minimum(whole + (position - whole.to(tl.float32) >= 0.5).to(tl.int32), size - 1)


@triton.jit
def vertex(coordinate: tl.tensor, size: tl.tensor, source: tl.tensor) -> tl.tuple:
    """A coordinate in the original image, and that truncated to a pixel of it."""
    exact = tl.div_rn(tl.load(coordinate), ratio(size, source))
    return exact, tl.where(exact > 0, tl.minimum(exact, tl.cast(source - 1, tl.float32)), 0.0).to(tl.int32)


@triton.jit
def _corner(polygon: tl.tensor, sizes: tl.tuple, at: tl.tensor) -> tl.tuple:
    return vertex(polygon + 2 * at, sizes[3], sizes[5])[1], vertex(polygon + 2 * at + 1, sizes[2], sizes[4])[1]


@triton.jit
def _on_edge(a: tl.tuple, b: tl.tuple, y: tl.tensor, x: tl.tensor) -> tl.tensor:
    """Whether a pixel is on the Bresenham line that OpenCV draws, from the left end."""
    swap = b[0] < a[0]
    dx, dy = tl.abs(b[0] - a[0]), tl.where(swap, a[1] - b[1], b[1] - a[1])
    across, down = x - tl.where(swap, b[0], a[0]), (y - tl.where(swap, b[1], a[1])) * tl.where(dy < 0, -1, 1)
    steep = tl.abs(dy) > dx
    major, minor = tl.maximum(dx, tl.abs(dy)), tl.minimum(dx, tl.abs(dy))
    step, aside = tl.where(steep, down, across), tl.where(steep, across, down)
    error = 2 * minor * step + tl.maximum(major, 1) - 1 - 2 * tl.maximum(major, 1) * aside
    return (step >= 0) & (step <= major) & (error >= 0) & (error < 2 * tl.maximum(major, 1))


@triton.jit
def _in_polygon(polygon: tl.tensor, sizes: tl.tuple, y: tl.tensor, x: tl.tensor, RAYS: tl.constexpr) -> tl.tensor:
    """On an edge, or right of an odd number of them. As in OpenCV, edges are followed in 16-bit fixed point."""
    state = tl.zeros(x.shape, tl.int32)  # Bit 0 is the parity, and bit 1 says that it is on an edge.
    b = _corner(polygon, sizes, RAYS - 1)
    first_row, last_row = tl.min(y), tl.max(y)
    for corner in range(RAYS):
        a, b = b, _corner(polygon, sizes, corner)
        top, bottom = tl.minimum(a[1], b[1]), tl.maximum(a[1], b[1])
        if (top <= last_row) & (bottom >= first_row):
            origin, target = tl.where(a[1] < b[1], a[0], b[0]), tl.where(a[1] < b[1], b[0], a[0])
            slope = (tl.abs(target - origin).to(tl.int64) << 16) // tl.maximum(bottom - top, 1)
            crossing = origin + ((tl.where(target < origin, -slope, slope) * (y - top)) >> 16).to(tl.int32)
            state ^= ((y >= top) & (y < bottom) & (x > crossing)).to(tl.int32)
            state |= _on_edge(a, b, y, x).to(tl.int32) << 1
    return state > 0


@triton.jit
def covers(
    shapes: tl.tensor,
    sizes: tl.tuple,  # As in kernels/paste.py.
    detection: tl.tensor,
    box: tl.tuple,  # For a box mask: in the original image.
    y: tl.tensor,  # [n, 1]
    x: tl.tensor,  # [n, m]. Both may lie past the image, where the answer is arbitrary.
    FORM: tl.constexpr,
    EXTENT: tl.constexpr,
    THRESHOLD: tl.constexpr,
) -> tl.tensor:
    own = shapes + detection.to(tl.int64) * (sizes[0] * sizes[1])
    if FORM == BOX_MASKS:
        inside = _in_box(own, sizes, box, y, x, EXTENT) > THRESHOLD
    elif FORM == SAMPLED_MASKS:
        rows, columns = _sampled_taps(y, box[1], box[3], EXTENT), _sampled_taps(x, box[0], box[2], EXTENT)
        inside = _read(own, rows, columns, EXTENT) >= THRESHOLD
    elif FORM == MAP_MASKS:
        inside = _on_map(own, sizes, y, x, EXTENT) > THRESHOLD
    elif FORM == SEGMENTS:
        row, column = _nearest(y, sizes[2], sizes[4]), _nearest(x, sizes[3], sizes[5])
        inside = tl.load(shapes + row * sizes[1] + column) == detection + 1
    else:
        inside = _in_polygon(own, sizes, y, x, EXTENT)
    return inside
