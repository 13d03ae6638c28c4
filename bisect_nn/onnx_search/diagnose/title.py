"""One line that says what is wrong. It holds nothing of the user's but op types."""

from collections.abc import Iterator

from bisect_nn.core.results import SIDES
from bisect_nn.onnx_search.diagnose.diagnosis import Diagnosis
from bisect_nn.onnx_search.diagnose.fingerprint import dtypes, traits

MOST_OPS, MOST_CHARACTERS = 5, 80
_PREDICATES = {
    "values": "gives {wrong} values",
    "nonfinite": "gives {wrong} NaNs or infinities",
    "shape": "gives a {wrong} shape",
    "dtype": "gives a {wrong} dtype",
    "error": "fails to {stage}",
    "crash": "crashes",
    "timeout": "hangs",
    "unsupported": "is not supported",
    "nondeterministic": "gives other results on each run",
}


def title_of(diagnosis: Diagnosis) -> str:
    evidence = diagnosis.evidence
    mismatch, blame, pair, passes = evidence.mismatch, evidence.blame, evidence.pair, evidence.origin.passes
    side = blame if blame in SIDES else mismatch.side
    names = {s: pair.spec(s).title if pair.a.name != pair.b.name else pair.spec(s).public for s in SIDES}
    stage = mismatch.failure.stage if mismatch.failure else ""
    wrong = "wrong" if side or blame == "both" else "different"
    predicate = "loses precision" if evidence.precision else _PREDICATES[mismatch.kind].format(wrong=wrong, stage=stage)
    where = names[side] if side else f"{names['a']} and {names['b']}"
    where = str(pair.spec(side).rewriter) if side and evidence.origin.where == "rewriter" else where
    titles = [
        f"{subject} {predicate} on {where}{because}"
        for because in (f" after {', '.join(passes)}" if passes else "", "")
        for subject in _subjects(diagnosis)
    ]
    return next((title for title in titles if len(title) <= MOST_CHARACTERS), titles[-1][: MOST_CHARACTERS - 3] + "...")


def _subjects(diagnosis: Diagnosis) -> Iterator[str]:
    """From the fullest to the shortest."""
    essence, chain = diagnosis.essence, diagnosis.chain
    if chain and chain.roots:
        yield f"{chain.roots[0].op_type} {chain.roots[0].loss}, so {chain.raising.op_type}"
        yield f"{chain.roots[0].op_type} + {chain.raising.op_type}"
        return
    if chain:
        yield f"{chain.raising.op_type} of a {chain.operands[0][1]} from {essence.operators[0].op_type}"
        return
    op_types = [node.op_type for node in essence.operators]
    ends = f"{op_types[0]} + {len(op_types) - 2} more + {op_types[-1]}"
    subject = " + ".join(op_types) if len(op_types) <= MOST_OPS else ends
    if diagnosis.evidence.mismatch.kind != "unsupported":
        details = traits(essence.operators[0], essence) if len(op_types) == 1 else []
        details += [dtype for dtype in dtypes(essence) if dtype != "float32"]
        yield from (f"{subject} ({', '.join(details[:n])})" for n in range(len(details), 0, -1))
    yield subject
    if len(op_types) > 2:
        yield ends
