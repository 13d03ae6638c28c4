"""A document on the terminal, as a page and as Markdown."""

import io
import re
from pathlib import Path

import pytest
from markdown_it import MarkdownIt
from rich.console import Console

from bisect_nn.report.document import (
    ByMedium,
    Code,
    Document,
    Fact,
    FileLinks,
    Phrase,
    Picture,
    Section,
    Table,
    at_most,
)
from bisect_nn.report.markdown import as_markdown
from bisect_nn.report.templating import as_page
from bisect_nn.report.terminal import as_text, show

HOSTILE = "'\"\n</script><img src=x onerror=alert(1)>[red]\x1b[2J{{7*7}}```|[a](http://b.c) @d #1 **e**\u202e"
SPELLED_OUT = HOSTILE.replace("\n", r"\n").replace("\x1b", r"\x1b").replace("\u202e", r"\u202e")

DOCUMENT = Document(
    Phrase("a and b diverge", "bad"),
    [Fact("model", "m.onnx"), Fact("what", ["first", Phrase("second", "soft", id="second")])],
    [
        Section(
            "1. Sin",
            [
                Fact("also", Phrase("2 more", details=["here", "there"])),
                Fact("repro", FileLinks(Path("out/f-1/repro.py"), "f-1", ["repro.py", "issue.md"], after=" (run)")),
                Picture("stages.html", {"stages": {"capture": "agrees"}}),
            ],
            id="finding-1",
            is_card=True,
        ),
        Section("Worst", Table(("tensor", "error"), [("x", "0.5"), ("logits", "12")], numbers=1, id="worst")),
        Section("Paste", Code("a=1,\nb=2,", id="code")),
        ByMedium(terminal="In short.", page="In full."),
    ],
    opening=Phrase("Read this first.", "alert"),
    title="m.onnx: diverges",
    footer="Small print.",
    closing="out/report.html",
)

PLACES = {
    "headline": Document(Phrase(HOSTILE)),
    "opening": Document(Phrase("h"), opening=Phrase(HOSTILE, "alert")),
    "line": Document(Phrase("h"), HOSTILE),
    "label": Document(Phrase("h"), Fact(HOSTILE, "value")),
    "value": Document(Phrase("h"), Fact("label", ["first", HOSTILE])),
    "link": Document(Phrase("h"), Phrase(HOSTILE, link="report.html")),
    "fold": Document(Phrase("h"), Phrase(HOSTILE, details=[HOSTILE])),
    "file": Document(Phrase("h"), FileLinks(Path(HOSTILE[:-30]), "", [HOSTILE], HOSTILE, HOSTILE)),
    "title": Document(Phrase("h"), sections=Section(HOSTILE, "text")),
    "column": Document(Phrase("h"), Table([HOSTILE, "b"], [["1", "2"]], note=HOSTILE)),
    "cell": Document(Phrase("h"), Table(["a", "b"], [[HOSTILE, "2"]])),
    "edges": Document(Phrase(HOSTILE), title=HOSTILE, footer=HOSTILE, closing=HOSTILE),
}


@pytest.fixture
def page_of(open_page, tmp_path):
    def visit(document):
        (tmp_path / "page.html").write_text(as_page(document), encoding="utf-8")
        return open_page(tmp_path / "page.html")

    return visit


def on_terminal(document, width):
    """What a terminal of that width shows, without the colours."""
    screen = io.StringIO()
    show(document, Console(file=screen, force_terminal=True, width=width))
    return re.sub(r"\x1b\[[\d;]*m", "", screen.getvalue())


def from_markdown(document):
    return MarkdownIt().enable("table").render(as_markdown(document))


def test_the_terminal():
    assert as_text(DOCUMENT).splitlines() == [
        "Read this first.",
        "",
        "a and b diverge",
        "  model      m.onnx",
        "  what       first",
        "             second",
        "",
        "1. Sin",
        "  also       2 more",
        "  repro      out/f-1/repro.py (run)",
        "",
        "Worst",
        "  tensor  error",
        "  x         0.5",
        "  logits     12",
        "",
        "Paste",
        "a=1,",
        "b=2,",
        "In short.",
        "",
        "out/report.html",
    ]


def test_a_row_wraps_on_a_terminal_and_not_in_a_log():
    document = Document(Phrase("h"), Fact("what", "word " * 39 + "end"))
    assert len(as_text(document).splitlines()) == 2
    _, first, *others = on_terminal(document, 40).splitlines()
    assert first.startswith("  what       word") and others[-1].endswith("end")
    assert all(re.match(r" {13}\w", line) and len(line) <= 40 for line in others)


def test_markdown():
    assert as_markdown(DOCUMENT, level=3).split("\n\n") == [
        "**Read this first.**",
        "### a and b diverge",
        "- model: m.onnx\n- what: first<br>second",
        "#### 1. Sin",
        "- also: 2 more\n- repro: `f-1` (run)",
        "#### Worst",
        "| tensor | error |\n| --- | --- |\n| x | 0.5 |\n| logits | 12 |",
        "#### Paste",
        "```\na=1,\nb=2,\n```",
        "In short.\n",
    ]


def test_an_address_stays_a_link_in_markdown():
    address = "https://example.org/compare/v1.0...v1.1"
    assert f'<a href="{address}">{address}</a>' in from_markdown(Document(Phrase("h"), Phrase(address, link=address)))


def test_the_page(page_of):
    page = page_of(DOCUMENT)
    assert page.title() == "m.onnx: diverges · bisect-nn"
    assert page.get_by_role("alert").inner_text() == "Read this first."
    assert page.inner_text("#verdict.bad") == "a and b diverge"
    assert page.locator("dt").all_inner_texts() == ["Model", "What", "Also", "Repro"]
    assert page.inner_text(".what #second.soft") == "second"
    assert page.inner_text(".repro") == "repro.py · issue.md (run)"
    links = page.locator("section.card#finding-1 a").all()
    assert [link.get_attribute("href") for link in links] == ["f-1/repro.py", "f-1/issue.md"]
    assert page.locator("details li").all_text_contents() == ["here", "there"]
    assert page.inner_text("#stages .good") == "capture agrees"
    assert page.locator("#worst .n").all_inner_texts() == ["error", "0.5", "12"]
    assert page.inner_text("#code") == "a=1,\nb=2,"
    assert page.inner_text("body").split()[-4:] == ["In", "full.", "Small", "print."]
    assert "In short" not in page.content() and "out/" not in page.content()


def test_what_is_empty_is_left_out_with_its_label():
    empty = [None, "", Phrase("", "bad"), Code(""), Table(["a"], []), ByMedium()]
    bare, padded = Document(Phrase("h")), Document(Phrase("h"), Fact("label", empty), Section("Title", empty))
    for render in as_text, as_markdown, as_page:
        assert render(padded) == render(bare)


def test_a_long_list_says_how_many_it_leaves_out():
    assert at_most(2, ["a", "b"], "{} more".format) == ["a", "b"]
    assert at_most(2, ["a", "b", "c", "d", "e"], "{} more".format) == ["a", "b", "3 more"]


@pytest.mark.parametrize("place", PLACES)
def test_a_hostile_name_is_plain_text_on_the_terminal(place):
    printed = on_terminal(PLACES[place], 1000)
    assert SPELLED_OUT in printed and all(line.isprintable() for line in printed.splitlines())


@pytest.mark.parametrize("place", PLACES)
def test_a_hostile_name_is_plain_text_on_the_page(place, page_of):
    page = page_of(PLACES[place])
    assert SPELLED_OUT.lower() in page.inner_text("body").lower() and not page.query_selector("img, script")
    assert not re.search("[\x1b\u202e]", page.content())


@pytest.mark.parametrize("place", PLACES)
def test_a_hostile_name_is_plain_text_in_markdown(place):
    html = from_markdown(PLACES[place])
    assert not re.search('<img|<code|<em|<strong>e|href="http|[\x1b\u202e]', html)
    assert "[red]\\x1b[2J{{7*7}}```|[a](http://b.c) @d #1 **e**" in html
    assert not re.search("@d|#1 ", as_markdown(PLACES[place]))  # GitHub would link these


def test_hostile_code_keeps_its_lines_and_stays_in_its_block(page_of):
    document, lines = Document(Phrase("h"), Code(HOSTILE, id="code")), SPELLED_OUT.replace(r"\n", "\n")
    assert lines in as_text(document) and page_of(document).inner_text("#code") == lines
    (fence,) = [token for token in MarkdownIt().parse(as_markdown(document)) if token.type == "fence"]
    assert fence.content == lines + "\n"
