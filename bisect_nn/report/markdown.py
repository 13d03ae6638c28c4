"""Renders a document as GitHub's Markdown."""

import re
from itertools import groupby
from urllib.parse import quote

from bisect_nn.report.document import Block, Code, Document, Fact, FileLinks, Phrase, Section, Shown, Table, shown
from bisect_nn.report.text import fenced, markdown, printable


def as_markdown(document: Document, level: int = 2) -> str:
    """Renders a document with its headline as a heading of that level."""
    body = Section(document.headline.text, [document.rows, document.sections])
    return _paragraphs(document.opening, level) + _paragraph(body, level) + "\n"


def _paragraphs(blocks: Block, level: int) -> str:
    """Facts in a row make one list."""
    paragraphs = []
    for is_list, group in groupby(shown(blocks, "markdown"), lambda block: isinstance(block, Fact)):
        parts = [_paragraph(block, level) for block in group]
        paragraphs += ["\n".join(parts)] if is_list else parts
    return "".join(f"{paragraph}\n\n" for paragraph in paragraphs)


def _paragraph(block: Shown, level: int) -> str:
    match block:
        case Phrase(link=str(link)):
            target = quote(link, safe=":/#?=&%")
            words = markdown(block.text).replace("[", "&#91;").replace("]", "&#93;")
            return f"<{target}>" if block.text == target else f"[{words}]({target})"
        case Phrase():
            return f"**{markdown(block.text)}**" if block.style in ("alert", "bad", "strong") else markdown(block.text)
        case FileLinks():  # no links, since the text is pasted far from the files
            path = block.folder or block.names[0]
            name = f"`{path}`" if re.fullmatch(r"[\w./-]+", path) else markdown(path)
            return markdown(block.before) + name + markdown(block.after)
        case Fact():
            return f"- {markdown(block.label)}: {_line(block.value)}"
        case Table():
            lines = [block.columns, ["---"] * len(block.columns), *block.rows]
            return "\n".join(f"| {' | '.join(map(_line, cells))} |" for cells in lines)
        case Code():
            return fenced("\n".join(map(printable, block.text.split("\n"))))
    assert isinstance(block, Section)
    heading = f"{'#' * level} {markdown(block.title)}\n\n" if block.title else ""
    return (heading + _paragraphs(block.content, level + 1)).rstrip()


def _line(blocks: Block) -> str:
    return "<br>".join(_paragraph(block, 0) for block in shown(blocks, "markdown"))
