"""The test that every smaller repro must pass."""

from dataclasses import replace

from bisect_nn.core.errors import Stuck
from bisect_nn.core.results import Blame, other
from bisect_nn.core.tolerance import compare_all
from bisect_nn.graph.case import Case, names_in
from bisect_nn.onnx_search.diagnose.blame import cast_votes, tally
from bisect_nn.onnx_search.diagnose.optimiser import Origin
from bisect_nn.onnx_search.diagnose.root import Chain, chain_of
from bisect_nn.onnx_search.probe.cut_effects import invents_a_fusion
from bisect_nn.onnx_search.probe.noise import is_cured, is_rounding
from bisect_nn.onnx_search.probe.pair import Outcome, Pair
from bisect_nn.onnx_search.probe.recording import Recording
from bisect_nn.onnx_search.probe.symptom import Symptom
from bisect_nn.onnx_search.shrink.problem import Problem
from bisect_nn.workers.runner import Result

# A shrunk repro keeps the largest of these margins over the tolerance that the slice has.
MARGINS = (10.0, 3.0, 1.5, 1.0)


def problem_for(
    original: Outcome,
    pair: Pair,
    recording: Recording,
    blame: Blame,
    origin: Origin,
    is_rounded: bool,
    chain: Chain | None,
) -> Problem:
    """A candidate must keep the symptom, a margin, the root, the votes' result, the cure and the fusions."""
    mismatch, differing = original.mismatch, original.differing
    assert mismatch is not None
    symptom = Symptom.of(mismatch, names_in(original.case))
    margin = next((m for m in MARGINS if differing and compare_all(*differing, pair.tolerance.times(m))), 1.0)
    failing = pair.spec(mismatch.side) if mismatch.failure and mismatch.side else None
    working = [pair.spec(other(mismatch.side))] if failing and mismatch.side else [pair.a, pair.b]
    quick = [spec for spec in working if not spec.backend.slow]
    if not quick and recording.is_believed:
        quick = [recording.runner]

    def run_quickly(case: Case) -> list[Result]:
        first = [pair.runner.run(spec, case) for spec in quick[:1]]
        return first + [pair.runner.run(spec, case) for spec in quick[1:] if not first[0].failure]

    def has_symptom(case: Case) -> bool:
        """Spares the stages after the one that failed."""
        if failing is None or mismatch.failure is None:
            return True
        found = pair.runner.run(failing, case, symptom.last_stage).failure
        is_alike = found is not None and symptom.matches_failure(found, names_in(case))
        return is_alike and failing.raised_at(found) == failing.raised_at(mismatch.failure)  # type: ignore[arg-type]

    def is_the_bug(outcome: Outcome) -> bool:
        case = outcome.case
        if not outcome.testable or not symptom.matches(outcome.mismatch, names_in(case), same_kind=True):
            return False
        if outcome.differing and not compare_all(*outcome.differing, pair.tolerance.times(margin)):
            return False
        if chain and failing and not chain.goes_on_in(chain_of(case, failing, pair)):
            return False
        if tally(cast_votes(outcome, pair)) != blame:
            return False
        if origin.cured and (
            not is_cured(origin.cured.judge(case), pair) or invents_a_fusion(outcome, lambda: original.case, pair)
        ):
            return False
        # The recording's names no longer apply to a candidate.
        return is_rounded or not is_rounding(outcome, replace(recording, values={}), pair)

    def still_fails(case: Case) -> Outcome | None:
        try:
            return outcome if has_symptom(case) and is_the_bug(outcome := pair.judge(case)) else None
        except Stuck:
            return None

    return Problem(original, run_quickly, still_fails, pair.runner.pool.jobs)
