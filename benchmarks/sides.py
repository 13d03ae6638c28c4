"""Runs ONNX's node cases and its model zoo through triage, on one side against unoptimised ONNX Runtime.

Usage: python -m benchmarks.sides FOLDER SPEC [--cases N] [--expanded] [--zoo NAME...]

FOLDER keeps the models for the next side, and gets each side's reports.
"""

import argparse
import random
import re
import time
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.backend.test.case.node import collect_testcases

import bisect_nn
from benchmarks.sweep import feeds_of
from tests.plain_run import ort, run_ort

ZOO = Path(onnx.__file__).parent / "backend/test/data/light"
ZOO_OPSET = 17


def save(path, model, feeds):
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, path)
    np.savez(path.with_suffix(".npz"), **feeds)


def is_plain(value):
    return isinstance(value, np.ndarray) and value.dtype.kind in "biuf" and value.dtype.isbuiltin == 1


def write_node_cases(folder):
    """Those of plain tensors that ONNX Runtime runs. Operands after the first become weights, as in real models."""
    ort.set_default_logger_severity(4)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = collect_testcases(None)
    for case in cases:
        feeds, graph = feeds_of(case), case.model.graph
        if not feeds or not all(map(is_plain, [*feeds.values(), *case.data_sets[0][1]])):
            continue
        graph.initializer.extend(numpy_helper.from_array(feeds.pop(e.name), e.name) for e in graph.input[1:])
        del graph.input[1:]
        case.model.ir_version = max(case.model.ir_version, 4)  # before that, each weight is an input too
        try:
            run_ort(case.model, feeds)
        except Exception:
            continue
        save(folder / f"{case.name.removeprefix('test_')}.onnx", case.model, feeds)


def write_zoo_model(path):
    """The onnx package has these architectures with constant weights, which would hide most faults."""
    model, rng = onnx.load(ZOO / f"light_{path.name}"), np.random.default_rng(0)
    graph = model.graph
    shapes = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    fills = [node for node in graph.node if node.op_type == "ConstantOfShape"]
    positive = {node.input[k] for node in graph.node if node.op_type == "BatchNormalization" for k in (1, 4)}
    for node in fills:
        shape = shapes[node.input[0]]
        fan_in = np.prod(shape[1:]) if len(shape) > 1 else 100
        weight = rng.uniform(0.5, 1, shape) if node.output[0] in positive else rng.normal(0, fan_in**-0.5, shape)
        graph.initializer.append(numpy_helper.from_array(weight.astype(np.float32), node.output[0]))
        graph.node.remove(node)
    read = {name for node in graph.node for name in node.input}
    for entry in [entry for entry in graph.input if entry.name in shapes]:
        graph.input.remove(entry)
    for tensor in [tensor for tensor in graph.initializer if tensor.name not in read]:
        graph.initializer.remove(tensor)
    model.ir_version = 8
    image = rng.normal(size=(1, 3, 224, 224)).astype(np.float32)
    save(path, onnx.version_converter.convert_version(model, ZOO_OPSET), {graph.input[0].name: image})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("spec")
    parser.add_argument("--cases", type=int, help="a seeded sample of this many node cases (default: all)")
    parser.add_argument("--expanded", action="store_true", help="also the cases that spell an op out in others")
    parser.add_argument("--zoo", nargs="*", default=[path.stem.removeprefix("light_") for path in ZOO.glob("*.onnx")])
    arguments = parser.parse_args()
    nodes = arguments.folder / "nodes"
    zoo = [arguments.folder / "zoo" / f"{name}.onnx" for name in sorted(arguments.zoo)]
    if not nodes.exists():
        write_node_cases(nodes)
    for path in zoo:
        if not path.exists():
            write_zoo_model(path)
    cases = sorted(path for path in nodes.glob("*.onnx") if arguments.expanded or "_expanded" not in path.name)
    random.Random(0).shuffle(cases)
    sample, started = cases[: arguments.cases], time.perf_counter()
    out = arguments.folder / re.sub(r"\W+", "-", re.sub(r"python=[^,]*", "", arguments.spec)).strip("-")
    result = bisect_nn.triage([*sample, *zoo], a="ort:opt=off", b=arguments.spec, out=out, jobs=1)
    for row in result.models:
        if not row.judged:
            print(f"not judged: {row.name}: {row.message}")
    for bug in result.bugs:
        print(f"{len(bug.models):3} {bug.title}")
    verdicts = ", ".join(f"{n} {verdict}" for verdict, n in Counter(row.verdict for row in result.models).most_common())
    seconds = time.perf_counter() - started
    print(f"{len(sample)} of {len(cases)} node cases and {len(zoo)} zoo models: {verdicts}; {seconds:.0f} s")


if __name__ == "__main__":
    main()
