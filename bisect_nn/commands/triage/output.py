"""Describes a triage run, and writes its files."""

from pathlib import Path
from xml.etree import ElementTree

from bisect_nn.commands.triage.results import ModelRow, Triage
from bisect_nn.report import document, text
from bisect_nn.report.document import Block, ByMedium, Document, Fact, FileLinks, Phrase, Section, Table
from bisect_nn.report.files import write_json, write_text
from bisect_nn.report.markdown import as_markdown
from bisect_nn.report.templating import as_page

NAMES = ("triage.json", "junit.xml", "summary.md", "index.html")
MOST_PRINTED, MOST_IN_SUMMARY, MOST_NAMED = 20, 50, 3
STYLES: dict[str, document.Style] = {"new": "bad", "known": "warn", "fixed": "good", "error": "open"}


def write_files(folder: Path, triage: Triage) -> None:
    write_json(folder / "triage.json", triage)
    write_text(folder / "junit.xml", _junit(triage))
    write_text(folder / "summary.md", as_markdown(describe(triage)))
    write_text(folder / "index.html", as_page(describe(triage)))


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


def describe(triage: Triage) -> Document:
    over = _listing("over tolerance", "Over your tolerance", [row for row in triage.models if row.over_tolerance])
    not_judged = _listing("not judged", "Not judged", [row for row in triage.models if not row.judged])
    return Document(
        Phrase(triage.summary),
        [Phrase(triage.sides, "soft"), *(Fact("note", text.plain(note)) for note in triage.notes)],
        [_bugs(triage), over, not_judged, ByMedium(page=Section("Models", _models(triage)))],
        title=triage.summary,
        closing=str(triage.out / "index.html"),
    )


def _bugs(triage: Triage) -> Block:
    lines: list[Block] = []
    rows: list[list[Block]] = []
    for bug in triage.bugs:
        title, folder, style = text.plain(bug.title), triage.out / bug.repro, STYLES[bug.status]
        note, models = text.plain(bug.note, 200), text.count(len(bug.models), "model")
        details = "; ".join(filter(None, [models, bug.repro and str(folder), note]))
        lines += [Phrase(f"  {bug.status:<6}{title}", style), Phrase(f"        {details}", "soft")]
        aliases = f", also {' '.join(bug.aliases)}" if bug.aliases else ""
        fingerprint = Phrase(bug.fingerprint + aliases, "code", id=bug.fingerprint)
        about = ByMedium(page=[fingerprint, Phrase(text.plain(bug.note), "soft")], markdown=note)
        named = f"{len(bug.models)}: {text.names_label(bug.models, MOST_NAMED, longest=200)}" if bug.models else "0"
        hit = ByMedium(page=Phrase(str(len(bug.models)), details=bug.models), markdown=named)
        repro = bug.repro and FileLinks(folder, bug.repro, ["repro.py", "issue.md"])
        rows.append([Phrase(bug.status, style), [title, about], hit, repro])
    table = Section("Bugs", Table(("Status", "Bug", "Models", "Repro"), rows, id="bugs"))
    return ByMedium(terminal=lines, page=table, markdown=table)


def _listing(label: str, title: str, rows: list[ModelRow]) -> Block:
    """The page has these among all models."""
    messages = [(row.name, text.plain(row.message or row.verdict, 300)) for row in rows]
    lines = [f"  {label}: {name}: {message}" for name, message in messages]
    facts = [Fact(name, message) for name, message in messages]
    return ByMedium(
        terminal=document.at_most(MOST_PRINTED, lines, lambda n: f"  {label}: {n} more"),
        markdown=Section(title, document.at_most(MOST_IN_SUMMARY, facts, lambda n: f"and {n} more, in index.html")),
    )


def _models(triage: Triage) -> Table:
    rows: list[list[Block]] = []
    for row in sorted(triage.models, key=lambda row: row.verdict == "agree"):
        verdict = Phrase(row.verdict, (document.VERDICT_STYLES | STYLES).get(row.verdict, ""))
        bugs = [(hit.title, triage.bug_of(hit)) for hit in row.findings]
        hits = [Phrase(text.plain(title), link=f"#{bug.fingerprint}" if bug else None) for title, bug in bugs]
        name, message = Phrase(row.name, link=row.report), text.plain(row.message, 600)
        rows.append([name, verdict, [*hits, message], str(row.seconds)])
    return Table(("Model", "Verdict", "Details", "Seconds"), rows, numbers=1, id="models")
