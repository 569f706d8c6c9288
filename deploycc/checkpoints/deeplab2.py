"""MaX-DeepLab-S from a checkpoint of deeplab2, Google's TensorFlow implementation."""

import itertools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from deploycc import progress
from deploycc.checkpoints import deeplab2_config
from deploycc.checkpoints.deeplab2_config import COCO_CLASSES, COCO_THINGS
from deploycc.checkpoints.deeplab2_files import read_variables
from deploycc.checkpoints.read import State, load_state
from deploycc.checkpoints.settings import read_settings, validated
from deploycc.errors import InputError
from deploycc.models.max_deeplab import MaxDeepLab, MaxDeepLabSettings

Variables = Mapping[str, NDArray[Any]]

_CURE = "deploycc supports MaX-DeepLab-S: give a checkpoint of that, and the config that it was trained with."
# Variants by a part of a variable's name that only they have.
_UNSUPPORTED = {
    "_kmeans_": "kMaX-DeepLab",
    "encoder/_decoder_stage1/": "a model with a stacked decoder, such as MaX-DeepLab-L",
    "_squeeze_and_excite/": "a model with squeeze-and-excite blocks",
    "_conv/_switch/": "a model with switchable atrous convolutions",
}
# Roots that serve training alone.
_SEMANTIC = ("semantic_decoder", "semantic_head_without_last_layer", "semantic_last_layer")
_TRAINER = ("optimizer", "backbone_optimizer", "global_step", "save_counter")
_UNREADABLE = ("size", "things", "class_threshold", "pixel_threshold", "thing_area", "stuff_area", "norm_eps")
_COCO_AREAS = {1025: {"thing_area": 256, "stuff_area": 4096}}  # Other sizes take the limits of 641.
_NORM = {"weight": "gamma", "bias": "beta", "running_mean": "moving_mean", "running_var": "moving_variance"}
_PIXEL_HEAD = "pixel_space_head/conv_block/_conv1_bn_act"


def build(path: Path, config: Path | None) -> MaxDeepLab:
    """`config` is deeplab2's own, or YAML or JSON with fields of `MaxDeepLabSettings`."""
    own = config is not None and config.suffix in deeplab2_config.SUFFIXES
    given = deeplab2_config.read_config(config) if config and own else read_settings(config)
    with progress.step(f"Reading {path} with TensorFlow"):
        variables = read_variables(path)
    return from_variables(variables, given, path)


def from_variables(variables: Variables, given: Mapping[str, Any], path: Path) -> MaxDeepLab:
    for part, variant in _UNSUPPORTED.items():
        if any(part in name for name in variables):
            raise InputError(f"{path} is {variant}, which is not supported. {_CURE}")
    if "transformer_class_head/_conv/kernel" not in variables:
        raise InputError(f"{path} has no transformer_class_head, so it is not a whole MaX-DeepLab. {_CURE}")

    reader = _Translator(variables, path)
    try:
        settings = _complete(reader.architecture(), given, path)
        state = reader.translate(settings)
    except (IndexError, ValueError):
        raise InputError(f"{path} has a weight, {reader.last}, of an unexpected shape. {_CURE}") from None
    if unused := sorted(name for name in reader.unused if name.partition("/")[0] not in _SEMANTIC + _TRAINER):
        raise InputError(f"{path} has {len(unused)} weights that the model lacks, such as {unused[0]}. {_CURE}")
    if skipped := sorted({name.partition("/")[0] for name in reader.unused}):
        progress.note(f"Skipping what only training uses: {', '.join(skipped)}.")
    model = MaxDeepLab(settings)
    counters = {name: value for name, value in model.state_dict().items() if name.endswith("num_batches_tracked")}
    load_state(model, state | counters, path, _CURE)
    return model.eval()


def _complete(architecture: dict[str, Any], given: Mapping[str, Any], path: Path) -> MaxDeepLabSettings:
    if "things" not in given and architecture["classes"] != COCO_CLASSES:
        raise InputError(
            f"{path} has {architecture['classes']} classes, not COCO's {COCO_CLASSES}, and weights do not tell things "
            "from stuff. Give a --config in YAML with `things: N`, for the first N classes."
        )
    areas = next((limits for size, limits in _COCO_AREAS.items() if size == given.get("size")), {})
    settings = validated(MaxDeepLabSettings, {"things": COCO_THINGS, **areas, **architecture, **given})
    for name, value in architecture.items():
        if (wanted := getattr(settings, name)) != value:
            raise InputError(f"The config has {name} = {wanted}, but {path} has {value}. Give the checkpoint's config.")
    if assumed := [f"{name} = {getattr(settings, name)}" for name in _UNREADABLE if name not in given]:
        progress.note(f"Assuming an output stride of 16, and {', '.join(assumed)}. Give --config to change these.")
    return settings


class _Translator:
    """Turns deeplab2's variables into our state dict. Methods take our name for a layer, and then theirs."""

    def __init__(self, variables: Variables, path: Path) -> None:
        self._variables, self._path = variables, path
        self._state: State = {}
        self.unused, self.last = set(variables), ""

    def _get(self, name: str) -> NDArray[Any]:
        if name not in self._variables:
            raise InputError(f"{self._path} lacks the weight {name}. {_CURE}")
        self.last = name
        return self._variables[name]

    def _take(self, name: str) -> NDArray[Any]:
        self.unused.discard(name)
        return self._get(name)

    def _put(self, name: str, value: NDArray[Any]) -> None:
        self._state[name] = torch.from_numpy(np.asarray(value, np.float32))

    def architecture(self) -> dict[str, Any]:
        """The settings that shapes tell."""

        def outputs(layer: str) -> int:
            return self._get(f"{layer}/_conv/kernel").shape[-1]

        def blocks(stage: str) -> int:
            names = (f"{stage}/_block{number}/_conv3_bn/_conv/kernel" for number in itertools.count(1))
            return sum(1 for _ in itertools.takewhile(self._variables.__contains__, names))

        stages = [f"encoder/_stage{number}" for number in range(2, 6)]
        transformer = "encoder/_stage5/_block1_transformer"
        table = self._get("encoder/_stage5/_block1/_attention/_height_axis/_query_rpe/embeddings")
        _, slots, memory_channels = self._get("encoder/memory_feature").shape
        return {
            "classes": outputs("transformer_class_head") - 1,
            "stem": tuple(outputs(f"encoder/_stem/_conv{name}") for name in ("1_bn_act", "2_bn_act", "3_bn")),
            "filters": tuple(outputs(f"{stage}/_block1/_conv3_bn") // 4 for stage in stages),
            "blocks": tuple(map(blocks, stages)),
            "heads": self._get(f"{transformer}/_pixel_attention/_batch_norm_similarity/gamma").size,
            "span": (table.shape[0] + 1) // 2,
            "slots": slots,
            "memory_channels": memory_channels,
            "transformer_filters": outputs(f"{transformer}/_pixel_conv1_bn_act") // 2,
            "feed_forward_channels": outputs(f"{transformer}/_memory_ffn_conv1_bn_act"),
            "slot_head_channels": outputs("encoder/_class_feature_extra"),
            "pixel_head_channels": outputs(f"{_PIXEL_HEAD}/_pointwise"),
            "mask_channels": outputs("transformer_mask_head"),
        }

    def translate(self, settings: MaxDeepLabSettings) -> State:
        for at, name in ((0, "1_bn_act"), (2, "2_bn_act"), (4, "3_bn")):
            self._conv(f"stem.{at}", f"encoder/_stem/_conv{name}")
        for stage, count in zip((2, 3, 4), settings.blocks, strict=False):
            for at in range(count):
                theirs = f"encoder/_stage{stage}/_block{at + 1}"
                self._block(f"stage{stage}.{at}", theirs, axial=stage == 4 and at > 0, widens=at == 0)
        last_blocks = [*(f"_stage5/_block{at + 1}" for at in range(settings.blocks[3])), "_stage5_extra/_block1"]
        for at, block in enumerate(last_blocks):
            self._block(f"stage5.{at}", f"encoder/{block}", axial=True, widens=at == 0)
            self._transformer(f"transformers.{at}", f"encoder/{block}_transformer")
        self._put("memory", self._take("encoder/memory_feature").squeeze(0))
        for at in range(2):
            theirs = f"encoder/_decoder_stage{at + 1}_extra"
            self._conv(f"decoder.{at}.project", f"{theirs}_resized_fuse/_resized_conv_bn1")
            self._block(f"decoder.{at}.block", f"{theirs}/_block1", axial=False, widens=False)
        self._heads()
        return self._state

    def _norm(self, ours: str, theirs: str, part: int = 0, parts: int = 1) -> None:
        """Their norms over several axes are flattened in the order term, head, channel."""
        for our_name, their_name in _NORM.items():
            self._put(f"{ours}.{our_name}", self._take(f"{theirs}/{their_name}").reshape(parts, -1)[part])

    def _conv(self, ours: str, theirs: str) -> None:
        self._put(f"{ours}.conv.weight", self._take(f"{theirs}/_conv/kernel").transpose(3, 2, 0, 1))
        self._norm(f"{ours}.norm", f"{theirs}/_batch_norm")

    def _projection(self, ours: str, theirs: str, kind: str = "linear") -> None:
        """Their one-dimensional convolution, as our linear layer or our 1x1 `conv`."""
        weight = self._take(f"{theirs}/_conv/kernel").squeeze(0).T
        self._put(f"{ours}.{kind}.weight", weight if kind == "linear" else weight[:, :, None, None])
        self._norm(f"{ours}.norm", f"{theirs}/_batch_norm")

    def _qkv(self, ours: str, kernel: str, norm: str) -> None:
        """Their one projection holds a quarter for the queries, a quarter for the keys, and half for the values."""
        names = {"linear.weight": kernel, **{f"norm.{name}": f"{norm}/{theirs}" for name, theirs in _NORM.items()}}
        for our_name, their_name in names.items():
            whole = self._take(their_name).squeeze().T
            parts = np.split(whole, [len(whole) // 4, len(whole) // 2])
            for role, part in zip(("query", "key", "value"), parts, strict=True):
                self._put(f"{ours}.{role}.{our_name}", part)

    def _block(self, ours: str, theirs: str, *, axial: bool, widens: bool) -> None:
        self._conv(f"{ours}.reduce", f"{theirs}/_conv1_bn_act")
        if axial:
            for axis in ("height", "width"):
                self._axis(f"{ours}.mix.{axis}", f"{theirs}/_attention/_{axis}_axis")
        else:
            self._conv(f"{ours}.mix", f"{theirs}/_conv2_bn_act")
        self._conv(f"{ours}.expand", f"{theirs}/_conv3_bn")
        if widens:
            self._conv(f"{ours}.shortcut", f"{theirs}/_shortcut")

    def _axis(self, ours: str, theirs: str) -> None:
        self._qkv(ours, f"{theirs}/qkv_kernel", f"{theirs}/_batch_norm_qkv")
        for role in ("query", "key", "value"):
            self._put(f"{ours}.{role}_table", self._take(f"{theirs}/_{role}_rpe/embeddings"))
        for term in range(3):
            self._norm(f"{ours}.logit_norms.{term}", f"{theirs}/_batch_norm_similarity", term, 3)
        for term in range(2):
            self._norm(f"{ours}.result_norms.{term}", f"{theirs}/_batch_norm_retrieved_output", term, 2)

    def _transformer(self, ours: str, theirs: str) -> None:
        for path, kind in (("pixel", "conv"), ("memory", "linear")):
            mine, other = f"{ours}.{path}", f"{theirs}/_{path}"
            self._projection(f"{mine}_reduce", f"{other}_conv1_bn_act", kind)
            self._qkv(f"{mine}_path", f"{other}_qkv_conv_bn/_conv/kernel", f"{other}_qkv_conv_bn/_batch_norm")
            self._norm(f"{mine}_path.logit_norm", f"{other}_attention/_batch_norm_similarity")
            self._norm(f"{mine}_path.result_norm", f"{other}_attention/_batch_norm_retrieved_value")
            self._projection(f"{mine}_expand", f"{other}_conv3_bn", kind)
        self._projection(f"{ours}.widen", f"{theirs}/_memory_ffn_conv1_bn_act")
        self._projection(f"{ours}.narrow", f"{theirs}/_memory_ffn_conv2_bn")

    def _heads(self) -> None:
        depthwise = self._take(f"{_PIXEL_HEAD}/_depthwise/_depthwise_conv/depthwise_kernel")
        self._put("pixel_head.0.conv.weight", depthwise.transpose(2, 3, 0, 1))
        self._norm("pixel_head.0.norm", f"{_PIXEL_HEAD}/_depthwise/_batch_norm")
        self._conv("pixel_head.2", f"{_PIXEL_HEAD}/_pointwise")
        self._put("pixel_head.4.conv.weight", self._take("pixel_space_head/final_conv/kernel").transpose(3, 2, 0, 1))
        self._put("pixel_head.4.conv.bias", self._take("pixel_space_head/final_conv/bias"))
        self._norm("pixel_head.4.norm", "pixel_space_feature_batch_norm")
        self._projection("mask_head.0", "encoder/_mask_feature_extra")
        self._projection("mask_head.2", "transformer_mask_head")
        self._norm("mask_norm", "pixel_space_mask_batch_norm")
        self._projection("class_head.0", "encoder/_class_feature_extra")
        self._put("class_head.2.weight", self._take("transformer_class_head/_conv/kernel").squeeze(0).T)
        self._put("class_head.2.bias", self._take("transformer_class_head/_conv/bias"))
