"""Collects votes on which side is wrong, and whether it only lacks bits. A conflict of votes is `undecided`."""

from collections.abc import Iterator, Sequence

import numpy as np
import onnx
from onnx import helper, version_converter

from bisect_nn.backends.spec import REFERENCE
from bisect_nn.core.results import SIDES, Blame, Failure, Precision, SideName, Vote, other
from bisect_nn.core.side import Outputs
from bisect_nn.core.store import TENSOR, fetch_tensor
from bisect_nn.core.tolerance import DEFAULT_LIMITS, EXACT, compare_all, error_of, is_float, magnitude
from bisect_nn.graph import edit, walk
from bisect_nn.graph.case import Case
from bisect_nn.onnx_search.probe.noise import matches
from bisect_nn.onnx_search.probe.pair import Outcome, Pair
from bisect_nn.workers.runner import Runner

_EVALUATOR = "reference evaluator"
# A voter that matches neither side still counts when it is this many times nearer to one.
NEARER = 20
# The evaluator loops in Python for some ops. Past this it abstains.
REFERENCE_SECONDS = 30
# The evaluator implements recent meanings of ops, and gets some earlier ones wrong or lacks them.
LEAST_SOUND_OPSET, RECENT_OPSET = 15, 21
# In float32 a larger error is likelier a wrong kernel for that dtype than lost bits.
MOST_FLOAT32_LOSS = 0.01


def tally(votes: Sequence[Vote]) -> Blame:
    accused = {vote.wrong for vote in votes} - {"undecided"}
    return accused.pop() if len(accused) == 1 else "undecided"


def cast_votes(outcome: Outcome, pair: Pair) -> list[Vote]:
    """The votes on which side is wrong, for an outcome whose case is in memory."""
    mismatch = outcome.mismatch
    assert mismatch is not None
    if mismatch.side is None:
        return [*_evaluator_votes(outcome, pair), *_inference_votes(outcome), *_optimiser_votes(outcome, pair)]
    if mismatch.failure is None:
        return [Vote("repeated runs", mismatch.side, "it gives different outputs for the same inputs")]
    return list(_failure_votes(outcome, mismatch.side, mismatch.failure, pair))


def _failure_votes(outcome: Outcome, side: SideName, failure: Failure, pair: Pair) -> Iterator[Vote]:
    if problem := validity_problem(outcome.case):
        yield Vote("ONNX checker", "undecided", f"the model is not valid, so a backend may refuse it: {problem}")
        return
    yield Vote("ONNX checker", side, "the model is valid, and the other side runs it")
    # The checker sees no values, such as an index that is out of range.
    if failure.stage == "run":
        refusals = (pair.runner.run(spec, outcome.case).failure for spec in (pair.believed.spec, REFERENCE))
        if all(refusal and (refusal.kind, refusal.stage) == ("error", "run") for refusal in refusals):
            yield Vote(_EVALUATOR, other(side), "it refuses these values too, so they may be invalid")


def _judged_by(voter: str, truth: Outputs, outcome: Outcome, pair: Pair) -> Vote:
    assert outcome.mismatch is not None and outcome.mismatch.difference is not None
    name = outcome.mismatch.difference.tensor
    expected = {name: truth[name]}
    matching = [s for s in SIDES if matches(outcome.case, expected, outcome.results[s].outputs, pair)]
    errors = {s: magnitude(compare_all(expected, outcome.results[s].outputs, EXACT)) for s in SIDES}
    if len(matching) == 1:
        return Vote(voter, other(matching[0]), f"it matches {pair.spec(matching[0]).public}")
    nearer = min(SIDES, key=lambda side: errors[side])
    if not matching and errors[nearer] < min(errors[other(nearer)], 1.0) / NEARER:
        return Vote(voter, other(nearer), f"it is within {errors[nearer]:.2g} of {pair.spec(nearer).public}")
    return Vote(voter, "undecided", "it matches both sides" if matching else "it matches neither side")


def _evaluator_votes(outcome: Outcome, pair: Pair) -> Iterator[Vote]:
    case = outcome.case
    if wide := evaluate_in_float64(case, pair.runner):
        vote = _judged_by(f"{_EVALUATOR} in float64", as_declared(wide, case), outcome, pair)
    else:
        vote = Vote(_EVALUATOR, "undecided", "it cannot run this")
    if vote.wrong == "undecided" and (native := evaluate(case, pair.runner)):
        vote = _judged_by(_EVALUATOR, native, outcome, pair)
    if REFERENCE.name in (pair.a.name, pair.b.name):  # it cannot vouch for itself
        result = pair.runner.run(believed := pair.believed.spec, case)
        if believed.name not in (pair.a.name, pair.b.name) and not result.failure:
            yield _judged_by(believed.public, result.outputs, outcome, pair)
        if vote.wrong in SIDES and pair.spec(vote.wrong).name != REFERENCE.name:
            vote = Vote(vote.voter, "undecided", "it is one of the sides")
    yield vote
    is_doubtful = vote.wrong == "undecided" or walk.opset_of(case.model) < LEAST_SOUND_OPSET
    recent = upgraded(case) if is_doubtful and REFERENCE.name not in (pair.a.name, pair.b.name) else None
    outputs = recent and (evaluate_in_float64(recent, pair.runner) or evaluate(recent, pair.runner))
    if outputs:
        voter = f"{_EVALUATOR} at opset {RECENT_OPSET}"
        yield _judged_by(voter, as_declared(outputs, case), outcome, pair)


def _inference_votes(outcome: Outcome) -> Iterator[Vote]:
    assert outcome.mismatch is not None and outcome.mismatch.difference is not None
    name, kind = outcome.mismatch.difference.tensor, outcome.mismatch.kind
    inferred = inferred_type(outcome.case, name) if kind in ("shape", "dtype") else None
    if inferred is None or not inferred.elem_type or (kind == "shape" and not inferred.HasField("shape")):
        return
    dtype = helper.tensor_dtype_to_np_dtype(inferred.elem_type)
    dims = [d.dim_value if d.HasField("dim_value") else None for d in inferred.shape.dim]

    def fits(side: SideName) -> bool:
        value = outcome.results[side].outputs[name]
        if not isinstance(value, TENSOR):
            return False
        if kind == "dtype":
            return value.dtype == dtype
        return len(dims) == len(value.shape) and all(d in (None, n) for d, n in zip(dims, value.shape, strict=True))

    wrong = [side for side in SIDES if not fits(side)]
    accused: Blame = "both" if len(wrong) == 2 else wrong[0] if wrong else "undecided"
    yield Vote("ONNX shape and type inference", accused, f"it gives {dtype if kind == 'dtype' else dims}")


def _optimiser_votes(outcome: Outcome, pair: Pair) -> Iterator[Vote]:
    for side in SIDES:
        plain = pair.spec(side).unoptimised
        if plain != pair.spec(side):
            result = pair.runner.run(plain, outcome.case)
            voter = f"{pair.spec(side).public} without its optimiser"
            if not result.failure and matches(outcome.case, result.outputs, outcome.results[other(side)].outputs, pair):
                yield Vote(voter, side, f"it then agrees with {pair.spec(other(side)).public}")


def cross_examine(votes: Sequence[Vote], outcome: Outcome, pair: Pair) -> Iterator[Vote]:
    """Test whether the evaluator shares a mistake with its side, before it alone overrules the believed side."""
    accused = tally(votes)
    if accused not in SIDES or any(v.wrong == accused and not v.voter.startswith(_EVALUATOR) for v in votes):
        return
    believed = pair.runner.run(pair.believed.spec, outcome.case)
    if believed.failure or compare_all(believed.outputs, outcome.results[accused].outputs, pair.tolerance):
        return
    if vote := _vote_of_a_newer_opset(outcome, accused, pair):
        yield vote
        return
    for attribute in edit.optional_attributes(outcome.case):
        case = edit.without_attributes(outcome.case, [attribute])
        if case is None or ((without := pair.judge(case)).mismatch and without.mismatch.failure):
            continue
        changes = {s: compare_all(outcome.results[s].outputs, without.results[s].outputs, EXACT) for s in SIDES}
        if changes[accused] and not changes[other(accused)]:
            rival = pair.spec(other(accused)).public
            reason = f"{rival} gives the same outputs without {attribute[1]}, so it ignores it"
            yield Vote("leaving out an attribute", other(accused), reason)
            return


def _vote_of_a_newer_opset(outcome: Outcome, accused: SideName, pair: Pair) -> Vote | None:
    """Runtimes have a kernel for each version of an op, and often mend only the newest."""
    if (recent := upgraded(outcome.case)) is None or not (again := pair.judge(recent)).agrees:
        return None
    if compare_all(outcome.results[accused].outputs, again.results[accused].outputs, pair.tolerance):
        return None
    reason = f"{pair.spec(other(accused)).public} changes its answer to that of {pair.spec(accused).public}"
    return Vote(f"converting to opset {RECENT_OPSET}", other(accused), reason)


def evaluate(case: Case, runner: Runner) -> Outputs | None:
    result = runner.run(REFERENCE, case, timeout=min(runner.timeout, REFERENCE_SECONDS))
    return None if result.failure else result.outputs


def evaluate_in_float64(case: Case, runner: Runner) -> Outputs | None:
    """The evaluator's outputs in float64. None where that dtype would change the meaning."""
    wide = edit.retyped(case, is_float, np.float64) if edit.keeps_meaning_when_widened(case) else None
    return None if wide is None else evaluate(wide, runner)


def as_declared(outputs: Outputs, case: Case) -> Outputs:
    """Float outputs in the dtypes that the case declares."""
    narrowed = dict(outputs)
    for entry in case.model.graph.output:
        value, element = outputs[entry.name], entry.type.tensor_type.elem_type
        if isinstance(value, TENSOR) and is_float(value.dtype) and element:
            with np.errstate(all="ignore"):
                narrowed[entry.name] = fetch_tensor(value).astype(onnx.helper.tensor_dtype_to_np_dtype(element))
    return narrowed


def upgraded(case: Case) -> Case | None:
    """The case converted to a recent opset. None when it is recent already, or cannot be converted."""
    if not 1 < walk.opset_of(case.model) < RECENT_OPSET:
        return None
    try:
        return Case(version_converter.convert_version(case.model, RECENT_OPSET), case.feeds, case.folder)
    except (*edit.INVALID, version_converter.ConvertError):
        return None


def inferred_type(case: Case, name: str) -> onnx.TypeProto.Tensor | None:
    """An output's type by ONNX's inference, given the values of the small integer inputs."""
    model = walk.copy_of(case.model)
    for entry in list(model.graph.input):
        value = case.feeds.get(entry.name)
        if isinstance(value, TENSOR) and entry.type.HasField("tensor_type"):
            element = entry.type.tensor_type.elem_type
            entry.CopyFrom(onnx.helper.make_tensor_value_info(entry.name, element, value.shape))
            if value.size <= edit.MOST_SETTING_ELEMENTS:
                model.graph.initializer.append(onnx.numpy_helper.from_array(fetch_tensor(value), entry.name))
    del model.graph.output[:]
    del model.graph.value_info[:]
    try:
        entries = onnx.shape_inference.infer_shapes(model, strict_mode=True, data_prop=True).graph.value_info
    except edit.INVALID:
        return None
    return next((e.type.tensor_type for e in entries if e.name == name and e.type.HasField("tensor_type")), None)


def validity_problem(case: Case) -> str | None:
    try:
        onnx.checker.check_model(case.model, full_check=True)
    except edit.INVALID as error:
        return " ".join(str(error).split())[:200]
    return None


def precision_loss(outcome: Outcome, blame: Blame, pair: Pair, needs_bits: bool = False) -> Precision | None:
    """Each side's error, if the blamed one only lacks bits. `needs_bits` says that a switch for more cures it."""
    difference = outcome.mismatch and outcome.mismatch.difference
    if not difference or blame not in SIDES or outcome.mismatch is None or outcome.mismatch.side:
        return None
    name, case = difference.tensor, outcome.case
    wrong = outcome.results[blame].outputs[name]
    if difference.kind not in ("values", "nonfinite") or not isinstance(wrong, TENSOR):
        return None
    is_narrow = wrong.dtype.name in ("float16", "bfloat16")
    most = DEFAULT_LIMITS["bfloat16"] if needs_bits else MOST_FLOAT32_LOSS
    if not is_narrow and (wrong.dtype != np.float32 or (difference.error or 1) > most):
        return None
    truth = evaluate_in_float64(case, pair.runner)
    wider = edit.retyped(case, lambda dtype: dtype == wrong.dtype, np.float32 if is_narrow else np.float64)
    if truth is None or wider is None:
        return None

    def error(outputs: dict) -> float:
        value, true = fetch_tensor(outputs[name]), fetch_tensor(truth[name])
        return error_of(true.astype(np.float64), value.astype(np.float64)) if is_float(value.dtype) else 1

    widened = None if needs_bits else pair.runner.run(pair.spec(blame), wider)
    if widened and (widened.failure or error(widened.outputs) > DEFAULT_LIMITS[wrong.dtype.name] / 10):
        return None
    return Precision(*(error(outcome.results[side].outputs) for side in SIDES))
