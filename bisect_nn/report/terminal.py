"""Shows progress, and renders a document for the terminal. Everything goes through `Text`, so nothing is markup."""

import io
import logging
import time

import rich.table
from rich.console import Console
from rich.live import Live
from rich.spinner import Spinner
from rich.text import Text

from bisect_nn.core.progress import Progress
from bisect_nn.report import text
from bisect_nn.report.document import Block, Code, Document, Fact, FileLinks, Phrase, Section, Table, shown

STYLES = {"good": "green", "warn": "yellow", "bad": "red", "open": "magenta", "soft": "dim", "strong": "bold"}
STYLES["alert"] = "bold yellow"
INDENT = 13  # of the text beside a label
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
        if self._console.is_terminal and not logging.getLogger("bisect_nn").isEnabledFor(logging.INFO):
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._live.stop()


def say(line: str = "", style: str = "") -> None:
    Console().print(Text(line, style), soft_wrap=True)


def show(document: Document, console: Console | None = None) -> None:
    console = console or Console()
    if document.opening:
        _print(console, document.opening)
        console.print()
    console.print(_text(document.headline), style="bold", soft_wrap=True)
    _print(console, [document.rows, document.sections, Section("", Phrase(document.closing, "soft"))])


def as_text(document: Document) -> str:
    """Renders a document as it is printed to a log."""
    log = io.StringIO()
    show(document, Console(file=log, force_terminal=False, force_jupyter=False))
    return log.getvalue()


def _print(console: Console, blocks: Block) -> None:
    for block in shown(blocks, "terminal"):
        match block:
            case Section():
                console.print()
                _print(console, [Phrase(block.title, "strong"), block.content])
            case Fact():  # it wraps only on a terminal, so that a log can be searched
                label, value = f"  {text.printable(block.label)} ".ljust(INDENT), _text(block.value)
                lines = value.wrap(console, max(console.width - INDENT, 1)) if console.is_terminal else value.split()
                console.print(Text.assemble((label, "dim"), Text("\n" + " " * INDENT).join(lines)), soft_wrap=True)
            case Table():
                console.print(_table(block))
            case _:
                console.print(_text(block), soft_wrap=True)


def _text(blocks: Block) -> Text:
    lines = []
    for block in shown(blocks, "terminal"):
        match block:
            case Phrase():
                lines.append(Text(text.printable(block.text), STYLES.get(block.style, "")))
            case FileLinks():
                lines.append(Text(text.printable(f"{block.before}{block.path}{block.after}")))
            case Code():
                lines += [Text(text.printable(line)) for line in block.text.split("\n")]
    return Text("\n").join(lines)


def _table(table: Table) -> rich.table.Table:
    drawn = rich.table.Table(box=None, header_style="dim", padding=(0, 0, 0, 2))
    for k, name in enumerate(table.columns):
        is_number = k >= len(table.columns) - table.numbers
        drawn.add_column(
            _text(name), justify="right" if is_number else "left", overflow="fold", no_wrap=k > 0 and not table.wraps
        )
    for row in table.rows:
        drawn.add_row(*map(_text, row))
    return drawn
