"""`PyramidRoiAlign` in standard ONNX."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from deploycc.errors import InputError
from deploycc.ops.body import Body, Value

if TYPE_CHECKING:
    from deploycc.ops.roi_align import PyramidRoiAlign


def pool_body(op: PyramidRoiAlign, g: Body, rois: Value, image_index: Value, features: list[Value]) -> Value:
    sides = rois.slice(1, 2, 4) - rois.slice(1, 0, 2)
    area = (sides.slice(1, 0, 1) * sides.slice(1, 1, 2)).reshape(-1)
    levels = g.ReduceSum((area.unsqueeze(1) >= [*op.level_areas[1:], math.nan]).to("int64"), [1], keepdims=0)
    real = (image_index >= 0) & (g.Abs(area) < math.inf)
    if g.static:
        return _gather_body(op, g, rois, image_index, features, levels, real & (image_index < features[0].size(0)))

    # ONNX Runtime dequantizes a map again for each node that reads it, even for its shape. So one node does.
    maps = [g.Transpose(feature.to("float32"), perm=[0, 2, 3, 1]) for feature in features]
    batch, _, _, channels = g.Split(g.Shape(maps[-1]), num_outputs=4, outputs=4)
    real &= image_index < batch
    levels = g.Where(real, levels, len(features))  # Padding is one more level, of zeros.
    rows = [g.NonZero(g.Equal(levels, level)).reshape(-1) for level in range(len(features) + 1)]
    # Each takes a map [B, H, W, C] and gives [n, *size, C].
    pool = _max_pool_body if op.pools_pixels else _average_body if op.mode == "average" else _max_body
    parts = [
        pool(op, g, pixels, g.Gather(rois, at), scale, g.Gather(image_index, at))
        for pixels, scale, at in zip(maps, op.scales, rows, strict=False)
    ]
    zeros = g.Expand(0.0, g.shape(rows[-1].size(0), *op.size, channels))
    places = g.ScatterElements(levels, g.Concat(*rows, axis=0), g.arange(rois.size(0)))
    pooled = g.Gather(g.Concat(*parts, zeros, axis=0), places)
    return g.CastLike(g.Transpose(pooled, perm=[0, 3, 1, 2]), features[-1])


def _average_body(op: PyramidRoiAlign, g: Body, pixels: Value, rois: Value, scale: float, images: Value) -> Value:
    """Averaging is separable: an RoI's window of the map, between two small matrices of weights.

    That reads each pixel once, with its channels together. ONNX Runtime's own RoiAlign takes twice as long.
    """
    boxes, (_, *extents, channels) = rois * scale, g.Split(g.Shape(pixels), num_outputs=4, outputs=4)
    bins = _bin_sizes(op, g, boxes)
    # This copies nothing. Without it, ONNX Runtime aborts on moving an INT8 model's Q/DQ down to the Loop.
    pixels = g.Reshape(g.Flatten(pixels), g.Shape(pixels))

    def weights(axis: int) -> tuple[Value, Value, Value]:
        """Along x or y: each window's start [N, 1], its length [N, 1], and weights [N, bins, the longest]."""
        size, extent = bins.slice(1, axis, axis + 1).unsqueeze(2), extents[1 - axis].to("float32")
        samples = g.Expand(float(op.samples), g.Shape(size)) if op.samples else g.Ceil(size)
        step = g.arange(_largest(g, samples.to("int64"))).to("float32")
        start = (boxes.slice(1, axis, axis + 1) - 0.5 * op.aligned).unsqueeze(2)
        samples, exists = g.Max(samples, 1.0), step < samples
        at = start + size * np.arange(float(op.size[1 - axis]))[:, None] + g.Min(step + 0.5, samples) * size / samples
        share = g.Where(exists & (at >= -1.0) & (at <= extent), g.Reciprocal(samples), 0.0)
        at = g.Min(g.Relu(at), extent - 1.0)
        taps, far = g.Concat(g.Floor(at), g.Ceil(at), axis=2).to("int64"), (at - g.Floor(at)) * share
        first = g.ReduceMin(taps, [1, 2])
        length = g.ReduceMax(taps, [1, 2]) - first + 1
        nothing = g.Expand(0.0, g.shape(rois.size(0), op.size[1 - axis], _largest(g, length)))
        matrix = g.ScatterElements(nothing, taps - first, g.Concat(share - far, far, axis=2), axis=2, reduction="add")
        return first.reshape(-1, 1), length.reshape(-1, 1), matrix

    (left, width, across), (top, height, down) = weights(0), weights(1)
    image, row = images.unsqueeze(1), g.arange(rois.size(0)).unsqueeze(1)
    bounds = [image, top, left, image + 1, top + height, left + width, row, row * 0, row + 1, height, row + 1, width]
    table, by_rows = g.Concat(*bounds, axis=1), g.shape(op.size[0], -1, channels)

    def pool(at: Value) -> list[Value]:
        start, stop, own, rows, columns = g.Split(g.Gather(table, at), [3, 3, 2, 2, 2], outputs=5)
        window = g.Reshape(g.Slice(pixels, start, stop), [0, 0, -1])
        by_row = g.Reshape(g.MatMul(g.Slice(down, own, rows, [0, 2]), window), by_rows)
        return [g.MatMul(g.Slice(across, own, columns, [0, 2]), by_row)]

    return g.for_each(rois.size(0), ["float32"], pool)[0].reshape(-1, *op.size, channels)


def _largest(g: Body, counts: Value) -> Value:
    """With shape [1], and at least 1."""
    return g.ReduceMax(g.Concat(counts.reshape(-1), [1], axis=0))


def _max_body(op: PyramidRoiAlign, g: Body, pixels: Value, rois: Value, scale: float, image_index: Value) -> Value:
    feature, boxes = g.Transpose(pixels, perm=[0, 3, 1, 2]), rois * scale

    def align(boxes: Value, samples: int) -> Value:
        return g.RoiAlign(
            feature,
            boxes,
            image_index,
            output_height=op.size[0],
            output_width=op.size[1],
            sampling_ratio=samples,
            mode="max" if op.mode == "corner_max" else "avg",
            coordinate_transformation_mode="half_pixel" if op.aligned else "output_half_pixel",
        )

    if op.mode == "corner_max":
        return g.Transpose(align(boxes, op.samples), perm=[0, 2, 3, 1])

    # Take one sample of every bin at a time, by shifting the boxes until the bins' centres lie on it.
    bins = _bin_sizes(op, g, boxes)
    samples = g.Expand(float(op.samples), g.Shape(bins)) if op.samples else g.Ceil(bins)
    most = g.Squeeze(_largest(g, samples.to("int64")), [0])
    usable = g.Max(samples, 1.0)

    def take(turn: Value, best: Value) -> tuple[Value, list[Value]]:
        at = g.Min(
            g.Concat(g.Mod(turn, most).reshape(1), (turn // most).reshape(1), axis=0).to("float32"),
            usable - 1.0,
        )
        shift = ((at + 0.5) / usable - 0.5) * bins
        return turn >= 0, [g.Max(best, align(boxes + g.Concat(shift, shift, axis=1), 1))]

    start = g.Expand(-math.inf, g.shape(boxes.size(0), feature.size(1), *op.size))
    (best,) = g.loop(most * most, [(start, "float32")], take)
    sampled = (samples.slice(1, 0, 1) > 0.0) & (samples.slice(1, 1, 2) > 0.0)
    return g.Transpose(g.Where(sampled.unsqueeze(2, 3), best, 0.0), perm=[0, 2, 3, 1])


def _bin_sizes(op: PyramidRoiAlign, g: Body, boxes: Value) -> Value:
    """[N, 2]: width and height."""
    sides = boxes.slice(1, 2, 4) - boxes.slice(1, 0, 2)
    return (sides if op.aligned else g.Max(sides, 1.0)) / [float(op.size[1]), float(op.size[0])]


def _gather_body(
    op: PyramidRoiAlign, g: Body, rois: Value, image_index: Value, features: list[Value], levels: Value, real: Value
) -> Value:
    """All levels as one table of pixels, from which each corner of each sample is one Gather."""
    if op.pools_pixels or not op.samples:
        kind = "RoIPool" if op.pools_pixels else "RoIAlign with adaptive sampling"
        raise InputError(f"{kind} has no form in fixed-shape standard operators")
    tables = [g.Transpose(f, perm=[0, 2, 3, 1]).reshape(-1, f.size(1)) for f in features]
    table = g.Concat(*tables, axis=0)
    starts = itertools.accumulate((t.size(0) for t in tables[:-1]), Value.__add__, initial=g.constant([0]))

    def by_level(values: Sequence[Value]) -> Value:
        return g.Gather(g.Concat(*values, axis=0), levels).unsqueeze(1)

    height, width = (by_level([feature.size(axis) for feature in features]) for axis in (2, 3))
    start = by_level([*starts]) + g.Where(real, image_index, 0).unsqueeze(1) * height * width
    boxes = g.Where(real.unsqueeze(1), rois, 0.0) * g.Gather(op.scales, levels).unsqueeze(1)
    bins = _bin_sizes(op, g, boxes)

    def taps(axis: int, extent: Value, sample: int) -> list[tuple[Value, Value]]:
        """The two pixels [N, bins] and their weights, for one sample of each bin along x or y."""
        steps = np.arange(op.size[1 - axis]) + (sample + 0.5) / op.samples
        at = boxes.slice(1, axis, axis + 1) - 0.5 * op.aligned + bins.slice(1, axis, axis + 1) * steps
        on_map = (real.unsqueeze(1) & (at >= -1.0) & (at <= extent.to("float32"))).to("float32")
        at = g.Min(g.Relu(at), (extent - 1).to("float32"))
        near, far_weight = g.Floor(at).to("int64"), (at - g.Floor(at)) * on_map
        return [(near, on_map - far_weight), (g.Min(near + 1, extent - 1), far_weight)]

    rows = [taps(1, height, sample) for sample in range(op.samples)]
    columns = [taps(0, width, sample) for sample in range(op.samples)]
    points = []
    for row, column in itertools.product(rows, columns):
        corners = [
            g.Gather(table, (start + y * width).unsqueeze(2) + x.unsqueeze(1)).to("float32")
            * (wy.unsqueeze(2, 3) * wx.unsqueeze(1, 3))
            for (y, wy), (x, wx) in itertools.product(row, column)
        ]
        points.append(g.Max(*corners) if op.mode == "corner_max" else g.Sum(*corners))
    pooled = g.Sum(*points) * (1 / len(points)) if op.mode == "average" else g.Max(*points)
    return g.Transpose(g.CastLike(pooled, table), perm=[0, 3, 1, 2])


def _max_pool_body(op: PyramidRoiAlign, g: Body, pixels: Value, rois: Value, scale: float, images: Value) -> Value:
    """RoIPool. Each bin is one RoI of ONNX's own operator, which knows only Caffe's rounding."""
    feature = g.Transpose(pixels, perm=[0, 3, 1, 2])

    def edges(axis: int) -> tuple[Value, Value]:
        """[N, bins] along x or y: each bin's first pixel and its last."""
        low, high, bins = rois.slice(1, axis, axis + 1), rois.slice(1, axis + 2, axis + 3), op.size[1 - axis]
        if op.mode == "pool":
            low, high = (g.Sign(x) * g.Floor(g.Abs(x * scale) + 0.5) for x in (low, high))
            at = g.Max(high - low + 1.0, 1.0) / float(bins) * np.arange(bins + 1.0)
            first, stop = g.Floor(at) + low, g.Ceil(at) + low
        else:
            side = (high + 1.0) * scale - low * scale
            at = g.Where(side > 0.0, side / float(bins) * np.arange(bins + 1.0) + low * scale, 0.0)
            first, stop = g.Floor(at), g.Ceil(at)
        extent = feature.size(3 - axis).to("float32")
        return g.Min(g.Relu(first.slice(1, 0, bins)), extent), g.Min(g.Relu(stop.slice(1, 1, bins + 1)), extent) - 1.0

    (x1, x2), (y1, y2) = [x.unsqueeze(1) for x in edges(0)], [y.unsqueeze(2) for y in edges(1)]
    filled = (x2 >= x1) & (y2 >= y1)
    columns = (
        g.Expand(x, g.Shape(filled)).reshape(-1, 1) for x in (images.to("float32").unsqueeze(1, 2), x1, y1, x2, y2)
    )
    pooled = g.MaxRoiPool(feature, g.Concat(*columns, axis=1), pooled_shape=[1, 1])
    return g.Where(filled.unsqueeze(3), pooled.reshape(-1, *op.size, feature.size(1)), 0.0)
