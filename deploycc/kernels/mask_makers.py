"""Make a tile of soft masks in registers, from what deploycc/ops/mask_makers.py describes."""

import triton
import triton.language as tl

from deploycc.kernels.common import pick
from deploycc.kernels.sampling import bilinear_taps

GIVEN, PRODUCT, DYNAMIC = map(tl.constexpr, range(3))


@triton.jit
def _planes(maps: tl.tensor, first: tl.tensor, channel: tl.tensor, pixel: tl.tensor, pixels: tl.tensor) -> tl.tensor:
    """maps[first + channel, pixel], or 0 where the channel is negative or the pixel is past the end."""
    place = (first + channel).to(tl.int64)[:, None] * pixels + pixel[None, :]
    return tl.load(maps + place, (channel >= 0)[:, None] & (pixel < pixels)[None, :], 0.0)


@triton.jit
def _convolve(
    kernels: tl.tensor,  # [masks] pointers to each one's CHANNELS weights
    bias: tl.tensor,
    features: tl.tensor,
    first: tl.tensor,
    pixel: tl.tensor,
    pixels: tl.tensor,
    CHANNELS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
) -> tl.tensor:
    """FP16 goes through tensor cores, and FP32 is not rounded to TF32. Either sums in FP32."""
    logits = tl.zeros((kernels.shape[0], pixel.shape[0]), tl.float32)
    for start in range(0, CHANNELS, BLOCK_CHANNELS):
        channel = start + tl.arange(0, BLOCK_CHANNELS)
        weights = tl.load(kernels[:, None] + channel[None, :], (channel < CHANNELS)[None, :], 0.0)
        values = _planes(features, first, tl.where(channel < CHANNELS, channel, -1), pixel, pixels)
        logits = tl.dot(weights, values, logits, input_precision="ieee")
    return 1 / (1 + tl.exp(-(logits + bias[:, None])))


@triton.jit
def soft_masks(
    maps: tl.tuple,  # Each [B, CHANNELS, height, width].
    heights: tl.tuple,
    widths: tl.tuple,
    weights: tl.tuple,  # For dynamic masks: kernels [B or 1, N, CHANNELS] and biases [N].
    image: tl.tensor,
    number: tl.tensor,  # [masks]; a negative one gives zeros
    pixel: tl.tensor,  # [pixels], numbered by row and column; one past the end gives zeros
    pixels: tl.tensor,
    N: tl.constexpr,
    KIND: tl.constexpr,
    ENDS: tl.constexpr,  # Product: each level's S. Dynamic: where the masks of each of `maps` end.
    CHANNELS: tl.constexpr,
    SHARED_KERNELS: tl.constexpr,
    BIASED: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
) -> tl.tensor:
    first = image * CHANNELS
    if KIND == GIVEN:
        soft = _planes(maps[0], first, number, pixel, pixels).to(tl.float32)
    elif KIND == PRODUCT:
        row, column, cell, channel = number, number, number, 0
        for level in tl.static_range(len(ENDS)):
            row = tl.where(cell >= 0, channel + cell // ENDS[level], row)
            column = tl.where(cell >= 0, channel + cell % ENDS[level], column)
            cell -= ENDS[level] * ENDS[level]
            channel += ENDS[level]
        soft = _planes(maps[0], first, row, pixel, pixels).to(tl.float32)
        soft *= _planes(maps[1], first, column, pixel, pixels).to(tl.float32)
    else:
        kernels = weights[0] + (tl.maximum(number, 0) + (0 if SHARED_KERNELS else image * N)) * CHANNELS
        bias = tl.load(weights[1] + number, number >= 0, 0.0) if BIASED else tl.zeros(number.shape, tl.float32)
        soft = tl.zeros((number.shape[0], pixel.shape[0]), tl.float32)
        if len(maps) == 1:
            if tl.max(number, 0) >= 0:
                made = _convolve(kernels, bias, maps[0], first, pixel, pixels, CHANNELS, BLOCK_CHANNELS)
                soft = tl.where((number >= 0)[:, None] & (pixel < pixels)[None, :], made, 0.0)
        else:
            levels = tl.where(number >= 0, 0, -1)
            for at in tl.static_range(len(maps) - 1):
                levels += (number >= ENDS[at]).to(tl.int32)
            level = tl.max(levels, 0)
            while level >= 0:  # A copy of this for each level would make the kernel three times as long.
                features, height, width = pick(maps, level), pick(heights, level), pick(widths, level)
                if (height == heights[0]) & (width == widths[0]):
                    made = _convolve(kernels, bias, features, first, pixel, pixels, CHANNELS, BLOCK_CHANNELS)
                else:  # The sigmoid comes before the resize, so each of the four taps needs its own product.
                    top, bottom, down = bilinear_taps(pixel // widths[0], height, heights[0])
                    near, far, across = bilinear_taps(pixel % widths[0], width, widths[0])
                    made = tl.zeros(soft.shape, tl.float32)
                    for tap in range(4):
                        source = tl.where(tap < 2, top, bottom) * width + tl.where(tap % 2 == 0, near, far)
                        share = tl.where(tap < 2, 1 - down, down) * tl.where(tap % 2 == 0, 1 - across, across)
                        made += share[None, :] * _convolve(
                            kernels, bias, features, first, source, height * width, CHANNELS, BLOCK_CHANNELS
                        )
                soft = tl.where((levels == level)[:, None] & (pixel < pixels)[None, :], made, soft)
                level = tl.max(tl.where(levels < level, levels, -1), 0)
    return soft
