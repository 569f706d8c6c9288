"""The content of manifest.json. docs/bundle.md describes each field."""

import math
from typing import Annotated, Literal

import numpy as np
from pydantic import AfterValidator, Field, PositiveInt, StringConstraints

from deploycc.bundle.signature import Input, Output, Padding, Photos
from deploycc.errors import printable
from deploycc.record import Record

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
MODEL = "model.onnx"
CPU_MODEL = "cpu.onnx"
SURGERY = "surgery.txt"
MAX_PIXELS = 80_000_000

EnginePrecision = Literal["int8", "fp16", "fp32"]  # Fastest first.
# ONNX Runtime's own INT8 is not TensorRT's. On the CPU, the last of these asks for TensorRT's.
Precision = Literal["int8", "fp16", "fp32", "int8-tensorrt"]
# A plain name, so that a manifest cannot point outside its folder.
FileName = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]*$")]
Size = tuple[int, int]  # Height, width.
Family = Literal["mask_rcnn", "faster_rcnn", "keypoint_rcnn", "solo", "polarmask", "fcos", "max_deeplab"]
# What a model returns beside boxes: a mask in each box, masks over the whole canvas, outlines, a panoptic map, nothing,
# or keypoints.
Form = Literal["box_masks", "map_masks", "polygons", "segments", "boxes", "keypoints"]
# Bilinear: PyTorch's with half-pixel centres, OpenCV's on bytes, one that aligns the corners, and Pillow's on bytes.
# Only the last antialiases.
Resampler = Literal["torch", "opencv", "corners", "pillow"]


class Preprocess(Record):
    """An image is scaled to `min_size` on its short side, or less if its long side would pass `max_size`."""

    min_size: int = Field(ge=1, le=8192)
    max_size: int = Field(ge=1, le=8192)
    fixed_size: tuple[PositiveInt, PositiveInt] | None = None  # If set, every image is stretched to this.
    pad_multiple: PositiveInt
    rounding: Literal["floor", "nearest", "two_floors", "two_steps"] = "floor"
    resampler: Resampler = "torch"

    @property
    def one_canvas(self) -> bool:
        """Whether every image ends on the same canvas."""
        return bool(self.fixed_size) or self.pad_multiple >= self.max_size

    def resized(self, source: Size) -> Size:
        """Each rule has its framework's own floating-point steps. torchvision's make 386 x 500 into 799 x 1036."""
        if self.fixed_size:
            return self.fixed_size
        if self.rounding == "two_floors":  # In FP32: scale the short side to `min_size`, then fit the long one.
            sides = np.array(source, np.float32)
            sides = np.floor(sides * (np.float32(self.min_size) / sides.min()))
            sides = np.floor(sides * min(np.float32(self.max_size) / sides.max(), np.float32(1)))
            return int(sides[0]), int(sides[1])
        if self.rounding == "two_steps":  # The same steps in FP64, rounded to the nearest only at the end.
            exact = [self.min_size if side == min(source) else self.min_size / min(source) * side for side in source]
            height, width = (int(side * min(self.max_size / max(exact), 1) + 0.5) for side in exact)
            return height, width
        scale, half = min(self.min_size / min(source), self.max_size / max(source)), (self.rounding == "nearest") / 2
        return math.floor(source[0] * scale + half), math.floor(source[1] * scale + half)

    def canvas(self, size: Size) -> Size:
        height, width = (-(-side // self.pad_multiple) * self.pad_multiple for side in size)
        return height, width

    def typical_canvas(self) -> Size:
        """That of a 3:2 landscape photo."""
        return self.canvas(self.resized((2000, 3000)))

    def largest_canvas(self) -> Size:
        return self.canvas(self.fixed_size or (self.max_size, self.max_size))


class Postprocess(Record):
    """What the graph applies, and the shapes that it returns."""

    score_threshold: float
    iou_threshold: float | None = None  # Of greedy NMS, if there is any.
    max_detections: PositiveInt
    form: Form = "box_masks"
    mask_size: PositiveInt | None = None  # For `box_masks`, a mask's side.
    # For `box_masks`: torchvision's resize to a box of whole pixels, or Detectron2's sampling within the exact box.
    pasting: Literal["resize", "sample"] = "resize"
    mask_stride: PositiveInt | None = None  # For `map_masks`, how many pixels of the canvas one of a mask spans.
    mask_threshold: float = 0.5
    rays: PositiveInt | None = None  # For `polygons`, the number of vertices.
    keypoints: PositiveInt | None = None  # For `keypoints`, how many a detection has.
    things: int | None = None  # For `segments`: labels 1 to this are things, and the rest are stuff.


class Limits(Record):
    max_batch: int = Field(ge=1, le=64)
    min_canvas: tuple[PositiveInt, PositiveInt]
    max_canvas: tuple[PositiveInt, PositiveInt]
    max_pixels: PositiveInt = MAX_PIXELS  # Of an image before resizing.


class Origin(Record):
    """Where the model came from. It is shown to users, and never loaded or run."""

    model: Annotated[str, AfterValidator(printable)]  # A file's name need not be UTF-8, and JSON must.
    weights_sha256: str | None = None
    saved_as: FileName | None = None  # The source model itself, unless that needs the user's code.


class FileEntry(Record):
    sha256: str
    bytes: int
    made_by: str
    made_from: str


class Engine(Record):
    precision: EnginePrecision
    plugins: int  # How many the parsed network held.
    library: Literal["tensorrt", "tensorrt_rtx"]
    version: str
    targets: str  # The GPUs that TensorRT built for, in words.
    architectures: tuple[int, ...]  # Those that our kernels were compiled for.
    engine: FileName
    onnx: FileName
    kernels: FileName | Literal[""] = ""  # A tensor bundle has none around its engine.
    capturable: bool = False  # Whether it can replay as a CUDA graph even if it has no plugins.
    embeds_plugins: bool = False  # If so it holds code, and deploycc itself never loads it.


class Manifest(Record):
    format_version: Literal[1] = 1
    family: Family
    origin: Origin
    preprocess: Preprocess
    postprocess: Postprocess
    inputs: tuple[Literal["images", "image_sizes", "source_sizes"], ...] = ("images", "image_sizes")
    classes: tuple[str, ...]  # By label.
    first_label: Literal[0, 1] = 1  # 1 if label 0 is the background, or void.
    limits: Limits
    files: dict[FileName, FileEntry]
    engines: dict[FileName, Engine]


class TensorManifest(Record):
    """That of a module or an ONNX file, with raw tensors in and out."""

    format_version: Literal[1] = 1
    family: Literal["tensors"] = "tensors"
    origin: Origin
    inputs: dict[str, Input] = Field(min_length=1)
    outputs: dict[str, Output]
    padded: dict[str, Padding] = {}  # noqa: RUF012 (outputs of a fixed size, each with a count of what is real)
    photos: Photos | None = None
    files: dict[FileName, FileEntry]
    engines: dict[FileName, Engine]


AnyManifest = Manifest | TensorManifest
