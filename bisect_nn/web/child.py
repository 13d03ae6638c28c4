"""The tasks that open a user's files or a runtime. Each runs in a process of its own; see `tasks.py`."""

import json
import os
import signal
import threading
import time
import zipfile
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import onnx

import bisect_nn
from bisect_nn.errors import UsageError, full_disk_explained
from bisect_nn.graph import generate
from bisect_nn.graph.index import Graph
from bisect_nn.graph.inputs import resolve_inputs
from bisect_nn.graph.load import load_graph
from bisect_nn.graph.walk import opset_of
from bisect_nn.progress import Progress
from bisect_nn.report.files import write_json
from bisect_nn.runtimes.spec import parse_spec
from bisect_nn.scope import Scope, in_parallel
from bisect_nn.settings import DEFAULT_TIMEOUT
from bisect_nn.tensors.shapes import Shapes
from bisect_nn.tensors.store import TENSOR, fetch_tensor
from bisect_nn.web.store import Tensor
from bisect_nn.web.tasks import PROGRESS, REPLY, REQUEST, Refused
from bisect_nn.workers.pool import Pool
from bisect_nn.workers.runner import Runner
from bisect_nn.workflows.compare.dumps import read_dump
from bisect_nn.workflows.compare.output import write_inputs

_PROGRESS_SECONDS = 0.2


def main(name: str) -> None:
    folder = Path(name)
    request = json.loads((folder / REQUEST).read_bytes())
    Scope().start(_stop_with_the_server)
    reply: dict[str, Any]
    try:
        with full_disk_explained():
            reply = {"result": _TASKS[request["task"]](folder, **request["arguments"])}
    except UsageError as error:
        reply = {"refused": {"": str(error)}}
    except Refused as error:
        reply = {"refused": error.messages}
    except KeyboardInterrupt:
        reply = {"result": None}
    write_json(folder / REPLY, reply)


def _stop_with_the_server() -> None:
    os.read(0, 1)
    os.kill(os.getpid(), signal.SIGTERM)


def _versions(_: Path, specs: dict[str, str]) -> dict[str, str | None]:
    with Pool() as pool:
        runner = Runner(pool, DEFAULT_TIMEOUT)

        def version(text: str) -> str | None:
            with suppress(UsageError):
                return runner.version(parse_spec(text))
            return None

        return dict(zip(specs, in_parallel(version, specs.values()), strict=True))


def _describe(scratch: Path, model: str) -> dict[str, Any]:
    graph = load_graph(model, scratch)
    return {
        "opset": opset_of(graph.model),
        "nodes": len(graph.operators),
        "inputs": [_tensor(graph, entry) for entry in graph.inputs.values()],
        "outputs": [_tensor(graph, graph.declared[name]) for name in graph.outputs],
        "ops": Counter(graph.nodes[i].op_type for i in graph.operators).most_common(),
    }


def _tensor(graph: Graph, entry: onnx.ValueInfoProto) -> Tensor:
    try:
        dtype, dims = generate.dtype_of(entry), generate.dims_of(entry)
    except UsageError:
        return Tensor(entry.name, "no tensor", "")
    default = ""
    if entry.name in graph.inputs:
        with suppress(UsageError):  # it has no rank, and so no default
            others: Shapes = {name: () for name in graph.inputs if name != entry.name}
            default = "x".join(map(str, generate.choose_shapes(graph, others)[0][entry.name]))
    is_dynamic = dims is None or any(isinstance(dim, str) for dim in dims)
    return Tensor(
        entry.name, "string" if dtype.kind == "O" else dtype.name, generate.show_dims(dims), is_dynamic, default
    )


def _check(
    scratch: Path,
    model: str,
    seed: int,
    shapes: dict[str, str],
    inputs: dict[str, list[str]],
    dumps: dict[str, str],
    models: dict[str, str],
    specs: dict[str, str],
) -> None:
    """Try the fields on the command's own readers. Each mapping is by field."""
    messages: dict[str, str] = {}

    @contextmanager
    def beside(field: str) -> Iterator[None]:
        try:
            yield
        except UsageError as error:
            messages[field] = str(error)

    if shapes or inputs:
        graph = load_graph(model, scratch)
        try:
            resolve_inputs(graph, [text for each in inputs.values() for text in each] or None, [*shapes.values()], seed)
        except UsageError as error:
            messages[_field_at_fault(graph, str(error), shapes, inputs, seed)] = str(error)
    for field, path in dumps.items():
        with beside(field):
            read_dump(Path(path), scratch / "dump")
    for field, path in models.items():
        with beside(field):
            load_graph(path, scratch)
    if specs:
        with Pool() as pool:
            for field, text in specs.items():
                with beside(field):
                    Runner(pool, DEFAULT_TIMEOUT).version(parse_spec(text))
    if messages:
        raise Refused(messages)


def _field_at_fault(graph: Graph, message: str, shapes: dict[str, str], inputs: dict[str, list[str]], seed: int) -> str:
    """The first field with which the same message comes."""
    dims: list[str] = []
    sources: list[str] = []
    for field in *shapes, *inputs:
        dims += [shapes[field]] if field in shapes else []
        sources += inputs.get(field, [])
        try:
            resolve_inputs(graph, sources or None, dims, seed)
        except UsageError as error:
            if str(error) == message:
                return field
    return "inputs"


def _device_inputs(
    scratch: Path, model: str, inputs: list[str], shapes: list[str], seed: int, layout: str, path: str
) -> None:
    feeds = resolve_inputs(load_graph(model, scratch), inputs or None, shapes, seed)[0].feeds
    with zipfile.ZipFile(path, "w") as archive:
        for file in write_inputs(scratch, feeds, layout).values():
            archive.write(scratch / file, file)
        with archive.open("inputs.npz", "w", force_zip64=True) as packed, zipfile.ZipFile(packed, "w") as arrays:
            for name, value in feeds.items():  # numpy.savez cannot take every tensor name
                if isinstance(value, TENSOR):
                    with arrays.open(f"{name}.npy", "w", force_zip64=True) as member:
                        array = fetch_tensor(value)
                        np.save(member, array.astype(str) if array.dtype == object else array)


def _job(folder: Path, function: str, arguments: dict[str, Any]) -> None:
    last, writing = ("", 0.0), threading.Lock()  # progress comes from several threads

    def progress(now: Progress) -> None:
        nonlocal last
        with writing:
            if now.stage != last[0] or time.monotonic() > last[1] + _PROGRESS_SECONDS:
                last = now.stage, time.monotonic()
                write_json(folder / PROGRESS, now)

    getattr(bisect_nn, function)(**arguments, progress=progress)


_TASKS: dict[str, Callable[..., Any]] = {
    "versions": _versions,
    "describe": _describe,
    "check": _check,
    "device inputs": _device_inputs,
    "job": _job,
}
