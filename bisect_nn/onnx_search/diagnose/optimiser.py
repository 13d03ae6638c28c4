"""Finds the optimiser level and passes whose removal cures a fault, and the switch that does."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from bisect_nn.backends.protocol import Options, Switch
from bisect_nn.core.bisection import minimise
from bisect_nn.core.results import SIDES, Blame, SideName
from bisect_nn.graph.edit import all_nodes
from bisect_nn.onnx_search.diagnose.rewriter import is_rewritten_wrongly
from bisect_nn.onnx_search.probe.noise import is_cured
from bisect_nn.onnx_search.probe.pair import Outcome, Pair


@dataclass(frozen=True)
class Origin:
    where: Literal["optimiser", "rewriter", "importer or kernel", "unknown"]
    passes: tuple[str, ...] = ()
    workaround: str | None = None
    cured: Pair | None = None  # the pair without those passes, or at that level
    switch: tuple[SideName, Switch] | None = None  # that cures it

    @property
    def needs_bits(self) -> bool:
        return self.switch is not None and self.switch[1].adds_bits


def with_options(pair: Pair, side: SideName, options: Options) -> Pair:
    changed = pair.spec(side).with_options(options)
    return replace(pair, a=changed) if side == "a" else replace(pair, b=changed)


def switched(pair: Pair, side: SideName, switch: Switch) -> Pair:
    return with_options(pair, side, {**pair.spec(side).options, **switch.options})


def switches_to_try(outcome: Outcome, sides: Sequence[SideName], pair: Pair) -> list[tuple[SideName, Switch]]:
    if outcome.mismatch and outcome.mismatch.kind in ("timeout", "nondeterministic"):  # too dear, or cured by chance
        return []
    op_types = {node.op_type for node in all_nodes(outcome.case.model)}
    return [(side, switch) for side in sides for switch in pair.spec(side).switches(op_types)]


def find_origin(outcome: Outcome, blame: Blame, pair: Pair) -> Origin:
    if blame in SIDES and outcome.mismatch and outcome.mismatch.kind == "nondeterministic":
        return _of_a_race(outcome, blame, pair)
    origin = _among_passes(outcome, blame, pair) if blame in SIDES else Origin("unknown")
    if origin.where == "rewriter":
        return origin
    for side, switch in switches_to_try(outcome, [blame] if blame in SIDES else SIDES, pair):
        if is_cured(switched(pair, side, switch).judge(outcome.case), pair):
            workaround = ", or ".join(filter(None, [switch.how, origin.workaround]))
            return replace(origin, workaround=workaround, switch=(side, switch))
    return origin


def _of_a_race(outcome: Outcome, side: SideName, pair: Pair) -> Origin:
    """No pass is searched for: leaving any out could seem to cure it, by chance."""
    if switch := pair.spec(side).one_thread:
        alone = replace(switched(pair, side, switch), repeats=5 * pair.repeats).judge(outcome.case)
        if not (alone.mismatch and alone.mismatch.side):
            return Origin("unknown", workaround=switch.how, switch=(side, switch))
    return Origin("unknown")


def _among_passes(outcome: Outcome, side: SideName, pair: Pair) -> Origin:
    spec = pair.spec(side)

    def using(options: Options) -> Pair:
        return with_options(pair, side, options)

    def cures(options: Options) -> bool:
        return is_cured(using(options).judge(outcome.case), pair)

    is_tools = is_rewritten_wrongly(outcome, side, pair) if spec.rewriter else False
    if is_tools is None:
        return Origin("unknown")
    where: Literal["optimiser", "rewriter"] = "rewriter" if is_tools else "optimiser"
    levels, without = spec.levels_of(is_tools), spec.without_rewrites if is_tools else spec.without
    if not levels or not cures(levels[0][0]):
        if is_tools:
            return Origin("rewriter")
        # The runtime may only fail on what the tool rightly made of these nodes.
        avoided = next((how for options, how in spec.levels_of(True) if spec.rewriter and cures(options)), None)
        return Origin("importer or kernel" if spec.can_run_unoptimised else "unknown", workaround=avoided)
    # The runtime ignores a name that it does not know, so only a cure counts as proof.
    names = pair.runner.ask_about(spec, "rewriter_passes" if is_tools else "passes", outcome.case) or []

    def cures_without(chosen: Sequence[int], /, *_: Sequence[int]) -> bool:
        return cures(without([names[k] for k in chosen])[0])

    single = next(((k,) for k in range(len(names)) if cures_without([k])), None)
    everything = range(len(names))
    chosen = single or (minimise(everything, cures_without) if names and cures_without(everything) else ())
    options, level = next(level for level in reversed(levels) if cures(level[0]))
    if not chosen:
        return Origin(where, (), level, using(options))
    passes = tuple(names[k] for k in chosen)
    options, how = without(passes)
    return Origin(where, passes, f"{how}, or {level}", using(options))
