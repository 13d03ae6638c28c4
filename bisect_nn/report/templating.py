"""Renders the templates. Pages escape everything by default."""

from functools import cache

import jinja2

from bisect_nn.report import text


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
    environment.filters |= {name: getattr(text, name) for name in text.FILTERS}
    return environment


def precompile_for_findings() -> None:
    """Compiles the templates that a bisect run with findings renders, so that it can be done during a wait."""
    for template in "repro.py.jinja", "issue.md.jinja", "base.html", "report.html":
        _environment().get_template(template)


def render(template: str, /, **values: object) -> str:
    return _environment().get_template(template).render(**values)
