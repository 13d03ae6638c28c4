"""A comparison's mapping, as rows to correct. The next run gets every row just as it is shown."""

import shutil
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

import msgspec

from bisect_nn.commands.compare.corrections import MAPPING, write_mapping
from bisect_nn.commands.compare.results import Link
from bisect_nn.report.sheets import read_rows
from bisect_nn.report.text import plain
from bisect_nn.web.store import Store, StoredRun

MAP = "map.csv"  # in a run's folder: the map that it was given
_MAPPED_FIELDS = ("a", "b", "a.dump", "b.dump", "model_b")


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
            rows.append(row)
        return _with_map(store, replace(run, corrections=corrections), [*rows, *self.unused])


def _with_map(store: Store, run: StoredRun, links: Iterable[Link]) -> StoredRun:
    path = store.folder(run) / MAP
    path.parent.mkdir(exist_ok=True)
    write_mapping(path, links)
    return replace(run, arguments=run.arguments | {"map": str(path)})


def carried_over(store: Store, earlier: StoredRun, run: StoredRun) -> StoredRun:
    """`run` with the earlier mapping. For other arrays only the user's rows, so that new ones are matched."""
    rows = [
        Link("a" if key[0] == "a" else "b", key[2:], source, "matched" if source else "unmatched", layout)
        for key, (source, layout) in earlier.corrections.items()
    ]
    run = _with_map(store, replace(run, corrections=earlier.corrections), rows)
    if all(earlier.form.get(name) == run.form.get(name) for name in _MAPPED_FIELDS):
        shutil.copyfile(store.folder(earlier) / MAP, store.folder(run) / MAP)
    return run
