"""The two ways from a module to side b: through an ONNX file, or straight into a compiler."""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import combinations
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from bisect_nn.backends.spec import Spec
from bisect_nn.core import store
from bisect_nn.core.errors import CannotRun, UsageError, listing
from bisect_nn.core.results import Failure, Mismatch
from bisect_nn.core.store import TENSOR, LazyValue
from bisect_nn.core.tolerance import Tolerance, compare, worst
from bisect_nn.graph.generate import dims_of, dtype_of
from bisect_nn.graph.index import Graph
from bisect_nn.graph.load import load_graph
from bisect_nn.graph.slicing import whole
from bisect_nn.onnx_search.probe.recording import Believed
from bisect_nn.pytorch.flow import Computed, Entries, Exported, Raised
from bisect_nn.pytorch.programs import HostedProgram, OnnxProgram, Program, Values, entries
from bisect_nn.pytorch.source import Crashed
from bisect_nn.workers.runner import Runner

if TYPE_CHECKING:
    from bisect_nn.pytorch.hosted.host import Host

Outputs: TypeAlias = "list[LazyValue] | Failure"  # in the order of the module's
MOST_GUESSED_INPUTS = 12


def is_direct(side: Spec) -> bool:
    return side.options.get("frontend") == "torch"


def eager_outputs(host: "Host", feeds: Values, runner: Runner, **how: bool) -> Outputs:
    result = host.run(entries(feeds, runner), **how)
    return result.failure if isinstance(result, Raised) else list(store.read(result).values())


def mismatch_of(expected: Outputs, got: Outputs, tolerance: Tolerance, names: Sequence[str] = ()) -> Mismatch | None:
    if isinstance(got, Failure):
        return Mismatch(got.kind, "b", failure=got)
    if isinstance(expected, Failure):
        return Mismatch(expected.kind, "a", failure=expected)
    if len(got) != len(expected):
        return Mismatch("error", "b", failure=Failure("error", "run", f"{len(got)} outputs, not {len(expected)}"))
    labels = names or [f"output {k}" for k in range(len(got))]
    found = worst([compare(name, a, b, tolerance) for name, a, b in zip(labels, expected, got, strict=True)])
    return Mismatch(found.kind, difference=found) if found else None


class Route:
    names: Sequence[str] = ()  # of the outputs
    has_many_samples = False  # else a quick compile is not worth its memory beside the module

    def __init__(self, host: "Host", runner: Runner, side: Spec) -> None:
        self.host, self.runner, self.side = host, runner, side

    @property
    def believed(self) -> Spec:
        """Runs the export with no optimiser of its own, and so shows what the export holds."""
        raise NotImplementedError

    def outputs(self, feeds: Values, spec: Spec) -> Outputs:
        """`feeds` has a value for each of the module's tensors, in order."""
        raise NotImplementedError

    def program(self, feeds: Values) -> Program:
        raise NotImplementedError

    def declared_dims(self, argument: str) -> list[int | str] | None:
        return None


class OnnxRoute(Route):
    def __init__(
        self, host: "Host", runner: Runner, side: Spec, exported: Exported, example: Values, count: int
    ) -> None:
        """The module has `count` outputs."""
        super().__init__(host, runner, side)
        assert exported.file is not None
        self.file, self.graph = exported.file, load_graph(exported.file, runner.scratch)
        self.arguments: dict[str, str] = {}  # for each input of the file, the module's
        self._numbers: dict[str, LazyValue] = {}
        if exported.inputs is not None and len(exported.inputs) == len(self.graph.inputs):
            for name, source in zip(self.graph.inputs, exported.inputs, strict=True):
                if isinstance(source, int):
                    self.arguments[name] = list(example)[source]
                else:
                    number = store.fetch_tensor(store.read(source)[""])
                    shape = [1] * len(dims_of(self.graph.inputs[name]) or ())
                    self._numbers[name] = number.astype(dtype_of(self.graph.inputs[name])).reshape(shape)
        else:
            self.arguments = _bound(self.graph, example, host.describe().arguments)
        self.names = _output_names(self.graph, count, () if exported.inputs else host.describe().output_names)

    @property
    def believed(self) -> Spec:
        return Believed.beside([self.side]).spec

    @property
    def looks_traced(self) -> bool:
        """The TorchScript exporter names nodes as paths. This only chooses which exporter is tested first."""
        return any(node.name.startswith("/") for node in self.graph.nodes)

    def feeds(self, feeds: Values) -> dict[str, LazyValue]:
        named = {name: feeds[argument] for name, argument in self.arguments.items()} | self._numbers
        return {name: named[name] for name in self.graph.inputs}

    def outputs(self, feeds: Values, spec: Spec) -> Outputs:
        stays = self.has_many_samples or spec.backend.slow
        result = self.runner.run(spec, whole(self.graph, self.feeds(feeds)), stays_compiled=stays)
        if result.failure is None and result.coverage.untested:
            raise CannotRun(result.coverage.untested)
        return result.failure or [result.outputs[name] for name in self.names]

    def program(self, feeds: Values) -> Program:
        return OnnxProgram(self.graph, self.feeds(feeds), self.names, self.runner, self.believed)

    def declared_dims(self, argument: str) -> list[int | str] | None:
        return next((dims_of(self.graph.inputs[name]) for name, own in self.arguments.items() if own == argument), None)


class DirectRoute(Route):
    @property
    def believed(self) -> Spec:
        return self.side.unoptimised

    def outputs(self, feeds: Values, spec: Spec) -> Outputs:
        result = self._compiled(self.host.run_compiled, spec, entries(feeds, self.runner))
        return result.failure if isinstance(result, Raised) else list(store.read(result).values())

    def program(self, feeds: Values) -> Program:
        def compute(given: Entries, put: Entries, wanted: Sequence[str]) -> Computed | Raised:
            return self._compiled(self.host.run_lowered, self.believed, given, put, wanted)

        return HostedProgram(self.host.lowered_flow(self.believed), feeds, self.runner, compute, is_slow=True)

    def _compiled(self, ask: Any, spec: Spec, *arguments: Any) -> Any:
        self.runner.compiles[spec] += 1
        try:
            return ask(spec, *arguments)
        except Crashed as crash:
            return Raised(Failure("timeout" if "no answer" in str(crash) else "crash", "run", str(crash)))


def open_route(
    host: "Host", runner: Runner, side: Spec, example: Values, count: int, file: Path | None = None, **changes: Any
) -> Route | Raised:
    """Exports the module, unless its `file` is given."""
    export = host.export_program if is_direct(side) else partial(host.export, **changes)
    exported = Exported(file) if file else export()
    if isinstance(exported, Raised):
        return exported
    return OnnxRoute(host, runner, side, exported, example, count) if exported.file else DirectRoute(host, runner, side)


def _bound(graph: Graph, example: Values, arguments: Sequence[Any]) -> dict[str, str]:
    """By name, or else in order. An exporter may have dropped the inputs that nothing reads."""
    known = {alias: each.name for each in arguments for alias in each.aliases} | {name: name for name in example}
    if known.keys() >= graph.inputs.keys():
        return {name: known[name] for name in graph.inputs}
    is_few = len(example) <= MOST_GUESSED_INPUTS or len(example) == len(graph.inputs)
    choices = (
        dict(zip(graph.inputs, each, strict=True)) for each in combinations(example, len(graph.inputs)) if is_few
    )
    fitting = [each for each in choices if _fits(graph, example, each, known)] if is_few else []
    if len(fitting) != 1:
        raise UsageError(
            f"The ONNX file has the inputs {listing(graph.inputs)}, and the example has {listing(example)}. They "
            "cannot be paired by name, nor by order, dtype and rank. Give input_names in the function's options."
        )
    return fitting[0]


def _fits(graph: Graph, example: Values, pairs: Mapping[str, str], known: Mapping[str, str]) -> bool:
    def fits(name: str, value: LazyValue) -> bool:
        dims = dims_of(graph.inputs[name])
        same_rank = isinstance(value, TENSOR) and (dims is None or len(dims) == len(value.shape))
        return same_rank and isinstance(value, TENSOR) and np.dtype(value.dtype) == dtype_of(graph.inputs[name])

    return all(known.get(name, own) == own and fits(name, example[own]) for name, own in pairs.items())


def _output_names(graph: Graph, count: int, named: Sequence[str]) -> list[str]:
    names = [entry.name for entry in graph.model.graph.output]
    if len(named) == count and set(named) <= set(names):
        return list(named)
    if len(names) > count:  # tracing makes outputs of plain numbers too
        names = [name for name in names if name not in graph.static]
    if len(names) != count:
        raise UsageError(
            f"The module returns {count} tensors, and the ONNX file has the outputs {listing(graph.outputs)}. Wrap "
            "the module so that it returns the same ones, or give output_names in the function's options."
        )
    return names
