"""Progress and summaries for the terminal. Everything goes through `Text`, so a name is never markup."""

import time
from collections.abc import Iterable
from pathlib import Path

from rich.console import Console
from rich.live import Live
from rich.spinner import Spinner
from rich.table import Table
from rich.text import Text

from bisect_nn.core.progress import Progress
from bisect_nn.core.results import Finding, Report
from bisect_nn.report import text

COLOURS = {"agree": "green", "noise": "yellow", "diverges": "red", "unresolved": "magenta"}
MOST_PLACES, MOST_HARMLESS = 3, 5
PLAIN_LINE_SECONDS = 5


class ProgressLine:
    """Shows a live line on a terminal. Elsewhere it prints a plain line for each stage and every few seconds."""

    def __init__(self, is_stage_alone: bool = False) -> None:
        """Prints each stage as a line of its own with `is_stage_alone`, for stages that are worth keeping."""
        self._is_stage_alone = is_stage_alone
        self._console = Console(stderr=True)
        self._spinner = Spinner("dots")
        self._live = Live(self._spinner, console=self._console, transient=True, refresh_per_second=8)
        self._last = ("", 0.0)

    def __call__(self, progress: Progress) -> None:
        left, compiles = text.count(progress.nodes_left, "node"), text.count(progress.compiles, "compile")
        line = f"{progress.stage}: {left} left, {compiles}"
        if self._is_stage_alone:
            self._console.print(Text(text.plain(progress.stage)), soft_wrap=True)
        elif self._console.is_terminal:
            self._spinner.update(text=Text(line))
        elif progress.nodes_left and (
            progress.stage != self._last[0] or time.monotonic() > self._last[1] + PLAIN_LINE_SECONDS
        ):
            self._last = progress.stage, time.monotonic()
            self._console.print(Text(line), soft_wrap=True)

    def __enter__(self) -> "ProgressLine":
        if self._console.is_terminal:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._live.stop()


def say(line: str = "", style: str = "") -> None:
    Console().print(Text(line, style), soft_wrap=True)


def rows(entries: Iterable[tuple[str, str]]) -> None:
    """Labelled lines. They wrap only on a terminal, so that a log can be searched."""
    console, shown = Console(), [(label, value) for label, value in entries if value]
    if not console.is_terminal:
        for label, value in shown:
            say(f"  {label:<11}{value}")
        return
    table = Table.grid(padding=(0, 0, 0, 2), pad_edge=True)
    table.add_column(style="dim", width=9)
    table.add_column(overflow="fold")
    for label, value in shown:
        table.add_row(Text(label), Text(value))
    console.print(table)


def print_report(report: Report) -> None:
    for warning in report.warnings:
        say(text.plain(warning), "bold yellow")
    say(text.headline(report), f"bold {COLOURS[report.verdict]}")
    rows(
        [
            ("model", text.model_sentence(report)),
            ("builds", text.builds_sentence(report.backends)),
            ("stages", text.stages_sentence(report)),
            ("sizes", text.tried_sentence(report.tried)),
            ("error", text.largest_error_sentence(report)),
            ("symptom", text.symptom_sentence(report)),
            ("tolerance", report.tolerance if report.verdict in ("agree", "noise") else ""),
            *(("note", text.plain(note)) for note in report.notes),
        ]
    )
    for number, finding in enumerate(report.findings, 1):
        say()
        say(f"{number}. {text.plain(finding.title)}", "bold")
        rows(_finding_rows(finding, report))
    say()
    if report.noise:
        say(f"{text.noise_sentence(report.noise)} {text.plain(report.noise.summary)}")
    for harmless in report.harmless[:MOST_HARMLESS]:
        effect = text.plain(harmless.effect.summary)
        say(f"Not a cause: {text.nodes_label(harmless.nodes)} differs on identical inputs. {effect}")
    if len(report.harmless) > MOST_HARMLESS:
        say(f"The report lists {len(report.harmless) - MOST_HARMLESS} more that are no cause.")
    if rest := text.rest_sentence(report):
        say(rest)
    if report.unresolved and report.unresolved.slice:
        size = text.count(len(report.unresolved.nodes), "node")
        say(f"The smallest failing slice so far has {size}: {text.plain(report.out / report.unresolved.slice)}")
    for command, does in text.next_steps(report):
        say(f"Next: `{command}` {does}.")
    compiles = text.compiles_sentence(report)
    say(f"{text.plain(report.out / 'report.html')} ({report.seconds:.1f} s; compiles: {compiles})", "dim")


def _finding_rows(finding: Finding, report: Report) -> list[tuple[str, str]]:
    others = [place for place in finding.places if place != finding.nodes]
    also = "; ".join(text.nodes_label(place[-1:]) for place in others[:MOST_PLACES]) + "; …" * (
        len(others) > MOST_PLACES
    )
    return [
        ("stage", finding.stage or ""),
        ("where", text.nodes_label(finding.nodes)),
        ("also", f"{len(others):,} more with this bug: {also}" if others else ""),
        ("root", text.root_sentence(finding)),
        *(("" if k else "your code", line) for k, line in enumerate(text.user_lines(finding))),
        ("sizes", text.dims_sentence(finding)),
        ("what", text.mismatch_sentence(finding.mismatch, report.backends)),
        ("", text.size_sentence(finding, report.backends)),
        *(("", text.plain(note)) for note in finding.notes),
        ("effect", text.plain(finding.effect.summary)),
        *(() if text.is_before_runtime(finding) else _blame_rows(finding, report.backends)),
        ("avoid it", text.plain(finding.workaround or "")),
        *(_repro_rows(finding, report.out / finding.repro, report.backends) if finding.repro else ()),
    ]


def _blame_rows(finding: Finding, backends: text.Backends) -> list[tuple[str, str]]:
    return [
        ("blame", text.plain(f"{text.blame_sentence(finding, backends)} {text.origin_sentence(finding)}".strip())),
        *(("", f"- {vote}") for vote in text.vote_sentences(finding, backends)),
        ("source", text.source_label(finding.source)),
    ]


def _repro_rows(finding: Finding, folder: Path, backends: text.Backends) -> list[tuple[str, str]]:
    return [
        ("repro", f"{text.plain(folder / 'repro.py')} ({text.repro_sentence(finding)})"),
        ("", text.retained_sentence(finding)),
        ("", text.filing_sentences(finding, backends)),
    ]
