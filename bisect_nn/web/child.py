"""The tasks that open a user's files or a runtime. Each runs in a child, so that a crash leaves the server standing."""

import time
import zipfile
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

import numpy as np
import onnx

import bisect_nn
from bisect_nn.errors import UsageError
from bisect_nn.graph import generate
from bisect_nn.graph.index import Graph
from bisect_nn.graph.inputs import resolve_inputs
from bisect_nn.graph.load import load_graph
from bisect_nn.graph.walk import opset_of
from bisect_nn.run.opening import open_run
from bisect_nn.runtimes.spec import parse_spec
from bisect_nn.scope import in_parallel
from bisect_nn.settings import Settings
from bisect_nn.tensors.shapes import Shapes
from bisect_nn.tensors.store import TENSOR, fetch_tensor
from bisect_nn.web.store import Model, Tensor, new_id
from bisect_nn.web.uploads import files_in, model_in
from bisect_nn.workers.child import Child, Died, tell
from bisect_nn.workflows.compare.dumps import read_dump
from bisect_nn.workflows.compare.output import write_inputs

P = ParamSpec("P")
R = TypeVar("R")


def ask(task: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R:
    """Run a short task to its end."""
    try:
        with Child() as child:
            return child.call(task, *args, **kwargs)
    except Died as death:
        raise UsageError(f"The process that read these files {death}.") from None


def versions(specs: dict[str, str]) -> dict[str, str | None]:
    with open_run(Settings()) as run:

        def version(text: str) -> str | None:
            with suppress(UsageError):
                return run.runner.version(parse_spec(text))
            return None

        return dict(zip(specs, in_parallel(version, specs.values()), strict=True))


def describe(scratch: Path, folder: Path) -> Model:
    graph = load_graph(path := model_in(folder), scratch)
    return Model(
        id=new_id(),
        created=time.time(),
        file=str(path.relative_to(folder)),
        size=sum(file.stat().st_size for file in files_in(folder)),
        opset=opset_of(graph.model),
        nodes=len(graph.operators),
        inputs=tuple(_tensor(graph, entry) for entry in graph.inputs.values()),
        outputs=tuple(_tensor(graph, graph.declared[name]) for name in graph.outputs),
        ops=tuple(Counter(graph.nodes[i].op_type for i in graph.operators).most_common()),
    )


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


def check(
    scratch: Path,
    model: str,
    seed: int,
    shapes: dict[str, str],
    inputs: dict[str, list[str]],
    dumps: dict[str, str],
    models: dict[str, str],
    specs: dict[str, str],
) -> dict[str, str]:
    """Try the fields on the command's own readers. Each mapping is by field, and so are the messages."""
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
    for field, text in specs.items():
        with beside(field), open_run(Settings()) as run:
            run.runner.version(parse_spec(text))
    return messages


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


def device_inputs(
    scratch: Path, path: Path, layout: str, model: str, inputs: list[str], shapes: list[str], seed: int = 0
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


def job(function: str, arguments: dict[str, Any]) -> None:
    getattr(bisect_nn, function)(**arguments, progress=tell)
