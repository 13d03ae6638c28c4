"""Pairs what two modules return and hold. They may have other names for it, and one may return more."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

from bisect_nn.core.errors import UsageError
from bisect_nn.pytorch.messages import Held, Returned, Survey

MOST_LISTED = 3
_WEIGHT, _BUFFER = "the weight ", "the buffer "


@dataclass(frozen=True)
class Match:
    outputs: tuple[tuple[int, ...], tuple[int, ...]] | None  # each side's, or None where all pair in their order
    state: tuple[dict[str, str], dict[str, str]]  # each side's names, with side a's
    notes: tuple[str, ...]


def matched(a: Survey, b: Survey, grad: bool) -> Match:
    """Raises UsageError when the outputs cannot be paired."""
    pairs, notes = _outputs(a.returned, b.returned), []
    for side, returned, taken in ("a", a.returned, pairs.keys()), ("b", b.returned, pairs.values()):
        if rest := [each for k, each in enumerate(returned) if k not in taken]:
            notes.append(f"Only side {side} returns {_listed(rest)}. That was not compared.")
    state, lone = {}, []
    for own, theirs in _held(a.held, b.held):
        if theirs and (own.is_written or theirs.is_written):
            state[theirs.name] = own.name
        if grad and not own.name.startswith((_BUFFER, "tensor ")):
            state |= {_gradient(theirs): _gradient(own)} if theirs else {}
            lone += [] if theirs else [own.name.removeprefix(_WEIGHT)]
    if lone:
        more = f" and {len(lone) - 3} more" if lone[3:] else ""
        notes.append(f"Side b has no equal of {', '.join(lone[:3])}{more}, so their gradients were not compared.")
    is_plain = not notes[:1] or len(a.returned) == len(b.returned)
    outputs = None if is_plain and all(j == k for j, k in pairs.items()) else (tuple(pairs), tuple(pairs.values()))
    return Match(outputs, ({name: name for name in state.values()}, state), tuple(notes))


def share_a_weight(a: Survey, b: Survey) -> bool:
    """A fused or split weight keeps an extreme of the other side's. Round numbers, as a fresh norm has, say nothing."""
    ours, theirs = (
        {x for each in own.held if each.name.startswith(_WEIGHT) for x in each.extremes if x != round(x, 3)}
        for own in (a, b)
    )
    return not (ours and theirs) or not ours.isdisjoint(theirs)


def _gradient(held: Held) -> str:
    return "the gradient of " + held.name.split(" ", 2)[2]


def _outputs(a: Sequence[Returned], b: Sequence[Returned]) -> dict[int, int]:
    """All outputs of the side with fewer must find a partner: by their keys, else in order, else by their shapes."""
    wanted, is_as_many = min(len(a), len(b)), len(a) == len(b)
    rules: list[Callable[[Returned], Hashable]] = [
        lambda each: each.path if is_as_many or "." in each.path else (each.path, each.shape),
        lambda each: len(each.shape) if is_as_many else each.shape,
    ]
    for rule in rules if wanted else ():
        if len(pairs := _in_order(list(map(rule, a)), list(map(rule, b)))) == wanted:
            is_crossed = rule is rules[1] and list(pairs.values()) != sorted(pairs.values())
            if not is_crossed and all(len(a[j].shape) == len(b[k].shape) for j, k in pairs.items()):
                return pairs
    raise UsageError(
        f"The outputs cannot be paired. Side a returns {_listed(a)}. Side b returns {_listed(b)}. "
        "Wrap one module in a function that returns what the other does."
    )


def _held(a: Sequence[Held], b: Sequence[Held]) -> list[tuple[Held, Held | None]]:
    """By name and values, else by values alone. A square weight of another kind may be transposed, and is left out."""
    by_name = {(each.name, each.shape, each.extremes): each for each in b}
    pairs = {each: by_name[key] for each in a if (key := (each.name, each.shape, each.extremes)) in by_name}
    rest = [each for each in a if each not in pairs], [each for each in b if each not in pairs.values()]
    ours, theirs = ([(x.name.split(" ")[1], x.shape, x.extremes) for x in own] for own in rest)
    counts = Counter(ours), Counter(theirs)
    for j, k in _in_order(ours, theirs).items():
        own, other = rest[0][j], rest[1][k]
        is_alike = own.name.rpartition(".")[2] == other.name.rpartition(".")[2] and not own.name.startswith(_WEIGHT)
        is_square = (
            len(set(own.shape)) < len(own.shape) and own.name.rpartition(".")[2] != other.name.rpartition(".")[2]
        )
        if counts[0][ours[j]] == counts[1][ours[j]] and (counts[0][ours[j]] == 1 or is_alike) and not is_square:
            pairs[own] = other
    return [(each, pairs.get(each)) for each in a]


def _in_order(ours: Sequence[Hashable], theirs: Sequence[Hashable]) -> dict[int, int]:
    """Pairs the first with the first among those of each key."""
    waiting = defaultdict(list)
    for k, key in enumerate(theirs):
        waiting[key].append(k)
    return {j: waiting[key].pop(0) for j, key in enumerate(ours) if waiting[key]}


def _listed(returned: Sequence[Returned]) -> str:
    each = [f"{x.path.lstrip('.')}{': ' if x.path else ''}{x.dtype}{list(x.shape)}" for x in returned[:MOST_LISTED]]
    return (
        ", ".join(each) + (f" and {len(returned) - MOST_LISTED} more" if returned[MOST_LISTED:] else "") or "no tensor"
    )
