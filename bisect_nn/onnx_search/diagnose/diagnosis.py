"""Says of a cause which side is wrong, where the fault begins, and which bug it is."""

import time
from contextlib import suppress
from dataclasses import dataclass, replace

from bisect_nn.core.errors import Stopped, Stuck
from bisect_nn.core.results import SIDES, Blame, Mismatch, Node, Precision, Source, Vote
from bisect_nn.core.scope import Scope, overtime, raise_if_stopped
from bisect_nn.core.tolerance import EXACT, compare_all
from bisect_nn.graph.case import Case, names_in
from bisect_nn.graph.metadata import exported_from
from bisect_nn.onnx_search.diagnose.blame import cast_votes, cross_examine, precision_loss, tally
from bisect_nn.onnx_search.diagnose.fingerprint import fingerprint_of
from bisect_nn.onnx_search.diagnose.optimiser import Origin, find_origin
from bisect_nn.onnx_search.diagnose.root import Chain, chain_of, root_without_chain, source_of, trace_of
from bisect_nn.onnx_search.diagnose.still_the_bug import problem_for
from bisect_nn.onnx_search.locate.ledger import Settled
from bisect_nn.onnx_search.probe.noise import is_rounding
from bisect_nn.onnx_search.probe.pair import Outcome, Pair
from bisect_nn.onnx_search.probe.symptom import Symptom
from bisect_nn.onnx_search.shrink.chains import shorten_chain
from bisect_nn.onnx_search.shrink.driver import find_essence
from bisect_nn.onnx_search.shrink.problem import Problem

# After a stop the votes get this long, so that the repro can still be verified in the time that is left.
HASTY_SECONDS = 2.5


@dataclass(frozen=True)
class Evidence:
    original: Outcome  # of the unshrunk slice, in memory
    pair: Pair
    votes: tuple[Vote, ...] = ()
    first_blame: Blame = "undecided"  # before the cross-examination, which shrinking does not repeat
    origin: Origin = Origin("unknown")  # noqa: RUF009
    precision: Precision | None = None
    rounding_sized: bool = False

    @property
    def mismatch(self) -> Mismatch:
        assert self.original.mismatch is not None
        return self.original.mismatch

    @property
    def is_a_setting(self) -> bool:
        """Whether the side rounds to fewer bits by its own choice, and a switch ends that. No op is then at fault."""
        return self.precision is not None and self.origin.needs_bits

    @property
    def blame(self) -> Blame:
        return tally(self.votes)


@dataclass(frozen=True)
class Diagnosis:
    cause: Settled
    evidence: Evidence
    problem: Problem  # at the fault's essence, and ready to be shrunk further
    essence: Case
    chain: Chain | None
    root: Node | None
    source: Source | None
    exported_from: tuple[str, ...]
    fingerprint: str
    is_final: bool  # no stop cut it short

    def is_same_bug(self, other: "Diagnosis") -> bool:
        """Whether both are one bug. An error's line, which its fingerprint lacks, tells two in a function apart."""
        own, theirs = self.evidence, other.evidence
        if own.is_a_setting or theirs.is_a_setting:
            return own.is_a_setting == theirs.is_a_setting and own.origin.switch == theirs.origin.switch
        if self.chain and self.source and other.source:
            return (self.fingerprint, self.source) == (other.fingerprint, other.source)
        if self.chain or not own.mismatch.failure:
            return self.fingerprint == other.fingerprint
        symptom = Symptom.of(own.mismatch, names_in(own.original.case))
        is_alike = symptom.matches(theirs.mismatch, names_in(theirs.original.case)) and self.source == other.source
        ops = [[node.op_type for node in each.essence.operators] for each in (self, other)]
        return is_alike and (self.fingerprint == other.fingerprint or (self.source is not None and ops[0] == ops[1]))


def diagnose(cause: Settled) -> Diagnosis:
    """Diagnose a cause, in less detail after a stop. Raises Stuck for a fault that the user's model does not have."""
    evidence = _gather_in_time(cause)
    pair, mismatch, case = evidence.pair, evidence.mismatch, evidence.original.case
    side = mismatch.side or (evidence.blame if evidence.blame in SIDES else None)
    spec = pair.spec(side) if side and evidence.origin.where not in ("optimiser", "rewriter") else None
    chain = root = source = None
    is_final = False
    with suppress(Stopped):
        chain = chain_of(case, spec, pair) if spec and mismatch.failure else None
    problem = problem_for(
        evidence.original, pair, cause.recording, evidence.first_blame, evidence.origin, evidence.rounding_sized, chain
    )
    with suppress(Stopped):
        if chain and spec:
            shorten_chain(problem, lambda shorter: trace_of(shorter, spec, pair))
            chain = chain_of(problem.case, spec, pair) or chain
        root = chain.root_node if chain else root_without_chain(evidence.original, spec, pair)
        if side and (spec or mismatch.failure):
            source = source_of(pair.spec(side), mismatch.failure, root if spec else None, chain, case, pair)
        if mismatch.kind != "timeout":  # each candidate would cost a whole timeout
            find_essence(problem)
        raise_if_stopped()
        is_final = True
    blamed = [pair.spec(side).name for side in SIDES if evidence.blame in (side, "both")]
    if side and evidence.origin.where == "rewriter":  # the same bug before any runtime
        blamed = [str(pair.spec(side).rewriter)]
    symptom = Symptom.of(mismatch, names_in(case))
    name = fingerprint_of(problem.case, symptom, blamed, evidence.origin.passes, chain.bug if chain else None, source)
    graph = cause.graph
    place = next((graph.producer[name] for name in (root.output if root else ()) if name in graph.producer), None)
    notes = exported_from(graph.nodes[cause.position[-1] if place is None else place])
    in_model = None if place is None else graph.describe([place])[0]
    return Diagnosis(cause, evidence, problem, problem.case, chain, in_model, source, notes, name, is_final)


def _gather_in_time(cause: Settled) -> Evidence:
    bare = Evidence(replace(cause.outcome, case=cause.outcome.case.in_memory()), cause.pair)
    with suppress(Stopped):
        return _gather(cause, bare)
    with suppress(Stopped), overtime(), Scope(deadline=time.monotonic() + HASTY_SECONDS):
        return _gather(cause, bare)
    return bare


def _gather(cause: Settled, bare: Evidence) -> Evidence:
    original, pair = bare.original, bare.pair
    if bare.mismatch.kind in ("values", "nonfinite"):
        again = pair.repeating(original.case, usual=4).judge(cause.outcome.case)
        if again.mismatch and again.mismatch.kind == "nondeterministic":
            original = replace(again, case=original.case)
    if original.mismatch and original.mismatch.kind == "nondeterministic":
        pair = pair.following(original.mismatch.side or "b")
    votes = cast_votes(original, pair)
    first_blame = tally(votes)
    votes += cross_examine(votes, original, pair)
    blame = tally(votes)
    origin = find_origin(original, blame, pair)
    if blame in SIDES and origin.cured and cause.in_model:
        _require_cure_to_move_the_model(cause.in_model, blame, pair)
    is_kernel = origin.where not in ("optimiser", "rewriter")
    precision = precision_loss(original, blame, pair, origin.needs_bits) if is_kernel else None
    rounding_sized = pair.tolerance.is_users and is_rounding(original, cause.recording, pair)
    return Evidence(original, pair, tuple(votes), first_blame, origin, precision, rounding_sized)


def _require_cure_to_move_the_model(in_model: Outcome, blame: Blame, pair: Pair) -> None:
    assert blame in SIDES
    spec, before = pair.spec(blame), in_model.results[blame]
    if spec.backend.slow or before.failure:
        return
    after = pair.runner.run(spec.unoptimised, in_model.case)
    if not after.failure and not compare_all(before.outputs, after.outputs, EXACT):
        raise Stuck(f"the optimiser of {spec.public} gets a slice wrong, but changes nothing in the whole model")
