"""Shows progress, and renders a document for the terminal. Everything goes through `Text`, so nothing is markup."""

import io
import logging
import re
import threading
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
PLAIN_LINE_SECONDS = 10
LONGEST_LINE, LEAST_NAME_WIDTH = 1000, 16


class ProgressLine:
    """Shows a live line on a terminal. Elsewhere it prints a plain line for each stage, and every few seconds."""

    def __init__(self, is_stage_alone: bool = False) -> None:
        """Prints each stage as a line of its own with `is_stage_alone`, for stages that are worth keeping."""
        self._is_stage_alone, self._console = is_stage_alone, Console(stderr=True)
        self._progress, self._started, self._ended = Progress("start", 0, 0), time.monotonic(), threading.Event()
        self._spinner = Spinner("dots")
        self._live = Live(console=self._console, transient=True, refresh_per_second=8, get_renderable=self._spinning)

    def __call__(self, progress: Progress) -> None:
        is_new, self._progress = progress.stage != self._progress.stage, progress
        if self._is_stage_alone:
            self._console.print(Text(text.plain(progress.stage)), soft_wrap=True)
        elif is_new and progress.nodes_left and not self._console.is_terminal:
            self._console.print(self._line(), soft_wrap=True)

    def _line(self) -> Text:
        progress, seconds = self._progress, time.monotonic() - self._started
        parts = [f"{text.count(progress.nodes_left, 'node')} left"] if progress.nodes_left else []
        parts += [progress.detail] if progress.detail else []
        parts += [text.count(progress.compiles, "compile")] if progress.compiles or progress.nodes_left else []
        parts += [f"{seconds:.0f} s so far"] if seconds >= PLAIN_LINE_SECONDS else []
        return Text(
            text.plain(
                ": ".join(filter(None, ["working" if self._is_stage_alone else progress.stage, ", ".join(parts)]))
            )
        )

    def _spinning(self) -> Spinner:
        self._spinner.update(text=self._line())
        return self._spinner

    def _keep_printing(self) -> None:
        """One compile may take minutes."""
        while not self._ended.wait(PLAIN_LINE_SECONDS):
            self._console.print(self._line(), soft_wrap=True)

    def __enter__(self) -> "ProgressLine":
        if not self._console.is_terminal:
            threading.Thread(target=self._keep_printing, daemon=True).start()
        elif not logging.getLogger("bisect_nn").isEnabledFor(logging.INFO):
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._ended.set()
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
                _print_table(console, block)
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


def _print_table(console: Console, table: Table) -> None:
    """A name that is too long for a terminal breaks behind a separator. In a log it stays whole."""
    if table.wraps:
        return console.print(_table(table))
    wide = Console(file=console.file, width=LONGEST_LINE, color_system=None)
    excess = wide.measure(_table(table)).maximum - console.width
    if not console.is_terminal or excess <= 0:
        return (console if excess <= 0 else wide).print(_table(table))
    drawn = _table(table, width=max(max(_text(row[0]).cell_len for row in table.rows) - excess, LEAST_NAME_WIDTH))
    return console.print(drawn)


def _broken(name: Text, width: int) -> Text:
    starts = [0]
    for part in re.finditer(r"[^/._ ]*[/._ ]?", name.plain):
        if part.end() - starts[-1] > width and part.start() > starts[-1] and part[0]:
            starts.append(part.start())
    return Text("\n").join(name.divide(starts[1:]))


def _table(table: Table, width: int = LONGEST_LINE) -> rich.table.Table:
    drawn = rich.table.Table(box=None, header_style="dim", padding=(0, 0, 0, 2))
    for k, name in enumerate(table.columns):
        is_number = k >= len(table.columns) - table.numbers
        drawn.add_column(
            _text(name), justify="right" if is_number else "left", overflow="fold", no_wrap=k > 0 and not table.wraps
        )
    for row in table.rows:
        drawn.add_row(_broken(_text(row[0]), width), *map(_text, row[1:]))
    return drawn
