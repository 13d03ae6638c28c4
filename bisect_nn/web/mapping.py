"""A comparison's mapping, as rows to correct. The next run gets the user's own rows, and matches the rest anew."""

from collections.abc import Mapping, Sequence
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
        # A layout that the values chose is shown as "auto", since other inputs may show it to be wrong.
        self.rows = [
            replace(k, layout=self.corrections.get(f"{k.side}:{k.tensor}", ("", ""))[1], note=_with_layout(k))
            for k in links
            if k.tensor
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
        spelled, corrections = {plain(source): source for source in self.sources}, dict(self.corrections)
        for k, row in enumerate(self.rows):
            text, layout = form.get(f"source.{k}", plain(row.source)), form.get(f"layout.{k}", row.layout)
            if (text, layout) != (plain(row.source), row.layout):
                corrections[f"{row.side}:{row.tensor}"] = spelled.get(text, text.strip()), layout
        return _with_map(store, run, corrections)


def _with_layout(link: Link) -> str:
    return f"{link.note}, read as NHWC" if link.status == "matched" and link.layout == "NHWC" else link.note


def _with_map(store: Store, run: StoredRun, corrections: dict[str, tuple[str, str]]) -> StoredRun:
    links = [
        Link("a" if key[0] == "a" else "b", key[2:], source, "matched" if source else "unmatched", layout)
        for key, (source, layout) in corrections.items()
    ]
    path = store.folder(run) / MAP
    path.parent.mkdir(exist_ok=True)
    write_mapping(path, links)
    return replace(run, corrections=corrections, arguments=run.arguments | {"map": str(path)})


def carried_over(store: Store, earlier: StoredRun, run: StoredRun, sides: Sequence[SideName]) -> StoredRun:
    """`sides` are those that `run` maps."""
    corrections = earlier.corrections
    if len(sides) == 1 and not any(key[0] == sides[0] for key in corrections):  # the dump has changed sides
        corrections = {sides[0] + key[1:]: correction for key, correction in corrections.items()}
    return _with_map(store, run, corrections)
