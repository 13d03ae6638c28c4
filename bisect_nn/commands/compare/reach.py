"""Tells the local errors that reach the outputs from those that the model absorbs."""

import time
from collections.abc import Iterable, Mapping
from dataclasses import replace

from bisect_nn.backends.spec import Spec
from bisect_nn.commands.compare.measuring import LocalErrors
from bisect_nn.commands.compare.results import Row
from bisect_nn.core.results import SideName
from bisect_nn.core.store import TENSOR, LazyValue, fetch_tensor
from bisect_nn.core.tolerance import Tolerance, largest_error
from bisect_nn.graph.index import Graph
from bisect_nn.graph.slicing import cut
from bisect_nn.onnx_search.probe.injection import Injector
from bisect_nn.onnx_search.probe.noise import draws_of
from bisect_nn.onnx_search.probe.recording import Recording
from bisect_nn.search.effect import ABSORBED, is_absorbed, telling_ends, with_error
from bisect_nn.search.rounding import covers
from bisect_nn.workers.runner import Runner

LEAST_TRACED_ERROR = 1e-5  # below it is float32's own rounding
MOST_TRACED, MOST_SECONDS = 400, 30.0


class Reach:
    def __init__(
        self,
        graph: Graph,
        rows: dict[str, Row],
        local: Mapping[SideName, LocalErrors],
        recorded: Mapping[str, LazyValue],
        runner: Runner,
        believed: Spec,
    ) -> None:
        """Changes `rows` as it learns, so that a stop loses nothing."""
        self.graph, self.rows, self.local = graph, rows, local
        self.recorded, self.runner, self.believed = recorded, runner, believed
        self.untraced = 0

    def excuse_harmless(self, tolerance: Tolerance) -> None:
        """A tensor is not divergent when the sides agree again after it, or when its error leaves the outputs alone."""
        for row in [row for row in self.rows.values() if row.divergent and self._agree_again_after(row)]:
            self._excuse(row, "the sides agree again after it")
        divergent = [row for row in self.rows.values() if row.divergent]
        slight = tolerance.times(1 / max(10, len(divergent)))  # even all together
        for name in self._trace(divergent, slight):
            self._excuse(self.rows[name], "its error does not reach the outputs")

    def excuse_rounding(self, tolerance: Tolerance) -> None:
        """A tie that flips is no fault. The first tensor with a real error settles the verdict, and ends this."""
        for row in [row for row in self.rows.values() if row.divergent]:
            side, name = self.local[row.worse_side], row.tensor
            values = {**self.recorded, **side.given}
            case = cut(self.graph, side.found[name].span, values, [name])
            draws = draws_of(case, Recording(values, self.believed, is_believed=True), self.runner)
            if not covers({name: side.found[name].replayed}, {name: side.given[name]}, draws, tolerance):
                return
            note = "; ".join(filter(None, (row.note, "rounding moves it as far")))
            self.rows[name] = replace(row, divergent=False, is_rounding=True, note=note)

    def trace_the_rest(self) -> None:
        """For the ranking, the largest local errors first."""
        rest = [
            row
            for row in self.rows.values()
            if (row.local_error or 0) > LEAST_TRACED_ERROR and row.output_effect is None and not row.harmless
        ]
        self.untraced = len(rest)
        self._trace(sorted(rest, key=lambda row: -(row.local_error or 0)), Tolerance())
        self.untraced = sum(self.rows[row.tensor].output_effect is None for row in rest)

    def _excuse(self, row: Row, why: str) -> None:
        self.rows[row.tensor] = replace(
            row, divergent=False, harmless=True, note="; ".join(filter(None, (row.note, why)))
        )

    def _agree_again_after(self, start: Row) -> bool:
        """Every path to an output meets a tensor that agrees. Equal labels say little of the floats behind them."""
        graph, left = self.graph, ABSORBED * min(start.local_error or 0, 1)
        seen, pending = {start.tensor}, [start.tensor]
        while pending:
            row = self.rows.get(name := pending.pop())
            is_telling = row is not None and ("float" in row.dtype or "float" not in start.dtype)
            if row and is_telling and not row.share_over_tolerance and row.accumulated_error <= left:
                continue
            if name in graph.output_names or name not in graph.consumers:
                return False
            following = {each for node in graph.consumers[name] for each in graph.used_writes(node)} - seen
            seen |= following
            # Shapes say nothing of values, and go wrong only after a wrong shape.
            pending += following if start.tensor in graph.static or start.metrics is None else following - graph.static
        return True

    def _trace(self, rows: list[Row], slight: Tolerance) -> Iterable[str]:
        """Sets their effects, and returns the tensors whose errors are absorbed."""
        rows, absorbed, limit = rows[:MOST_TRACED], [], time.monotonic() + MOST_SECONDS
        if not rows:
            return []
        names, ends = [row.tensor for row in rows], telling_ends(self.graph, self.recorded, self.graph.static)
        injector = Injector(self.graph, self.recorded, names, self.runner, self.believed, ends)
        if injector.baseline.failure or not injector.ends:
            return []
        before = injector.baseline.outputs
        for row in (row for row in rows if time.monotonic() < limit and row.tensor in injector.tensors):
            side = self.local[row.worse_side]
            values = self.recorded[row.tensor], side.given[row.tensor], side.found[row.tensor].replayed
            if not isinstance(side.given[row.tensor], TENSOR):
                continue
            result = injector.run({row.tensor: with_error(*map(fetch_tensor, values))})
            if result.failure is None:
                error = largest_error(before, result.outputs)
                self.rows[row.tensor] = replace(row, output_effect=error)
                if is_absorbed(row.local_error or 0, before, result.outputs, slight):
                    absorbed.append(row.tensor)
            elif result.failure.kind == "error":  # as when a wrong shape is refused further on
                self.rows[row.tensor] = replace(row, output_effect=float("inf"))
        return absorbed


def ranked(rows: Iterable[Row]) -> list[Row]:
    """By effect on the outputs; then what was not traced, by local error; then what has no effect."""

    def order(row: Row) -> tuple[bool, float, float]:
        return row.harmless or row.output_effect == 0, -(row.output_effect or 0), -(row.local_error or 0)

    return sorted((row for row in rows if row.local_error), key=order)
