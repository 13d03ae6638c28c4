from contextlib import suppress

import numpy as np
import psutil

from bisect_nn.backends.spec import BELIEVED_SIDE, parse_spec
from bisect_nn.core.store import fetch
from bisect_nn.graph.case import Case
from bisect_nn.workers.pool import Pool
from bisect_nn.workers.runner import Runner
from tests.cli.test_command import wait_until
from tests.models import chain, text_model

RELU_BECOMES_ABS = """
import tvm
from tvm import topi

op = tvm.ir.Op.get("relax.nn.relu")
op.reset_attr("FLegalize")
op.set_attr("FLegalize", lambda builder, call: builder.call_te(topi.abs, call.args[0]))
pipeline = lambda module: module
"""


def test_what_a_pipeline_file_does_to_its_process_stays_on_its_side(runner, tmp_path):
    (tmp_path / "passes.py").write_text(RELU_BECOMES_ABS)
    model = text_model("g (float[2] x) => (float[2] y) { y = Relu(x) }")
    case = Case(model, {"x": np.float32([-3, 4])}, tmp_path)
    changed = runner.run(parse_spec(f"tvm:pipeline={tmp_path}/passes.py:pipeline"), case)
    stock = runner.run(parse_spec("tvm"), case)
    assert fetch(changed.outputs["y"]).tolist() == [3, 4]
    assert fetch(stock.outputs["y"]).tolist() == [0, 4]


def test_runs_in_new_processes_leave_none_behind(tmp_path):
    case = Case(*chain(1, {}), tmp_path)
    with Pool(1) as pool:
        runner = Runner(pool, 60)
        runner.run(BELIEVED_SIDE, case)
        before = _running()
        assert all(runner.run_anew(BELIEVED_SIDE, case, attempt).failure is None for attempt in range(3))
        assert runner.compiles[BELIEVED_SIDE] == 4
        wait_until(lambda: _running() <= before)


def _running():
    found = set()
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            found |= {process.pid} if process.status() != psutil.STATUS_ZOMBIE else set()
    return found


def test_a_run_that_is_not_remembered_keeps_the_compile_and_is_timed(runner, tmp_path):
    case = Case(*chain(3, {}), tmp_path)
    first, second = (runner.run(BELIEVED_SIDE, case, repeats=2, remember=False) for _ in range(2))
    assert first is not second and runner.compiles[BELIEVED_SIDE] <= 1
    assert len(second.seconds) == 2 and min(second.seconds) > 0
