"""The side that is believed, and the recording: every tensor of one run on it, made in chunks and kept on disk."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from bisect_nn.backends.spec import BELIEVED_SIDE, REFERENCE, Spec
from bisect_nn.core.errors import Stuck
from bisect_nn.core.store import LazyValue
from bisect_nn.graph import weights
from bisect_nn.graph.bodies import Body
from bisect_nn.graph.case import Case
from bisect_nn.graph.index import Graph
from bisect_nn.graph.slicing import boundary_outputs, cut, whole
from bisect_nn.onnx_search.probe.open_axes import OpenAxes
from bisect_nn.workers.runner import Runner

# Backends take more than linear time on long graphs, and hold every exposed tensor at once.
CHUNK_NODES = 2000
CHUNK_WEIGHT_BYTES = 512 << 20


@dataclass(frozen=True)
class Recording:
    values: dict[str, LazyValue]
    runner: Spec  # the believed side, or the one that ran what that cannot
    is_believed: bool
    open_axes: OpenAxes = field(default_factory=OpenAxes)

    def slice(self, graph: Graph, nodes: Iterable[int]) -> Case:
        return self.open_axes.applied_to(cut(graph, nodes, self.values))


@dataclass(frozen=True, eq=False)
class Believed:
    """Where the right values come from."""

    spec: Spec  # runs slices
    stand_ins: tuple[Spec, ...] = ()  # in turn, for the nodes that it cannot run
    recorded: Mapping[str, LazyValue] = field(default_factory=dict)  # by a side that cannot run slices; outranks `spec`

    @classmethod
    def beside(cls, sides: Sequence[Spec]) -> "Believed":
        """The default runtime without its optimiser, which takes a side's custom ops."""
        believed = next((spec.believed for spec in sides if spec.name == BELIEVED_SIDE.name), BELIEVED_SIDE)
        others = dict.fromkeys([*sorted(sides, key=lambda spec: spec.backend.slow), REFERENCE])
        return cls(believed, tuple(spec for spec in others if spec != believed))

    @property
    def specs(self) -> list[Spec]:
        return [self.spec, *self.stand_ins]

    @property
    def unrecorded(self) -> Recording:
        """For a case whose inner tensors are not needed."""
        return Recording({}, self.spec, is_believed=True)

    def record(self, graph: Graph, feeds: Mapping[str, LazyValue], runner: Runner) -> Recording:
        """What `recorded` lacks is computed from the nearest recorded tensors."""
        nodes = [i for i in graph.operators if not self.recorded.keys() >= set(graph.used_writes(i))]
        values, used = expose(graph, nodes, {**feeds, **self.recorded}, runner, self.specs)
        fallbacks = [spec for spec in used if spec != self.spec]
        return Recording({**values, **self.recorded}, fallbacks[0] if fallbacks else self.spec, not fallbacks)


def chunks(graph: Graph, nodes: Sequence[int]) -> list[Sequence[int]]:
    parts, start, size = [], 0, 0
    for k, node in enumerate(nodes):
        size += sum(weights.length(graph.initializers[n]) for n in graph.reads[node] if n in graph.initializers)
        if k + 1 - start >= CHUNK_NODES or size > CHUNK_WEIGHT_BYTES or k + 1 == len(nodes):
            parts.append(nodes[start : k + 1])
            start, size = k + 1, 0
    return parts


def expose(
    graph: Graph,
    nodes: Sequence[int],
    boundary: Mapping[str, LazyValue],
    runner: Runner,
    specs: Sequence[Spec],
    wanted: Callable[[str], bool] = lambda _: True,
    split_on_error: bool = True,
) -> tuple[dict[str, LazyValue], list[Spec]]:
    """The used tensors of `nodes`, each chunk from the first of `specs` that runs it, and those specs.

    A chunk that none runs is split. Raises Stuck when that does not help.
    """
    values, used, pending = dict(boundary), [], chunks(graph, nodes)[::-1]
    while pending:
        part = pending.pop()
        needed = set(boundary_outputs(graph, part))
        outputs = [name for i in part for name in graph.used_writes(i) if name in needed or wanted(name)]
        case = cut(graph, part, values, outputs, typed_outputs=False)
        for spec in specs:
            result = runner.run(spec, case)
            if result.failure is None:
                values |= result.outputs
                used.append(spec)
                break
        else:
            assert result.failure is not None
            if len(part) == 1 or not (split_on_error or "memory" in result.failure.message.lower()):
                raise Stuck(
                    f"{spec.public} cannot run the model with its inner tensors as outputs: {result.failure.message}"
                )
            pending += [part[len(part) // 2 :], part[: len(part) // 2]]
    return values, list(dict.fromkeys(used))


def run_body(runner: Runner, spec: Spec, body: Body) -> dict[str, LazyValue] | None:
    result = runner.run(spec, whole(*body))
    return None if result.failure else result.outputs
