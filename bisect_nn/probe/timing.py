"""Times a compiled model."""

import math
import time

from bisect_nn.graph.case import Case
from bisect_nn.runtimes.spec import Spec
from bisect_nn.workers.runner import Runner

ENOUGH_SECONDS, MOST_REPEATS = 0.2, 50


def seconds_per_run(runner: Runner, spec: Spec, case: Case) -> float | None:
    """None when it fails. It is the least of a few timings, since a compile or a busy machine only ever adds."""
    least, repeats = math.inf, 1
    for _ in range(4):
        forgetful, started = Runner(runner.pool, runner.timeout), time.perf_counter()
        if forgetful.run(spec, case, repeats=repeats).failure:
            return None
        least = min(least, (time.perf_counter() - started) / repeats)
        if least > ENOUGH_SECONDS and not forgetful.compiles[spec]:
            break
        repeats = min(MOST_REPEATS, math.ceil(ENOUGH_SECONDS / least))
    return least
