"""Asks whether a difference in an ONNX case is rounding. The believed side runs the case with its rounding shaken."""

from dataclasses import dataclass
from functools import cache

from bisect_nn.core.errors import Stuck
from bisect_nn.core.interface import setting
from bisect_nn.core.side import Outputs
from bisect_nn.core.store import Values
from bisect_nn.core.tolerance import compare_all
from bisect_nn.graph import ops
from bisect_nn.graph.case import Case
from bisect_nn.onnx_search.probe.jitter import jittered
from bisect_nn.onnx_search.probe.pair import Outcome, Pair
from bisect_nn.onnx_search.probe.recording import Recording
from bisect_nn.search.rounding import MARGIN, MARGIN_IN_A_PART, Draws, covers
from bisect_nn.workers.runner import Runner


@dataclass(frozen=True)
class NoiseSite:
    """Where a difference arose that rounding explains."""

    first: int
    amplifier: int | None  # None when it built up slowly


def draws_of(case: Case, recording: Recording, runner: Runner) -> Draws:
    shaken = cache(lambda: jittered(case, recording.values) if recording.is_believed else None)

    def draw(count: int) -> list[Outputs]:
        if (model := shaken()) is None:
            return []
        result = runner.run(recording.runner, model, repeats=count, reuse=False)
        if result.failure and result.failure.kind in ("timeout", "crash"):
            fix = f" Raise {setting('timeout')}" if result.failure.kind == "timeout" else ""
            raise Stuck(f"the effect of rounding could not be measured ({result.failure.message}).{fix}")
        return result.runs

    return draw


def is_rounding(outcome: Outcome, recording: Recording, pair: Pair) -> bool:
    if outcome.mismatch is None or outcome.differing is None or outcome.mismatch.kind == "nondeterministic":
        return False
    return explains(outcome.case, *outcome.differing, recording, pair)


def explains(case: Case, a: Values, b: Values, recording: Recording, pair: Pair, margin: float = MARGIN) -> bool:
    """Whether rounding covers every element in which these two results of the case differ."""
    return covers(a, b, draws_of(case, recording, pair.runner), pair.tolerance, margin)


def matches(case: Case, a: Values, b: Values, pair: Pair) -> bool:
    """Whether two results of a small case agree, one-step flips at quantising ties aside."""
    if not compare_all(a, b, pair.tolerance):
        return True
    quantises = any(ops.tie_operand(node) is not None for node in case.model.graph.node)
    return quantises and explains(case, a, b, pair.believed.unrecorded, pair)


def look_closer(outcome: Outcome, pair: Pair) -> Outcome | None:
    """Finds, in an outcome that agrees, a difference in a part of an output that larger values beside it hid."""
    close = pair.closer
    if close == pair or (seen := close.compare(outcome.case, outcome.results)).differing is None:
        return None
    return None if explains(outcome.case, *seen.differing, pair.believed.unrecorded, close, MARGIN_IN_A_PART) else seen


def is_cured(outcome: Outcome, pair: Pair) -> bool:
    return outcome.agrees or (outcome.differing is not None and matches(outcome.case, *outcome.differing, pair))
