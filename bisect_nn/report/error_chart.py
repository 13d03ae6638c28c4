"""Plots errors along a graph, or along a module's calls. Across is in percent, so that its text fits any width."""

import math
from collections.abc import Callable, Mapping, Sequence

HEIGHT, COLUMNS = 180, 430
LEAST_EXPONENT, MOST_EXPONENT = -10, 2
# An error of 0 and one without end each get a line of their own, this many powers of ten beyond the others.
APART = 2


def error_chart(
    count: int, series: Mapping[str, Mapping[int, float]], marked: Sequence[int], label: Callable[[int], str]
) -> dict[str, object]:
    """`series` has the errors at some of `count` places. A column shows its worst, so size does not matter."""

    def x(place: int) -> float:
        return round(100 * (place + 0.5) / count, 2)

    points = {}
    for name, errors in series.items():
        worst = {place * COLUMNS // count: place for place in sorted(errors, key=lambda place: errors[place])}
        points[name] = [(x(place), _y(errors[place]), label(place), errors[place]) for place in sorted(worst.values())]
    ticks = [(_y(10.0**e), f"1e{e}" if e else "1") for e in range(LEAST_EXPONENT, MOST_EXPONENT + 1, 2)]
    ticks += [(_y(0), "0"), (_y(math.inf), "∞")]
    return {"height": HEIGHT, "series": points, "ticks": ticks, "marks": sorted(set(map(x, marked)))[:200]}


def _y(error: float) -> float:
    low, high = LEAST_EXPONENT - APART, MOST_EXPONENT + APART
    exponent = (
        min(max(math.log10(error), LEAST_EXPONENT), MOST_EXPONENT) if 0 < error < math.inf else high if error else low
    )
    return round((high - exponent) / (high - low) * HEIGHT, 1)
