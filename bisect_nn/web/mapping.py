"""A comparison's mapping, as rows to correct. The next run gets every pair just as it is shown."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import msgspec

from bisect_nn.commands.compare.corrections import MAPPING, write_mapping
from bisect_nn.commands.compare.results import Link
from bisect_nn.core.results import SideName
from bisect_nn.report.sheets import read_rows
from bisect_nn.report.text import plain
from bisect_nn.web.store import Store, StoredRun

MAP = "map.csv"  # in a run's folder: the map that it was given


class MappingEditor:
    def __init__(self, run: StoredRun, path: Path) -> None:
        rows = read_rows(path, ("tensor", "source"))
        links = [msgspec.convert({"status": "unmatched"} | row, Link) for _, row in rows]
        self.corrections = run.corrections
        self.sources = sorted({link.source for link in links if link.source and link.status != "wrong"})
        self.unused = [link for link in links if link.status == "unused"]
        # An empty layout would be chosen again by the values, which may undo the user's choice.
        self.rows = [
            replace(k, layout=k.layout or ("NCHW" if k.status == "matched" else "")) for k in links if k.tensor
        ]
        self.open = sum(row.status != "matched" for row in self.rows)

    @classmethod
    def of(cls, store: Store, run: StoredRun) -> "MappingEditor | None":
        if run.is_active or (run.outcome and not run.outcome.is_mapped):
            return None
        paths = store.results(run) / MAPPING, store.folder(run) / MAP
        return next((cls(run, path) for path in paths if path.exists()), None)

    def apply(self, form: Mapping[str, str], store: Store, run: StoredRun) -> StoredRun:
        """`run` with the mapping in `form`, whose fields go by row number and hold names as the page spells them."""
        spelled, corrections, rows = {plain(source): source for source in self.sources}, dict(self.corrections), []
        for k, row in enumerate(self.rows):
            text, layout = form.get(f"source.{k}", plain(row.source)), form.get(f"layout.{k}", row.layout)
            if (text, layout) != (plain(row.source), row.layout):
                source = spelled.get(text, text.strip())
                row = Link(row.side, row.tensor, source, "matched" if source else "unmatched", layout)
                corrections[f"{row.side}:{row.tensor}"] = source, layout
            if row.source or f"{row.side}:{row.tensor}" in corrections:  # the others may match once inputs are mapped
                rows.append(row)
        return _with_map(store, replace(run, corrections=corrections), [*rows, *self.unused])


def _with_map(store: Store, run: StoredRun, links: Iterable[Link]) -> StoredRun:
    path = store.folder(run) / MAP
    path.parent.mkdir(exist_ok=True)
    write_mapping(path, links)
    return replace(run, arguments=run.arguments | {"map": str(path)})


def carried_over(store: Store, earlier: StoredRun, run: StoredRun, sides: Sequence[SideName]) -> StoredRun:
    """`run` with the user's own rows, so that all others are matched anew. `sides` are those that it maps."""
    corrections = earlier.corrections
    if len(sides) == 1 and not any(key[0] == sides[0] for key in corrections):  # the dump has changed sides
        corrections = {sides[0] + key[1:]: correction for key, correction in corrections.items()}
    rows = [
        Link("a" if key[0] == "a" else "b", key[2:], source, "matched" if source else "unmatched", layout)
        for key, (source, layout) in corrections.items()
    ]
    return _with_map(store, replace(run, corrections=corrections), rows)
