"""Says at which node of a repro the fault begins, and which of the backend's code handles that."""

from contextlib import suppress
from dataclasses import dataclass

import onnx

from bisect_nn.backends.abilities import FindsRoots, Followable
from bisect_nn.backends.spec import Spec
from bisect_nn.core.errors import Stuck
from bisect_nn.core.results import Failure, Source
from bisect_nn.graph.case import Case
from bisect_nn.graph.index import Graph
from bisect_nn.graph.walk import opset_of
from bisect_nn.onnx_search.probe.pair import Outcome, Pair
from bisect_nn.onnx_search.probe.recording import Recording, expose
from bisect_nn.onnx_search.probe.roots import RUN_TIME_SHAPE, ImportTrace, Root, follow_import


@dataclass(frozen=True)
class Chain:
    """How a failure of several nodes comes about: by a loss further up, or by an operand of an unusual form."""

    raising: onnx.NodeProto
    roots: tuple[Root, ...]
    root_node: onnx.NodeProto  # the raising one, when no other is at fault
    operands: tuple[tuple[int, str], ...]  # the slots and forms of the unusual ones

    @property
    def bug(self) -> tuple[object, ...]:
        """A key that is equal for one bug in any model."""
        return self.roots[0].bug if self.roots else (self.raising.op_type, *self.operands)

    def goes_on_in(self, shorter: "Chain | None") -> bool:
        if shorter is None or shorter.raising.op_type != self.raising.op_type:
            return False
        own, theirs = ({root.bug for root in chain.roots} for chain in (self, shorter))
        return bool(own) == bool(theirs) and theirs <= own and set(shorter.operands) <= set(self.operands)


def trace_of(case: Case, spec: Spec, pair: Pair) -> ImportTrace | None:
    if not isinstance(spec.backend, Followable) or len(case.operators) < 2:
        return None
    graph = Graph(case.model, case.folder)
    with suppress(Stuck):
        # The side at fault cannot vouch for a model that the others refuse.
        others = [each for each in pair.believed.specs if each != spec]
        values, _ = expose(graph, graph.operators, case.feeds, pair.runner, others)
        return follow_import(graph, graph.operators, Recording(values, others[0], False), pair.runner, spec)
    return None


def chain_of(case: Case, spec: Spec, pair: Pair) -> Chain | None:
    """The chain that leads to a case's failure on this side, if there is one."""
    if (trace := trace_of(case, spec, pair)) is None:
        return None
    nodes, roots, operands = trace.graph.nodes, tuple(trace.roots(trace.raising)), trace.unusual_inputs(trace.raising)
    root = roots[0].node if roots else trace.raising
    return Chain(nodes[trace.raising], roots, nodes[root], operands) if roots or operands else None


def root_without_chain(outcome: Outcome, spec: Spec | None, pair: Pair) -> onnx.NodeProto | None:
    """The root: a lone node, the one that the importer raises at, or the first whose result it has wrong."""
    if len(operators := outcome.case.operators) == 1:
        return operators[0]
    if spec and isinstance(spec.backend, FindsRoots):
        name = pair.runner.ask_about(spec, "root_in", outcome.case)
        return next((node for node in operators if name in node.output), None)
    if spec is None or (trace := trace_of(outcome.case, spec, pair)) is None:
        return None
    wrong = trace.first_wrong()
    return trace.graph.nodes[trace.raising] if trace.errors else trace.graph.nodes[wrong.node] if wrong else None


def source_of(
    spec: Spec, failure: Failure | None, root: onnx.NodeProto | None, chain: Chain | None, case: Case, pair: Pair
) -> Source | None:
    """The line that raised, unless a root further up could have done better. Else the code that imports the root."""
    is_above = chain is not None and bool(chain.roots) and chain.roots[0].loss != RUN_TIME_SHAPE
    if failure and not is_above and (raised := spec.raised_at(failure)):
        return raised
    node = root if chain is None or is_above else chain.raising
    if node and any((f.domain, f.name) == (node.domain, node.op_type) for f in case.model.functions):
        return None  # a call is inlined, and has no converter
    return node and pair.runner.converter(spec, node.op_type, opset_of(case.model))
