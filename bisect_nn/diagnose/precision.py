"""Recognises precision loss: a side that is right once it has more bits."""

import numpy as np

from bisect_nn.diagnose.blame import evaluate_in_float64
from bisect_nn.graph import edit
from bisect_nn.probe.pair import Outcome, Pair
from bisect_nn.results import SIDES, Blame, Precision
from bisect_nn.tensors.compare import DEFAULT_LIMITS, error_of, is_float
from bisect_nn.tensors.store import TENSOR, fetch_tensor

# In float32 a larger error is likelier a wrong kernel for that dtype than lost bits.
MOST_FLOAT32_LOSS = 0.01


def precision_loss(outcome: Outcome, blame: Blame, pair: Pair) -> Precision | None:
    difference = outcome.mismatch and outcome.mismatch.difference
    if not difference or blame not in SIDES or outcome.mismatch is None or outcome.mismatch.side:
        return None
    name, case = difference.tensor, outcome.case
    wrong = outcome.results[blame].outputs[name]
    if difference.kind not in ("values", "nonfinite") or not isinstance(wrong, TENSOR):
        return None
    is_narrow = wrong.dtype.name in ("float16", "bfloat16")
    if not is_narrow and (wrong.dtype != np.float32 or (difference.error or 1) > MOST_FLOAT32_LOSS):
        return None
    truth = evaluate_in_float64(case, pair.runner)
    wider = edit.retyped(case, lambda dtype: dtype == wrong.dtype, np.float32 if is_narrow else np.float64)
    if truth is None or wider is None:
        return None

    def error(outputs: dict) -> float:
        value = fetch_tensor(outputs[name])
        return (
            error_of(fetch_tensor(truth[name]).astype(np.float64), value.astype(np.float64))
            if is_float(value.dtype)
            else 1
        )

    widened = pair.runner.run(pair.spec(blame), wider)
    if widened.failure or error(widened.outputs) > DEFAULT_LIMITS[wrong.dtype.name] / 10:
        return None
    return Precision(*(error(outcome.results[side].outputs) for side in SIDES))
