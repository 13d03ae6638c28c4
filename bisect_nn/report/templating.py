"""Renders the templates, and with them a document as a page. Pages escape everything by default."""

import re
from collections.abc import Mapping
from functools import cache, partial
from pathlib import Path
from urllib.parse import quote

import jinja2
from markupsafe import Markup, escape

from bisect_nn.core.interface import command
from bisect_nn.report import text
from bisect_nn.report.document import Document, shown
from bisect_nn.report.files import write_text


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("bisect_nn.report"),
        # Scripts and Markdown are not HTML: their values are made safe by `literals` and `text`.
        autoescape=jinja2.select_autoescape(disabled_extensions=("py.jinja", "md.jinja"), default=True),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    filters = text.plain, text.printable, text.number, text.node_label, text.markdown
    environment.filters |= {each.__name__: each for each in filters} | {"count_of": text.count}
    environment.globals |= {"shown": shown, "render": render, "command": command}
    return environment


def precompile_for_findings() -> None:
    """Compiles the templates that a bisect run with findings renders, so that it can be done during a wait."""
    for template in (
        "repro.py.jinja",
        "issue.md.jinja",
        "page.html",
        "blocks.html",
        "finding.html",
        "search.html",
        "error_chart.html",
    ):
        _environment().get_template(template)


def render(template: str, /, **values: object) -> str:
    return _environment().get_template(template).render(**values)


def as_page(document: Document, links: Mapping[str, str] | None = None) -> str:
    """Renders a document as one HTML file that needs no network. `links` has a file for each way to name it."""
    return render("page.html", document=document, linked=partial(_linked, links or {}))


def write_document(path: Path, document: Document, out: Path) -> None:
    """Writes a page in which the files beside it have links. Its folder is published as `out`."""
    beside = [file for depth in ("*", "*/*") for file in path.parent.glob(depth) if file.is_file()]
    names = [file.relative_to(path.parent).as_posix() for file in beside]
    write_text(
        path,
        as_page(document, {text.printable(str(spelled)): name for name in names for spelled in (out / name, name)}),
    )


def _linked(links: Mapping[str, str], line: str) -> Markup:
    line = text.printable(line)
    if not (named := sorted((spelled for spelled in links if spelled in line), key=len, reverse=True)):
        return escape(line)
    parts = re.split(rf"(?<![\w/.'-])({'|'.join(map(re.escape, named))})(?![\w/'-])", line)
    link = Markup('<a href="./{}" download>{}</a>')
    return Markup().join(
        link.format(quote(links[part]), links[part]) if k % 2 else part for k, part in enumerate(parts)
    )
