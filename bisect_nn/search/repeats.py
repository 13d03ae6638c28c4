"""Finds where a trace does again what it did in an earlier layer."""

from dataclasses import replace
from itertools import groupby

from bisect_nn.core.results import CodeLine
from bisect_nn.core.trace import Trace

REPEATED_OPS = 3


def repeats_of(trace: Trace, name: str, by_turn: bool) -> list[str]:
    """The later tensors that are made as this one is: by the same last few ops, at the same lines.

    A module may run those twice, as for queries and then keys. With `by_turn`, only the same turn counts.
    """

    def making(op: int) -> list[CodeLine]:
        """Only the latest parent counts, since another may lie outside the layer."""
        ops = [op]
        while len(ops) < REPEATED_OPS and (parents := trace.parents(ops[-1])):
            ops.append(max(parents))
        return [replace(trace.line(k), module="") for k in ops]

    own = trace.producer[name]
    place, made, later = trace.writes[own].index(name), making(own), trace.ops_after([name])
    alike = [k for k, op in enumerate(trace.ops) if op.where.position == made[0].position and making(k) == made]
    calls = [list(ops) for _, ops in groupby(alike, lambda op: trace.line(op).module)]
    if by_turn and calls[1:]:
        turn = next(ops.index(own) for ops in calls if own in ops)
        return [trace.writes[ops[turn]][place] for ops in calls if ops[turn:] and ops[turn] > own]
    return [trace.writes[op][place] for op in sorted({*alike}.intersection(later))]
