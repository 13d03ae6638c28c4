"""A triage run as files and on the terminal."""

from pathlib import Path
from xml.etree import ElementTree

from bisect_nn.commands.triage.results import ModelRow, Triage
from bisect_nn.report import terminal, text
from bisect_nn.report.files import write_json, write_text
from bisect_nn.report.templating import render

NAMES = ("triage.json", "junit.xml", "summary.md", "index.html")
MOST_LISTED = 20
_STYLES = {"new": "red", "known": "yellow", "fixed": "green"}


def write_files(folder: Path, triage: Triage) -> None:
    write_json(folder / "triage.json", triage)
    write_text(folder / "junit.xml", _junit(triage))
    for name, template in ("summary.md", "summary.md.jinja"), ("index.html", "triage.html"):
        write_text(folder / name, render(template, triage=triage, text=text))


def _junit(triage: Triage) -> str:
    """A new bug or the user's tolerance fails a model's test, a known bug skips it, and no judgement is an error."""
    new = {bug.fingerprint for bug in triage.bugs if bug.status == "new"}
    name = text.plain(" against ".join(backend.spec for backend in triage.backends.values()))
    suite = ElementTree.Element("testsuite", name=f"bisect-nn: {name}", tests=str(len(triage.models)))
    for row in triage.models:
        case = ElementTree.SubElement(
            suite, "testcase", classname="bisect-nn", name=text.plain(row.name), time=str(row.seconds)
        )
        fails = row.over_tolerance or any(hit.fingerprint in new for hit in row.findings)
        if tag := "failure" if fails else "error" if not row.judged else "skipped" if row.findings else None:
            detail = ElementTree.SubElement(case, tag, message=_details(row))
            detail.text = "\n".join(text.plain(f"{hit.fingerprint} {hit.title}: {hit.repro}") for hit in row.findings)
    for attribute, tag in ("failures", "failure"), ("errors", "error"), ("skipped", "skipped"):
        suite.set(attribute, str(len(suite.findall(f"*/{tag}"))))
    suite.set("time", f"{sum(row.seconds for row in triage.models):.2f}")
    root = ElementTree.Element("testsuites")
    root.append(suite)
    ElementTree.indent(root)
    return '<?xml version="1.0" encoding="utf-8"?>\n' + ElementTree.tostring(root, encoding="unicode") + "\n"


def _details(row: ModelRow) -> str:
    return text.plain("; ".join(filter(None, [*(hit.title for hit in row.findings), row.message])), 600)


def progress_line(done: int, total: int, row: ModelRow, reused: bool) -> str:
    took = "from the last run" if reused else f"{row.seconds:.1f} s"
    return f"[{done}/{total}] {text.plain(row.name)}: {row.verdict} ({took})"


def print_triage(triage: Triage) -> None:
    out = triage.out
    terminal.say(triage.summary, "bold")
    terminal.say(text.plain(triage.sides), "dim")
    for bug in triage.bugs:
        terminal.say(f"  {bug.status:<6}{text.plain(bug.title)}", _STYLES[bug.status])
        details = [
            text.count(len(bug.models), "model"),
            bug.repro and text.plain(out / bug.repro),
            text.plain(bug.note, 200),
        ]
        terminal.say(" " * 8 + "; ".join(filter(None, details)), "dim")
    _print_rows("over tolerance", [row for row in triage.models if row.over_tolerance])
    _print_rows("not judged", [row for row in triage.models if not row.judged])
    for note in triage.notes:
        terminal.say(f"  note: {text.plain(note)}")
    terminal.say(text.plain(out / "index.html"), "dim")


def _print_rows(label: str, rows: list[ModelRow]) -> None:
    for row in rows[:MOST_LISTED]:
        terminal.say(f"  {label}: {text.plain(row.name)}: {text.plain(row.message, 300)}")
    if len(rows) > MOST_LISTED:
        terminal.say(f"  {label}: {len(rows) - MOST_LISTED} more")
