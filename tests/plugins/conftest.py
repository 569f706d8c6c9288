from tests.plugins.fixtures import build, with_headers

__all__ = ["build", "with_headers"]
