import timm
from torch import nn


def build() -> nn.Module:
    return timm.create_model("resnet50.a1_in1k", pretrained=True)
