"""Cuts a model into parts, so that some nodes can run on one side alone, and runs them in order."""

import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby
from pathlib import Path

import onnx
from onnx import helper

from bisect_nn.graph import ops, walk
from bisect_nn.graph.case import Case
from bisect_nn.graph.index import Graph
from bisect_nn.graph.slicing import cut, whole
from bisect_nn.probe.pair import Outputs, Pair
from bisect_nn.results import Failure, Side
from bisect_nn.runtimes.spec import Spec
from bisect_nn.tensors.store import Held
from bisect_nn.workflows.fix.known import Known
from bisect_nn.workflows.fix.patch import key_of
from bisect_nn.workflows.fix.results import Home

Feeds = Mapping[str, Held]
_TURNS: tuple[Home, ...] = ("both", "a", "b")
_HEADER = ("producer_name", "producer_version", "domain", "model_version", "doc_string")


@dataclass(frozen=True, eq=False)
class Piece:
    model: onnx.ModelProto
    home: Home

    @cached_property
    def inputs(self) -> list[str]:
        return list(Graph(self.model, Path()).inputs)


def split(
    graph: Graph, tied: Mapping[str, Side], values: Mapping[str, Held], known: Callable[[], Known] | None = None
) -> list[Piece]:
    """`values` gives the types at the cuts. With `known`, a size that may vary is declared as dynamic."""
    homes: list[Home] = [tied.get(key_of(names), "both") for names in graph.writes]
    if set(homes) <= {"both"}:
        return [Piece(whole(graph, values).model, "both")]
    shared = _shape_arithmetic(graph, homes)
    turns: list[int] = []
    for i, home in enumerate(homes):
        turn = max((turns[parent] for parent in graph.parents(i)), default=0)
        turns.append(turn if i in shared else turn + (_TURNS.index(home) - turn) % len(_TURNS))
    placed = sorted((i for i in range(len(homes)) if i not in shared), key=turns.__getitem__)
    groups = [(home, list(nodes)) for home, nodes in groupby(placed, homes.__getitem__)]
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
        follows = node.op_type in ops.READS_SHAPE_ONLY or (
            graph.static.issuperset(graph.writes[i]) and shared.issuperset(graph.parents(i))
        )
        if follows and homes[i] == "both" and graph.output_names.isdisjoint(graph.writes[i]):
            shared.add(i)
    return shared


def _piece(
    graph: Graph, nodes: set[int], outputs: list[str], values: Mapping[str, Held], known: Callable[[], Known] | None
) -> onnx.ModelProto:
    computed = {name for name, i in graph.producer.items() if i not in graph.literals}
    model = cut(graph, nodes, values, outputs, fed=computed).model
    for entry in (*model.graph.input, *model.graph.output):
        if entry.name in graph.output_names and entry in model.graph.output:
            entry.CopyFrom(next(own for own in graph.model.graph.output if own.name == entry.name))
        elif known and entry.name in computed:
            for axis, dim in enumerate(entry.type.tensor_type.shape.dim):
                if known().size(entry.name, axis) is None:
                    source = graph.producer[entry.name]
                    dim.dim_param = f"cut_{source}_{graph.writes[source].index(entry.name)}_{axis}"
    for name in _HEADER:
        setattr(model, name, getattr(graph.model, name))
    model.graph.name = graph.model.graph.name or model.graph.name
    model.metadata_props.extend(graph.model.metadata_props)
    return model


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
class Ran:
    values: Outputs  # the inputs, and the outputs of each part that ran
    steps: list[tuple[Spec, Case]] = field(default_factory=list)
    failure: Failure | None = None


@dataclass(frozen=True)
class Program:
    pieces: Sequence[Piece]
    folder: Path
    pair: Pair

    @cached_property
    def _seeded(self) -> list[onnx.ModelProto | None]:
        return [_seeded(piece.model) for piece in self.pieces]

    def run(self, side: Side, feeds: Feeds) -> Ran:
        """Parts that are not tied to a side run on `side`."""
        ran = Ran(dict(feeds))
        for piece, seeded in zip(self.pieces, self._seeded, strict=True):
            spec = self.pair.spec(side if piece.home == "both" else piece.home)
            case = Case(seeded or piece.model, {name: ran.values[name] for name in piece.inputs}, self.folder)
            result = self.pair.runner.run(spec, case, reuse=seeded is None)
            ran.steps.append((spec, case))
            if result.failure:
                ran.failure = result.failure
                break
            ran.values |= result.outputs
        return ran


def _seeded(model: onnx.ModelProto) -> onnx.ModelProto | None:
    """A copy whose random ops draw the same on each new compile. None for a model without any."""
    if not any(node.op_type in ops.RANDOM for node in walk.nested_nodes(model.graph.node)):
        return None
    copy = walk.copy_of(model)
    for node in walk.nested_nodes(copy.graph.node):
        if node.op_type in ops.RANDOM and all(attribute.name != "seed" for attribute in node.attribute):
            node.attribute.append(helper.make_attribute("seed", float(zlib.crc32(node.output[0].encode()) >> 12)))
    return copy
