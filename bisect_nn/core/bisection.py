"""Binary search and minimising. They see only sequences of nodes and a test."""

from collections.abc import Sequence
from typing import Protocol


class Fails(Protocol):
    def __call__(self, nodes: Sequence[int], /, *likely_next: Sequence[int]) -> bool:
        """Whether these nodes fail. `likely_next` is a hint for idle cores, and never changes an answer."""


def halve(nodes: Sequence[int], fails: Fails) -> Sequence[int]:
    """Narrow failing nodes to a failing run of them. Each step compiles half as much as the last."""
    while len(nodes) > 1:
        half, quarter = len(nodes) // 2, len(nodes) // 4
        parts = [nodes[:half], nodes[half:], *([nodes[quarter:-quarter]] if quarter else [])]
        failing = next((part for k, part in enumerate(parts) if fails(part, *parts[k + 1 :])), None)
        if failing is None:
            break
        nodes = failing
    return nodes


def shortest_prefix(order: Sequence[int], fails: Fails, passing: int = 0) -> Sequence[int]:
    """All of `order` is known to fail, and its first `passing` nodes not to."""
    low, high = passing, len(order)
    while high - low > 1:
        middle = (low + high) // 2
        after = [n for n in ((middle + high) // 2, (low + middle) // 2) if n not in (low, middle)]
        if fails(order[:middle], *(order[:n] for n in after)):
            high = middle
        else:
            low = middle
    return order[:high]


def gallop(order: Sequence[int], fails: Fails, start: int = 1) -> Sequence[int] | None:
    """The shortest failing prefix, sought from the short end. None when none is found."""
    passing, size = 0, min(start, len(order))
    while passing < len(order):
        if fails(order[:size], *([order[: 2 * size]] if 1 < size < len(order) else [])):
            return shortest_prefix(order[:size], fails, passing)
        passing, size = size, min(2 * size, len(order))
    return None


def minimise(nodes: Sequence[int], fails: Fails) -> tuple[int, ...]:
    """Drop runs of nodes, then single ones, until dropping any one more loses the failure."""
    kept, step = list(nodes), max(1, len(nodes) // 4)
    while len(kept) > 1:
        before, end = len(kept), len(kept)
        while end > 0:
            start = max(0, end - step)
            rest, following = kept[:start] + kept[end:], kept[: max(0, start - step)] + kept[start:]
            if rest and fails(rest, *([following] if start else [])):
                kept = rest
            end = start
        if step == 1 and len(kept) == before:
            break
        step = max(1, step // 2)
    return tuple(sorted(kept))
