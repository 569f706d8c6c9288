"""The families of detection models that deploycc recognises."""

from deploycc.sources.base import Source
from deploycc.sources.fcos import FcosSource
from deploycc.sources.max_deeplab import MaxDeepLabSource
from deploycc.sources.rcnn import RcnnSource
from deploycc.sources.solo import SoloSource
from deploycc.sources.torchvision_fcos import TorchvisionFcos
from deploycc.sources.torchvision_rcnn import TorchvisionRcnn

# MaX-DeepLab is first because the others read the file as PyTorch's to recognise it.
FAMILIES: tuple[type[Source], ...] = (
    MaxDeepLabSource,
    TorchvisionRcnn,
    RcnnSource,
    TorchvisionFcos,
    SoloSource,
    FcosSource,
)
NAMES = (*TorchvisionRcnn.names, *TorchvisionFcos.names)
