"""Cuts a model into parts, so that some nodes can run on one side alone, and runs them in order."""

import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby, permutations
from pathlib import Path

import onnx
from onnx import helper

from bisect_nn.backends.spec import Spec
from bisect_nn.commands.fix.known import Known
from bisect_nn.commands.fix.lengths import Formula, Length
from bisect_nn.commands.fix.patch import key_of
from bisect_nn.commands.fix.results import Home
from bisect_nn.core.results import Failure, SideName
from bisect_nn.core.side import Outputs
from bisect_nn.core.store import LazyValue
from bisect_nn.graph import ops, walk
from bisect_nn.graph.arms import Route, forced
from bisect_nn.graph.case import AtAnyShape, Case
from bisect_nn.graph.index import Graph
from bisect_nn.graph.slicing import cut, whole
from bisect_nn.onnx_search.probe.pair import Pair
from bisect_nn.onnx_search.probe.timing import seconds_per_run
from bisect_nn.workers.runner import Result

Feeds = Mapping[str, LazyValue]
Tied = Mapping[str, SideName]  # by a node's key, the side that must run it
_TURNS: tuple[Home, ...] = ("both", "a", "b")
# To save a part, this many nodes may join the tied ones, unless they are where a model spends its time.
MOST_TIED_NODES = 16
_HEAVY = {"Conv", "ConvTranspose", "MatMul", "Gemm", "Einsum", "Attention", "LSTM", "GRU", "RNN", "If", "Loop", "Scan"}
_HEADER = ("producer_name", "producer_version", "domain", "model_version", "doc_string")


@dataclass(frozen=True, eq=False)
class Piece:
    model: onnx.ModelProto
    home: Home

    @cached_property
    def inputs(self) -> list[str]:
        return list(Graph(self.model, Path()).inputs)


def split_fewest(graph: Graph, tied: Tied, values: Feeds, known: Callable[[], Known] | None = None) -> list[Piece]:
    """Cut the model into parts as `split` does, but let a few light nodes join the tied ones to save a part."""
    homes = _homes(graph, tied)
    while fewer := _with_a_part_less(graph, homes):
        homes = fewer
    moved = {key_of(names): home for names, home in zip(graph.writes, homes, strict=True) if home != "both"}
    return split(graph, moved, values, known)


def _homes(graph: Graph, tied: Tied) -> list[Home]:
    return [tied.get(key_of(names), "both") for names in graph.writes]


def _is_heavy(node: onnx.NodeProto) -> bool:
    return node.op_type in _HEAVY or node.op_type.endswith(("Conv", "MatMul", "Integer"))


def _with_a_part_less(graph: Graph, homes: Sequence[Home]) -> list[Home] | None:
    """A model without heavy nodes is left as it is: there would be no telling what is worth keeping apart."""
    if set(homes) <= {"both"} or not any(_is_heavy(n) and h == "both" for n, h in zip(graph.nodes, homes, strict=True)):
        return None
    groups = _groups(graph, homes)
    for k, (_, own) in ((k, group) for k, group in enumerate(groups) if group[0] == "both"):
        neighbour, later = groups[k + 1] if k + 1 < len(groups) else groups[k - 1]
        needed = set(graph.all_ancestors(later)).intersection(own) if k + 1 < len(groups) else set(own)
        moved = [neighbour if i in needed else home for i, home in enumerate(homes)]
        is_light = not any(_is_heavy(graph.nodes[i]) for i in needed)
        are_few = len(moved) - moved.count("both") <= MOST_TIED_NODES
        if is_light and are_few and len(_groups(graph, moved)) < len(groups):
            return moved
    return None


def _groups(graph: Graph, homes: Sequence[Home]) -> list[tuple[Home, list[int]]]:
    """The homes take turns, and each node runs in the first that it can. The order with the fewest turns wins."""
    shared = _shape_arithmetic(graph, homes)

    def in_turns(order: Sequence[Home]) -> list[tuple[Home, list[int]]]:
        turns: list[int] = []
        for i, home in enumerate(homes):
            turn = max((turns[parent] for parent in graph.parents(i)), default=0)
            turns.append(turn if i in shared else turn + (order.index(home) - turn) % len(order))
        placed = sorted((i for i in range(len(homes)) if i not in shared), key=turns.__getitem__)
        return [(home, list(nodes)) for home, nodes in groupby(placed, homes.__getitem__)]

    return min(map(in_turns, permutations(_TURNS)), key=len)


def split(graph: Graph, tied: Tied, values: Feeds, known: Callable[[], Known] | None = None) -> list[Piece]:
    """Cut the model into parts, typed at the cuts by `values`. With `known`, a size that may vary is dynamic."""
    homes = _homes(graph, tied)
    if set(homes) <= {"both"}:
        return [Piece(walk.copy_of(whole(graph, values).model), "both")]
    groups = _groups(graph, homes)
    placed = [i for _, own in groups for i in own]
    pieces: list[Piece] = []
    wanted = set(graph.outputs)
    for home, own in reversed(groups):
        outputs = [name for i in own for name in graph.writes[i] if name in wanted]
        if outputs:
            nodes = {*own, *graph.all_ancestors(own, without=placed)}
            pieces.insert(0, Piece(_piece(graph, nodes, outputs, values, known), home))
            wanted.update(pieces[0].inputs)
    _hand_on_plain_outputs(graph, pieces[-1].model.graph)
    return pieces


def _shape_arithmetic(graph: Graph, homes: Sequence[Home]) -> set[int]:
    """Each part gets its own copy of these, since a compiler cannot take a shape or an axis as an input."""
    shared: set[int] = set()
    for i, node in enumerate(graph.nodes):
        is_derived = graph.static.issuperset(graph.writes[i]) and shared.issuperset(graph.parents(i))
        follows = node.op_type in ops.READS_SHAPE_ONLY or is_derived
        if follows and homes[i] == "both" and graph.output_names.isdisjoint(graph.writes[i]):
            shared.add(i)
    return shared


def _piece(
    graph: Graph, nodes: set[int], outputs: list[str], values: Feeds, known: Callable[[], Known] | None
) -> onnx.ModelProto:
    computed = {name for name, i in graph.producer.items() if i not in graph.literals}
    model = cut(graph, nodes, values, outputs, fed=computed).model
    if known:
        declare_dims([*model.graph.input, *model.graph.output], model, known())
    for entry in (entry for entry in model.graph.output if entry.name in graph.output_names):
        entry.CopyFrom(next(own for own in graph.model.graph.output if own.name == entry.name))
    for name in _HEADER:
        setattr(model, name, getattr(graph.model, name))
    model.graph.name = graph.model.graph.name or model.graph.name
    model.metadata_props.extend(graph.model.metadata_props)
    return model


def declare_dims(entries: Iterable[onnx.ValueInfoProto], model: onnx.ModelProto, known: Known) -> None:
    """Declare the dims of a cut model's inputs or outputs. Equal sizes get one name, and a sum is written out."""
    plain = {n for entry in model.graph.input for n in known.dims(entry.name) or () if _is_one_size(n)}
    names: dict[Length, str] = {}

    def name_of(length: Formula) -> str:
        if _is_one_size(length) and (declared := known.declared_name(length)):
            return declared
        parts = [Formula((term,)) for term in length.terms]
        if parts[1:] and plain.issuperset(parts):
            return "+".join(map(name_of, parts))
        return names.setdefault(length, f"cut_{len(names)}")

    for entry in (entry for entry in entries if entry.type.HasField("tensor_type")):
        if (dims := known.dims(entry.name)) is None:
            entry.type.tensor_type.ClearField("shape")
        for dim, length in zip(entry.type.tensor_type.shape.dim, dims or (), strict=False):
            if isinstance(length, Formula):
                dim.dim_param = name_of(length)
            else:
                dim.dim_value = length


def _is_one_size(length: Length) -> bool:
    return isinstance(length, Formula) and [length] == [Formula.of(unknown) for unknown in length.unknowns]


def _hand_on_plain_outputs(graph: Graph, last: onnx.GraphProto) -> None:
    """An output may be an input or a weight, which no node writes."""
    has = {entry.name for entry in (*last.input, *last.initializer)}
    for entry in graph.model.graph.output:
        if entry.name not in graph.producer:
            last.output.append(entry)
            if entry.name in graph.inputs.keys() - has:
                last.input.append(graph.inputs[entry.name])
            elif entry.name not in has:
                last.initializer.append(graph.initializers[entry.name])


@dataclass
class ProgramRun:
    values: Outputs  # the inputs, and the outputs of each part that ran
    steps: list[tuple[Spec, Case]] = field(default_factory=list)
    failure: Failure | None = None
    seconds: float = 0.0

    def add(self, spec: Spec, case: Case, result: Result) -> None:
        self.steps.append((spec, case))
        self.failure = result.failure
        if not result.failure:
            self.values |= result.outputs
            self.seconds += result.seconds[0]


@dataclass(frozen=True)
class Program:
    pieces: Sequence[Piece]
    folder: Path
    pair: Pair
    route: Route = field(default_factory=dict)
    timeout: float = 0  # in place of the run's own

    @cached_property
    def _seeded(self) -> list[onnx.ModelProto | None]:
        return [_seeded(piece.model) for piece in self.pieces]

    def run(self, side: SideName, feeds: Feeds) -> ProgramRun:
        """Run the parts in order. Those that are not tied to a side run on `side`."""
        return self.run_each(side, [feeds])[0]

    def run_each(self, side: SideName, samples: Sequence[Feeds]) -> list[ProgramRun]:
        """One part runs on all samples before the next, as a worker keeps one large model compiled.

        The list ends with the first run that fails.
        """
        runs = [ProgramRun(dict(feeds)) for feeds in samples]
        for piece, seeded in zip(self.pieces, self._seeded, strict=True):
            spec = self.pair.spec(side if piece.home == "both" else piece.home)
            model = forced(seeded or piece.model, self.route)
            for k, ran in enumerate(runs):
                if not ran.failure:
                    fed = {name: ran.values[name] for name in piece.inputs}
                    case = (AtAnyShape if spec.is_symbolic else Case)(model, fed, self.folder)
                    ran.add(spec, case, self.pair.runner.run(spec, case, reuse=seeded is None, timeout=self.timeout))
                if ran.failure:
                    del runs[k + 1 :]
        return runs

    def seconds(self, side: SideName, feeds: Feeds) -> float | None:
        """The time of one run. None when it fails."""
        ran = self.run(side, feeds)
        return None if ran.failure else sum(seconds_per_run(self.pair.runner, *step) or 0 for step in ran.steps)


def _seeded(model: onnx.ModelProto) -> onnx.ModelProto | None:
    """A copy whose random ops draw the same on each new compile. None for a model without any."""
    if not any(node.op_type in ops.RANDOM for node in walk.nested_nodes(model.graph.node)):
        return None
    copy = walk.copy_of(model)
    for node in walk.nested_nodes(copy.graph.node):
        if node.op_type in ops.RANDOM and all(attribute.name != "seed" for attribute in node.attribute):
            node.attribute.append(helper.make_attribute("seed", float(zlib.crc32(node.output[0].encode()) >> 12)))
    return copy
