"""Renders the templates, and with them a document as a page. Pages escape everything by default."""

from functools import cache

import jinja2

from bisect_nn.report import text
from bisect_nn.report.document import Document, shown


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
    environment.globals |= {"shown": shown, "render": render}
    return environment


def precompile_for_findings() -> None:
    """Compiles the templates that a bisect run with findings renders, so that it can be done during a wait."""
    for template in "repro.py.jinja", "issue.md.jinja", "page.html", "blocks.html", "finding.html", "search.html":
        _environment().get_template(template)


def render(template: str, /, **values: object) -> str:
    return _environment().get_template(template).render(**values)


def as_page(document: Document) -> str:
    """Renders a document as one HTML file that needs no network."""
    return render("page.html", document=document)
