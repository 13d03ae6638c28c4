"""A mixed model's report as files and on the terminal."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

from rich.filesize import decimal

from bisect_nn.backends.spec import BELIEVED_SIDE
from bisect_nn.commands.precision.conversion import TOOLS
from bisect_nn.commands.precision.halves import HALVES
from bisect_nn.commands.precision.request import TITLES
from bisect_nn.commands.precision.results import BeforeAndAfter, KeptNode, MixedModel
from bisect_nn.report import terminal, text
from bisect_nn.report.files import write_json, write_text
from bisect_nn.report.templating import render

MIXED, NAMED = "mixed.onnx", "float32.onnx"
NAMES = ("report.json", "report.html", MIXED)
MOST_EXPLAINED, MOST_OUTPUTS = 12, 6
CHART_WIDTH, CHART_HEIGHT = 860, 240


def write_files(folder: Path, result: MixedModel) -> None:
    page = render(
        "precision.html",
        result=result,
        headline=headline(result),
        facts=list(_facts(result, len(result.outputs))),
        kept=_worst_first(result),
        code=code(result),
        function=_function(result),
        runtime=BELIEVED_SIDE.title,
        chart=_chart(result) if result.trials else None,
    )
    write_text(folder / "report.html", page)
    write_json(folder / "report.json", result)


def headline(result: MixedModel) -> str:
    what = "weight-only " * result.weights_only + TITLES[result.to]
    subject, limit = f"{what} on {text.plain(result.backends['b'].spec)}", f"the limit of {result.max_error:g}"
    kept = f"with {text.count(len(result.keep), 'node')} kept in float32"
    if result.result is None:
        return f"No model was made for {subject}"
    if result.met is None:
        is_within = result.error is not None and result.error <= result.max_error
        return f"Unproven: {subject} {'is within' if is_within else 'misses'} {limit} on these inputs, {kept}"
    if not result.met and result.stopped:
        return f"Stopped before {subject} was shown to meet {limit}"
    if not result.met:
        return f"{subject} misses {limit}"
    is_useless = result.seconds.before and result.seconds.after and not (result.bytes.is_gain or result.seconds.is_gain)
    return f"{subject} meets {limit}, {kept}" + ", but is neither smaller nor faster" * bool(is_useless)


def _error(value: float | None) -> str:
    return "∞ (NaN, infinity or a failure)" if value == math.inf else text.number(value)


def _change(cost: BeforeAndAfter, shown: Callable[[float], str]) -> str:
    if not (cost.before and cost.after):
        return "not measured"
    return f"{shown(cost.before)} in float32, {shown(cost.after)} converted ({cost.after / cost.before:.0%})"


def _facts(result: MixedModel, most_outputs: int) -> Iterator[tuple[str, str]]:
    yield "model", f"{text.plain(result.model)}, {text.count(result.nodes, 'node')}"
    if result.reason:
        yield "reason", text.plain(result.reason)
    if not (samples := result.samples):
        return
    how = f"by {text.plain(result.metric)} " if result.metric else ""
    against = f"{how}against float32 on {text.plain(result.backends['a'].spec)}"
    yield "error", f"{_error(result.error)} {against}; {_error(result.plain_error)} before the search"
    if samples.held_out:
        searched = f"{_error(samples.searched_error)} on the {samples.searched:,} that guided the search"
        yield "unseen", f"{_error(result.unseen_error)} on {text.count(samples.held_out, 'sample')}; {searched}"
    for quality in sorted(result.outputs, key=lambda quality: -quality.error)[:most_outputs]:
        cosine, top1 = quality.cosine_similarity, quality.top1_agreement
        parts = [f"relative error {text.number(quality.error)}"]
        parts += [] if cosine is None or math.isnan(cosine) else [f"cosine similarity {cosine:.6f}"]
        parts += [] if top1 is None else [f"top-1 agreement {top1:.1%}"]
        yield "output", f"'{text.plain(quality.name, 120)}': {', '.join(parts)}"
    if len(result.outputs) > most_outputs:
        yield "", f"and {len(result.outputs) - most_outputs} more, with smaller errors"
    if result.recipe:
        yield "recipe", result.recipe
    if result.keep:
        types = Counter(text.plain(entry.node.op_type) for entry in result.kept).most_common()
        which = f"{len(result.keep):,} of {result.candidates:,}: {', '.join(f'{n} {op}' for op, n in types)}"
        proof = "None can be spared." if result.minimal else "Fewer may do." * bool(result.met)
        yield "kept", f"{which}. {proof}".strip()
    shares = ("weights", result.narrow_weights), ("arithmetic", result.narrow_arithmetic)
    yield (
        "converted",
        " and ".join(
            f"{math.floor(1000 * share) / 10:g}% of the {what}" for what, share in shares if share is not None
        ),
    )
    yield "size", _change(result.bytes, lambda size: decimal(int(size)))
    yield "run time", _change(result.seconds, lambda seconds: f"{1000 * seconds:,.{2 if seconds < 0.1 else 0}f} ms")
    if result.stopped and result.met is not False:
        yield "stopped", f"This is the best model so far, since {result.stopped}."
    yield from (("warning", text.plain(warning)) for warning in result.warnings)
    yield from (("note", text.plain(note)) for note in result.notes)


def _worst_first(result: MixedModel) -> list[KeptNode]:
    return sorted(result.kept, key=lambda entry: (-(entry.error_if_dropped or 0), -(entry.error_alone or 0)))


def _function(result: MixedModel) -> str | None:
    """The one that takes `code` as its arguments."""
    return None if result.weights_only else TOOLS.FUNCTIONS.get(result.to)


def code(result: MixedModel) -> str:
    """Python to paste. `ascii` leaves nothing of a name that a terminal could act on."""
    if result.to in HALVES:
        return f"node_block_list={list(result.keep)!a}" * bool(result.keep)
    arguments = result.quantize_static or result.quantize_dynamic or {}
    lines = [f"nodes_to_exclude={list(result.keep)!a},"]
    for name, value in arguments.items():
        lines.append(f"{name}=CalibrationMethod.{value}," if name == "calibrate_method" else f"{name}={value!a},")
    return "\n".join(lines) * bool(result.keep or arguments)


def print_result(result: MixedModel) -> None:
    terminal.say(headline(result), {True: "bold green", False: "bold red", None: "bold yellow"}[result.met])
    terminal.rows(_facts(result, MOST_OUTPUTS))
    if result.kept:
        terminal.say()
        terminal.say("Kept in float32", "bold")
    for entry in _worst_first(result)[:MOST_EXPLAINED]:
        dropped = ""
        if entry.error_if_dropped:
            close = ", too close to the limit" * (entry.error_if_dropped <= result.max_error)
            dropped = f" Without it the error is {text.number(entry.error_if_dropped)}{close}."
        terminal.say(f"  {text.node_label(entry.node)}")
        terminal.say(f"    {entry.cause}: {text.plain(entry.why)}.{dropped}", "dim")
    if len(result.kept) > MOST_EXPLAINED:
        terminal.say(f"  The page explains {len(result.kept) - MOST_EXPLAINED} more.")
    if pasted := code(result):
        terminal.say()
        terminal.say(
            f"For {BELIEVED_SIDE.title}'s {_function(result)}" if _function(result) else "The keep list", "bold"
        )
        terminal.say(pasted)
    terminal.say()
    paths = ", ".join(text.plain(result.out / name) for name in filter(None, (result.result, "report.html")))
    compiles = f"{text.count(result.compiles['b'], 'compile')} on {text.plain(result.backends['b'].spec)}"
    terminal.say(f"{paths} ({result.elapsed:.1f} s; {compiles})", "dim")


def _chart(result: MixedModel) -> dict[str, object]:
    """Error on a log scale, against kept nodes on a square-root scale, which spreads the small sets."""
    errors = [e for e in (result.max_error, *(point.error for point in result.trials)) if 0 < e < math.inf] or [1.0]
    high = math.floor(math.log10(max(errors))) + 1
    low = max(math.ceil(math.log10(min(errors))) - 1, high - 12)
    most = max(1, *(point.kept for point in result.trials))

    def x(kept: int) -> float:
        return round(math.sqrt(kept / most) * CHART_WIDTH, 1)

    def y(error: float) -> float:
        if error == math.inf:
            return -22
        return round((high - max(low, math.log10(error) if error else low)) / (high - low) * CHART_HEIGHT, 1)

    steps = (1, 2, 5) if high - low < 4 else (1,)
    levels = [step * 10.0**power for power in range(low, high) for step in steps] + [10.0**high]
    return {
        "width": CHART_WIDTH,
        "height": CHART_HEIGHT,
        "rows": [(y(level), f"{level:g}") for level in levels] + [(y(math.inf), "∞")],
        "columns": [(x(kept), kept) for kept in sorted({round(most * (k / 8) ** 2) for k in range(9)})],
        "limit": y(result.max_error),
        "points": [(x(point.kept), y(point.error), point) for point in result.trials],
        "result": (x(len(result.keep)), y(result.error or 0)),
    }
