"""The engine on a GPU. Pixels go up as uint8, and only the crops of real detections come back."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, get_args

import numpy as np
from numpy.typing import NDArray

from deploycc.bundle.manifest import Engine, EnginePrecision, Precision, Size
from deploycc.bundle.store import Bundle
from deploycc.cuda import DeviceMemory, Gpu, MirroredMemory, Stream, require_gpu
from deploycc.data.detections import Detections
from deploycc.data.images import Frame
from deploycc.data.inputs import Arrays
from deploycc.engine.runner import EngineRunner
from deploycc.errors import UnavailableError
from deploycc.forms.plans import RuntimePlans, paste_parameters, unpack
from deploycc.ops.resize_pad import resize_parameters
from deploycc.plans.builder import ceil_div, power_of_two
from deploycc.plans.launcher import Launcher
from deploycc.plans.reader import read_plans
from deploycc.plans.schema import Plan
from deploycc.runtime.backends.base import Backend

_ALIGNMENT = 256  # What TensorRT asks of its inputs and outputs.
FIRST_BYTES = 1 << 22  # Of the buffers for pixels and for crops, which grow as needed.
_OUTPUTS = ("count", "boxes", "scores", "labels")


def backend_gpu() -> Gpu:
    try:
        return require_gpu()
    except UnavailableError as error:
        raise UnavailableError(f"{error} The tensorrt backend needs one; onnxruntime runs on the CPU.") from None


def choose_engine(bundle: Bundle, precision: Precision | None, plugins: bool | None) -> Engine:
    """The fastest engine that fits: plugins before none, then INT8, FP16 and FP32."""
    precision = "int8" if precision == "int8-tensorrt" else precision
    fitting = [
        engine
        for engine in bundle.manifest.engines.values()
        if precision in (None, engine.precision) and plugins in (None, engine.plugins > 0) and not engine.embeds_plugins
    ]
    if not fitting:
        options = (f" --precision {precision}" if precision else "") + (" --no-plugins" if plugins is False else "")
        raise UnavailableError(f"The bundle has no such engine. Run `deploycc build-engine {bundle.folder}{options}`.")
    return min(fitting, key=lambda engine: (engine.plugins == 0, get_args(EnginePrecision).index(engine.precision)))


def _starts(sizes: Sequence[int]) -> list[int]:
    """Where blocks of these sizes start when packed with alignment, and then the total."""
    return [0, *itertools.accumulate(ceil_div(size, _ALIGNMENT) * _ALIGNMENT for size in sizes)]


class _Results:
    """Every per-image tensor of a fixed size in one block, so that one copy fetches all that the host needs."""

    def __init__(self, stream: Stream, batch: int, k: int, place: Plan) -> None:
        self._types: dict[str, np.dtype[Any]] = {
            "count": np.dtype((np.int32, (1,))),
            "scores": np.dtype((np.float32, (k,))),
            "labels": np.dtype((np.int32, (k,))),
            **{slot.name: np.dtype((slot.dtype, slot.dims({}))) for slot in place.outputs},
            "boxes": np.dtype((np.float32, (k, 4))),  # From here on, they normally stay on the GPU.
            "image_sizes": np.dtype((np.int32, (2,))),
            "source_sizes": np.dtype((np.int32, (2,))),
        }
        *starts, total = _starts([batch * dtype.itemsize for dtype in self._types.values()])
        self._start = dict(zip(self._types, starts, strict=True))
        self._memory = MirroredMemory(stream, total)
        self.host = {
            name: np.frombuffer(self._memory.host, dtype, batch, self._start[name])
            for name, dtype in self._types.items()
        }

    def address(self, image: int, name: str) -> int:
        return self._memory.address + self._start[name] + image * self._types[name].itemsize

    def download(self, *, everything: bool = False) -> None:
        self._memory.download(self._memory.size if everything else self._start["boxes"])


class TensorRtBackend(Backend):
    """Calls from several threads take turns."""

    def __init__(self, bundle: Bundle, precision: Precision | None, plugins: bool | None = None) -> None:
        gpu = backend_gpu()
        record = choose_engine(bundle, precision, plugins)
        manifest, limits = bundle.manifest, bundle.manifest.limits
        super().__init__(manifest.postprocess)
        self.precision, self.device, self.batch_size = record.precision, gpu.name, limits.max_batch
        plans = read_plans(RuntimePlans, bundle.file(record.kernels).read_bytes())
        self._inputs = manifest.inputs

        self.stream = stream = Stream(gpu)
        with stream.active():
            self._resize, self._place = Launcher(plans.resize), Launcher(plans.place)
            self._paste = plans.paste and Launcher(plans.paste)
            self._results = _Results(stream, limits.max_batch, manifest.postprocess.max_detections, plans.place)
            self._by_canvas = {
                name: DeviceMemory(stream, limits.max_batch * self._nbytes(name, limits.max_canvas))
                for name in filter(None, ("images", self.form.output))
            }
            self._pixels, self._crops = (MirroredMemory(stream, FIRST_BYTES) for _ in range(2))
            names = (*self._inputs, *_OUTPUTS, *self._by_canvas)
            addresses = {name: self._address(0, name, limits.max_canvas) for name in names}
            self.engine = EngineRunner(bundle, record, gpu, stream, addresses)

    def _shape(self, name: str, canvas: Size) -> tuple[int, ...]:
        """Of one image's part of a tensor."""
        if name == "images":
            return (3, *canvas)
        return self.form.spec(canvas).shape if name == self.form.output else self._results.host[name].shape[1:]

    def _nbytes(self, name: str, canvas: Size) -> int:
        return 4 * math.prod(self._shape(name, canvas))

    def _address(self, image: int, name: str, canvas: Size) -> int:
        if name in self._by_canvas:
            return self._by_canvas[name].address + image * self._nbytes(name, canvas)
        return self._results.address(image, name)

    def _launch(self, launcher: Launcher, image: int, canvas: Size, sizes: dict[str, int], **own: int) -> None:
        """Launch a plan on one image's tensors. `own` gives the addresses of `pixels` and `crops`."""
        plan = launcher.plan
        addresses = [own.get(s.name) or self._address(image, s.name, canvas) for s in (*plan.inputs, *plan.outputs)]
        if "pixels" not in own:
            sizes = sizes | plan.bind([self._shape(slot.name, canvas) for slot in plan.inputs])
        launcher.launch(addresses, sizes, self.stream.handle)

    def _at_least(self, memory: MirroredMemory, size: int) -> MirroredMemory:
        return memory if size <= memory.size else MirroredMemory(self.stream, power_of_two(size))

    def _infer(self, frames: Sequence[Frame]) -> None:
        """Queue the upload, the resize and the engine."""
        self.stream.synchronize()  # An interrupted call may have left copies from pinned memory in flight.
        *starts, total = _starts([frame.pixels.size for frame in frames])
        self._pixels = pixels = self._at_least(self._pixels, total)
        canvas = frames[0].canvas
        for at, (frame, start) in enumerate(zip(frames, starts, strict=True)):
            rows = frame.pixels.reshape(len(frame.pixels), -1)
            pixels.host[start : start + rows.size] = rows.reshape(-1)
            pixels.upload(start, rows.size)
            sizes = self._resize.plan.bind([rows.shape]) | resize_parameters(*frame[:3])
            self._launch(self._resize, at, canvas, sizes, pixels=pixels.address + start)
        self.engine.run(**{name: (len(frames), *self._shape(name, canvas)) for name in self._inputs})

    def _fetch_crops(self, frames: Sequence[Frame], counts: Sequence[int]) -> Sequence[NDArray[np.uint8] | None]:
        """Each image's packed crops, once `place` has said how large they are."""
        if not self._paste:
            return [None] * len(frames)
        crop_bytes = self._results.host["offsets"][: len(frames), -1].tolist()
        *starts, total = _starts(crop_bytes)
        self._crops = crops = self._at_least(self._crops, total)
        for at, frame in enumerate(frames):
            sizes = paste_parameters(frame.size, frame.source) | {"count": counts[at], "crop_bytes": crop_bytes[at]}
            self._launch(self._paste, at, frame.canvas, sizes, crops=crops.address + starts[at])
        if total:
            crops.download(total)
            self.stream.synchronize()
        return [crops.host[start : start + size].copy() for start, size in zip(starts, crop_bytes, strict=True)]

    def detect(self, frames: Sequence[Frame]) -> list[Detections]:
        with self.stream.active():
            self._infer(frames)
            for at, frame in enumerate(frames):
                self._launch(self._place, at, frame.canvas, paste_parameters(frame.size, frame.source))
            self._results.download()
            self.stream.synchronize()  # How much there is to paste and fetch is known only now.
            found, counts = [], self._results.host["count"][: len(frames), 0].tolist()
            for at, packed in enumerate(self._fetch_crops(frames, counts)):
                outputs = {name: values[at] for name, values in self._results.host.items()}
                found.append(self._detections(frames[at], outputs, unpack(outputs, counts[at], packed)))
            return found

    def trace(self, frame: Frame) -> Arrays:
        with self.stream.active():
            self._infer([frame])
            self._results.download(everything=True)
            seen = {name: self._results.host[name][:1] for name in _OUTPUTS}
            if name := self.form.output:
                (dtype, shape), size = self.form.spec(frame.canvas), self._nbytes(name, frame.canvas)
                self._crops = self._at_least(self._crops, size)
                self._crops.download(size, self._by_canvas[name])
                seen[name] = self._crops.host[:size].view(dtype).reshape(1, *shape)
            self.stream.synchronize()
            return {name: values.copy() for name, values in seen.items()}
