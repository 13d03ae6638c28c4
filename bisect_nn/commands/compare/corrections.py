"""mapping.csv: written for the user to correct, and read back."""

import unicodedata
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from bisect_nn.commands.compare.mapping import best_fit, describe
from bisect_nn.commands.compare.results import Link
from bisect_nn.core.errors import InSeveralLines
from bisect_nn.core.interface import reads_files, setting
from bisect_nn.core.results import SIDES, SideName
from bisect_nn.core.store import LazyValue, Values
from bisect_nn.report.files import write_text
from bisect_nn.report.sheets import csv_text, read_rows

MAPPING, AS_MAPPED = "mapping.csv", "from the map"
COLUMNS = ("side", "tensor", "source", "layout", "status", "note", "holds")


class Unmapped(InSeveralLines):
    """Nothing can be compared until the user has corrected the mapping."""


def where_to_correct(folder: Path = Path()) -> str:
    return f"{folder / MAPPING}, and give it as {setting('map')}" if reads_files() else setting("map")


def write_mapping(path: Path, links: Iterable[Link]) -> None:
    write_text(path, csv_text(COLUMNS, ([getattr(link, column) for column in COLUMNS] for link in links)))


def read_corrections(
    path: Path, side: SideName, sides: Sequence[SideName], tensors: Container[str], arrays: Container[str]
) -> tuple[dict[str, tuple[int, Link]], list[tuple[int, str]]]:
    """The user's rows for one of the mapped `sides`, by tensor, and what is wrong with them. Each has its line."""
    links, problems, rows = dict[str, tuple[int, Link]](), [], read_rows(path, ("tensor", "source"))
    # A lone dump keeps its rows when it moves to the other side.
    has_moved = len(sides) == 1 and all(row.get("side", "").lower() != side for _, row in rows)
    for line, row in rows:
        own = row.get("side", "").lower() or (sides[0] if len(sides) == 1 else "")
        own = side if has_moved and own in SIDES else own
        tensor, source = _as_spelled(row.get("tensor", ""), tensors), _as_spelled(row.get("source", ""), arrays)
        if not tensor or (own in SIDES and own != side) or (tensor in links and not source):
            continue
        if own != side:
            problems.append((line, f"The side is {own!r}. Write a or b."))
        elif tensor not in tensors:
            problems.append((line, f"The model has no tensor {tensor!r} to compare."))
        elif tensor in links and (earlier := links[tensor][1].source) not in ("", source):
            problems.append((line, f"{tensor!r} already has the source {earlier!r}. Keep one of the rows."))
        else:
            links[tensor] = line, Link(side, tensor, source, "wrong", row.get("layout", "").upper())
    return links, problems


def checked_corrections(
    path: Path, side: SideName, sides: Sequence[SideName], tensors: Values, arrays: Values
) -> tuple[dict[str, Link], list[str]]:
    """As `read_corrections`, once each row has been set against the model's own value."""
    rows, problems = read_corrections(path, side, sides, tensors, arrays)
    links = {name: _checked(link, tensors[name], arrays) for name, (_, link) in rows.items()}
    problems += [(rows[name][0], link.note) for name, link in links.items() if link.status == "wrong"]
    return links, [
        f"{path.name}, line {line}: {problem}" if reads_files() else problem for line, problem in sorted(problems)
    ]


def _checked(link: Link, expected: LazyValue, arrays: Mapping[str, LazyValue]) -> Link:
    if not link.source:
        return Link(link.side, link.tensor, "", "unmatched", note="left out in the map")
    if link.source not in arrays:
        return replace(link, note=f"Side {link.side} has no array {link.source!r}.")
    if link.layout not in ("", "NCHW", "NHWC"):
        return replace(link, note=f"The layout is {link.layout!r}. Write NHWC or NCHW, or leave it empty.")
    fit = best_fit(arrays[link.source], expected, {"": None, "NCHW": ""}.get(link.layout, link.layout))
    if fit is None:
        found = describe(arrays[link.source]) + (f" in {link.layout}" if link.layout else "")
        return replace(link, note=f"{link.source!r} is {found}, and {link.tensor!r} is {describe(expected)}.")
    note = "from the map, but for its layout" if fit.layout and not link.layout else AS_MAPPED
    return replace(link, status="matched", layout=fit.layout, note=note)


def _as_spelled(name: str, known: Container[str]) -> str:
    """macOS and some editors store an accent apart from its letter."""
    spellings = (name, unicodedata.normalize("NFC", name), unicodedata.normalize("NFD", name))
    return next((spelling for spelling in spellings if spelling in known), name)
