"""Measures each tensor: between the sides, and on each side against its node run again on that side's inputs."""

from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from bisect_nn.commands.compare.results import Row
from bisect_nn.core.metrics import measure
from bisect_nn.core.results import Node, SideName
from bisect_nn.core.store import TENSOR, LazyValue, Values, fetch, fetch_tensor, identity
from bisect_nn.core.tolerance import Tolerance, compare, error_of, errors_between
from bisect_nn.graph.index import Graph, Nodes
from bisect_nn.graph.scores import same_winners
from bisect_nn.onnx_search.probe.recording import Recording
from bisect_nn.onnx_search.probe.replay import replay
from bisect_nn.workers.runner import Runner

# How much better the next tensors must fit without a tensor than with it, to show that they did not come from it.
MUCH_BETTER = 2.0
# Other frameworks seldom have a tensor for these.
_MADE_BY_EXPORTERS = ("QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear")


def span_of(graph: Graph, tensor: str, given: Container[str]) -> Nodes:
    """Without the nodes that only prepare weights."""
    found = {graph.producer[tensor]}
    pending = list(found)
    while pending:
        for name in graph.reads[pending.pop()]:
            maker = graph.producer.get(name)
            if maker is not None and maker not in found and name not in given and name not in graph.constant:
                found.add(maker)
                pending.append(maker)
    return tuple(sorted(found))


def entrances(graph: Graph, span: Nodes) -> tuple[str, ...]:
    """The tensors that a span starts from."""
    own = {name for node in span for name in graph.writes[node]}
    read = dict.fromkeys(name for node in span for name in graph.reads[node])
    return tuple(name for name in read if name not in own and name not in graph.constant)


def next_given(graph: Graph, tensor: str, given: Container[str]) -> list[str]:
    """The given tensors whose spans start from this one."""
    found, seen, pending = list[str](), {tensor}, [tensor]
    while pending:
        for name in (name for node in graph.consumers.get(pending.pop(), ()) for name in graph.writes[node]):
            if name not in seen and name not in graph.static:
                seen.add(name)
                (found if name in given else pending).append(name)
    return found


def halving_tensors(graph: Graph, span: Nodes, useless: Container[str]) -> tuple[str, ...]:
    """The fewest tensors that cut a span in two near its middle. With them, only one half can hold the error."""

    def cost(cut: tuple[int, Sequence[str]]) -> tuple[bool, bool, bool, int, float]:
        position, names = cut
        off_centre = abs(position / len(nodes) - 0.5)
        is_rare = any(graph.nodes[graph.producer[name]].op_type in _MADE_BY_EXPORTERS for name in names)
        return any(name in useless for name in names), off_centre > 0.2, is_rare, len(names), off_centre

    # Shapes are replayed from the tensors that they are read from, and would cross every cut.
    nodes = [node for node in span if not graph.static.issuperset(graph.writes[node])]
    nodes = nodes if len(nodes) > 1 else list(span)
    best = min(_cuts(graph, nodes), key=cost, default=(0, ()))
    return tuple(name for name in best[1] if name not in useless)


def _cuts(graph: Graph, nodes: Sequence[int]) -> Iterator[tuple[int, tuple[str, ...]]]:
    """After each number of nodes, the tensors that they have made and later ones still read."""
    last_read = {name: k for k, node in enumerate(nodes) for name in graph.reads[node]}
    live: tuple[str, ...] = ()
    for k, node in enumerate(nodes[:-1]):
        live = tuple(name for name in (*live, *graph.writes[node]) if last_read.get(name, -1) > k)
        if live:
            yield k + 1, live


@dataclass(frozen=True)
class LocalError:
    error: float
    is_over: bool
    replayed: LazyValue
    span: Nodes


class LocalErrors:
    def __init__(
        self, graph: Graph, given: Mapping[str, LazyValue], runner: Runner, recording: Recording, tolerance: Tolerance
    ) -> None:
        self.graph, self.runner, self.believed, self.tolerance = graph, runner, recording.runner, tolerance
        self.given = dict(given)
        nodes = [i for i in graph.operators if i not in graph.random]
        made = [name for i in nodes for name in graph.used_writes(i)]
        if all(name in given and identity(given[name]) == identity(recording.values.get(name)) for name in made):
            self.found = {name: LocalError(0.0, False, given[name], span_of(graph, name, given)) for name in made}
        else:  # it is not the recording itself
            self.found = self._replay(nodes)
        self.misnamed: list[str] = []

    def _replay(self, nodes: Sequence[int]) -> dict[str, LocalError]:
        found = {}
        for _, replayed in replay(self.graph, nodes, self.given, self.runner, self.believed):
            for name, value in replayed.items():
                error = error_of(value, self.given[name])
                is_over = bool(error) and compare(name, value, self.given[name], self.tolerance) is not None
                found[name] = LocalError(error, is_over, value, span_of(self.graph, name, self.given))
        return found

    def drop_misnamed(self) -> None:
        """An exporter may fold BatchNormalization into a Conv and keep the Conv's name, which then means two values.

        A side's next tensors follow from a tensor that is really wrong. From a misnamed one they do not, and they
        follow better from the tensors before it.
        """
        varying = [i for i, names in enumerate(self.graph.writes) if not self.graph.constant.issuperset(names)]
        for name in [name for name in self.found if name not in self.graph.output_names]:
            following = next_given(self.graph, name, self.found) if self.found[name].is_over else []
            if not following or not all(self.found[each].is_over for each in following):
                continue
            value = self.given.pop(name)
            spans = {node for each in following for node in span_of(self.graph, each, self.given)}
            without = self._replay(sorted(spans.union(self.graph.all_ancestors(spans, varying)) - self.graph.random))
            if all(each in without and self._fits_better(each, without[each]) for each in following):
                self.misnamed.append(name)
                self.found |= {each: without[each] for each in following}
                del self.found[name]
            else:
                self.given[name] = value

    def _fits_better(self, name: str, without: LocalError) -> bool:
        before, after = (_mean_error(local.replayed, self.given[name]) for local in (self.found[name], without))
        return after * MUCH_BETTER < before


def _mean_error(a: LazyValue, b: LazyValue) -> float:
    """Unlike the largest error, it is not swayed by a few flipped ties."""
    if not isinstance(a, TENSOR) or not isinstance(b, TENSOR) or a.shape != b.shape or not a.size:
        return float("inf")
    errors = errors_between(fetch_tensor(a), fetch_tensor(b))
    return float("inf") if errors.nonfinite is not None else float(errors.absolute.mean(dtype=np.float64))


def row_of(name: str, node: Node | None, held_a: LazyValue, held_b: LazyValue, tolerance: Tolerance) -> Row:
    a, b = fetch(held_a), fetch(held_b)
    difference = compare(name, a, b, tolerance)
    is_layout = difference is not None and difference.kind in ("shape", "dtype")
    row = Row(
        tensor=name,
        node=node,
        shape=a.shape if isinstance(a, np.ndarray) else (),
        dtype=a.dtype.name if isinstance(a, np.ndarray) else "sequence",
        accumulated_error=error_of(a, b),
        share_over_tolerance=0.0 if difference is None else 1.0 if is_layout else difference.count / difference.size,
        metrics=None,
        note=f"{difference.kind} {difference.a} against {difference.b}" if difference and is_layout else "",
    )
    if not isinstance(a, np.ndarray) or not isinstance(b, np.ndarray) or "O" in a.dtype.kind + b.dtype.kind:
        return row
    return replace(row, metrics=measure(a, b)) if a.shape == b.shape else row


def top1_agreement(graph: Graph, a: Values, b: Values) -> dict[str, float]:
    tensors = (name for name in a if isinstance(a[name], TENSOR) and isinstance(b[name], TENSOR))
    rows = {name: same_winners(graph, name, fetch_tensor(a[name]), fetch_tensor(b[name])) for name in tensors}
    return {name: sum(same) / len(same) for name, same in rows.items() if same}


def with_local(row: Row, sides: Mapping[SideName, LocalErrors]) -> Row:
    for side, errors in sides.items():
        if row.tensor in errors.misnamed:
            return replace(row, misnamed=True, note=f"on side {side} the name stands for another value")
    a, b = sides["a"].found.get(row.tensor), sides["b"].found.get(row.tensor)
    known = [local for local in (a, b) if local]
    if not known:
        return row
    # When both sides part from the replay and still agree, the believed side is the odd one out.
    is_shared = len(known) == 2 and all(local.is_over for local in known) and not row.share_over_tolerance
    worse = max(reversed(known), key=lambda local: local.error)
    return replace(
        row,
        local_error=worse.error,
        local_error_a=a.error if a else None,
        local_error_b=b.error if b else None,
        nodes_replayed=len(worse.span),
        divergent=any(local.is_over for local in known) and not is_shared,
        note=row.note or ("the sides agree, and both differ from an unoptimised run of the node" if is_shared else ""),
    )
