"""One description of a result, which the terminal, the page and Markdown all render.

Every string in it is plain text. The renderers escape it, so a name from a model is never markup.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

Medium = Literal["terminal", "page", "markdown"]
Style = Literal["", "good", "warn", "alert", "bad", "open", "soft", "strong", "code"]
VERDICT_STYLES: dict[str, Style] = {"agree": "good", "noise": "warn", "diverges": "bad", "unresolved": "open"}


@dataclass(frozen=True)
class Phrase:
    """A line of text with a style or a link."""

    text: str
    style: Style = ""
    link: str | None = None
    id: str = ""
    details: Sequence[str] = ()  # the page folds them under the text


@dataclass(frozen=True)
class FileLinks:
    """A line with links to files, whose `folder` is relative to the page. The terminal prints `path` for them."""

    path: Path
    folder: str
    names: Sequence[str]
    before: str = ""
    after: str = ""


@dataclass(frozen=True)
class Fact:
    """A labelled row of one or more lines."""

    label: str
    value: "Block"


@dataclass(frozen=True)
class Table:
    columns: Sequence[str]
    rows: Sequence[Sequence["Block"]]
    numbers: int = 0  # how many of the last columns hold numbers
    id: str = ""
    note: str = ""  # the page has it under the table
    wraps: bool = False  # in every column


@dataclass(frozen=True)
class Code:
    text: str
    id: str = ""


@dataclass(frozen=True)
class Picture:
    """HTML from a template of its own, which only the page shows."""

    template: str
    values: Mapping[str, object]


@dataclass(frozen=True)
class Section:
    title: str
    content: "Block"
    id: str = ""
    is_card: bool = False  # the page draws a frame around it


@dataclass(frozen=True)
class ByMedium:
    """Content that differs by medium, as where the terminal sums up a table."""

    terminal: "Block" = None
    page: "Block" = None
    markdown: "Block" = None  # by default, as for the terminal


Shown = Phrase | FileLinks | Fact | Table | Code | Picture | Section
Block = Shown | ByMedium | str | Sequence["Block"] | None


@dataclass(frozen=True)
class Document:
    headline: Phrase
    rows: Block = None
    sections: Block = None
    opening: Block = None  # what to read before the headline
    title: str = ""  # of the page
    footer: str = ""  # of the page
    closing: str = ""  # the terminal's last line, which says where the files are


def shown(block: Block, medium: Medium) -> Iterator[Shown]:
    """Yields what `medium` shows of a block. What is empty is left out, along with its label or title."""
    match block:
        case None | "" | Phrase(text="") | Code(text="") | Table(rows=[]):
            return
        case Fact(value=inner) | Section(content=inner) if not any(shown(inner, medium)):
            return
        case str():
            yield Phrase(block)
        case Sequence():
            for each in block:
                yield from shown(each, medium)
        case ByMedium(markdown=None) if medium == "markdown":
            yield from shown(block.terminal, medium)
        case ByMedium():
            yield from shown(getattr(block, medium), medium)
        case Picture() if medium != "page":
            return
        case _:
            yield block


def at_most(most: int, blocks: Sequence[Block], rest: Callable[[int], Block]) -> Block:
    """Cuts a list short, and ends it with what `rest` says of the number left out."""
    return blocks if len(blocks) <= most else [*blocks[:most], rest(len(blocks) - most)]
