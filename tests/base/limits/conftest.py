import pytest


@pytest.fixture(autouse=True)
def no_cache_and_one_thread(monkeypatch):
    monkeypatch.setenv("LAYERGLASS_CACHE", "")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
