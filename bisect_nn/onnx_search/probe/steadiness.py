"""A failure is an op's fault only if it comes every time, and a hang only if more time does not end it."""

from bisect_nn.core.errors import Stuck
from bisect_nn.core.interface import setting
from bisect_nn.core.results import SIDES
from bisect_nn.core.scope import in_parallel
from bisect_nn.graph.case import Case
from bisect_nn.onnx_search.probe.pair import Pair
from bisect_nn.onnx_search.probe.symptom import Symptom

ATTEMPTS = 4
# Under a timeout shorter than the last of these, a hang must also outlast twice the timeout, and the first.
LEAST_HANG_SECONDS, SURE_HANG_SECONDS = 10, 60


def require_steady(pair: Pair, case: Case, symptom: Symptom, attempts: int = ATTEMPTS) -> None:
    """Raises Stuck unless the case fails that way again in new processes."""
    assert symptom.side is not None and symptom.failure is not None
    spec, runner = pair.spec(symptom.side), pair.runner
    if symptom.kind == "timeout":
        longer = max(LEAST_HANG_SECONDS, 2 * runner.timeout)
        if runner.timeout < SURE_HANG_SECONDS and not runner.run_anew(spec, case, 0, timeout=longer).failure:
            raise Stuck(
                f"{spec.public} does not hang, but takes longer than {runner.timeout:g} s. Raise {setting('timeout')}"
            )
    elif symptom.kind != "unsupported":
        results = in_parallel(lambda k: runner.run_anew(spec, case, k, symptom.last_stage), range(attempts))
        if any(result.failure is None for result in results):
            raise Stuck(
                f"{spec.public} fails only now and then, so no op is at fault. It said: {symptom.failure.message}"
            )


def require_no_chance_failure(pair: Pair) -> None:
    """For sides that agree. One may have failed on a run that nothing waited for. Raises Stuck if that was chance."""
    for side in SIDES:
        case, failure = pair.runner.failed.get(pair.spec(side), (None, None))
        if case and failure and failure.kind != "timeout":
            require_steady(pair, case, Symptom(failure.kind, side, failure), attempts=2)
