from torch import nn
from transformers import DetrForObjectDetection


def build() -> nn.Module:
    return DetrForObjectDetection.from_pretrained("facebook/detr-resnet-50")
