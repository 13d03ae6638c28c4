"""The process that holds the user's module: its memory, and starting it again."""

import sys

import numpy as np
import psutil
import pytest

from bisect_nn.core import store
from bisect_nn.core.errors import Stuck
from bisect_nn.pytorch.source import Crashed, Function, hosting
from bisect_nn.workers.memory import move_to_a_file, page_out_moved

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="pages are moved only on Linux")
WEIGHT_BYTES = 4 * 4096 * 4096
# It saves its process number, and ends that process on an input of zeros.
MODEL = """
import os, pathlib, torch

class Net(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x) if x.any() else os.abort()

def build():
    pathlib.Path(__file__).with_name("pid").write_text(str(os.getpid()))
    if pathlib.Path(__file__).with_name("unseeded").exists():
        torch.seed()
    return Net(4096, 4096), (torch.ones(1, 4096),)
"""


@pytest.fixture
def host(tmp_path):
    pytest.importorskip("torch")
    (tmp_path / "model.py").write_text(MODEL)
    with hosting(Function(tmp_path / "model.py", "build", sys.executable), tmp_path, tmp_path / "log", 60) as host:
        yield host


def output(host, tmp_path, fill):
    feeds = store.write({"x": np.full((1, 4096), fill, np.float32)}, str(tmp_path / "feeds"))
    return store.fetch_tensor(store.read(host.run(feeds))["0"])


def test_a_new_process_has_the_same_random_weights_or_the_search_ends(host, tmp_path):
    first = output(host, tmp_path, 1)
    with pytest.raises(Crashed):
        output(host, tmp_path, 0)
    np.testing.assert_array_equal(output(host, tmp_path, 1), first)
    (tmp_path / "unseeded").touch()
    with pytest.raises(Crashed):
        output(host, tmp_path, 0)
    with pytest.raises(Stuck, match="gave another module"):
        output(host, tmp_path, 1)


@on_linux
def test_a_waiting_module_holds_its_weights_in_a_file(host, tmp_path):
    output(host, tmp_path, 1)
    process = psutil.Process(int((tmp_path / "pid").read_text()))
    (moved,) = [each for each in process.memory_maps() if each.path.startswith(str(tmp_path))]
    assert moved.size >= WEIGHT_BYTES and moved.rss == 0


@on_linux
@pytest.mark.parametrize("length", [5, 4096, 40_000_001])
def test_moved_memory_keeps_what_it_held_and_what_is_written_later(tmp_path, length):
    whole = np.random.default_rng(0).integers(256, size=length + 6, dtype=np.uint8)
    expected, inner = whole.copy(), whole[3:-3]
    move_to_a_file([(inner.ctypes.data, inner.nbytes)], tmp_path)
    whole[::7] = expected[::7] = 1
    page_out_moved()
    np.testing.assert_array_equal(whole, expected)
    del whole, inner
    in_its_place = expected.copy()
    page_out_moved()
    np.testing.assert_array_equal(in_its_place, expected)
