"""Cuts a few operations out of an eager run, and takes them along the same route as the module."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from bisect_nn.backends.spec import Spec
from bisect_nn.core.store import LazyValue, fetch_tensor
from bisect_nn.pytorch.flow import Excerpt, Raised
from bisect_nn.pytorch.programs import Eager, Values, entries
from bisect_nn.pytorch.routes import DirectRoute, Outputs, Route, eager_outputs, open_route
from bisect_nn.pytorch.source import excerpt_of
from bisect_nn.workers.runner import Runner

_NAME = re.compile(r"\b[twx]\d+\b")


def leading_to(eager: Eager, last: int, among: Iterable[int]) -> tuple[int, ...]:
    return tuple(sorted([last, *eager.graph.ancestors(last, with_views(eager, [*among, last]))]))


def with_views(eager: Eager, operations: Iterable[int]) -> set[int]:
    """A write through a view reaches the tensor behind it only if the views are made in the excerpt too."""
    found, listed = set(operations), eager.flow.operations
    pending = [k for k in found if listed[k].is_alias and len(listed[k].reads) > 1 and not listed[k].changes]
    while pending:
        parents = [k for k in eager.graph.parents(pending.pop()) if listed[k].is_alias]
        pending += parents
        found.update(parents)
    return found


@dataclass(frozen=True, eq=False)
class Trial:
    """An excerpt with the exporter's options for it."""

    eager: Eager
    operations: tuple[int, ...]
    host: Any  # of the whole module
    runner: Runner
    side: Spec
    options: Mapping[str, Any]
    exported_at: Eager | None = None  # a run at other sizes, when the excerpt has dynamic dims
    _routes: dict[bool, Route | Raised] = field(default_factory=dict, init=False)

    @cached_property
    def names(self) -> dict[str, str]:
        """The excerpt's name for each tensor that it reads from outside, or writes. They say nothing of the model."""
        listed, graph = [self.eager.flow.operations[k] for k in self.operations], self.eager.graph
        written = [name for each in listed for name in each.writes]
        read = [name for name in dict.fromkeys(name for each in listed for name in each.reads) if name not in written]
        groups = {"x": [n for n in read if n not in graph.constant], "w": [n for n in read if n in graph.constant]}
        return {name: f"{p}{k}" for p, names in (groups | {"t": written}).items() for k, name in enumerate(names)}

    @cached_property
    def results(self) -> list[str]:
        """What the rest of the model reads, in the eager run's names."""
        graph, inside = self.eager.graph, set(self.operations)
        written = [name for k in self.operations for name in graph.used_writes(k)]
        return [name for name in written if inside.isdisjoint(graph.consumers.get(name, ()))]

    @cached_property
    def excerpt(self) -> Excerpt:
        listed, names = [self.eager.flow.operations[k] for k in self.operations], self.names
        inputs, weights = (tuple(new for new in names.values() if new[0] == kind) for kind in "xw")
        changed = {self._behind(name) for each in listed for name in each.changes}
        lines = [f"{name} = self.{name}" for name in weights]
        lines += [f"{new} = {new}.clone()" for old, new in names.items() if old in changed and new[0] != "t"]
        lines += [_NAME.sub(lambda match: names.get(match[0], match[0]), each.statement) for each in listed]
        outputs = tuple(names[name] for name in self.results) or inputs
        lines.append(f"return {', '.join(outputs)}")
        head = f"class Repro(torch.nn.Module):\n    def forward({', '.join(('self', *inputs))}):\n"
        return Excerpt(head + "".join(f"        {line}\n" for line in lines), inputs, weights, outputs)

    def _behind(self, name: str) -> str:
        while (k := self.eager.graph.producer.get(name)) in self.operations and self.eager.flow.operations[k].is_alias:
            name = self.eager.flow.operations[k].reads[0]
        return name

    def values(self, source: Values | None = None) -> dict[str, LazyValue]:
        """Of its inputs and weights."""
        own = {**self.eager.values, **(source or {})}
        return {new: own[old] for old, new in self.names.items() if new[0] != "t"}

    def feeds(self, source: Values | None = None) -> dict[str, LazyValue]:
        return {name: value for name, value in self.values(source).items() if name in self.excerpt.inputs}

    @property
    def expected(self) -> list[LazyValue]:
        return [self.eager.values[name] for name in self.results] or list(self.feeds().values())

    def run_eagerly(self, source: Values | None = None, in_float64: bool = False) -> Outputs:
        return eager_outputs(self._taken(self.values(source)), self.feeds(source), self.runner, in_float64=in_float64)

    def route(self, optimised: bool = True) -> Route | Raised:
        """`optimised` is about the exporter's own optimiser."""
        example = self.exported_at.values if self.exported_at else None
        # A direct route runs whichever excerpt the host holds, so it is never kept.
        if (known := self._routes.get(optimised)) is None or isinstance(known, DirectRoute):
            host, changes = self._taken(self.values(example)), {} if optimised else self.unoptimising
            known = open_route(host, self.runner, self.side, self.feeds(example), len(self.expected), None, **changes)
        self._routes[optimised] = known
        return known

    @property
    def unoptimising(self) -> dict[str, bool]:
        return {"optimize" if self.options["dynamo"] else "do_constant_folding": False}

    def outputs(self, optimised: bool = True, spec: Spec | None = None, source: Values | None = None) -> Outputs:
        route = self.route(optimised)
        return route.failure if isinstance(route, Raised) else route.outputs(self.feeds(source), spec or route.believed)

    def _taken(self, values: Values) -> Any:
        self.host.take_excerpt(self.excerpt, entries(values, self.runner), dict(self.options))
        return excerpt_of(self.host)

    def with_dynamic_dims(self, example: Eager, other: Eager) -> "Trial | None":
        """Exported at the example's sizes, with the dims open that differ between these runs."""
        for run in example, other:
            listed = run.flow.operations
            own = self.eager.flow.operations
            if any(k >= len(listed) or listed[k].statement != own[k].statement for k in self.operations):
                return None  # sizes are spelled out in it
        shapes = [[fetch_tensor(v).shape for v in self.feeds(run.values).values()] for run in (example, other)]
        dims = [
            [f"d{a}_{b}" if a != b else None for a, b in zip(*pair, strict=True)] for pair in zip(*shapes, strict=True)
        ]
        if not any(map(any, dims)):
            return None
        axes = {
            name: [k for k, dim in enumerate(own) if dim] for name, own in zip(self.excerpt.inputs, dims, strict=True)
        }
        more = {"dynamic_shapes": dims} if self.options["dynamo"] else {"input_names": list(axes), "dynamic_axes": axes}
        return replace(self, options={**self.options, **more}, exported_at=example)
