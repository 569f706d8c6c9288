"""The recordings that the scripts in bench/oracles made, and the checkpoints that they were made with."""

import json
import pickle
from pathlib import Path

import numpy as np
import torch

from bench.oracles.results import detections_of
from bench.oracles.seeded import seeded_state
from deploycc.bundle.manifest import Postprocess
from deploycc.evaluate.match import TOLERANCES, compare

FOLDER = Path(__file__).parents[1] / "recorded"


def recording(name):
    """The config, the state dict and the framework's own results."""
    with np.load(FOLDER / f"{name}.npz") as file:
        about, results = json.loads(file["about"].item()), dict(file)
    state = seeded_state(about["shapes"], about.get("class_bias", 0), about.get("layers"))
    return about["config"], {name: torch.from_numpy(value) for name, value in state.items()}, results


def as_text(config):
    return "\n".join(f"{name} = {value!r}" for name, value in config.items())


def save(path, state, config=None, **meta):
    torch.save({"state_dict": state, "meta": ({"cfg": as_text(config)} if config else {}) | meta}, path)
    return path


def written(name, folder):
    """An R-CNN's checkpoint as its framework saves it, its config if that is a file, and the recorded results."""
    config, state, results = recording(name)
    if not isinstance(config, str):
        return save(folder / "model.pth", state, config), None, results
    (folder / "config.yaml").write_text(config)
    arrays = {key: value.numpy() for key, value in state.items()}
    (folder / "model.pkl").write_bytes(pickle.dumps({"model": arrays, "__author__": "seeded"}))
    return folder / "model.pkl", folder / "config.yaml", results


def check(found, results):
    """Every recorded detection must have its partner, so no threshold excuses one."""
    expected, nothing_left_out = (
        detections_of(results, found.image_size),
        Postprocess(score_threshold=-1, max_detections=99),
    )
    comparison = compare(expected, found, nothing_left_out, TOLERANCES["fp32"])
    assert comparison.unmatched == 0 and comparison.matched == len(expected) >= 8
