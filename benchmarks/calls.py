"""Times each way to call bisect-nn, beside the plain program that does least of the same job.

Usage: python -m benchmarks.calls [ROW...]    A ROW is part of a row's name. Each time is the least of three.
       python -m benchmarks.calls interfaces    The same commands from the shell, from Python and from the page.
"""

import os
import re
import shutil
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from benchmarks.search import PLAIN_RUN, TOOL, header, measure, resnet, row
from tests import models
from tests.web.serving import Server

IMPORT = [sys.executable, "-c", "import onnx, onnxruntime"]
ON_ORT = """
import sys, numpy as np, onnx, onnxruntime as ort
for _ in range(int(sys.argv[1])):
    model, feeds, plain = onnx.load("model.onnx").SerializeToString(), dict(np.load("model.npz")), ort.SessionOptions()
    plain.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    np.allclose(*(ort.InferenceSession(model, options).run(None, feeds)[0] for options in (plain, None)))
"""
ASSERTS = (
    "import bisect_nn\nfor _ in range(30): bisect_nn.assert_agree('model.onnx', 'ort:opt=off', 'ort', 'model.npz')"
)
GIVEN = "model.onnx", "--inputs", "model.npz"
OPTIMISER = *GIVEN, "--a", "ort:opt=off", "--b", "ort"
ONCE_ON_ORT, ON_TVM = [sys.executable, "-c", ON_ORT, "1"], [*PLAIN_RUN, "model.onnx", "model.npz"]


def cnn(*faults):
    return lambda: models.host(*faults, blocks=18)


RESIZE = cnn("resize_fractional_linear")
# The model, a command to run before each timing, ours, and the plain program.
ROWS = {
    "`--help`": (cnn(), None, [*TOOL, "--help"], IMPORT),
    "`backends`": (cnn(), None, [*TOOL, "backends"], IMPORT),
    "`check`, on ort": (cnn(), None, [*TOOL, "check", *OPTIMISER], ONCE_ON_ORT),
    "A search that agrees, on ort": (cnn(), None, [*TOOL, *OPTIMISER], ONCE_ON_ORT),
    "A search with a fault, on ort": (cnn("ort_transpose_matvec"), None, [*TOOL, *OPTIMISER], ONCE_ON_ORT),
    "30 calls of `assert_agree`, on ort": (cnn(), None, [sys.executable, "-c", ASSERTS], [*ONCE_ON_ORT[:-1], "30"]),
    "`compare` of ResNet-50, on ort": (resnet, None, [*TOOL, "compare", *OPTIMISER], ONCE_ON_ORT),
    "`fix` of one op, on tvm": (RESIZE, [*TOOL, *OPTIMISER], [*TOOL, "fix", *GIVEN], ON_TVM),
    "`fix` after a search": (RESIZE, [*TOOL, *GIVEN], [*TOOL, "fix", *GIVEN], ON_TVM),
}
# The function and the page's job, and the settings that they need.
JOBS = {
    "bisect": ("find", {}),
    "fix": ("fix", {}),
    "compare": ("compare", {}),
    "precision": ("precision", {"to": "fp16"}),
}


def on_the_page(server, form, job, settings):
    """From sending the form until the run's page has its result."""
    started = time.perf_counter()
    run = server.request(form, {"job": job, "a": "ort", "b": "tvm", **settings}).location
    while re.search('data-state="(queued|running)', server.request(run).text):
        time.sleep(0.05)
    return time.perf_counter() - started


def interfaces(root):
    header("Command", "Model", "Shell s", "Python s", "Page s")
    with Server(root / "served") as server:
        for name, build in {"CNN": RESIZE, "ResNet-50": partial(resnet, "lppool_ceil")}.items():
            model, feeds, _ = build()
            folder, form = models.save(model, feeds, root / name)[0].parent, server.add(model)
            server.request(form)  # it waits for the runtimes' versions
            for function, (job, settings) in list(JOBS.items())[: None if build is RESIZE else -1]:
                flags = [f"--{key}={value}" for key, value in settings.items()]
                call = f"import bisect_nn; bisect_nn.{function}('model.onnx', out='out', **{settings})"
                in_a_shell, times = [*TOOL, *([] if function == "bisect" else [function]), "model.onnx", *flags], []
                for command in in_a_shell, [sys.executable, "-c", call]:
                    times.append(measure(command, folder, memory=False).seconds)
                    for out in folder.glob("*out"):  # or `fix` would start from an earlier search
                        shutil.rmtree(out)
                times.append(on_the_page(server, form, job, settings))
                row(f"`{function}`", name, *(f"{seconds:.1f}" for seconds in times))


def main(root, names):
    header("Call", "s", "Plain s", "Plain runs")
    for number, (name, (build, before, ours, plain)) in enumerate(ROWS.items()):
        if any(part in name for part in names or [""]):
            folder, turns = models.save(*build()[:2], root / str(number))[0].parent, []
            for _ in range(3):
                commands = filter(None, (before, ours, plain))
                turns.append([measure(command, folder, memory=False).seconds for command in commands][-2:])
            seconds, floor = map(min, zip(*turns, strict=True))
            row(name, f"{seconds:.2f}", f"{floor:.2f}", f"{seconds / floor:.1f}")


if __name__ == "__main__":
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    del os.environ["PYTHONPATH"]  # the tests' helpers have put their plugins on it
    with tempfile.TemporaryDirectory() as scratch:
        interfaces(Path(scratch)) if sys.argv[1:] == ["interfaces"] else main(Path(scratch), sys.argv[1:])
