import pytest

from bench.gpu.cpp_probe import build_tree
from deploycc.engine.plugin_library import PLUGINS
from deploycc.errors import UnavailableError


@pytest.fixture(scope="session")
def build():
    """The C++ code, built. It stays in build/, so later runs compile only what has changed."""
    try:
        return build_tree(optimized=False)
    except UnavailableError as error:
        pytest.skip(f"unverified: {error}")


@pytest.fixture(scope="session")
def with_headers(build):
    if not (build / "lib" / PLUGINS).exists():
        pytest.skip("unverified: TENSORRT_ROOT names no TensorRT headers, so the plugin libraries are not built")
    return build
