"""Bundles that earlier versions wrote. If one of these tests fails, mend the code, never the bundle."""

import shutil

import numpy as np
import pytest

import deploycc
from deploycc.bundle.store import Bundle
from deploycc.data.detections import Detections
from tests.support.kept import KEPT
from tests.support.models import assert_matches

pytestmark = pytest.mark.parametrize("folder", sorted(KEPT.iterdir()), ids=lambda folder: folder.name)


def test_it_opens_and_gives_torchvisions_recorded_results(folder):
    predictor = deploycc.load(folder / "bundle", "onnxruntime")
    assert not any(map(predictor.bundle.problem, predictor.bundle.manifest.files))
    assert predictor.classes == ("background", "cat", "crème brûlée")
    with np.load(folder / "results.npz") as recorded:
        expected = Detections.from_masks(**recorded)
    (found,) = predictor.predict([folder / "picture.png"])
    assert len(found) == len(expected)
    assert_matches(expected, found, predictor.bundle.manifest.postprocess)


@pytest.mark.parametrize("precision", ["fp16", "int8", "int8-tensorrt"])
def test_its_calibration_still_serves(folder, precision):
    (found,) = deploycc.load(folder / "bundle", "onnxruntime", precision).predict([folder / "picture.png"])
    with np.load(folder / "results.npz") as recorded:
        assert found.labels[0] == recorded["labels"][0]
        assert 0 < abs(found.scores[0] - recorded["scores"][0]) < 0.02


def test_it_builds_an_engine(folder, tmp_path):
    bundle = shutil.copytree(folder / "bundle", tmp_path / "bundle")
    assert deploycc.build_engine(bundle, precision="int8", sm=[86]).stat().st_size
    assert Bundle.open(bundle).manifest.engines["int8"].plugins == 4
