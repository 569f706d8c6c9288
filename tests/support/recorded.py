"""The recordings that `bench.oracles.mmdetection_oracle` made, and the checkpoints that they were made with."""

import json
from pathlib import Path

import numpy as np
import torch

from bench.oracles.seeded import seeded_state

FOLDER = Path(__file__).parents[1] / "recorded"


def recording(name):
    """The config, the state dict and the framework's own results."""
    with np.load(FOLDER / f"{name}.npz") as file:
        about, results = json.loads(file["about"].item()), dict(file)
    state = seeded_state(about["shapes"], about["class_bias"])
    return about["config"], {name: torch.from_numpy(value) for name, value in state.items()}, results


def as_text(config):
    return "\n".join(f"{name} = {value!r}" for name, value in config.items())


def save(path, state, config=None, **meta):
    torch.save({"state_dict": state, "meta": ({"cfg": as_text(config)} if config else {}) | meta}, path)
    return path
