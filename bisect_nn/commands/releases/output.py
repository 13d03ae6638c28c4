"""Describes a fault's history, and adds it to the repro's issue.md."""

import re
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path

from bisect_nn.commands.releases.answer import History, UnjudgedReleases
from bisect_nn.core.errors import UsageError
from bisect_nn.core.results import other
from bisect_nn.report.document import Block, Document, Fact, Phrase, Section, Table
from bisect_nn.report.folder import amend
from bisect_nn.report.markdown import as_markdown
from bisect_nn.report.text import count, plain

RESULT = "releases.json"
_BEGIN, _END = "<!-- releases -->", "<!-- end of releases -->"
_MOST_LISTED = 4


def headline(history: History) -> str:
    first_bad = history.first_bad
    if first_bad and not history.last_good:
        first_bad += " (the oldest release here)" if first_bad in history.releases[:1] else " or earlier"
    found = {"last good": history.last_good, "first bad": first_bad, "first fixed": history.first_fixed}
    parts = [f"{label} {version}" for label, version in found.items() if version]
    if history.first_bad != history.last_bad and not history.first_fixed:
        parts.append(f"still bad in {history.last_bad}")
    return f"{history.package}: {', '.join(parts) or 'no answer'}"


def _span(versions: tuple[str, ...]) -> str:
    if len(versions) <= _MOST_LISTED:
        return ", ".join(versions)
    return f"the {len(versions)} releases from {versions[0]} to {versions[-1]}"


def _gap_sentence(gap: UnjudgedReleases) -> str:
    event = "have come earlier" if gap.hides == "first_bad" else "have been fixed earlier"
    return f"It may {event}: {_span(gap.versions)} could not be judged."


def _grouped(history: History, in_full: bool) -> Iterator[tuple[str, str, str]]:
    """Neighbours with one result, and for skips one kind of reason: the result, their versions and a remark."""
    for (result, kind), group in groupby(history.tried, lambda tried: (tried.result, tried.reason.partition(":")[0])):
        alike = list(group)
        reason = alike[-1].reason if in_full else kind
        remark = f" ({reason})" if reason and result == "skipped" else ""
        yield result, ", ".join(tried.version for tried in alike), remark


def describe(history: History) -> Document:
    own, stays = history.own, history.backends.get(other(history.of))
    bad = [tried.reason for tried in history.tried if tried.result == "bad"]
    own_said = f"{own.build or own.version} {own.reason.partition(':')[0] if own.result == 'bad' else own.reason}"
    fault = own.reason if own.result == "bad" else next(reversed(bad), "")
    entries = [
        ("fault", fault.partition(": ")[2]),
        ("yours", own_said),
        ("against", f"{stays.spec} {stays.version}" if stays else ""),
        *((result, versions + remark) for result, versions, remark in _grouped(history, in_full=True)),
        *(("gap", _gap_sentence(gap)) for gap in history.gaps),
        ("broken by", history.broken_by or ""),
        ("fixed by", history.fixed_by or ""),
        *(("note", note) for note in history.notes),
    ]
    advice = [Phrase(plain(history.advice), "strong")]
    if history.git_bisect:
        how = "To find the commit, run this in a clone, with its environment active and your build command for `make`:"
        advice += [Phrase(how), *(Phrase(f"  {command}") for command in history.git_bisect)]
    written = " and ".join(str(path) for path in (history.out / RESULT, history.issue) if path)
    return Document(
        Phrase(headline(history), "open" if history.exit_code else "good"),
        [Fact(label, plain(value, 700)) for label, value in entries],
        Section("", advice),
        closing=f"{written} (tried {len(history.tried)} of {count(len(history.releases), 'release')})",
    )


def _for_issue(history: History) -> Document:
    """It gets published, so it is built apart from `describe`, and has only the kind of each reason."""
    own, stays = history.own, history.backends[other(history.of)]
    links = {"The commits that brought it": history.broken_by, "The commits that fixed it": history.fixed_by}
    rows: Block = [
        " ".join([f"{headline(history)}.", *map(_gap_sentence, history.gaps)]),
        *(Fact(label, Phrase(link, link=link)) for label, link in links.items() if link),
        Fact("The reporter's build", own.build and f"{own.build} {own.reason.partition(':')[0]}"),
    ]
    results = [(result + remark, versions) for result, versions, remark in _grouped(history, in_full=False)]
    table = Table((f"Result against {stays.spec} {stays.version}", "Wheels"), results)
    return Document(Phrase("Releases"), rows, table)


def add_to_issue(path: Path, history: History) -> None:
    """Adds or replaces its own section of an issue. Raises UsageError when the file has to stay as it is."""
    if path.is_symlink() or not path.is_file():
        raise UsageError("it is not a plain file")
    try:
        section = re.compile(rf"^{_BEGIN}\r?$.*?^{_END}", re.MULTILINE | re.DOTALL)
        rest = section.split(path.read_bytes().decode(), maxsplit=1)
        before, after = rest if len(rest) == 2 else (rest[0].rstrip("\r\n") + "\n\n", "\n")
        amend(path, f"{before}{_BEGIN}\n{as_markdown(_for_issue(history), level=3)}\n{_END}{after}")
    except OSError as error:
        raise UsageError(str(error.strerror).lower()) from None
    except UnicodeError:
        raise UsageError("it is not UTF-8") from None
