import shutil

import pytest

from tests.support.kept import BUNDLE


@pytest.fixture
def bundle(tmp_path):
    return shutil.copytree(BUNDLE, tmp_path / "bundle")
