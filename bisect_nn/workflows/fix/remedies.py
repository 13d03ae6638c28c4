"""Lists what might cure one place, least invasive first. A remedy inside a body is a patch of the node around it."""

import traceback
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import onnx

from bisect_nn.errors import Stuck
from bisect_nn.graph import walk, weights
from bisect_nn.graph.bodies import bodies
from bisect_nn.graph.index import Graph, Nodes
from bisect_nn.graph.slicing import cut
from bisect_nn.probe.pair import Pair
from bisect_nn.results import Node, Side
from bisect_nn.tensors.store import fetch_tensor, tensors_in
from bisect_nn.workflows.fix.known import Fact, Knowledge, Pins
from bisect_nn.workflows.fix.patch import Patch, key_of, patched
from bisect_nn.workflows.fix.rewrites import REWRITES, neutral
from bisect_nn.workflows.fix.site import NotApplicable, Rewrite, Site, require

# A remedy may add this much, or a quarter of the model's weights if that is more.
LEAST_ALLOWED_BYTES = 512 << 10
# In a chain from a root to the node that raises, the nodes between only pass the fault on.
CHAIN_START = 3


@dataclass(frozen=True)
class Remedy:
    rewrite: Rewrite
    nodes: tuple[Node, ...]
    patches: tuple[Patch, ...]
    facts: frozenset[Fact]
    pins: Pins
    is_learnt: bool  # from the right side's answers, so it says nothing about which side that is


@dataclass(frozen=True)
class Remedies:
    knowledge: Knowledge
    spent: Pins  # dims that are pinned already
    pair: Pair
    right: Side
    is_chain: bool
    in_optimiser: bool
    first: str | None  # the name of a rewrite to try before the others

    def at(self, place: Nodes, feeders: Nodes = ()) -> Iterator[Remedy]:
        """Those that need another dim pinned come last, fewest dims first."""
        costly = []
        for rewrite, nodes in sorted(self._choices(place, feeders), key=lambda choice: choice[0].name != self.first):
            if remedy := self.build(rewrite, nodes):
                if remedy.pins <= self.spent:
                    yield remedy
                else:
                    costly.append(remedy)
        yield from sorted(costly, key=lambda remedy: len(remedy.pins - self.spent))

    def _choices(self, place: Nodes, feeders: Nodes) -> Iterator[tuple[Rewrite, Nodes]]:
        graph = self.knowledge.graph
        suspects = suspects_in(place) if self.is_chain else place
        written = {name for i in place for name in graph.writes[i]}
        # A lone node can only be fused with its constants.
        edges = [
            (i, k) for i in suspects for k, x in enumerate(graph.nodes[i].input) if x in written or len(place) == 1
        ]
        barriers = [(neutral.separate(k, kind), (i,)) for kind in neutral.NEUTRAL_OPS for i, k in edges]
        yield from barriers if self.in_optimiser else ()
        static = tuple(i for i in place if graph.static.issuperset(graph.writes[i]))
        direct = tuple(i for i in feeders if not set(place).isdisjoint(graph.children(i)))
        groups = [*((i,) for i in (*static, *direct)), direct, (*direct, *static)]
        yield from ((neutral.fold, nodes) for nodes in dict.fromkeys(groups) if nodes)
        for rewrite in REWRITES:
            yield from ((rewrite, (i,)) for i in (*suspects, *feeders[:CHAIN_START]) if rewrite.suits(graph.nodes[i]))
        yield from barriers if len(place) > 1 and not self.in_optimiser else ()

    def build(self, rewrite: Rewrite, nodes: Nodes) -> Remedy | None:
        graph = self.knowledge.graph
        sites = [Site(self.knowledge, index, partial(self._evaluate, index)) for index in nodes]
        try:
            patches = tuple(site.patch(rewrite.build(site)) for site in sites)
        except NotApplicable:
            return None
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError):
            # A node in a form that one rewrite did not foresee must not cost the user the others.
            with self.pair.runner.log.open("a", encoding="utf-8") as log:
                log.write(f"bisect-nn: the rewrite {rewrite.name} could not be built:\n{traceback.format_exc()}")
            return None
        allowed = max(LEAST_ALLOWED_BYTES, sum(map(weights.length, graph.initializers.values())) // 4)
        if sum(patch.bytes for patch in patches) > allowed:
            return None
        facts = frozenset(fact for site in sites for fact in site.facts)
        if (pins := self.knowledge.pins_for(facts, self.spent)) is None:
            return None
        return Remedy(rewrite, graph.describe(nodes), patches, facts, pins, any(site.has_learnt for site in sites))

    def _evaluate(self, index: int, first: np.ndarray) -> np.ndarray:
        graph = self.knowledge.graph
        source, result = graph.nodes[index].input[0], graph.nodes[index].output[0]
        ran = self.pair.run(
            self.right,
            cut(graph, [index], {**self.knowledge.values, source: first}, [result], [source], typed_outputs=False),
        )
        require(ran.failure is None)
        return fetch_tensor(ran.outputs[result])


def suspects_in(chain: Sequence[int]) -> Nodes:
    return tuple(dict.fromkeys([*chain[:CHAIN_START], chain[-1]]))


def places_of(graph: Graph, nodes: Sequence[Node]) -> Iterator[Nodes]:
    """For nodes inside a body, each node of this graph that holds or calls it."""
    if len(nodes[0].inside) <= len(graph.inside):
        if all(key_of(node.outputs) in graph.producer for node in nodes):
            yield tuple(sorted(graph.producer[key_of(node.outputs)] for node in nodes))
        return
    for i, owner in enumerate(graph.nodes):
        held = (node for node in graph.unfolded([owner]) if node is not owner)
        if any((node.op_type, tuple(node.output)) == (nodes[0].op_type, nodes[0].outputs) for node in held):
            yield (i,)


def remedies_inside(outer: Remedies, index: int, nodes: Sequence[Node]) -> Iterator[Remedy]:
    graph, pair = outer.knowledge.graph, outer.pair
    owner = graph.nodes[index]
    # With no step to run, a loop gives its first iteration only.
    for opened, feeds in bodies(graph, index, outer.knowledge.values, lambda _: None) if walk.subgraphs(owner) else ():
        slot = next(k for k, a in enumerate(owner.attribute) if a.HasField("g") and a.g.node == opened.model.graph.node)
        body = owner.attribute[slot].g
        for entry in body.input:  # a carried value may have another shape in each iteration
            for dim in opened.inputs[entry.name].type.tensor_type.shape.dim:
                dim.Clear()
        for place in places_of(opened, nodes):
            try:
                values = pair.believed.record(opened, feeds, pair.runner).values
            except Stuck:
                continue
            inner = replace(outer, knowledge=Knowledge(opened, values, ()))
            is_deeper = len(nodes[0].inside) > len(opened.inside)
            for remedy in remedies_inside(inner, place[0], nodes) if is_deeper else inner.at(place):
                own = {name for name, _ in remedy.facts if not _is_literal(name, opened, graph)}
                facts = _facts_of_captures(outer.knowledge, body) if own else frozenset()
                if (pins := outer.knowledge.pins_for(facts, outer.spent)) is not None:
                    patch = _with_body(owner, slot, remedy.patches)
                    yield replace(remedy, patches=(patch,), facts=facts, pins=pins)


def _is_literal(name: str, opened: Graph, outer: Graph) -> bool:
    """An opened body also holds, as constants, captures that follow from shapes."""
    if name in outer.producer:
        return name in outer.constant
    return name in opened.initializers or opened.producer.get(name) in opened.literals


def _facts_of_captures(knowledge: Knowledge, body: onnx.GraphProto) -> frozenset[Fact]:
    """What the opened body took for granted of the graph around it."""
    facts: set[Fact] = set()
    for name in walk.captures(body):
        if name in knowledge.graph.static:
            facts.add((name, None))
        else:
            facts |= {(name, k) for tensor in tensors_in(knowledge.values[name]) for k in range(len(tensor.shape))}
    return frozenset(facts)


def _with_body(owner: onnx.NodeProto, slot: int, patches: Sequence[Patch]) -> Patch:
    """The new constants go to the top level, where a body can read them in every IR version."""
    node, holder = onnx.NodeProto(), onnx.ModelProto(ir_version=onnx.IR_VERSION, graph=owner.attribute[slot].g)
    node.CopyFrom(owner)
    node.attribute[slot].g.CopyFrom(patched(holder, [replace(patch, constants=()) for patch in patches]).graph)
    return Patch(key_of(owner.output), (node,), tuple(tensor for patch in patches for tensor in patch.constants))
