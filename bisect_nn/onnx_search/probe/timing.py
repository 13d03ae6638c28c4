"""Times a compiled model."""

from bisect_nn.backends.spec import Spec
from bisect_nn.graph.case import Case
from bisect_nn.workers.runner import Runner

# A long run is not repeated. Short ones are, for about this long in all.
LONG_SECONDS, ENOUGH_SECONDS, MOST_REPEATS = 1.0, 0.05, 50


def seconds_per_run(runner: Runner, spec: Spec, case: Case) -> float | None:
    """None when it fails. It is the least of a few timings, since a cold start or a busy machine only ever adds."""
    times = runner.run(spec, case, remember=False).seconds
    if times and times[0] < LONG_SECONDS:
        repeats = min(MOST_REPEATS, 2 + int(ENOUGH_SECONDS / max(times[0], 1e-6)))
        times += runner.run(spec, case, repeats=repeats, remember=False).seconds
    return min(times, default=None)
