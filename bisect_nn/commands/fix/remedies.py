"""Lists what might cure one place, least invasive first. A remedy inside a body is a patch of the node around it."""

import traceback
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import onnx

from bisect_nn.commands.fix.building import NotApplicable, require
from bisect_nn.commands.fix.known import Knowledge, Pins
from bisect_nn.commands.fix.parts import Feeds
from bisect_nn.commands.fix.patch import Patch, key_of, patched
from bisect_nn.commands.fix.rewrites import neutral
from bisect_nn.commands.fix.rewrites.table import REWRITES
from bisect_nn.commands.fix.site import Rewrite, Site
from bisect_nn.core.errors import Stuck
from bisect_nn.core.results import Node, SideName
from bisect_nn.core.store import fetch_tensor
from bisect_nn.graph import walk, weights
from bisect_nn.graph.bodies import bodies
from bisect_nn.graph.index import Graph, Nodes
from bisect_nn.graph.slicing import cut, declare
from bisect_nn.onnx_search.probe.pair import Pair

# A remedy may add this much, or a quarter of the model's weights if that is more.
LEAST_ALLOWED_BYTES = 512 << 10
# In a chain from a root to the node that raises, the nodes between only pass the fault on.
CHAIN_START = 3


@dataclass(frozen=True)
class Remedy:
    rewrite: Rewrite
    nodes: tuple[Node, ...]
    patches: tuple[Patch, ...]
    pins: Pins  # those that it needs, and those that were pinned before
    is_learnt: bool  # from the right side's answers, so it says nothing about which side that is


@dataclass(frozen=True)
class RemedyFinder:
    knowledge: Knowledge
    spent: Pins  # dims that are pinned already
    pair: Pair
    right: SideName
    is_chain: bool
    in_optimiser: bool
    first: str | None  # the name of a rewrite to try before the others
    _met_open_size: set[tuple[Rewrite, Nodes]] = field(default_factory=set, init=False)

    def at(self, place: Nodes, feeders: Nodes = ()) -> Iterator[Remedy]:
        """The remedies for one place. Those that need another dim pinned come last, fewest dims first."""
        costly, choices = [], sorted(self._choices(place, feeders), key=lambda choice: choice[0].name != self.first)
        for rewrite, nodes in choices:
            if remedy := self.build(rewrite, nodes):
                if remedy.pins == self.spent:
                    yield remedy
                else:
                    costly.append(remedy)
        if not self.knowledge.pinnable <= self.spent:  # some take another form at a fixed size
            fixed = (self.build(*choice, may_pin=True) for choice in choices if choice in self._met_open_size)
            costly += [remedy for remedy in fixed if remedy and remedy.pins != self.spent]
        yield from sorted(costly, key=lambda remedy: len(remedy.pins))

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

    def build(self, rewrite: Rewrite, nodes: Nodes, may_pin: bool = False) -> Remedy | None:
        graph = self.knowledge.graph
        sites = [Site(self.knowledge, index, self.spent, partial(self._evaluate, index), may_pin) for index in nodes]
        try:
            patches = tuple(rewrite.apply(site) for site in sites)
        except NotApplicable:
            return None
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError):
            # A node in a form that one rewrite did not foresee must not cost the user the others.
            with self.pair.runner.log.open("a", encoding="utf-8") as log:
                log.write(f"bisect-nn: the rewrite {rewrite.name} could not be built:\n{traceback.format_exc()}")
            return None
        finally:
            if any(site.met_open_size for site in sites):
                self._met_open_size.add((rewrite, nodes))
        allowed = max(LEAST_ALLOWED_BYTES, sum(map(weights.length, graph.initializers.values())) // 4)
        if sum(patch.bytes for patch in patches) > allowed:
            return None
        facts = frozenset(fact for site in sites for fact in site.facts)
        if (pins := self.knowledge.pins_for(facts, self.spent)) is None:
            return None
        return Remedy(rewrite, graph.describe(nodes), patches, pins, any(site.has_learnt for site in sites))

    def _evaluate(self, index: int, first: np.ndarray) -> np.ndarray:
        graph = self.knowledge.graph
        source, result = graph.nodes[index].input[0], graph.nodes[index].output[0]
        case = cut(graph, [index], {**self.knowledge.values, source: first}, [result], [source], typed_outputs=False)
        ran = self.pair.run(self.right, case)
        require(ran.failure is None)
        return fetch_tensor(ran.outputs[result])


def suspects_in(chain: Sequence[int]) -> Nodes:
    return tuple(dict.fromkeys([*chain[:CHAIN_START], chain[-1]]))


def places_of(graph: Graph, nodes: Sequence[Node]) -> Iterator[Nodes]:
    """Where these nodes stand in the graph. For nodes inside a body, that is each node that holds or calls it."""
    if len(nodes[0].inside) <= len(graph.inside):
        if all(key_of(node.outputs) in graph.producer for node in nodes):
            yield tuple(sorted(graph.producer[key_of(node.outputs)] for node in nodes))
        return
    for i, owner in enumerate(graph.nodes):
        held = (node for node in graph.unfolded([owner]) if node is not owner)
        if any((node.op_type, tuple(node.output)) == (nodes[0].op_type, nodes[0].outputs) for node in held):
            yield (i,)


def remedies_inside(outer: RemedyFinder, index: int, nodes: Sequence[Node]) -> Iterator[Remedy]:
    graph, pair = outer.knowledge.graph, outer.pair
    owner = graph.nodes[index]
    # With no step to run, a loop gives its first iteration only.
    for body, given in bodies(graph, index, outer.knowledge.values, lambda _: None) if walk.subgraphs(owner) else ():
        slot = next(k for k, a in enumerate(owner.attribute) if a.HasField("g") and a.g.node == body.model.graph.node)
        opened, feeds = _with_captures_fed(body, given, graph)
        for place in places_of(opened, nodes):
            try:
                values = pair.believed.record(opened, feeds, pair.runner).values
            except Stuck:
                continue
            knowledge = Knowledge(opened, values, (), outer.knowledge.pinnable, outer.knowledge)
            inner, is_deeper = replace(outer, knowledge=knowledge), len(nodes[0].inside) > len(opened.inside)
            for remedy in remedies_inside(inner, place[0], nodes) if is_deeper else inner.at(place):
                yield replace(remedy, patches=(_with_body(owner, slot, remedy.patches),))


def _with_captures_fed(opened: Graph, feeds: Feeds, outer: Graph) -> tuple[Graph, Feeds]:
    """An opened body holds captures that follow from shapes as constants, which they are at one size only."""
    model, names = walk.copy_of(opened.model), (opened.initializers.keys() & outer.consumers.keys()) - outer.constant
    fed = {name: opened.literal_value(name) for name in sorted(names)}
    walk.refill(model.graph.initializer, [tensor for name, tensor in opened.initializers.items() if name not in fed])
    model.graph.input.extend(declare(name, value) for name, value in fed.items())
    return Graph(model, opened.folder, opened.inside), {**feeds, **fed}


def _with_body(owner: onnx.NodeProto, slot: int, patches: Sequence[Patch]) -> Patch:
    """The new constants go to the top level, where a body can read them in every IR version."""
    node, holder = onnx.NodeProto(), onnx.ModelProto(ir_version=onnx.IR_VERSION, graph=owner.attribute[slot].g)
    node.CopyFrom(owner)
    node.attribute[slot].g.CopyFrom(patched(holder, [replace(patch, constants=()) for patch in patches]).graph)
    return Patch(key_of(owner.output), (node,), tuple(tensor for patch in patches for tensor in patch.constants))
