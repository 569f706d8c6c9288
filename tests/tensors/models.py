"""Minute models of the kinds that users bring."""

from typing import NamedTuple

import torch
import torchvision
from torch import nn
from torchvision.ops import FrozenBatchNorm2d


class Result(NamedTuple):
    logits: torch.Tensor
    extras: dict


class Attention(nn.Module):
    """A transformer layer with a padding mask, as Hugging Face's models write it."""

    def __init__(self):
        super().__init__()
        self.embed, self.qkv, self.norm = nn.Embedding(50, 32), nn.Linear(32, 96), nn.LayerNorm(32)
        self.mlp, self.head = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32)), nn.Linear(32, 20)

    def forward(self, ids, unused=None, mask=None):
        x = self.embed(ids)
        q, k, v = self.qkv(x).chunk(3, -1)
        scores = q @ k.transpose(1, 2) / 6 + (1 - mask[:, None].float()) * torch.finfo(torch.float32).min
        x = self.norm(x + scores.softmax(-1) @ v)
        x = x + self.mlp(x)
        return Result(self.head(x), {"pooled": x.mean(1), "nothing": None})


class Pooler(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 16, 3, 2, 1)

    def forward(self, pixels, rois):
        return torchvision.ops.roi_align(self.conv(pixels), rois, 3, 0.5, 2, aligned=True)


def seeded(kind):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return kind().eval()


def attention():
    return seeded(Attention)


def _classifier():
    norm = FrozenBatchNorm2d(16)
    for buffer in norm.buffers():
        buffer.uniform_(0.5, 1.5)
    trunk = nn.Conv2d(3, 16, 3, 2), nn.ReLU(), nn.Conv2d(16, 16, 3), norm, nn.ReLU(), nn.Conv2d(16, 32, 3), nn.ReLU()
    return nn.Sequential(*trunk, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10))


def classifier():
    return seeded(_classifier)
