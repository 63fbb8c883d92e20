import pytest
import torch


@pytest.fixture(autouse=True)
def one_thread(tmp_path_factory, monkeypatch):
    """On a busy machine, threads that wait for each other would outweigh the planted delays."""
    monkeypatch.setenv("LAYERGLASS_CACHE", str(tmp_path_factory.mktemp("cache")))
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
