"""Describes a comparison, and writes its files."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import astuple, fields, replace
from pathlib import Path

from bisect_nn.commands.compare.corrections import MAPPING, write_mapping
from bisect_nn.commands.compare.device_files import write_inputs
from bisect_nn.commands.compare.results import Comparison, Link, Row, Span
from bisect_nn.core.interface import command
from bisect_nn.core.metrics import Metrics
from bisect_nn.core.store import LazyValue
from bisect_nn.report import document, text
from bisect_nn.report.document import Block, ByMedium, Document, Fact, Phrase, Picture, Section, Table
from bisect_nn.report.files import as_json, write_json, write_text
from bisect_nn.report.sheets import csv_text
from bisect_nn.report.templating import write_document

NAMES = ("report.json", "report.html", "tensors.csv", MAPPING)
LABELS = ("tensor", "node", "op_type", "shape", "dtype")
NUMBERS = ("local_error", "accumulated_error", "share_over_tolerance", *(f.name for f in fields(Metrics)))
DETAILS = ("local_error_a", "local_error_b", "divergent", "note", "output_effect", "nodes_replayed", "source", "module")
COLUMNS = (*LABELS, *NUMBERS, *DETAILS)
MOST_LISTED = 5
_OUTCOMES = {
    "agree": "agree",
    "noise": "differ only by rounding",
    "diverges": "diverge",
    "unresolved": "were not compared in full",
}


def _cells(row: Row) -> list[object]:
    node, op_type = (row.node.name, row.node.op_type) if row.node else ("", "")
    labels = [row.tensor, node, op_type, str(list(row.shape)), row.dtype]
    metrics = astuple(row.metrics) if row.metrics else [None] * len(fields(Metrics))
    numbers = [row.local_error, row.accumulated_error, row.share_over_tolerance, *metrics]
    rest = [row.local_error_a, row.local_error_b, int(row.divergent), row.note, row.output_effect, row.nodes_replayed]
    return [*labels, *numbers, *rest, row.source, row.module]


def write_files(
    folder: Path, comparison: Comparison, links: Sequence[Link], feeds: Mapping[str, LazyValue], layout: str | None
) -> Comparison:
    comparison = replace(comparison, input_files=write_inputs(folder, feeds, layout))
    tables = {"tensors": comparison.tensors} | ({"weights": comparison.weights} if comparison.model_b else {})
    sheets = {kind: csv_text(COLUMNS, map(_cells, rows)) for kind, rows in tables.items()}
    for kind, sheet in sheets.items():
        write_text(folder / f"{kind}.csv", sheet)
    write_mapping(folder / MAPPING, links)
    write_json(folder / "report.json", comparison)
    cells = {kind: list(map(_shown, rows)) for kind, rows in tables.items()}
    numbers = NUMBERS[0], "output_effect", *NUMBERS[1:]
    table = Picture("compare.html", {"columns": COLUMNS, "numbers": numbers, "tables": cells, "csv": sheets})
    write_document(folder / "report.html", describe(comparison, table), comparison.out)
    return comparison


def _shown(row: Row) -> list[object]:
    """JSON has no infinity, so it travels as text."""
    cells = _cells(row)
    return [text.plain(c, 300) if isinstance(c, str) else str(c) if c and as_json(c) is None else c for c in cells]


def describe(comparison: Comparison, every_tensor: Picture | None = None) -> Document:
    """Describes a comparison. The terminal lists the worst tensors where the page has `every_tensor`."""
    rows = {row.tensor: row for row in comparison.tensors}
    worst = [rows[name] for name in comparison.ranking] or _worst_first(comparison.tensors)
    by = ", by what their own error does to the outputs" if any(row.output_effect is not None for row in worst) else ""
    tables = [
        Section(f"Worst tensors{by}", _table(worst[:10])),
        Section("Worst weights", _table(_worst_first(comparison.weights)[:MOST_LISTED])),
    ]
    return Document(
        Phrase(headline(comparison), document.VERDICT_STYLES[comparison.verdict]),
        list(_facts(comparison)),
        ByMedium(terminal=tables, page=every_tensor),
        title=f"{comparison.model}: every tensor",
        closing=f"{comparison.out / 'report.html'}, tensors.csv and inputs/",
    )


def _worst_first(rows: Iterable[Row]) -> list[Row]:
    differing = [row for row in rows if row.accumulated_error and not row.misnamed]
    return sorted(differing, key=lambda row: -row.accumulated_error)


def _in_module(row: Row) -> str:
    """The older exporter's names hold their modules already."""
    return f" in {row.module}" if row.module and not row.tensor.startswith("/") else ""


def _numbers(row: Row) -> dict[str, str]:
    return {
        "effect": text.number(row.output_effect),
        "own error": text.number(row.local_error),
        "total error": text.number(row.accumulated_error),
        "cosine": f"{row.metrics.cosine_similarity:.5f}" if row.metrics else "",
        "SQNR dB": text.number(row.metrics.sqnr_db) if row.metrics else "",
    }


def _table(rows: Sequence[Row]) -> Table:
    numbers = [_numbers(row) for row in rows]
    filled = [name for name in next(iter(numbers), ()) if any(each[name] for each in numbers)]
    lines = []
    for row, shown in zip(rows, numbers, strict=True):
        op = text.plain(row.node.op_type, 24) if row.node else ""
        cells = [
            text.plain(row.tensor + _in_module(row), 200),
            op if (row.nodes_replayed or 1) == 1 else f"{row.nodes_replayed} nodes",
        ]
        lines.append([Phrase(cell, "bad" if row.divergent else "") for cell in cells + [shown[n] for n in filled]])
    return Table(["tensor", "op", *filled], lines, numbers=len(filled))


def headline(comparison: Comparison) -> str:
    a, b = (backend.spec for backend in comparison.backends.values())
    a, b = (f"{comparison.model} on {a}", f"{comparison.model_b} on {b}") if comparison.model_b else (a, b)
    return f"{a} and {b} {_OUTCOMES[comparison.verdict]}"


def _some(names: Sequence[str]) -> str:
    return text.names_label(names, MOST_LISTED, longest=200)


def _outputs(errors: dict[str, float]) -> str:
    if not errors:
        return "None is on both sides, so their error is not known."
    worst = max(errors, key=lambda name: errors[name])
    name, others = f"'{text.plain(worst, 200)}'", f", the most of {len(errors)} outputs" if len(errors) > 1 else ""
    if errors[worst] == float("inf"):
        return f"{name} differs in shape, type, NaN or infinity"
    return f"{name} has a relative error of {text.number(errors[worst])}{others}" if errors[worst] else "equal"


def _first(row: Row, span: Span) -> Iterable[Fact]:
    source = f" (matched with '{text.plain(row.source, 200)}')" if row.source else ""
    note = f" ({text.plain(row.note, 300)})" if row.note else ""
    name = f"'{text.plain(row.tensor, 200)}'{source or text.plain(_in_module(row), 200)}"
    size = f"an error of its own of {text.number(row.local_error)} on side {row.worse_side}{note}"
    if len(span.nodes) == 1:
        yield Fact("first", f"{name}, from {text.node_label(span.nodes[0])}, with {size}")
        return
    yield Fact("first", f"{name}, with {size}")
    which = f": {text.nodes_label(span.nodes)}" if len(span.nodes) <= MOST_LISTED else ""
    start = _some([f"'{each}'" for each in span.after]) or "the weights"
    yield Fact("where", f"somewhere in the span of {len(span.nodes):,} nodes between {start} and it{which}")
    if span.dump_next:
        yield Fact("dump next", f"{text.plain(', '.join(span.dump_next))}, to halve the span")


def _facts(comparison: Comparison) -> Iterable[Block]:
    if unfinished := comparison.unfinished:
        yield Fact("warning", text.plain(f"{unfinished[0].upper()}{unfinished[1:].rstrip('.')}."))
    yield Fact("sizes" if comparison.dims else "branch", text.plain(comparison.elsewhere or "", 800))
    yield Fact("outputs", _outputs(comparison.output_errors))
    shares = [
        f"'{text.plain(name, 200)}' has the same largest score in {share:.1%} of its rows"
        for name, share in comparison.top1_agreement.items()
    ]
    yield Fact("top-1", shares[:MOST_LISTED])
    first = next((row for row in comparison.tensors if row.tensor == comparison.first_divergent), None)
    if first and comparison.span:
        yield from _first(first, comparison.span)
        if comparison.model_b:
            yield Fact("note", "That names the first model's nodes. The second may have other or further ones there.")
    elif comparison.verdict == "diverges" and not (comparison.unfinished or comparison.elsewhere):
        why = "No node's own error is over tolerance and reaches the outputs"
        yield Fact("first", f"{why}, so no op shows as the cause.")
    if harmless := [row.tensor for row in comparison.tensors if row.harmless]:
        yield Fact("harmless", f"{_some(harmless)}: over tolerance, but on these inputs the model absorbs it")
    if misnamed := [row.tensor for row in comparison.tensors if row.misnamed]:
        why = "a side's next tensors do not follow from its array of this name, as when an exporter folds BatchNorm"
        yield Fact("left out", f"{_some(misnamed)}: {why}")
    for side in comparison.hides_fusion:
        what = f"Reading the inner tensors changed the outputs of {comparison.backends[side].spec} on side {side}"
        why = f"a fusion may be at fault that this table cannot show. To find one, use {command('bisect', 'MODEL')}."
        yield Fact("warning", f"{what}, so {why}")
    what = f"{text.count(len(comparison.tensors), 'tensor')} of {comparison.model}; inputs: {comparison.inputs}"
    yield Fact("compared", text.plain(what))
    if comparison.tried[1:]:
        yield Fact("tried", text.tried_sentence(comparison.tried))
    yield Fact("tolerance", comparison.tolerance)
    for side, share in comparison.mapping.items():
        matched = f"{share.matched} of {share.tensors} tensors matched ({share.share:.0%}); see mapping.csv"
        rest = {"unmatched": share.unmatched, "ambiguous": share.ambiguous, "unused": share.unused}
        yield Fact(f"side {side}", [matched, *(f"{label}: {_some(names)}" for label, names in rest.items() if names)])
    skipped = [Fact("skipped", text.plain(problem, 400)) for problem in comparison.skipped]
    yield document.at_most(4 * MOST_LISTED, skipped, lambda n: Fact("skipped", f"{n} more, listed in report.json"))
    yield [Fact("note", text.plain(note)) for note in comparison.notes]
