"""Finds the lines behind a side that cannot be built."""

import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from bisect_nn.core.bisection import halve, minimise, shortest_prefix
from bisect_nn.core.results import CodeLine, Failure, Mismatch
from bisect_nn.search.excerpts import Excerpts
from bisect_nn.search.stages import Culprit, Stage

log = logging.getLogger(__name__)

MOST_SUSPECTS, MOST_REFUSED = 8, 16


class Refusals:
    def __init__(self, excerpts: Excerpts) -> None:
        self._excerpts, self._route, self._ops = excerpts, excerpts.route, excerpts.trace.ops

    def behind(self, failure: Failure) -> Culprit | None:
        """An error in the user's own frames is the capture's. A later step may quote the line, and its op."""
        mismatch, line = Mismatch(failure.kind, "b", failure=failure), failure.where
        if line and line.op is None:
            return self._in_the_capture(line, failure)
        log.info("the ops that the error names are tried alone")
        words = {word.strip("_") for word in re.findall(r"\w+", failure.message)}
        named = {op.signature: k for k, op in enumerate(self._ops) if op.where.short_op.strip("_") in words}
        at_line = [k for k, op in enumerate(self._ops) if line and op.where.position == line.position]
        fails = partial(self._fails, failure)
        alone = next((k for k in [*at_line[::-1], *named.values()][:MOST_SUSPECTS] if fails([k])), None)
        if alone is not None:
            return self._excerpts.culprit(self._excerpts.of([alone]), mismatch)
        # No excerpt can be made of an op that takes an object, such as packed weights.
        if refused := next((op.where for op in self._ops if self._route.is_refused(op.where, failure)), None):
            return Culprit.at(
                "translation", refused, f"The exporter does not support {refused.op}", mismatch, Stage.advice
            )
        if line:
            line = replace(line, module=self._ops[at_line[0]].where.module if at_line else "")
            return Culprit.at("translation", line, f"The exporter fails on {line.op}", mismatch, Stage.advice)
        log.info("all ops are bisected")
        excerpt = self._excerpts.narrowed(fails)
        return self._excerpts.culprit(excerpt, mismatch) if excerpt else None

    def others(self, known: CodeLine) -> Iterator[Culprit]:
        """Yields the further ops that are not supported. The error for the whole model names only the first."""
        kinds = {op.where.op: k for k, op in reversed([*enumerate(self._ops)]) if op.writes and op.where.op != known.op}
        left = sorted(kinds.values())
        for _ in range(MOST_REFUSED):
            if not left or (failure := self._failure_of(left)) is None:
                return
            fails = partial(self._fails, failure)
            named = [k for k in left if self._route.is_refused(self._ops[k].where, failure)]
            k = named[0] if named else shortest_prefix(halve(left, fails), fails)[-1]
            left.remove(k)
            if self._route.is_unsupported(failure) and fails([k]):  # any other error may come from the cut
                found = self._excerpts.culprit(self._excerpts.of([k]), Mismatch(failure.kind, "b", failure=failure))
                yield found.proven("The exporter refuses this operator too, when it is given it alone.")

    def _in_the_capture(self, line: CodeLine, failure: Failure) -> Culprit:
        log.info("the error passes through %s, so the ops of that line are tried alone", line)
        fails, mismatch = partial(self._fails, failure), Mismatch(failure.kind, "b", failure=failure)
        at_line = [k for k, op in enumerate(self._ops) if replace(op.where, op=None) == line]
        some: tuple[int, ...] | None = next(((k,) for k in at_line[::-1][:MOST_SUSPECTS] if fails([k])), None)
        some = some or (minimise(at_line, fails) if len(at_line) > 1 and fails(at_line) else None)
        advice = (
            "Rewrite this line with tensor operations alone: torch.where or torch.cond for a branch on a value, "
            "and PyTorch's own functions in place of NumPy's."
        )
        if some is None:
            return Culprit.at("capture", line, "The module cannot be captured", mismatch, advice)
        line, stage = replace(line, op=self._ops[some[-1]].where.op), self._route.paired_stage
        title = f"The module cannot be captured: it fails at {line.op}"
        return Culprit.at(stage, line, title, mismatch, advice, excerpt=self._excerpts.of(some)).saying(stage="capture")

    def _fails(self, failure: Failure, some: Sequence[int], *_: Sequence[int]) -> bool:
        found = self._failure_of(some)
        return found is not None and self._route.is_same_failure(failure, found)

    def _failure_of(self, some: Sequence[int]) -> Failure | None:
        excerpt = self._excerpts.of(some)
        found = self._route.paired_stage.side_of(excerpt.side).outputs(excerpt.sample)
        return found if isinstance(found, Failure) and found.stage == "export" else None
