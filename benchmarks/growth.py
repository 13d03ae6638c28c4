"""Times each command on a model of a usual size, and on one that is ten times as large in one respect.

Usage: python -m benchmarks.growth [--keep DIR] [ROW...]    A ROW is part of a row's name. Each time is one run.
"""

import argparse
import os
import subprocess
import tempfile
import time
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import onnx
from onnx import helper

from benchmarks.search import TOOL, header, row
from tests import models
from tests.models import Builder, save

FUSION = "ort_transpose_matvec"


def layers(folder, count, *faults):
    b = Builder()
    x = b.input((4, 16))
    for k in range(count // 4):
        y = b.op("Tanh", b.op("MatMul", x, b.const(b.rng.normal(size=(16, 16)) / 8)))
        x = b.op("Add", b.op("Mul", x, b.const(0.5)), y) if k % 8 else b.op("Add", b.op("Neg", y), b.const(0.5))
        for fault in faults if k == count // 4 - 2 else ():
            x = b.graft(fault, x)[0]
    save(b.model(x), b.feeds, folder)
    return b


def faulty(folder, count):
    layers(folder, count, FUSION)


def samples(folder, count, nodes=100):
    rng = layers(folder, nodes).rng
    (folder / "samples").mkdir()
    for k in range(count):
        np.savez(folder / f"samples/{k}.npz", input=rng.normal(size=(4, 16)).astype(np.float32))


def with_samples(folder, count):
    samples(folder, 16, count)


def with_a_dump(folder, count):
    import onnxruntime

    b = layers(folder, count)
    names = [node.output[0] for node in b.nodes]
    b.nodes[-3].op_type = "Sin"
    values = onnxruntime.InferenceSession(b.model(*names).SerializeToString()).run(None, b.feeds)
    np.savez(folder / "dump.npz", **dict(zip(names, values, strict=True)))


def with_a_renamed_copy(folder, count):
    b = layers(folder, count)
    model = onnx.load(folder / "model.onnx")
    names = {node.output[0]: f"t{k}" for k, node in enumerate(b.nodes[:-1])}
    for k, node in enumerate(model.graph.node):
        node.name = f"n{k}"
        for tensors in node.input, node.output:
            tensors[:] = [names.get(name, name) for name in tensors]
    onnx.save(model, folder / "copy.onnx")


def with_caches(folder, count):
    """Each input has open dims, and an output of its own."""
    b = Builder()
    x, outputs = b.input((2, 3, 8)), []
    for _ in range(count):
        outputs.append(b.op("Concat", b.input((2, 5, 8)), x := b.op("Sin", x), axis=1))
    model = b.model(*outputs)
    for k, entry in enumerate(model.graph.input):
        batch, length, _ = entry.type.tensor_type.shape.dim
        batch.dim_param, length.dim_param = "batch", "past" if k else "length"
    for entry in model.graph.output:
        entry.type.tensor_type.ClearField("shape")
    save(model, b.feeds, folder)


def with_branches(folder, count):
    b = Builder()
    x = b.input((4, 8))
    for k in range(count):
        arms = {}
        for arm, op in ("then_branch", "Sin"), ("else_branch", "Cos"):
            result = helper.make_tensor_value_info(f"{arm}{k}", onnx.TensorProto.FLOAT, (4, 8))
            arms[arm] = helper.make_graph([helper.make_node(op, [x], [result.name])], result.name, [], [result])
        x = b.op("If", b.op("Greater", b.op("ReduceSum", x, keepdims=0), b.const(0)), **arms)
    save(b.model(x), b.feeds, folder)


def with_large_tensors(folder, count):
    b = Builder()
    x = b.graft(FUSION, b.block(b.input((1, 4, 1000, count // 4000)), 4))[0]
    save(b.model(b.block(x, 4)), b.feeds, folder)


def repeated(fault, folder, count):
    save(*models.host(*[fault] * count)[:2], folder)


def collection(folder, count):
    for k in range(count):
        save(*models.host(*([] if k % 5 else [FUSION]), seed=k)[:2], folder / "models", f"m{k}")


MODULE = """
import torch
from torch import nn

class Layer(nn.Module):
    def __init__(self, slip=False):
        super().__init__()
        self.linear, self.norm, self.slip = nn.Linear(16, 16), nn.LayerNorm(16), slip

    def forward(self, x):
        y = self.linear(x).tanh()
        if self.slip:
            y = y + torch.log(y.relu() + 1e-9).clamp(min=-30) / 30
        return self.norm(x + y / 4)

def build(slips=()):
    torch.manual_seed(0)
    return nn.Sequential(*(Layer(k in slips) for k in range({count}))).eval(), (torch.randn(2, 6, 16),)

def slipped():
    return build([{count} - 2])
"""


def module(folder, count):
    (folder / "net.py").write_text(MODULE.format(count=count))


ORT, FILES = "--a ort:opt=off --b ort", "model.onnx --inputs model.npz"
# What is run, what grows and from which size, the model, and the command.
ROWS = [
    ("`check`", "nodes", 1000, layers, f"check {FILES} {ORT}"),
    ("A search that agrees", "nodes", 1000, layers, f"model.onnx {ORT}"),
    ("A search that agrees", "inputs and outputs", 60, with_caches, f"{FILES} {ORT}"),
    ("A search that agrees", "Ifs", 10, with_branches, f"model.onnx {ORT}"),
    ("A search that agrees", "samples", 20, samples, f"model.onnx --inputs samples {ORT}"),
    ("A search with a fault", "nodes", 1000, faulty, f"{FILES} {ORT}"),
    ("A search with a fault", "elements", 1_000_000, with_large_tensors, f"{FILES} {ORT}"),
    ("A search with a fault", "places", 3, partial(repeated, FUSION), f"{FILES} {ORT}"),
    ("Wrong values on tvm", "places", 3, partial(repeated, "lppool_ceil"), FILES),
    ("An import error on tvm", "places", 3, partial(repeated, "maxpool_indices"), FILES),
    ("`compare`", "nodes", 1000, faulty, f"compare {FILES} {ORT}"),
    ("`compare` with a dump", "nodes", 1000, with_a_dump, f"compare {FILES} --b dump:path=dump.npz"),
    ("`compare` with a renamed copy", "nodes", 200, with_a_renamed_copy, f"compare {FILES} --model-b copy.onnx"),
    ("`fix`", "nodes", 1000, faulty, f"fix {FILES} {ORT}"),
    ("`fix`", "places", 3, partial(repeated, FUSION), f"fix {FILES} {ORT}"),
    ("`fix` on tvm", "places", 3, partial(repeated, "lppool_ceil"), f"fix {FILES}"),
    ("`precision` to fp16", "nodes", 100, with_samples, "precision model.onnx --inputs samples --b ort --to fp16"),
    ("`precision` to int8", "nodes", 100, with_samples, "precision model.onnx --inputs samples --b ort --to int8"),
    ("`precision` to int8", "samples", 20, samples, "precision model.onnx --inputs samples --b ort --to int8"),
    ("`triage`", "models", 10, collection, f"triage models {ORT}"),
    ("An export that agrees", "layers", 20, module, "net.py:build"),
    ("A wrong export", "layers", 20, module, "net.py:slipped"),
    ("A wrong port", "layers", 20, module, "net.py:build --b pytorch:model=net.py:slipped"),
    ("A module in float16", "layers", 20, module, "net.py:slipped --b pytorch:dtype=float16"),
    ("A compile with aot_eager", "layers", 20, module, "net.py:build --b pytorch:compile=aot_eager"),
]


def seconds_and_status(build, count, command, folder):
    folder.mkdir(parents=True)
    build(folder, count)
    started = time.perf_counter()
    with (folder / "printed.txt").open("w") as log:
        ran = subprocess.run([*TOOL, *command.split()], cwd=folder, stdout=log, stderr=log)
    return time.perf_counter() - started, ran.returncode


def main(root, names):
    header("Command", "Grows", "s", "Tenfold s", "Times", "Exit codes")
    for number, (name, grows, count, build, command) in enumerate(ROWS):
        if any(part in f"{name}, {grows}" for part in names or [""]) and (build is not module or find_spec("torch")):
            runs = (seconds_and_status(build, n, command, root / f"{number}-{n}") for n in (count, 10 * count))
            (usual, tenfold), codes = zip(*runs, strict=True)
            times = f"{usual:.1f}", f"{tenfold:.1f}", f"{tenfold / usual:.1f}"
            row(name, f"{count:,} {grows}", *times, ", ".join(map(str, dict.fromkeys(codes))))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help="only these rows")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="a new folder for the models and what is printed")
    arguments = parser.parse_args()
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    with tempfile.TemporaryDirectory() as scratch:
        main(arguments.keep or Path(scratch), arguments.names)
