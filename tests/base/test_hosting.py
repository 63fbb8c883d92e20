"""Objects in a child process: their state, their errors and their crashes."""

import gc
import os
import signal
import threading
from unittest import mock

import numpy as np
import pytest

from layerglass.base.channel import SHARED_BYTES
from layerglass.base.errors import LayerglassError, require_installed
from layerglass.base.hosting import Host
from layerglass.base.processes import ChildError, CrashError

pytestmark = pytest.mark.slow

LIBRARY = """
import ctypes, os, sys, time
from layerglass.base.errors import LayerglassError

alive = set()

class Total:
    def __init__(self, start):
        self.total = start + 0
        alive.add(id(self))
    def __del__(self):
        alive.discard(id(self))
    def add(self, x):
        print("noise")
        self.total = self.total + x
        return self.total
    def count(self):
        return len(alive)
    def wait(self):
        time.sleep(60)
    def refuse(self):
        raise LayerglassError("no")
    def crash(self):
        os.write(2, b"about to fall\\n")
        ctypes.string_at(0)
"""


@pytest.fixture
def host(tmp_path, monkeypatch):
    (tmp_path / "toy_library.py").write_text(LIBRARY)
    monkeypatch.syspath_prepend(tmp_path)
    yield (host := Host("Toy"))
    host.close()


def test_objects_keep_their_state_until_they_are_dropped(host):
    first, second = host.make("toy_library:Total", 1), host.make("toy_library:Total", 10)
    big = np.arange(3_000_000, dtype=np.float32).reshape(1000, -1).T
    assert (first.call("add", 2), second.call("add", 2), first.call("count")) == (3, 12, 2)
    np.testing.assert_array_equal(first.call("add", big), big + 3)
    del second
    gc.collect()
    assert first.call("count") == 1


def test_errors_come_back_and_cost_no_state(host):
    total = host.make("toy_library:Total", 1)
    total.call("add", 1)
    with pytest.raises(ChildError, match="unsupported operand"):
        total.call("add", "x")
    with pytest.raises(LayerglassError, match=r"^no$"):
        total.call("refuse")
    for _ in range(2):
        with pytest.raises(ChildError, match="concatenate"):
            host.make("toy_library:Total", "x").call("count")
    assert total.call("add", 1) == 3


def test_a_crash_costs_one_answer(host):
    total = host.make("toy_library:Total", 1)
    with pytest.raises(CrashError, match=r"Toy crashed \(Segmentation fault.*about to fall\)"):
        total.call("crash")
    assert total.call("add", 1) == 2


def test_an_interrupted_call_leaves_no_reply_for_the_next(host, request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job ignores it.
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    total = host.make("toy_library:Total", 1)
    total.call("count")
    threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        total.call("wait")
    assert total.call("add", 1) == 2


def test_a_missing_library_gets_one_line_with_its_extra():
    require_installed("numpy", "core", "this")
    with pytest.raises(LayerglassError, match=r"^m.toy: running it needs no_toy, .* 'layerglass\[toy\]'$"):
        require_installed("no_toy", "toy", "m.toy: running it")


@pytest.mark.parametrize("shared_memory", ["given", "missing", "refused"])
def test_arrays_arrive_whole_and_outlive_later_messages(host, monkeypatch, shared_memory):
    if shared_memory == "missing":
        monkeypatch.delattr(os, "memfd_create", raising=False)
    elif shared_memory == "refused":
        monkeypatch.setattr(os, "memfd_create", mock.Mock(side_effect=PermissionError), raising=False)
    half = np.arange(SHARED_BYTES // 8 + 1, dtype=np.float32)
    sent = [np.array(7), half, -half, np.zeros((0, 3)), half[:12].reshape(3, 4).T, half[:9:2], np.array(["é"], object)]
    held = host.make("builtins:dict", {"arrays": sent})
    received = held.call("get", "arrays")
    held.call("update", {"other": np.full(SHARED_BYTES // 2, 255, np.uint8)})
    for arrays in (received, held.call("get", "arrays")):
        for array, wanted in zip(arrays, sent, strict=True):
            np.testing.assert_array_equal(array, wanted, strict=True)
