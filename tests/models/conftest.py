import pytest
import torch


@pytest.fixture(autouse=True)
def _restore_torch_state():
    """A recipe sets the process's thread count and seed."""
    threads = torch.get_num_threads()
    with torch.random.fork_rng(devices=[]):
        yield
    torch.set_num_threads(threads)
