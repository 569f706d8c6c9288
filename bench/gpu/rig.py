"""What the stages share: the models, the pictures, the device and its clock."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor, nn
from torchvision.models.detection import maskrcnn_resnet50_fpn

import deploycc
from bench.gpu.plans import Bound, launcher_of, plan_for, to_memory
from deploycc import builtin
from deploycc.benchmark.timing import EventClock, take_turns
from deploycc.cuda import Stream, require_gpu
from deploycc.data.images import find_images
from deploycc.ops import Marker, Op, PluginOp, Stage
from deploycc.ops.torch_op import executed_by, spec_of
from deploycc.plans.layouts import memory_shape
from deploycc.plans.schema import Plan
from deploycc.plans.tuning import choices_for, tuned
from deploycc.sources.base import Source
from deploycc.sources.resolve import resolve, wrap

Findings = Iterator[tuple[str, Any]]


@contextmanager
def gpu_session(*, timing: bool) -> Iterator[None]:
    """The GPU's context, and its tuning. Timings leave PyTorch at its best, and checks need FP32 to mean FP32."""
    torch.backends.cudnn.allow_tf32 = torch.backends.cudnn.benchmark = timing
    gpu = require_gpu()
    with Stream(gpu).active(), tuned(choices_for([gpu.sm])):
        yield


@dataclass(frozen=True)
class Rig:
    folder: Path
    checkpoint: Path | None = None  # A trained R50, and photos that it finds objects in.
    images: Path | None = None
    # For the tests: tiny sizes, and tensors in host memory, which their simulated driver takes for a GPU's.
    toy: bool = False

    @property
    def device(self) -> str:
        return "cpu" if self.toy else "cuda"

    @property
    def seconds(self) -> float:
        """How long to time one comparison for."""
        return 0 if self.toy else 1.5

    def trained(self) -> Source:
        source = resolve("maskrcnn-tiny").source
        if self.toy:
            source.override(min_size=96, max_size=128, max_detections=3)
            source.module.rpn._pre_nms_top_n["testing"], source.module.rpn._post_nms_top_n["testing"] = 10, 6
        return source

    def full_size(self) -> Source:
        """Mask R-CNN R50 at 800/1333. Without a checkpoint its weights are seeded, which does for timing ops."""
        if self.toy:
            return self.trained()
        return resolve(self.checkpoint).source if self.checkpoint else wrap(seeded_r50())

    def picture_files(self) -> list[Path]:
        """The built-in ones. For a toy, one that is small, since the tests interpret each pixel of its masks."""
        files = sorted(builtin.IMAGES.iterdir())
        if self.toy:
            Image.open(files[0]).resize((128, 96)).save(small := self.folder / "small.png")
            return [small]
        return files

    def pictures(self) -> list[NDArray[np.uint8]]:
        return [np.array(Image.open(path)) for path in self.picture_files()]

    def wide_pictures(self) -> Path:
        """A folder of up to 8 of `images`, or of the built-in ones, stretched to fill a canvas of 800 x 1344."""
        folder = self.folder / "wide"
        if not folder.exists():
            folder.mkdir()
            for at, path in enumerate([*find_images(self.images or builtin.IMAGES).values()][: 1 if self.toy else 8]):
                Image.open(path).convert("RGB").resize((100, 60) if self.toy else (1000, 600)).save(
                    folder / f"{at}.png"
                )
        return folder

    def wide_picture(self) -> NDArray[np.uint8]:
        return np.array(Image.open(self.wide_pictures() / "0.png"))

    def bundle(self, source: Source) -> Path:
        """A stage has one, of one model."""
        path = self.folder / "bundle"
        return path if path.exists() else deploycc.export(source.module, path, max_batch=2)

    def captured(self, work: Callable[[], Any]) -> Callable[[], Any]:
        """A function that replays `work` as a CUDA graph and returns its results, which it overwrites."""
        if self.toy:
            return work
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            for _ in range(3):  # Compiles kernels and lets cuDNN choose.
                work()
        torch.cuda.synchronize()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            results = work()

        def replay() -> Any:
            graph.replay()
            return results

        return replay

    def milliseconds(self, work: Callable[[], Any], *, capture: bool) -> Callable[[], float]:
        """A function that runs `work` and returns its time by CUDA events. `capture` replays it as a CUDA graph."""
        repeats = 20 if capture and not self.toy else 1  # Spreads the cost of starting a graph.

        def repeated() -> None:
            for _ in range(repeats):
                work()

        run = self.captured(repeated) if capture else repeated
        clock = EventClock(Stream(require_gpu()), 0 if self.toy else torch.cuda.current_stream().cuda_stream)
        return lambda: clock(run) / repeats

    def race(self, clocks: Mapping[str, Callable[[], float]], share: float = 1) -> dict[str, float]:
        """The median of each of `milliseconds`' functions, which take turns for this share of `seconds`."""
        measures = {name: lambda _, clock=clock: clock() for name, clock in clocks.items()}
        times = take_turns(measures, [None] * (1 if self.toy else 5), share * self.seconds, warm=self.toy)
        return {name: float(np.median(each)) for name, each in times.items()}

    def bind(
        self,
        plan: Plan,
        inputs: Sequence[Tensor],
        variant: int = 0,
        *,
        dirty: bool = False,
        **parameters: int,
    ) -> "Bound":
        """Lay out a plan's memory. With `dirty`, what is fresh holds 0xFF."""

        def allocate(shape: tuple[int, ...], dtype: str) -> Tensor:
            tensor = torch.empty(shape, dtype=getattr(torch, dtype), device=self.device)
            if dirty:
                tensor.view(-1).view(torch.uint8).fill_(0xFF)
            return tensor

        sizes = plan.bind([tensor.shape for tensor in inputs]) | parameters
        chosen = plan.variants[variant]
        stored = [to_memory(tensor, layout) for tensor, layout in zip(inputs, chosen.layouts, strict=False)]
        for slot, layout in zip(plan.outputs, chosen.layouts[len(inputs) :], strict=True):
            stored.append(allocate(memory_shape(slot.dims(sizes), layout), slot.dtype))
        return Bound(launcher_of(plan), chosen, sizes, stored, allocate((plan.workspace(sizes)[1],), "uint8"))

    def launch(self, plan: Plan, inputs: Sequence[Tensor], variant: int = 0, **options: Any) -> list[Tensor]:
        """Run a plan once, with the options of `bind`."""
        bound = self.bind(plan, inputs, variant, **options)
        bound.launch()
        return bound.outputs()

    def with_plans(self, source: Source, dtype: torch.dtype) -> Callable[[Tensor, Tensor], tuple[Tensor, ...]]:
        """The deployable module with PyTorch's dense layers in `dtype`, and our kernels for its ops."""
        module: Any = source.deployable().to(self.device)
        for child in module.children():
            if child is not module.normalize:
                child.to(dtype=dtype, memory_format=torch.channels_last)

        def execute(op: Op, inputs: Sequence[Tensor]) -> list[Tensor]:
            if op == Stage(name="input"):
                return [inputs[0].to(dtype, memory_format=torch.channels_last)]
            if isinstance(op, Marker):
                return unmarked(op, inputs)
            assert isinstance(op, PluginOp)
            # The box head flattens its input, so it takes the variant with linear output.
            return self.launch(plan_for(op, inputs), inputs, int(op is module.box_branch.pool))

        @torch.no_grad()
        def run(images: Tensor, image_sizes: Tensor) -> tuple[Tensor, ...]:
            with executed_by(execute):
                return module(images, image_sizes)

        return run


def unmarked(op: Op, inputs: Sequence[Tensor]) -> list[Tensor]:
    """A marker's outputs once surgery has removed it."""
    return list(inputs[: len(op.outputs(*map(spec_of, inputs)))])


@torch.no_grad()
def seeded_r50(builder: Callable[..., Any] = maskrcnn_resnet50_fpn, **settings: Any) -> Any:
    """Random weights, scaled so that activations stay near 1 and detections of many classes appear."""
    torch.manual_seed(0)
    model = builder(weights=None, weights_backbone=None, **settings).eval()
    for name, norm in model.named_modules():
        if isinstance(norm, nn.BatchNorm2d):
            norm.weight.uniform_(0.8, 1.2).mul_(0.3 if name.endswith("bn3") else 1)
            norm.bias.normal_(0, 0.1)
            norm.running_mean.normal_(0, 0.1)  # type: ignore[union-attr]
            norm.running_var.uniform_(0.8, 1.2)  # type: ignore[union-attr]

    def scale_to(spread: float) -> Callable[[Any, Any, Tensor], Tensor]:
        def hook(layer: Any, _: Any, output: Tensor) -> Tensor:
            factor = spread / output.std()
            layer.weight.mul_(factor)
            layer.bias.mul_(factor)
            handles.pop(layer).remove()
            return output * factor

        return hook

    rpn, heads = model.rpn.head, model.roi_heads
    spreads = {
        rpn.cls_logits: 2,
        rpn.bbox_pred: 0.2,
        heads.box_predictor.cls_score: 2,
        heads.box_predictor.bbox_pred: 1,
        heads.mask_predictor.mask_fcn_logits: 4,
    }
    handles = {layer: layer.register_forward_hook(scale_to(spread)) for layer, spread in spreads.items()}
    model([torch.from_numpy(np.array(Image.open(min(builtin.IMAGES.iterdir())))).permute(2, 0, 1) / 255])
    return model
