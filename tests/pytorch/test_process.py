"""The process that holds the user's module: its memory, and starting it again."""

import sys
from contextlib import closing

import numpy as np
import psutil
import pytest

from bisect_nn.core import store
from bisect_nn.core.errors import Stuck
from bisect_nn.core.sample import Sample
from bisect_nn.pytorch.host import Function, Host
from bisect_nn.pytorch.sides import ModuleSide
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
def side(tmp_path):
    pytest.importorskip("torch")
    (tmp_path / "model.py").write_text(MODEL)
    with closing(
        Host(Function(tmp_path / "model.py", "build", sys.executable), tmp_path, tmp_path / "log", 60)
    ) as host:
        side = ModuleSide(host)
        side.require_to_run(side.example)
        yield side


def outputs(side, fill):
    return side.outputs(Sample({"x": np.full((1, 4096), fill, np.float32)}))


def test_a_new_process_has_the_same_random_weights_or_the_search_ends(side, tmp_path):
    assert outputs(side, 0).kind == "crash"
    assert store.fetch_tensor(outputs(side, 2)["output 0"]).shape == (1, 4096)
    (tmp_path / "unseeded").touch()
    assert outputs(side, -0.0).kind == "crash"
    with pytest.raises(Stuck, match="gave another module"):
        outputs(side, 3)


@on_linux
def test_a_waiting_module_holds_its_weights_in_a_file(side, tmp_path):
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
