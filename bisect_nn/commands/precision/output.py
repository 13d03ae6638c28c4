"""Describes a mixed model, and writes its report."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from rich.filesize import decimal

from bisect_nn.backends.spec import BELIEVED_SIDE
from bisect_nn.commands.precision.conversion import TOOLS
from bisect_nn.commands.precision.request import TITLES
from bisect_nn.commands.precision.results import BeforeAndAfter, MixedModel, OutputQuality
from bisect_nn.report import document, text
from bisect_nn.report.document import Block, ByMedium, Code, Document, Fact, FileLinks, Phrase, Picture, Section, Table
from bisect_nn.report.files import write_json
from bisect_nn.report.templating import write_document

MIXED, NAMED = "mixed.onnx", "float32.onnx"
NAMES = ("report.json", "report.html", MIXED)
MOST_EXPLAINED, MOST_OUTPUTS = 12, 6
CHART_HEIGHT = 240
STYLES: dict[bool | None, document.Style] = {True: "good", False: "bad", None: "warn"}
KEPT_NOTE = (
    '"Alone" is with this node converted and all others in float32, on one sample. "Without it" is the result with '
    "this node converted too. A node is also kept when dropping it leaves too little margin below the limit."
)


def write_files(folder: Path, result: MixedModel) -> None:
    write_document(folder / "report.html", describe(result), result.out)
    write_json(folder / "report.json", result)


def describe(result: MixedModel) -> Document:
    files = [name for name in (result.result, "report.html") if name]
    compiles = f"{text.count(result.compiles['b'], 'compile')} on {result.backends['b'].spec}"
    error = f"what {result.metric} returns" if result.metric else "max|a-b| / max|a|, of the worst part of an output"
    builds = " ".join(f"Side {side}: {backend.spec} {backend.version}." for side, backend in result.backends.items())
    download = result.result and FileLinks(result.out / result.result, "", [result.result])
    chart = Section("Error against kept nodes", _chart(result) if result.trials else None)
    tried = [(each.recipe, str(each.kept), text.number(each.error)) for each in result.recipes]
    recipes = Section("Recipes tried", Table(("Recipe", "Kept", "Error"), tried, numbers=2, id="recipes"))
    return Document(
        Phrase(headline(result), STYLES[result.met]),
        [ByMedium(page=Fact("result", download)), *_facts(result)],
        [chart, Section("Kept in float32", _kept(result)), _arguments(result), ByMedium(page=recipes)],
        title=f"{result.model}: {result.to}",
        footer=f"An error is {error}, on the worst sample. {builds}",
        closing=f"{', '.join(str(result.out / name) for name in files)} ({result.elapsed:.1f} s; {compiles})",
    )


def headline(result: MixedModel) -> str:
    what = f"weight-only {TITLES[result.to]}" if result.weights_only else TITLES[result.to]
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
    caveat = ", but is neither smaller nor faster" if is_useless else ""
    return f"{subject} meets {limit}, {kept}{caveat}"


def _error(value: float | None) -> str:
    return "∞ (NaN, infinity or a failure)" if value == math.inf else text.number(value)


def _change(cost: BeforeAndAfter, shown: Callable[[float], str]) -> str:
    if not (cost.before and cost.after):
        return "not measured"
    return f"{shown(cost.before)} in float32, {shown(cost.after)} converted ({cost.after / cost.before:.0%})"


def _facts(result: MixedModel) -> Iterator[Block]:
    yield Fact("model", f"{result.model}, {text.count(result.nodes, 'node')}")
    yield Fact("reason", text.plain(result.reason or ""))
    if not (samples := result.samples):
        return
    how = f"by {result.metric} " if result.metric else ""
    against = f"{how}against float32 on {result.backends['a'].spec}"
    yield Fact("error", f"{_error(result.error)} {against}; {_error(result.plain_error)} before the search")
    if samples.held_out:
        searched = f"{_error(samples.searched_error)} on the {samples.searched:,} that guided the search"
        yield Fact("unseen", f"{_error(result.unseen_error)} on {text.count(samples.held_out, 'sample')}; {searched}")
    outputs = [Fact("output", _quality(each)) for each in sorted(result.outputs, key=lambda each: -each.error)]
    brief = document.at_most(MOST_OUTPUTS, outputs, lambda n: Fact("", f"and {n} more, with smaller errors"))
    yield ByMedium(terminal=brief, page=outputs)
    yield Fact("recipe", result.recipe)
    if result.keep:
        types = Counter(text.plain(entry.node.op_type) for entry in result.kept).most_common()
        which = f"{len(result.keep):,} of {result.candidates:,}: {', '.join(f'{n} {op}' for op, n in types)}"
        proof = "None can be spared." if result.minimal else "Fewer may do." if result.met else ""
        yield Fact("kept", f"{which}. {proof}".strip())
    shares = ("weights", result.narrow_weights), ("arithmetic", result.narrow_arithmetic)
    converted = [f"{math.floor(1000 * share) / 10:g}% of the {what}" for what, share in shares if share is not None]
    yield Fact("converted", " and ".join(converted))
    yield Fact("size", _change(result.bytes, lambda size: decimal(int(size))))
    yield Fact("run time", _change(result.seconds, lambda time: f"{1000 * time:,.{2 if time < 0.1 else 0}f} ms"))
    if result.stopped and result.met is not False:
        yield Fact("stopped", f"This is the best model so far, since {result.stopped}.")
    yield [Fact("warning", Phrase(text.plain(warning), "warn")) for warning in result.warnings]
    yield [Fact("note", text.plain(note)) for note in result.notes]


def _quality(quality: OutputQuality) -> str:
    cosine, top1 = quality.cosine_similarity, quality.top1_agreement
    similarity = "" if cosine is None or math.isnan(cosine) else f", cosine similarity {cosine:.6f}"
    agreement = "" if top1 is None else f", top-1 agreement {top1:.1%}"
    return f"'{text.plain(quality.name, 120)}': relative error {text.number(quality.error)}{similarity}{agreement}"


def _kept(result: MixedModel) -> Block:
    lines: list[Block] = []
    rows = []
    for entry in sorted(result.kept, key=lambda entry: (-(entry.error_if_dropped or 0), -(entry.error_alone or 0))):
        node, why, dropped = text.node_label(entry.node), text.plain(entry.why), text.number(entry.error_if_dropped)
        reason = f"{entry.cause}: {why}."
        if entry.error_if_dropped:
            close = ", too close to the limit" if entry.error_if_dropped <= result.max_error else ""
            reason += f" Without it the error on the guiding samples is {dropped}{close}."
        lines.append([f"  {node}", Phrase(f"    {reason}", "soft")])
        rows.append([node, entry.cause, why, text.number(entry.error_alone), dropped])
    brief = document.at_most(MOST_EXPLAINED, lines, lambda n: f"  The page explains {n} more.")
    columns = "Node", "Cause", "Why", "Error alone", "Error without it"
    return ByMedium(terminal=brief, page=Table(columns, rows, numbers=2, id="kept", note=KEPT_NOTE))


def _arguments(result: MixedModel) -> Block:
    if not (arguments := result.quantize_static or result.quantize_dynamic):
        return None
    title = f"For {BELIEVED_SIDE.title}'s {TOOLS.FUNCTIONS[result.to]}"
    start = result.named_model or "your model"
    shown = f"Run on {start} in the output folder, these gave the same outputs as {result.result}."
    return Section(title, [Code(code(arguments), id="code"), Phrase(shown, "soft")])


def code(arguments: Mapping[str, object]) -> str:
    """Writes arguments as Python to paste. `ascii` leaves nothing of a name that a terminal could act on."""
    return "\n".join(f"{name}={value!a}," for name, value in arguments.items())


def _chart(result: MixedModel) -> Picture:
    """Plots error on a log scale, against kept nodes on a square-root scale, which spreads the small sets."""
    errors = [e for e in (result.max_error, *(point.error for point in result.trials)) if 0 < e < math.inf] or [1.0]
    high = math.floor(math.log10(max(errors))) + 1
    low = max(math.ceil(math.log10(min(errors))) - 1, high - 12)
    most = max(1, *(point.kept for point in result.trials))

    def x(kept: int) -> float:
        return round(math.sqrt(kept / most) * 100, 2)

    def y(error: float) -> float:
        if error == math.inf:
            return -22
        return round((high - max(low, math.log10(error) if error else low)) / (high - low) * CHART_HEIGHT, 1)

    steps = (1, 2, 5) if high - low < 4 else (1,)
    levels = [step * 10.0**power for power in range(low, high) for step in steps] + [10.0**high]
    chart = {
        "height": CHART_HEIGHT,
        "rows": [(y(level), f"{level:g}") for level in levels] + [(y(math.inf), "∞")],
        "columns": [(x(kept), kept) for kept in sorted({round(most * (k / 6) ** 2) for k in range(7)})],
        "limit": y(result.max_error),
        "points": [(x(point.kept), y(point.error), point) for point in result.trials],
        "result": (x(len(result.keep)), y(result.error or 0)),
    }
    return Picture("trials.html", chart)
