"""`fix` for a module in 16 bits: a script that keeps the fewest parts in float32."""

import math
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from bisect_nn.commands.fix.results import Change, Cost, Fix
from bisect_nn.commands.fix.scripts import SCRIPT, fixed_by_script, nothing_to_fix
from bisect_nn.core.bisection import minimise
from bisect_nn.core.errors import Stuck
from bisect_nn.core.scope import raise_if_stopped
from bisect_nn.pytorch.messages import Place
from bisect_nn.pytorch.method import searched
from bisect_nn.pytorch.request import Request
from bisect_nn.pytorch.routes.bits_judge import Judge
from bisect_nn.pytorch.routes.fewer_bits import FewerBits
from bisect_nn.report.files import write_text
from bisect_nn.report.repro import script_from
from bisect_nn.report.text import names_label
from bisect_nn.search.method import RouteSearch

MOST_ROUNDS, MOST_LEVELS = 3, 2
# Parts with no more of the weights than this stay in float32 in every layer, which is safer for other inputs.
CHEAP_SHARE = 0.02
Part = tuple[str, str]  # a module and its method


@dataclass(frozen=True)
class _Plan:
    parts: tuple[Part, ...]
    is_open: bool  # their results stay in float32


def fix_fewer_bits(route: FewerBits, first: RouteSearch, request: Request, seconds_before: float | None) -> Fix:
    """Raises Stuck when no script passes on inputs that did not guide it."""
    if route.guilty is None or not first.found.culprits:
        return nothing_to_fix(first)
    judge, places = route.guilty, route.guilty.places_for_float32()
    for turn in range(1, MOST_ROUNDS + 1):
        further = None
        for plan in _plans_that_mend(route, judge, places):
            fixed = _under(route, plan)
            proof = searched(fixed, request, first.seed + turn)
            raise_if_stopped()
            if proof.found.verdict in ("agree", "noise") and fixed.known_noise <= 2 * max(
                route.usual, _bound(route, judge)
            ):
                changes = [_change(plan, first)]
                made = fixed_by_script(fixed, proof, _source(route, plan), changes, seconds_before)
                notes = ["This one change serves all the findings."] if first.found.culprits[1:] else []
                notes += [_size(route, plan), _edit(route, plan, places), *judge.rounded_inputs]
                return replace(made, notes=(*notes, *made.notes))
            further = further or fixed.guilty
        if further is None:  # other sizes and values may show places that the first search did not come to
            break
        places += further.places_for_float32()
    raise Stuck(f"No few modules or methods in float32 were shown to bring the answer back, so there is no {SCRIPT}.")


def _bound(route: FewerBits, judge: Judge) -> float:
    """Whole methods in float32 round in other places than single ops do."""
    return min(max(2 * route.usual, 3 * judge.ranked.mended), judge.ranked.error / 3)


def _plans_that_mend(route: FewerBits, judge: Judge, places: Sequence[Place]) -> Iterator[_Plan]:
    def mends(plan: _Plan) -> bool:
        return _under(route, plan).rounding_on(judge.sample, judge.tolerance).plain_error <= _bound(route, judge)

    parts = tuple(dict.fromkeys((place.line.module, place.method) for place in places))
    plans = []
    for _ in range(MOST_LEVELS + 1):
        plans += [_Plan(parts, is_open) for is_open in ((False,) if _is_autocast(route) else (False, True))]
        parts = tuple(dict.fromkeys((_caller(name, method), "forward") for name, method in parts))
    # Its code may cast to the dtype of a layer's weights.
    layers = (x.name.removeprefix("the weight ").rpartition(".")[0] for x in route.a.survey.held if "weight " in x.name)
    inner = [(name, "forward") for name in layers if any(name.rpartition(".")[0] == own for own, _ in plans[0].parts)]
    plans += [] if _is_autocast(route) else [_Plan(tuple(dict.fromkeys([*plans[0].parts, *inner])), True)]
    for plan in filter(mends, dict.fromkeys(plans)):
        both = dict.fromkeys([_with_fewer_weights(route, plan, mends), plan])
        is_all_float32 = (_elements(route, each.parts) == _elements(route) and len(each.parts) > 1 for each in both)
        yield from (each for each, is_useless in zip(both, is_all_float32, strict=True) if not is_useless)


def _with_fewer_weights(route: FewerBits, plan: _Plan, mends: Callable[[_Plan], bool]) -> _Plan:
    cheap = CHEAP_SHARE * _elements(route)
    heavy = [part for part in plan.parts if _elements(route, [part]) > cheap / len(plan.parts)]

    def keeping(some: Sequence[int]) -> _Plan:
        dropped = {part for k, part in enumerate(heavy) if k not in some}
        return replace(plan, parts=tuple(part for part in plan.parts if part not in dropped))

    if _elements(route, heavy) <= cheap:
        return plan
    return keeping(minimise(range(len(heavy)), lambda some, *_: mends(keeping(some))))


def _caller(name: str, method: str) -> str:
    """A list of layers calls none of them."""
    parents = name.split(".")[: -1 if method == "forward" else None]
    return ".".join(parents[:-1] if method == "forward" and name.rpartition(".")[2].isdigit() else parents)


def _is_autocast(route: FewerBits) -> bool:
    return "autocast" in route.spec.options and "dtype" not in route.spec.options


def _source(route: FewerBits, plan: _Plan) -> str:
    parts = [ascii(part) for part in plan.parts]
    return script_from(
        "apply_bits.py.jinja", dtype=route.dtype, autocast=_is_autocast(route), parts=parts, is_open=plan.is_open
    )


def _under(route: FewerBits, plan: _Plan) -> FewerBits:
    write_text(path := Path(tempfile.mkdtemp(dir=route.run.runner.scratch), "apply.py"), _source(route, plan))
    return FewerBits(route.a, route.spec, route.run, script=str(path))


def _elements(route: FewerBits, parts: Sequence[Part] | None = None) -> int:
    """Of the weights that these parts hold themselves, or of all."""
    weights = (each for each in route.a.survey.held if each.name.startswith("the weight "))
    owners = None if parts is None else {name for name, _ in parts}
    own = (x for x in weights if owners is None or x.name.removeprefix("the weight ").rpartition(".")[0] in owners)
    return sum(math.prod(each.shape) for each in own)


def _change(plan: _Plan, first: RouteSearch) -> Change:
    names = names_label([".".join(filter(None, part)).removesuffix(".forward") for part in plan.parts], 4)
    summary = f"{names} {'compute' if plan.parts[1:] else 'computes'} in float32"
    summary += ", and so do the ops between the layers" if plan.is_open else ""
    return Change("float32_parts", summary, (), first.found.culprits[0].finding.title, 1, "a", Cost())


def _size(route: FewerBits, plan: _Plan) -> str:
    if _is_autocast(route):
        return f"The weights take {_megabytes(4 * _elements(route))} before and after, since autocast casts none."
    whole, wide = _elements(route), _elements(route, plan.parts)
    sizes = map(_megabytes, (2 * whole + 2 * wide, 2 * whole, 4 * whole))
    return "The weights take {}, against {} all in {dtype} and {} in float32.".format(*sizes, dtype=route.dtype)


def _megabytes(size: int) -> str:
    return f"{size / 1e6:,.1f} MB" if size >= 1e6 else f"{size / 1e3:,.1f} kB"


def _edit(route: FewerBits, plan: _Plan, places: Sequence[Place]) -> str:
    lines = names_label(list(dict.fromkeys(f"{place.line.file}:{place.line.line}" for place in places)), 4, 200)
    steps = [f"call .float() on what goes into {lines}"]
    steps += ["put that under torch.autocast(..., enabled=False)"] if _is_autocast(route) else []
    steps += ["keep the weights that it reads in float32"] if _elements(route, plan.parts) and not steps[1:] else []
    if not _is_autocast(route):
        end = "" if plan.is_open else ", or else at the end of that method"
        steps.append(f"cast back where a layer with 16-bit weights reads the result{end}")
    return f"To do the same in your own code, {', '.join(steps[:-1])}, and {steps[-1]}."
