"""One run of a model on one side: its ops in order, and the value of each tensor."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from bisect_nn.core.results import CodeLine, Failure
from bisect_nn.core.store import LazyValue, Values
from bisect_nn.core.topology import Topology


@dataclass(frozen=True)
class Op:
    reads: tuple[str, ...]
    writes: tuple[str, ...]
    where: CodeLine  # with the op's kind
    statement: str = ""  # as Python, on sides whose ops can be cut out as source
    is_random: bool = False
    breaks_ties: bool = False  # in any way that it likes, so another side may pick other ones of equal values
    is_view: bool = False  # its result shares memory with what it reads
    changes: tuple[str, ...] = ()  # what it writes into

    @property
    def signature(self) -> tuple[CodeLine, str]:
        """What is equal for the same call in two runs."""
        return self.where, re.sub(r"\b[twx]\d+\b|\bobjects\[\d+\]", "", self.statement)


@dataclass(frozen=True, eq=False)
class Trace(Topology):
    ops: tuple[Op, ...]
    inputs: tuple[str, ...]  # in the order of the sample's feeds
    outputs: tuple[str, ...]  # in the order of the side's outputs
    weights: Mapping[str, str] = field(default_factory=dict)  # each with the user's name for it, if it has one
    values: Values = field(default_factory=dict)  # less what follows from a failure
    failures: Mapping[str, Failure] = field(default_factory=dict)  # under each result that an op could not give

    def __post_init__(self) -> None:
        object.__setattr__(self, "reads", [op.reads for op in self.ops])
        object.__setattr__(self, "writes", [op.writes for op in self.ops])

    @cached_property
    def constant(self) -> set[str]:
        """The tensors that follow from the weights alone."""
        known = set(self.weights)
        for op in self.ops:
            if not op.is_random and known.issuperset(op.reads):
                known.update(op.writes)
        return known

    @cached_property
    def views_of_weights(self) -> set[str]:
        """With the weights themselves."""
        known = set(self.weights)
        for op in self.ops:
            if op.is_view and not op.changes and known.issuperset(op.reads):
                known.update(op.writes)
        return known

    @property
    def output_values(self) -> list[LazyValue]:
        return [self.values[name] for name in self.outputs]

    def holding(self, results: Mapping[str, "LazyValue | Failure"], outputs: Sequence[str] = ()) -> "Trace":
        """A copy with these results, and perhaps other outputs."""
        values = {name: each for name, each in results.items() if not isinstance(each, Failure)}
        failures = {name: each for name, each in results.items() if isinstance(each, Failure)}
        return replace(self, values=values, failures=failures, outputs=tuple(outputs) or self.outputs)

    def line(self, op: int) -> CodeLine:
        return self.ops[op].where

    def line_of(self, tensor: str) -> CodeLine:
        return self.line(self.producer[tensor])

    def first_line(self, ops: Sequence[int]) -> CodeLine:
        """The line of the first of these ops that computes. A view is named only if there is nothing else."""
        listed = [self.ops[k] for k in ops]
        return next((op for op in listed if op.changes or not op.is_view), listed[0]).where

    def with_views(self, ops: Iterable[int]) -> set[int]:
        """Adds the views through which these ops' writes reach the tensors behind them."""
        found = set(ops)
        pending = [k for k in found if self.ops[k].is_view and len(self.reads[k]) > 1 and not self.ops[k].changes]
        while pending:
            parents = [k for k in self.parents(pending.pop()) if self.ops[k].is_view]
            pending += parents
            found.update(parents)
        return found

    def leading_to(self, last: int, among: Iterable[int]) -> tuple[int, ...]:
        """The op `last`, and those of `among` that it depends on."""
        return tuple(sorted([last, *self.ancestors(last, self.with_views([*among, last]))]))
