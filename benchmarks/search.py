"""Measures bisect-nn. Usage: python -m benchmarks.search {speed,exports,scale,triage} [NAME...]

speed   bisect-nn, one plain run and Polygraphy's `debug reduce`, on the same models
exports published models with no flags; the names are their files, which benchmarks/export_models.py writes
scale   a fusion fault in a chain of 20,000 and of 50,000 nodes, and among 2.7 GB of weights
triage  models per minute, and memory, at 20 and at 200 models
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import psutil
from onnx import helper, numpy_helper

from bisect_nn.core.settings import Settings
from bisect_nn.graph.slicing import cut
from bisect_nn.workers.pool import Pool
from tests import models
from tests.conftest import open_session
from tests.models import Builder, save

TOOL = [sys.executable, "-m", "bisect_nn"]
PLAIN_RUN = [sys.executable, str(Path(__file__).parents[1] / "tests" / "plain_run.py")]


@dataclass
class Measured:
    seconds: float
    main_mb: float
    all_mb: float  # proportional, so pages that forked workers share count once
    worker_mb: float  # the peak of the largest child


def measure(command, cwd, memory=True):
    def peak(process):
        return int(Path(f"/proc/{process.pid}/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024

    started, main, total, worker = time.perf_counter(), 0, 0, 0
    running = subprocess.Popen(list(map(str, command)), cwd=cwd, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    process = psutil.Process(running.pid)
    while memory and running.poll() is None:
        with suppress(psutil.Error, OSError, IndexError, subprocess.TimeoutExpired):
            main, children = max(main, peak(process)), process.children(recursive=True)
            worker = max([worker, *map(peak, children)])
            total = max(total, sum(p.memory_full_info().pss for p in (process, *children)))
            running.wait(0.25)
    running.wait()
    return Measured(time.perf_counter() - started, main / 1e6, total / 1e6, worker / 1e6)


def resnet(*faults):
    """ResNet-50's shapes, with random weights and the faults after its second stage."""
    b, culprits = Builder(), []
    x = b.conv(b.input((1, 3, 224, 224)), 3, 64, 7, strides=[2, 2])
    x, width = b.op("MaxPool", b.op("Relu", x), kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4), 64
    for stage, blocks in enumerate((3, 4, 6, 3)):
        inner = 64 << stage
        for block in range(blocks):
            strides = [2 if stage and not block else 1] * 2
            y = b.op("Relu", b.conv(b.op("Relu", b.conv(x, width, inner, 1)), inner, inner, strides=strides))
            shortcut = x if block else b.conv(x, width, 4 * inner, 1, strides=strides)
            x, width = b.op("Relu", b.op("Add", b.conv(y, inner, 4 * inner, 1), shortcut)), 4 * inner
        for name in faults if stage == 1 else ():
            x, names = b.graft(name, x)
            culprits.append(names)
    return b.model(b.op("GlobalAveragePool", x)), b.feeds, culprits


def with_open_dims(model, feeds, culprits):
    for entry in model.graph.input:
        dims = entry.type.tensor_type.shape.dim
        dims[0].dim_param, dims[2].dim_param, dims[3].dim_param = "batch", "height", "width"
    for dim in (dim for entry in model.graph.output for dim in entry.type.tensor_type.shape.dim):
        dim.Clear()
    return model, feeds, culprits


SPEED_CASES = {
    "cnn, TVM Resize": lambda: models.host("resize_fractional_linear", blocks=18),
    "cnn, ORT fusion": lambda: models.host("ort_transpose_matvec", blocks=18),
    "cnn, TVM import error": lambda: models.host("maxpool_indices", blocks=18),
    "cnn, two faults": lambda: models.host("lppool_ceil", "ort_transpose_matvec", blocks=18),
    "cnn, healthy": lambda: models.host(blocks=18),
    "cnn, healthy, open dims": lambda: with_open_dims(*models.host(blocks=18)),
    "small cnn, healthy, open dims": lambda: with_open_dims(*models.host(blocks=6)),
    "resnet50, TVM LpPool": lambda: resnet("lppool_ceil"),
    "resnet50, ORT fusion": lambda: resnet("ort_transpose_matvec"),
    "resnet50, healthy": resnet,
    "resnet50, healthy, open dims": lambda: with_open_dims(*resnet()),
}


def run_bisect(folder, culprits, *flags, memory=True):
    measured = measure([*TOOL, "model.onnx", "--inputs", "model.npz", "--out", "out", *flags], folder, memory)
    report = json.loads((folder / "out/report.json").read_text())
    is_exact = [[node["name"] for node in finding["nodes"]] for finding in report["findings"]] == culprits
    return measured, "yes" if is_exact and report["rest_agrees"] else "NO", report["compiles"]


def run_polygraphy(folder, model, feeds, culprits):
    """Set up as a careful user would: the real value of every tensor, and only the original kind of failure."""
    from tests.plain_run import run_ort

    exposed = onnx.ModelProto.FromString(model.SerializeToString())
    names = [name for node in model.graph.node for name in node.output]
    del exposed.graph.output[:]
    exposed.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    weights = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    np.savez(folder / "all.npz", **feeds, **weights, **dict(zip(names, run_ort(exposed, feeds), strict=True)))
    (folder / "loader.py").write_text("import numpy as np\ndef load_data():\n    yield dict(np.load('model.npz'))\n")
    kind = subprocess.run(
        [*PLAIN_RUN, "model.onnx", "model.npz"], cwd=folder, capture_output=True, text=True
    ).stdout.split()[-1]
    (folder / "runs.log").unlink()
    command = [Path(sys.executable).with_name("polygraphy"), "debug", "reduce", "model.onnx", "-o", "reduced.onnx"]
    command += ["--data-loader-script", "loader.py", "--fail-regex", f"RESULT {kind}"]
    measured = measure([*command, "--check", *PLAIN_RUN, "polygraphy_debug.onnx", "all.npz"], folder)
    kept = onnx.load(folder / "reduced.onnx").graph.node if (folder / "reduced.onnx").exists() else []
    is_exact = {node.name for node in kept} == {name for names in culprits for name in names}
    exact = "yes" if is_exact else f"no, kept {len(kept)}" if kept else "no result"
    return measured, exact, len((folder / "runs.log").read_text())


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def header(*names):
    row(*names)
    print("|---" * len(names) + "|")


def speed(root, names, runs, peer):
    header("Model, fault", "Nodes", "Plain s", "Tool", "Exact", "s", "Plain runs", "TVM compiles", "Peak MB")
    for number, name in enumerate(names or SPEED_CASES):
        model, feeds, culprits = SPEED_CASES[name]()
        folder = save(model, feeds, root / str(number))[0].parent
        ours, exact, compiles = run_bisect(folder, culprits)
        # Sampling memory takes a share of two cores, so time comes from runs without it.
        commands = [*PLAIN_RUN, "model.onnx", "model.npz"], [*TOOL, "model.onnx", "--inputs", "model.npz"]
        turns = [[measure(command, folder, memory=False).seconds for command in commands] for _ in range(runs)]
        plain, ours.seconds = np.median(turns, axis=0)
        results = [("bisect-nn", ours, exact, compiles["b"])]
        results += [("Polygraphy", *run_polygraphy(folder, model, feeds, culprits))] if culprits and peer else []
        for k, (tool, measured, exact, count) in enumerate(results):
            case = ("", "", "") if k else (name, len(model.graph.node), f"{plain:.1f}")
            row(
                *case,
                tool,
                exact,
                f"{measured.seconds:.1f}",
                f"{measured.seconds / plain:.1f}",
                count,
                f"{measured.all_mb:.0f}",
            )


def without_findings(session, report, folder):
    """Saves the model less the findings' nodes, which a search must compile to find wrong values in them."""
    graph, pair = session.graph, session.pair
    places = (place for finding in report["findings"] for place in finding["places"])
    found = {graph.producer[next(filter(None, node["outputs"]))] for place in places for node in place}
    values = pair.believed.record(graph, session.sample.feeds, pair.runner).values
    others = cut(graph, set(graph.operators) - found, values).in_memory()
    return save(others.model, others.feeds, folder, "others")


def fixed(path, inputs, folder):
    """None unless `fix` gives one model."""
    measure([*TOOL, "fix", path, "--out", out := folder / f"{path.stem}-fixed"], folder, memory=False)
    fix = json.loads((out / "report.json").read_text())["fix"]
    return (
        (out / fix["parts"][0]["model"], inputs)
        if fix["status"] in ("fixed", "partial") and not fix["parts"][1:]
        else None
    )


def exports(root, paths, runs, fix):
    times = "Plain s", "Compiling s", "Of the model", "s", "Plain runs", "Compiling runs"
    header("Model", "Nodes", "Findings", "Longest repro", "Others agree", *times, "Plain MB", "Largest worker MB")
    for path in (Path(path).resolve() for path in paths):
        tool, inputs = [*TOOL, path, "--out", out := root / path.stem], root / "generated.npz"
        first = measure(tool, root)
        report = json.loads((out / "report.json").read_text())
        with Pool() as pool, open_session(pool, Settings(b="ort"), path) as session:
            session.start_backends()
            np.savez(inputs, **session.sample.feeds)
            if not report["findings"]:
                which, compiling = "as it is", (path, inputs)
            elif compiling := fix and fixed(path, inputs, root):
                which = "fixed"
            else:
                which, compiling = "less the findings", without_findings(session, report, root)
        commands = [*PLAIN_RUN, path, inputs], [*PLAIN_RUN, *compiling], tool
        turns = [[measure(command, root, memory=command is commands[1]) for command in commands] for _ in range(runs)]
        plain, whole, seconds = np.median([[each.seconds for each in turn] for turn in turns], axis=0)
        repros = [onnx.load(out / finding["repro"] / "model.onnx").graph.node for finding in report["findings"]]
        found = len(repros), max(map(len, repros), default=""), "yes" if report["rest_agrees"] else "not shown"
        times = (
            f"{plain:.1f}",
            f"{whole:.1f}",
            which,
            *(f"{x:.1f}" for x in (seconds, seconds / plain, seconds / whole)),
        )
        row(path.stem, f"{report['nodes']:,}", *found, *times, f"{turns[0][1].main_mb:.0f}", f"{first.worker_mb:.0f}")


def long_chain(folder, length):
    b = Builder()
    x = b.input((4, 8))
    for k in range(length):
        x = b.op(("Abs", "Neg")[k % 2], x)
        if k == length * 2 // 3:
            x, names = b.graft("ort_transpose_matvec", x)
    save(b.model(x), b.feeds, folder)
    return [names]


def heavy(folder, layers=40, width=4096):
    b = Builder()
    x = b.input((1, width))
    folder.mkdir()
    with (folder / "weights.bin").open("wb") as file:
        for k in range(layers):
            tensor = onnx.TensorProto(
                name=f"w{k}", dims=[width, width], data_type=1, data_location=onnx.TensorProto.EXTERNAL
            )
            for key, value in {"location": "weights.bin", "offset": file.tell(), "length": 4 * width * width}.items():
                tensor.external_data.add(key=key, value=str(value))
            (b.rng.standard_normal((width, width), np.float32) / np.float32(width**0.5)).tofile(file)
            b.constants.append(tensor)
            x = b.op("MatMul", x, tensor.name)
            if k == layers * 2 // 3:
                x, names = b.graft("ort_transpose_matvec", x)
    model = b.model(x)
    model.graph.output[0].CopyFrom(helper.make_tensor_value_info(x, 1, [1, width]))
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    np.savez(folder / "model.npz", **b.feeds)
    return [names]


SCALE_CASES = {
    "20,000 nodes": (lambda folder: long_chain(folder, 20_000), "ort:opt=off"),
    "50,000 nodes": (lambda folder: long_chain(folder, 50_000), "ort:opt=off"),
    "2.7 GB of weights": (heavy, "ort:opt=off"),
    "20,000 nodes, TVM": (lambda folder: long_chain(folder, 20_000), "tvm"),
    "2.7 GB of weights, TVM": (heavy, "tvm"),
}


def scale(root, names):
    header("Model", "ort against", "Exact", "s", "Compiles a, b", "Main process MB", "All processes MB")
    for number, name in enumerate(names or SCALE_CASES):
        build, other = SCALE_CASES[name]
        folder = root / str(number)
        measured, exact, compiles = run_bisect(folder, build(folder), "--b", other, "--timeout", "1800")
        cost = f"{measured.seconds:.0f}", f"{compiles['a']}, {compiles['b']}"
        row(name.removesuffix(", TVM"), other, exact, *cost, f"{measured.main_mb:.0f}", f"{measured.all_mb:.0f}")


def triage(root, sizes):
    header("Models", "Bugs", "s", "Models per minute", "Main process MB", "All processes MB")
    faults = ["lppool_ceil", "ort_transpose_matvec", "reducel1_noop", "maxpool_indices"]
    for size in map(int, sizes or (20, 200)):
        folder = root / str(size)
        for k in range(size):  # one in five has a fault
            save(
                *models.host(*([] if k % 5 else [faults[k // 5 % 4]]), seed=k, blocks=4)[:2], folder / "models", f"m{k}"
            )
        measured = measure([*TOOL, "triage", "models", "--out", "out"], folder)
        bugs = len(json.loads((folder / "out/triage.json").read_text())["bugs"])
        speeds = f"{measured.seconds:.0f}", f"{size / measured.seconds * 60:.0f}"
        row(size, bugs, *speeds, f"{measured.main_mb:.0f}", f"{measured.all_mb:.0f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=["speed", "exports", "scale", "triage"])
    parser.add_argument("names", nargs="*", help="only these rows")
    parser.add_argument("--runs", type=int, default=3, help="a time in speed or exports is the median of this many")
    parser.add_argument("--no-peer", action="store_true", help="speed: leave out Polygraphy")
    parser.add_argument("--fix", action="store_true", help="exports: also time the model that `bisect-nn fix` writes")
    arguments = parser.parse_intermixed_args()
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    parts = {
        "speed": partial(speed, runs=arguments.runs, peer=not arguments.no_peer),
        "exports": partial(exports, runs=arguments.runs, fix=arguments.fix),
        "scale": scale,
        "triage": triage,
    }
    with tempfile.TemporaryDirectory() as scratch:
        parts[arguments.part](Path(scratch), arguments.names)
