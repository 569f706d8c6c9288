import numpy as np
import pytest

import deploycc
from tests.tensors import models


@pytest.fixture(scope="session")
def sentences(tmp_path_factory):
    """No mask here hides anything, so calibration never sees the mask's huge constant."""
    folder, random = tmp_path_factory.mktemp("sentences"), np.random.default_rng(0)
    for number in range(10):
        np.savez(folder / f"{number}.npz", ids=random.integers(0, 50, (2, 12)), mask=np.ones((2, 12), int))
    return folder


@pytest.fixture(scope="session")
def attention(made_once, sentences):
    def make(folder):
        deploycc.export(models.attention(), folder, inputs={"mask": "1..4,2..16:int64", "ids": "1-4x2-16:int64"})
        deploycc.calibrate(folder, sentences)

    return made_once("attention", make)


@pytest.fixture(scope="session")
def pooler(made_once):
    inputs = {"pixels": "1..2,3,16..32,16..32", "rois": [(1, 6), 5]}

    def make(folder):
        deploycc.build_engine(deploycc.export(models.seeded(models.Pooler), folder, inputs=inputs), sm=[86])

    return made_once("pooler", make)
