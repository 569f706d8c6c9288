"""The dual-path transformer, through which MaX-DeepLab's pixels and its memory of mask slots read each other."""

import torch
from torch import Tensor, nn

from deploycc.models.attention_layers import Conv, LooseNorm, Projection, channels_first, channels_last


class _Path(nn.Module):
    """The attention of one path: the pixels' or the slots'."""

    def __init__(self, filters: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.query, self.key, self.value = (Projection(2 * filters, n) for n in (filters, filters, 2 * filters))
        self.logit_norm = LooseNorm(heads, before_softmax=True)
        self.result_norm = LooseNorm(2 * filters)

    def project(self, rows: Tensor, tokens: int) -> list[Tensor]:
        """[B x tokens, 2 filters] -> queries, keys and values, each [B, heads, tokens, depth]."""
        projected = (layer(rows) for layer in (self.query, self.key, self.value))
        return [x.view(-1, tokens, self.heads, x.shape[1] // self.heads).transpose(1, 2) for x in projected]

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """-> [B x queries, 2 filters]. Batch norm takes the place of the usual scaling of the logits."""
        logits = queries @ keys.transpose(2, 3)
        weights = self.logit_norm(logits.flatten(2)).view_as(logits).softmax(3)
        return self.result_norm((weights @ values).transpose(1, 2).flatten(2).flatten(0, 1)).relu()


class DualPathTransformer(nn.Module):
    """pixels [B, C, H, W], unactivated, and memory [B x slots, memory_channels] -> both, updated."""

    def __init__(
        self, channels: int, slots: int, memory_channels: int, filters: int, heads: int, feed_forward_channels: int
    ) -> None:
        super().__init__()
        self.slots = slots
        self.pixel_reduce, self.memory_reduce = Conv(channels, 2 * filters), Projection(memory_channels, 2 * filters)
        self.pixel_path, self.memory_path = _Path(filters, heads), _Path(filters, heads)
        self.pixel_expand, self.memory_expand = Conv(2 * filters, channels), Projection(2 * filters, memory_channels)
        self.widen = Projection(memory_channels, feed_forward_channels)
        self.narrow = Projection(feed_forward_channels, memory_channels)

    def forward(self, pixels: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        batch, _, height, width = pixels.shape
        rows = channels_last(self.pixel_reduce(pixels.relu()).relu()).flatten(0, 2)
        pixel_q, pixel_k, pixel_v = self.pixel_path.project(rows, height * width)
        slot_q, slot_k, slot_v = self.memory_path.project(self.memory_reduce(memory).relu(), self.slots)

        # A slot weighs the pixels and the slots in one softmax. Pixels read the slots as they were before that.
        read = self.memory_path.attend(slot_q, torch.cat([pixel_k, slot_k], 2), torch.cat([pixel_v, slot_v], 2))
        memory = (memory + self.memory_expand(read)).relu()
        memory = (memory + self.narrow(self.widen(memory).relu())).relu()
        read = self.pixel_path.attend(pixel_q, slot_k, slot_v).view(batch, height, width, -1)
        return pixels + self.pixel_expand(channels_first(read)), memory
