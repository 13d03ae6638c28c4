"""The tasks that open a user's files or a runtime. Each runs in a child, so that a crash leaves the server standing."""

import os
import time
import zipfile
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import ParamSpec, TypeVar

import numpy as np
import onnx

from bisect_nn.backends.spec import parse_spec
from bisect_nn.commands.compare.device_files import ALL_INPUTS, write_inputs, write_npz
from bisect_nn.commands.compare.dumps import read_dump
from bisect_nn.commands.compare.feeds import GivenInputs, choose_samples
from bisect_nn.commands.compare.plain_runs import at_the_sizes_of
from bisect_nn.commands.compare.sides import Corrections
from bisect_nn.core.errors import UsageError
from bisect_nn.core.interface import speaking_as
from bisect_nn.core.results import SIDES
from bisect_nn.core.scope import in_parallel
from bisect_nn.core.settings import Settings
from bisect_nn.core.shapes import Shapes
from bisect_nn.core.store import fetch_tensor
from bisect_nn.graph import generate
from bisect_nn.graph.index import Graph
from bisect_nn.graph.inputs import AS_NHWC
from bisect_nn.graph.load import load_graph, parse_model
from bisect_nn.graph.walk import opset_of
from bisect_nn.graph.weights import weight_files
from bisect_nn.run import open_run
from bisect_nn.web.interface import PAGE
from bisect_nn.web.store import StoredModel, Tensor, new_id
from bisect_nn.web.uploads import files_in, inputs_beside_a_model, model_in
from bisect_nn.workers.child import Call, Child, Died, call_of

P = ParamSpec("P")
R = TypeVar("R")


def ask(task: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R:
    """Run a short task to its end."""
    try:
        with Child() as child:
            return child.call(in_the_pages_words, call_of(task, *args, **kwargs))
    except Died as death:
        raise UsageError(f"The process that read these files {death}.") from None


def in_the_pages_words(call: Call[R]) -> R:
    with speaking_as(PAGE):
        return call.make()


def versions(specs: dict[str, str]) -> dict[str, str | None]:
    with open_run(Settings()) as run:

        def version(text: str) -> str | None:
            with suppress(UsageError):
                return run.runner.version(parse_spec(text))
            return None

        return dict(zip(specs, in_parallel(version, specs.values()), strict=True))


def describe(scratch: Path, folder: Path, inputs: Path) -> StoredModel:
    """The inputs that came with the model move to the folder `inputs`, whose name is then their upload's id."""
    graph = load_graph(path := model_in(folder), scratch)
    if beside := set(inputs_beside_a_model(folder)) - {path}:
        for file in beside.difference(weight_files(parse_model(path), path.parent)):
            os.renames(file, inputs / "uploaded" / file.relative_to(folder))
    return StoredModel(
        id=new_id(),
        created=time.time(),
        file=str(path.relative_to(folder)),
        size=sum(file.stat().st_size for file in files_in(folder)),
        opset=opset_of(graph.model),
        nodes=len(graph.nodes),
        inputs=tuple(_tensor(graph, entry) for entry in graph.inputs.values()),
        outputs=tuple(_tensor(graph, graph.declared[name]) for name in graph.outputs),
        ops=tuple(Counter(node.op_type for node in graph.nodes).most_common()),
        own_inputs=inputs.name if inputs.exists() else "",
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
    dtype_name = "string" if dtype.kind == "O" else dtype.name
    return Tensor(entry.name, dtype_name, generate.show_dims(dims), is_dynamic, default)


@dataclass(frozen=True)
class Files:
    """What a form names that the server itself never opens. The keys are fields."""

    model: Path
    shapes: dict[str, str]
    inputs: dict[str, list[str]]
    seed: int
    layout: str | None
    specs: dict[str, str] = field(default_factory=dict)
    dumps: dict[str, Path] = field(default_factory=dict)  # by side
    models: dict[str, Path] = field(default_factory=dict)

    @property
    def sources(self) -> list[str]:
        return [source for sources in self.inputs.values() for source in sources]

    @property
    def given(self) -> GivenInputs:
        return GivenInputs(self.sources, [text for text in self.shapes.values() if text], self.seed, self.layout)


@contextmanager
def noting_error(messages: dict[str, str], name: str) -> Iterator[None]:
    """Keep a UsageError's message for the field `name`, unless that has one already."""
    try:
        yield
    except UsageError as error:
        messages.setdefault(name, str(error))


def check(files: Files, sides: list[str], folder: Path | None) -> tuple[dict[str, str], GivenInputs]:
    """Tries the files and these sides as the command would. Returns a message for each field at fault, and the inputs.

    With a `folder`, NHWC inputs are converted there, for a job that reads them in the model's own layout.
    """
    messages, given = dict[str, str](), files.given

    with open_run(Settings()) as run:
        for side, path in files.dumps.items():
            with noting_error(messages, f"{side}.dump"):
                read_dump(path, run.runner.scratch / "dump")
        for name, path in files.models.items():
            with noting_error(messages, name):
                load_graph(path, run.runner.scratch)
        for side in sides:
            with noting_error(messages, side):
                run.runner.version(parse_spec(files.specs[side]))
        if files.shapes or files.inputs:
            graph = load_graph(files.model, run.runner.scratch)
            try:
                given.read(graph)
            except UsageError as error:
                messages[_field_at_fault(graph, str(error), files)] = str(error)
            if folder and given.layout == "NHWC" and not messages:
                converted = (_converted(graph, given, each, folder / str(k)) for k, each in enumerate(files.sources))
                given = replace(given, sources=[source for sources in converted for source in sources])
    return messages, given


def _converted(graph: Graph, given: GivenInputs, source: str, folder: Path) -> list[str]:
    """The source, or files in its place that hold its arrays with the channels first."""
    alone = replace(given, sources=[source])
    samples = alone.read(graph)
    if not alone.raw(graph) and not any(sample.source.endswith(AS_NHWC) for sample in samples):
        return [source]
    folder.mkdir(parents=True)
    if name := next((name for name in graph.inputs if source.startswith(f"{name}=")), None):
        np.save(path := folder / f"{Path(source).stem}.npy", fetch_tensor(samples[0].feeds[name]))
        return [f"{name}={path}"]
    paths = [folder / f"{Path(source).stem}{f'-{k}' if k else ''}.npz" for k in range(len(samples))]
    for path, sample in zip(paths, samples, strict=True):
        generated = sample.recipe.names if sample.recipe else ()
        write_npz(path, {name: value for name, value in sample.feeds.items() if name not in generated})
    return list(map(str, paths))


def _field_at_fault(graph: Graph, message: str, files: Files) -> str:
    """The first field with which the same message comes."""
    so_far = replace(files, shapes={}, inputs={})
    for name in *files.shapes, *files.inputs:
        if name in files.shapes:
            so_far.shapes[name] = files.shapes[name]
        else:
            so_far.inputs[name] = files.inputs[name]
        try:
            so_far.given.read(graph)
        except UsageError as error:
            if str(error) == message:
                return name
    return "inputs"


def device_inputs(files: Files, path: Path) -> None:
    with open_run(Settings()) as run, zipfile.ZipFile(path, "w") as archive:
        graph, sides = load_graph(files.model, run.runner.scratch), [*map(parse_spec, files.specs.values())]
        for second in files.models.values():
            graph = at_the_sizes_of(load_graph(second, run.runner.scratch), graph)[0]
        corrections, spill = Corrections(), run.runner.scratch / "dump"
        dumps = {s: corrections.renamed(s, read_dump(files.dumps[s], spill), graph) for s in SIDES if s in files.dumps}
        samples = choose_samples(graph, files.given, dumps, corrections, run.runner, sides)[0]
        for k, sample in enumerate(samples, 1):
            folder, inside = run.staging / str(k), f"sample-{k}/" if len(samples) > 1 else ""
            for name in write_inputs(folder, sample.feeds, files.layout).values():
                archive.write(folder / name, inside + name)
            archive.write(folder / ALL_INPUTS, f"{inside}inputs.npz")
