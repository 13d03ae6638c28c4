"""A comparison as files and on the terminal."""

import re
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import astuple, fields, replace
from pathlib import Path

import numpy as np
from rich.console import Console
from rich.table import Table
from rich.text import Text

from bisect_nn.commands.compare.corrections import MAPPING, write_mapping
from bisect_nn.commands.compare.results import Comparison, Link, Row, Span
from bisect_nn.core.metrics import Metrics
from bisect_nn.core.store import TENSOR, LazyValue, fetch_tensor
from bisect_nn.report import terminal, text
from bisect_nn.report.files import as_json, write_json, write_text
from bisect_nn.report.sheets import csv_text
from bisect_nn.report.templating import render

NAMES = ("report.json", "report.html", "tensors.csv", MAPPING)
ALL_INPUTS = "inputs/inputs.npz"
LABELS = ("tensor", "node", "op_type", "shape", "dtype")
NUMBERS = ("local_error", "accumulated_error", "share_over_tolerance", *(f.name for f in fields(Metrics)))
DETAILS = ("local_error_a", "local_error_b", "divergent", "note", "output_effect", "nodes_replayed", "source")
COLUMNS = (*LABELS, *NUMBERS, *DETAILS)
MOST_LISTED = 5


def _cells(row: Row) -> list[object]:
    labels = [
        row.tensor,
        row.node.name if row.node else "",
        row.node.op_type if row.node else "",
        str(list(row.shape)),
        row.dtype,
    ]
    metrics = astuple(row.metrics) if row.metrics else [None] * len(fields(Metrics))
    numbers = [row.local_error, row.accumulated_error, row.share_over_tolerance, *metrics]
    rest = [row.local_error_a, row.local_error_b, int(row.divergent), row.note, row.output_effect, row.nodes_replayed]
    return [*labels, *numbers, *rest, row.source]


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
    page = render(
        "compare.html",
        comparison=comparison,
        headline=headline(comparison),
        facts=list(facts(comparison)),
        numbers=(NUMBERS[0], "output_effect", *NUMBERS[1:]),
        columns=COLUMNS,
        tables={kind: list(map(_shown, rows)) for kind, rows in tables.items()},
        csv=sheets,
    )
    write_text(folder / "report.html", page)
    return comparison


def _shown(row: Row) -> list[object]:
    """JSON has no infinity, so it travels as text."""
    cells = _cells(row)
    return [text.plain(c, 300) if isinstance(c, str) else str(c) if c and as_json(c) is None else c for c in cells]


def write_inputs(folder: Path, feeds: Mapping[str, LazyValue], layout: str | None) -> dict[str, str]:
    """Each as raw bytes for a device, and all in one file for bisect-nn."""
    (folder / "inputs").mkdir(parents=True)
    files = {}
    with zipfile.ZipFile(folder / ALL_INPUTS, "w") as arrays:  # numpy.savez cannot take every tensor name
        for k, (name, value) in enumerate(feeds.items()):
            if not isinstance(value, TENSOR):
                continue
            array = fetch_tensor(value)
            with arrays.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array.astype(str) if array.dtype == object else array)
            if array.dtype != object:
                array = array.transpose(0, 2, 3, 1) if layout == "NHWC" and array.ndim == 4 else array
                files[name] = f"inputs/{k}_{re.sub(r'[^A-Za-z0-9_-]', '_', name)[:80]}.bin"
                (folder / files[name]).write_bytes(np.ascontiguousarray(array).tobytes())
    return files


def print_comparison(comparison: Comparison) -> None:
    terminal.say(headline(comparison), f"bold {terminal.COLOURS[comparison.verdict]}")
    terminal.rows(facts(comparison))
    rows = {row.tensor: row for row in comparison.tensors}
    differing = [row for row in rows.values() if row.accumulated_error and not row.misnamed]
    worst = [rows[name] for name in comparison.ranking] or sorted(differing, key=lambda row: -row.accumulated_error)
    is_traced = any(row.output_effect is not None for row in worst)
    _print_table("Worst tensors" + ", by what their own error does to the outputs" * is_traced, worst[:10])
    worst_weights = sorted(
        (row for row in comparison.weights if row.accumulated_error), key=lambda row: -row.accumulated_error
    )
    _print_table("Worst weights", worst_weights[:MOST_LISTED])
    terminal.say()
    terminal.say(f"{text.plain(comparison.out / 'report.html')}, tensors.csv and inputs/", "dim")


def _numbers(row: Row) -> dict[str, str]:
    return {
        "effect": text.number(row.output_effect),
        "own error": text.number(row.local_error),
        "total error": text.number(row.accumulated_error),
        "cosine": f"{row.metrics.cosine_similarity:.5f}" if row.metrics else "",
        "SQNR dB": text.number(row.metrics.sqnr_db) if row.metrics else "",
    }


def _print_table(title: str, rows: Sequence[Row]) -> None:
    if not rows:
        return
    table = Table(box=None, header_style="dim", padding=(0, 0, 0, 2))
    table.add_column("tensor", overflow="fold")
    table.add_column("op", no_wrap=True)
    numbers = [_numbers(row) for row in rows]
    filled = [name for name in numbers[0] if any(each[name] for each in numbers)]
    for name in filled:
        table.add_column(name, justify="right", no_wrap=True)
    for row, shown in zip(rows, numbers, strict=True):
        op = text.plain(row.node.op_type, 24) if row.node else ""
        cells = [text.plain(row.tensor, 100), op if (row.nodes_replayed or 1) == 1 else f"{row.nodes_replayed} nodes"]
        table.add_row(*map(Text, cells + [shown[name] for name in filled]), style="red" if row.divergent else "")
    terminal.say()
    terminal.say(title, "bold")
    Console().print(table)


def headline(comparison: Comparison) -> str:
    a, b = (backend.spec for backend in comparison.backends.values())
    a, b = (f"{comparison.model} on {a}", f"{comparison.model_b} on {b}") if comparison.model_b else (a, b)
    outcome = {"agree": "agree", "diverges": "diverge", "unresolved": "were not compared in full"}[comparison.verdict]
    is_partial = comparison.verdict == "agree" and not comparison.output_errors
    return text.plain(f"{a} and {b} {outcome}" + ", as far as the dump goes" * is_partial)


def _some(names: Sequence[str]) -> str:
    return text.plain(", ".join(names[:MOST_LISTED]), 400) + f" and {len(names) - MOST_LISTED} more" * (
        len(names) > MOST_LISTED
    )


def _outputs(errors: dict[str, float]) -> str:
    if not errors:
        return "None is on both sides, so their error is not known."
    worst = max(errors, key=lambda name: errors[name])
    name, others = f"'{text.plain(worst, 200)}'", f", the most of {len(errors)} outputs" * (len(errors) > 1)
    if errors[worst] == float("inf"):
        return f"{name} differs in shape, type, NaN or infinity"
    return f"{name} has a relative error of {text.number(errors[worst])}{others}" if errors[worst] else "equal"


def _first(row: Row, span: Span) -> Iterable[tuple[str, str]]:
    name = f"'{text.plain(row.tensor, 200)}'" + f" (matched with '{text.plain(row.source, 200)}')" * bool(row.source)
    size = f"an error of its own of {text.number(row.local_error)} on side {row.worse_side}"
    size += f" ({text.plain(row.note, 300)})" * bool(row.note)
    if len(span.nodes) == 1:
        yield "first", f"{name}, from {text.node_label(span.nodes[0])}, with {size}"
        return
    yield "first", f"{name}, with {size}"
    which = f": {text.nodes_label(span.nodes)}" * (len(span.nodes) <= MOST_LISTED)
    start = _some([f"'{each}'" for each in span.after]) or "the weights"
    yield "where", f"somewhere in the span of {len(span.nodes):,} nodes between {start} and it{which}"
    if span.dump_next:
        yield "dump next", f"{text.plain(', '.join(span.dump_next))}, to halve the span"


def facts(comparison: Comparison) -> Iterable[tuple[str, str]]:
    if comparison.unfinished:
        yield "warning", text.plain(f"{comparison.unfinished[0].upper()}{comparison.unfinished[1:].rstrip('.')}.")
    if comparison.elsewhere:
        yield "sizes" if comparison.dims else "branch", text.plain(comparison.elsewhere, 800)
    yield "outputs", _outputs(comparison.output_errors)
    first = next((row for row in comparison.tensors if row.tensor == comparison.first_divergent), None)
    if first and comparison.span:
        yield from _first(first, comparison.span)
    elif comparison.verdict == "diverges" and not (comparison.unfinished or comparison.elsewhere):
        yield "first", "No node's own error is over tolerance and reaches the outputs, so no op shows as the cause."
    if harmless := [row.tensor for row in comparison.tensors if row.harmless]:
        yield "harmless", f"{_some(harmless)}: over tolerance, but on these inputs the model absorbs it"
    if misnamed := [row.tensor for row in comparison.tensors if row.misnamed]:
        why = "a side's next tensors do not follow from its array of this name, as when an exporter folds BatchNorm"
        yield "left out", f"{_some(misnamed)}: {why}"
    for side in comparison.hides_fusion:
        yield (
            "warning",
            f"Reading the inner tensors changed the outputs of {comparison.backends[side].spec} on side {side}, so a "
            "fusion may be at fault that this table cannot show. `bisect-nn MODEL`, without `compare`, finds those.",
        )
    what = f"{text.count(len(comparison.tensors), 'tensor')} of {comparison.model}; inputs: {comparison.inputs}"
    yield "compared", text.plain(what)
    if comparison.tried[1:]:
        yield "tried", text.tried_sentence(comparison.tried)
    yield "tolerance", comparison.tolerance
    for side, coverage in comparison.mapping.items():
        yield (
            f"side {side}",
            f"{coverage.matched} of {coverage.tensors} tensors matched ({coverage.share:.0%}); see mapping.csv",
        )
        for label in "unmatched", "ambiguous", "unused":
            if names := getattr(coverage, label):
                yield "", f"{label}: {_some(names)}"
    yield from (("skipped", text.plain(problem, 400)) for problem in comparison.skipped[: 4 * MOST_LISTED])
    if len(comparison.skipped) > 4 * MOST_LISTED:
        yield "skipped", f"{len(comparison.skipped) - 4 * MOST_LISTED} more, listed in report.json"
    yield from (("note", text.plain(note)) for note in comparison.notes)
