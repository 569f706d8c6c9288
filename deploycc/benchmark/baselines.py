"""The source model at its best in PyTorch. Each baseline is a copy of it, with its dense parts tuned."""

import copy
import itertools
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from torchvision.models.detection.roi_heads import RoIHeads
from torchvision.models.detection.rpn import RegionProposalNetwork
from torchvision.ops import FrozenBatchNorm2d

from deploycc import machine
from deploycc.bundle.manifest import Precision
from deploycc.errors import UnavailableError
from deploycc.ops import Op
from deploycc.sources.base import Source

_NARROWED = nn.Conv1d | nn.Conv2d | nn.ConvTranspose2d | nn.Linear | FrozenBatchNorm2d
_numbers = itertools.count()


class Tuning(NamedTuple):
    title: str
    channels_last: bool = True
    half: bool = False
    compiled: bool = False
    graphs: bool = False

    def precision(self, on_gpu: bool) -> str:
        return ("fp16" if on_gpu else "bf16") if self.half else "fp32"

    def tolerance(self, on_gpu: bool) -> Precision:
        """BF16 keeps 8 significant bits, as INT8 does. On a GPU, cuDNN's default for FP32 is TF32, with FP16's 11."""
        return "fp16" if on_gpu else "int8" if self.half else "fp32"


TUNINGS = {
    "eager": Tuning("eager", channels_last=False),
    "channels-last": Tuning("channels-last"),
    "half": Tuning("channels-last", half=True),
    "compile": Tuning("torch.compile", compiled=True),
    "compile-half": Tuning("torch.compile", half=True, compiled=True),
    "cuda-graphs": Tuning("torch.compile + CUDA graphs", half=True, compiled=True, graphs=True),
}


def dense_parts(module: nn.Module) -> Iterator[nn.Module]:
    """The largest parts with weights and no irregular step. The steps between them stay eager and in FP32."""
    for child in module.children():
        holds_op = any(isinstance(value, Op) for part in child.modules() for value in vars(part).values())
        if holds_op or isinstance(child, RegionProposalNetwork | RoIHeads | nn.ModuleList | nn.ModuleDict):
            yield from dense_parts(child)
        elif any(True for _ in child.parameters()):
            yield child


def tuned(source: Any, tuning: Tuning, on_gpu: bool) -> Any:
    """A copy of the source. A module with raw tensors has passed `torch.export`, so all of it is one dense part."""
    if not hasattr(source, "module"):
        raise UnavailableError("The source model is an ONNX file, which PyTorch cannot run.")
    if tuning.graphs and not on_gpu:
        raise UnavailableError("CUDA graphs need a GPU.")
    if tuning.half and not on_gpu and not machine.has_bf16():
        raise UnavailableError("This CPU has no BF16 instructions.")
    source, device = copy.deepcopy(source), "cuda" if on_gpu else "cpu"
    module = source.module.to(device)
    if not tuning.channels_last:
        return source
    dtype = (torch.float16 if on_gpu else torch.bfloat16) if tuning.half else None
    for part in dict.fromkeys(dense_parts(module)) if isinstance(source, Source) else [module]:
        for layer in part.modules():
            if dtype and isinstance(layer, _NARROWED):  # Autocast would convert the weights again on every call.
                layer.to(dtype)
            if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d):
                layer.to(memory_format=torch.channels_last)
        forward = _in_precision(part.forward, device, dtype)
        mode = "reduce-overhead" if tuning.graphs else None
        part.forward = torch.compile(forward, mode=mode) if tuning.compiled else forward
    module.forward = _with_settings(module.forward, tuning, on_gpu)
    return source


def _in_precision(inner: Callable[..., Any], device: str, dtype: torch.dtype | None) -> Callable[..., Any]:
    def forward(*args: Any, **kwargs: Any) -> Any:
        if dtype is None:
            return inner(*args, **kwargs)
        with torch.autocast(device, dtype):
            outputs = inner(*args, **kwargs)
        return tree_map_only(Tensor, lambda x: x.float() if x.dtype == dtype else x, outputs)

    # torch.compile counts recompilations and learns dynamic shapes for each code object, so each part gets its own.
    code = forward.__code__.replace(co_name=f"dense_part_{next(_numbers)}")
    return FunctionType(code, globals(), closure=forward.__closure__)


def _with_settings(inner: Callable[..., Any], tuning: Tuning, on_gpu: bool) -> Callable[..., Any]:
    def forward(*args: Any, **kwargs: Any) -> Any:
        with ExitStack() as stack:
            if on_gpu:
                stack.enter_context(torch.backends.cudnn.flags(enabled=True, benchmark=True))
            if tuning.compiled:
                from torch._inductor import config

                # Freezing folds the norms into the convolutions, and packs their weights once.
                stack.enter_context(config.patch(freezing=True))
            if tuning.graphs:  # Otherwise each part's replay could overwrite the outputs of the one before.
                torch.compiler.cudagraph_mark_step_begin()
            return inner(*args, **kwargs)

    return forward
