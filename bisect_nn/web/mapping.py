"""A comparison's mapping, as rows to correct. Only the corrections go into the next run's map."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import msgspec

from bisect_nn.report.files import write_text
from bisect_nn.report.sheets import csv_text, read_rows
from bisect_nn.report.text import plain
from bisect_nn.web.store import Run
from bisect_nn.workflows.compare.results import Link

# In a run's folder: the map that it was given, and the mapping that this corrects, for when the run is refused.
MAP, EARLIER = "map.csv", "earlier-mapping.csv"
Corrections = dict[str, tuple[str, str]]


class Editor:
    def __init__(self, run: Run, path: Path) -> None:
        links = [msgspec.convert(row, Link) for _, row in read_rows(path, ("tensor", "source"))]
        self.errors: dict[Link, str] = {}
        self.corrections = run.corrections
        self.sources = sorted({link.source for link in links if link.source})
        self.unused = [link.source for link in links if link.status == "unused"]
        self.rows = [self._as_entered(link, run) for link in links if link.tensor]
        self.open = sum(row.status != "matched" for row in self.rows)

    def _as_entered(self, row: Link, run: Run) -> Link:
        if run.outcome or (key := f"{row.side}:{row.tensor}") not in run.corrections:
            return row
        (source, layout), line = run.corrections[key], list(run.corrections).index(key) + 2
        row = replace(row, source=source, layout=layout)
        self.errors[row] = run.message * (f", line {line}:" in run.message or repr(row.tensor) in run.message)
        return row

    def corrected(self, form: Mapping[str, str]) -> Corrections:
        """Fields go by row number, and hold names as the page spells them."""
        spelled, corrections = {plain(source): source for source in self.sources}, dict(self.corrections)
        for k, row in enumerate(self.rows):
            text, layout = form.get(f"source.{k}", plain(row.source)), form.get(f"layout.{k}", row.layout)
            if (text, layout) != (plain(row.source), row.layout):
                corrections[f"{row.side}:{row.tensor}"] = spelled.get(text, text.strip()), layout
        return corrections


def write_map(path: Path, corrections: Corrections) -> None:
    rows = ([*key.split(":", 1), source, layout] for key, (source, layout) in corrections.items())
    write_text(path, csv_text(("side", "tensor", "source", "layout"), rows))
