"""Position-sensitive axial attention (Wang et al., Axial-DeepLab, 2020), and the residual block around it.

L is the length of the axis attended along, counted by l for queries and m for keys. A "line" is one row or column,
N is lines x heads, and d is a head's depth.
"""

import torch
from torch import Tensor, nn

from deploycc.models.attention_layers import Conv, LooseNorm, Projection, channels_first, channels_last


class AxialAttention(nn.Module):
    """[B, L, lines, C] -> [B, lines, L, 2 filters]. The axes swap, so two of these attend along both and swap back.

    logit[l, m] = BN(q[l] k[m]) + BN(q[l] rq[m - l]) + BN(k[m] rk[m - l]), with no other scaling
    result[l] = BN(sum of a[l, m] v[m]) + BN(sum of a[l, m] rv[m - l]), where a is the softmax over m
    """

    def __init__(self, inputs: int, filters: int, heads: int, span: int) -> None:
        """The tables of relative positions serve axes of up to `span` pixels."""
        super().__init__()
        self.heads, self.span = heads, span
        self.query, self.key, self.value = (Projection(inputs, n) for n in (filters, filters, 2 * filters))
        self.query_table, self.key_table, self.value_table = (
            nn.Parameter(torch.randn(2 * span - 1, n // heads)) for n in (filters, filters, 2 * filters)
        )
        self.logit_norms = nn.ModuleList(LooseNorm(heads, before_softmax=True) for _ in range(3))
        self.result_norms = nn.ModuleList(LooseNorm(2 * filters) for _ in range(2))

    def forward(self, x: Tensor) -> Tensor:
        # Every transposition below moves one axis and leaves the rest in order, which runtimes do at the speed of a
        # copy. The products with tables are batched over l or m, so that no table is repeated for each line.
        batch, length, lines, _ = x.shape
        rows, n = x.flatten(0, 2), lines * self.heads
        q, k, v = (layer(rows).view(batch, length, n, -1) for layer in (self.query, self.key, self.value))
        place = torch.arange(length, device=x.device)
        offset = place - place[:, None] + (self.span - 1)  # [l, m]

        terms = (  # Each [B, N, l, m].
            q.transpose(1, 2) @ k.permute(0, 2, 3, 1),
            (q @ self.query_table[offset].transpose(1, 2)).transpose(1, 2),
            (k @ self.key_table[offset].permute(1, 2, 0)).permute(0, 2, 3, 1),
        )
        content, by_query, by_key = (
            norm(term.reshape(-1, self.heads, length * length))
            for norm, term in zip(self.logit_norms, terms, strict=True)
        )
        weights = (content + by_query + by_key).view(batch, n, length, length).softmax(3)

        results = (  # Each [B, lines, l, heads, d].
            (weights @ v.transpose(1, 2)).unflatten(1, (lines, self.heads)).transpose(2, 3),
            (weights.transpose(1, 2) @ self.value_table[offset]).unflatten(2, (lines, self.heads)).transpose(1, 2),
        )
        values, positions = (
            norm(result.reshape(-1, self.heads * v.shape[3]))
            for norm, result in zip(self.result_norms, results, strict=True)
        )
        return (values + positions).view(batch, lines, length, -1)


class AxialPair(nn.Module):
    """[B, 2 filters, H, W] -> the same shape: attention along the height, then along the width."""

    def __init__(self, filters: int, heads: int, span: int) -> None:
        super().__init__()
        self.height, self.width = (AxialAttention(2 * filters, filters, heads, span) for _ in range(2))

    def forward(self, x: Tensor) -> Tensor:
        return channels_first(self.width(self.height(channels_last(x))))


class Bottleneck(nn.Module):
    """A residual block that activates its input, the shortcut's too, and leaves its sum unactivated."""

    def __init__(self, inputs: int, filters: int, stride: int = 1, attention: AxialPair | None = None) -> None:
        """`attention` takes the place of the 3x3 convolution, at twice the width."""
        super().__init__()
        inner, outputs = 2 * filters if attention else filters, 4 * filters
        self.reduce = Conv(inputs, inner)
        self.mix = attention or Conv(inner, inner, 3, stride)
        self.expand = Conv(inner, outputs)
        self.shortcut = Conv(inputs, outputs, 1, stride) if inputs != outputs else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        x = x.relu()
        return self.expand(self.mix(self.reduce(x).relu()).relu()) + self.shortcut(x)
