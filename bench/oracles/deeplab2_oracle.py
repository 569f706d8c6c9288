"""Run deeplab2's own MaX-DeepLab-S with seeded weights, and record what it gives.

    python bench/oracles/deeplab2_oracle.py CHECKOUT OUTPUT IMAGE...

It needs TensorFlow 2.15, Pillow, PyYAML, immutabledict and a checkout named deeplab2 whose .proto files are compiled,
but not deploycc. OUTPUT gets the checkpoint, its config, and an .npz file for each image.
"""

import argparse
import functools
import json
import math
import sys
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

CONFIG = "configs/coco/max_deeplab/max_deeplab_s_os16_res641_400k.textproto"
SUFFIX = "/.ATTRIBUTES/VARIABLE_VALUE"
SAMPLED = np.s_[::20, ::20, ::8]  # The mask logits that are recorded.
# By a part of the name. Features stay near 1, attention is too soft to amplify rounding, and the heads are decisive.
_GAINS = {
    "kernel": 1.2,
    "_stem/_conv1_bn_act/_conv/kernel": 3.0,
    "_shortcut/_conv/kernel": 1.3,
    "qkv_kernel": 0.8,
    "_stage1_extra_resized_fuse/_resized_conv_bn1/_conv/kernel": 0.5,
    "_conv3_bn/_batch_norm/gamma": 0.3,
    "_memory_ffn_conv2_bn/_batch_norm/gamma": 0.3,
    "_axis/_batch_norm_similarity/gamma": 0.03,
    "_attention/_batch_norm_similarity/gamma": 0.1,
    "_value_rpe/embeddings": 0.3,
    "transformer_class_head/_conv/kernel": 7.2,
    "pixel_space_mask_batch_norm/gamma": 8.0,
}


def seeded(name: str, shape: Sequence[int]) -> NDArray[np.float32]:
    """The weight of this name in the checkpoint. Every batch norm is far from the identity."""
    # Uniform, since NumPy may change how it draws from other distributions. The variance is 1.
    values = (np.random.default_rng(zlib.crc32(name.encode())).random(shape, np.float32) - 0.5) * 12**0.5
    kind = name.rpartition("/")[2]
    if kind == "depthwise_kernel":
        values *= (2 / (shape[0] * shape[1])) ** 0.5
    elif kind.endswith("kernel"):
        inputs = tuple(range(len(shape) - 1))  # With no mean, a layer passes on what differs between pixels.
        values = (values - values.mean(inputs, np.float64).astype(np.float32)) * (2 / math.prod(shape[:-1])) ** 0.5
    elif kind in ("gamma", "moving_variance"):
        values = 1 + 0.15 * values
    elif kind in ("beta", "bias", "moving_mean"):
        values *= 0.02
    return np.asarray(values * math.prod(gain for part, gain in _GAINS.items() if part in name), np.float32)


def _save_seeded(model: Any, output: Path) -> dict[str, list[int]]:
    """Give the model its weights, and save them as deeplab2's trainer does. Returns their shapes."""
    import tensorflow as tf

    weights = tf.train.Checkpoint(**model.checkpoint_items)
    listed = tf.train.list_variables(weights.write(str(output / "names")))
    shapes = {key.removesuffix(SUFFIX): shape for key, shape in listed if key.endswith(SUFFIX)}
    for file in output.glob("names.*"):
        file.unlink()
    for name, shape in shapes.items():
        variable = functools.reduce(
            lambda at, part: tf.train.TrackableView.children(at)[part], name.split("/"), weights
        )
        variable.assign(seeded(name, shape))

    optimizer = tf.keras.optimizers.legacy.Adam()
    few = model.trainable_variables[:3]
    optimizer.apply_gradients((tf.zeros_like(variable), variable) for variable in few)  # Makes slots, moves nothing.
    whole = tf.train.Checkpoint(global_step=tf.Variable(400_000), optimizer=optimizer, **model.checkpoint_items)
    tf.train.CheckpointManager(whole, str(output), 1).save(400_000)
    return shapes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("images", type=Path, nargs="+")
    arguments = parser.parse_args()
    sys.path.insert(0, str(arguments.checkout.resolve().parent))

    import tensorflow as tf
    from deeplab2 import config_pb2
    from deeplab2.data import dataset
    from deeplab2.data.preprocessing import input_preprocessing
    from deeplab2.model import deeplab, utils
    from google.protobuf import text_format

    text = (arguments.checkout / CONFIG).read_text()
    config = text_format.Parse(text, config_pb2.ExperimentOptions())
    options = config.eval_dataset_options
    model = deeplab.DeepLab(config, dataset.MAP_NAME_TO_DATASET_INFO[options.dataset])
    model(tf.keras.Input([*options.crop_size, 3], batch_size=1), training=False)
    arguments.output.mkdir(parents=True, exist_ok=True)
    (arguments.output / "config.textproto").write_text(text)
    shapes = _save_seeded(model, arguments.output)

    for path in arguments.images:  # The steps of deeplab2's exported model.
        pixels = np.array(Image.open(path).convert("RGB"))
        resized, padded, *_ = input_preprocessing.preprocess_image_and_label(
            tf.constant(pixels),
            None,
            *options.crop_size,
            min_resize_value=options.min_resize_value,
            max_resize_value=options.max_resize_value,
            resize_factor=options.resize_factor,
            is_training=False,
        )
        outputs = model(padded[None], training=False)
        restored = utils.undo_preprocessing(
            {"panoptic_pred": outputs["panoptic_pred"]}, resized.shape, pixels.shape[:2]
        )
        panoptic = restored["panoptic_pred"][0].numpy()  # 256 x label, plus the slot + 1 for a thing.
        class_logits = outputs["transformer_class_logits"][0].numpy()
        np.savez_compressed(
            arguments.output / f"{path.stem}.npz",
            shapes=np.array(json.dumps(shapes).encode()),
            resized=np.array(resized.shape[:2]),
            panoptic=panoptic.astype(np.uint16),
            class_logits=class_logits[::4, -32:],
            mask_logits=outputs["pixel_space_mask_logits"][0].numpy()[SAMPLED],
        )
        print(f"{path.name}: {len(np.unique(panoptic[panoptic > 0]))} segments, {(panoptic == 0).mean():.0%} void")


if __name__ == "__main__":
    main()
