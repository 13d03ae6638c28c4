"""The history in words: for the terminal, and for the repro's issue.md."""

import re
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path

from bisect_nn.commands.releases.answer import History, UnjudgedReleases
from bisect_nn.core.errors import UsageError
from bisect_nn.core.results import other
from bisect_nn.report.folder import amend
from bisect_nn.report.terminal import rows, say
from bisect_nn.report.text import count, markdown, plain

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
    """Neighbours with one result, and for skips one kind of reason: the result, their versions and the reason."""
    for (result, kind), group in groupby(history.tried, lambda tried: (tried.result, tried.reason.partition(":")[0])):
        alike = list(group)
        reason = alike[-1].reason if in_full else kind
        yield result, ", ".join(tried.version for tried in alike), reason * (result == "skipped")


def print_history(history: History) -> None:
    say(plain(headline(history)), "bold " + ("magenta" if history.exit_code else "green"))
    own, stays = history.own, history.backends.get(other(history.of))
    bad = [tried.reason for tried in history.tried if tried.result == "bad"]
    own_said = f"{own.build or own.version} {own.reason.partition(':')[0] if own.result == 'bad' else own.reason}"
    fault = own.reason if own.result == "bad" else next(reversed(bad), "")
    entries = [
        ("fault", fault.partition(": ")[2]),
        ("yours", own_said),
        ("against", f"{stays.spec} {stays.version}" if stays else ""),
        *(
            (result, versions + f" ({reason})" * bool(reason))
            for result, versions, reason in _grouped(history, in_full=True)
        ),
        *(("gap", _gap_sentence(gap)) for gap in history.gaps),
        ("broken by", history.broken_by or ""),
        ("fixed by", history.fixed_by or ""),
        *(("note", note) for note in history.notes),
    ]
    rows((label, plain(value, 700)) for label, value in entries)
    say()
    say(plain(history.advice), "bold")
    if history.git_bisect:
        say("To find the commit, run this in a clone, with its environment active and your build command for `make`:")
        for command in history.git_bisect:
            say(f"  {plain(command)}")
    written = " and ".join(str(path) for path in (history.out / RESULT, history.issue) if path)
    say(plain(f"{written} (tried {len(history.tried)} of {count(len(history.releases), 'release')})"), "dim")


def _section(history: History) -> str:
    """It gets published, so it has only the kind of each reason."""
    stays = history.backends[other(history.of)]
    links = {"The commits that brought it": history.broken_by, "The commits that fixed it": history.fixed_by}
    own = f"{history.own.build} {history.own.reason.partition(':')[0]}"
    lines = [
        _BEGIN,
        "### Releases\n",
        " ".join(map(markdown, [headline(history) + ".", *map(_gap_sentence, history.gaps)])) + "\n",
        *(f"- {label}: {link}" for label, link in links.items() if link),
        *(f"- The reporter's build: {markdown(own)}" for _ in range(bool(history.own.build))),
        f"\n| Result against {markdown(stays.spec)} {markdown(stays.version)} | Wheels |\n|---|---|",
        *(f"| {result}{f' ({why})' * bool(why)} | {versions} |" for result, versions, why in _grouped(history, False)),
        f"\n{_END}",
    ]
    return "\n".join(lines)


def add_to_issue(path: Path, history: History) -> None:
    """Only its own section changes. Raises UsageError when the file has to stay as it is."""
    if path.is_symlink() or not path.is_file():
        raise UsageError("it is not a plain file")
    try:
        section = re.compile(rf"^{_BEGIN}\r?$.*?^{_END}", re.MULTILINE | re.DOTALL)
        rest = section.split(path.read_bytes().decode(), maxsplit=1)
        before, after = rest if len(rest) == 2 else (rest[0].rstrip("\r\n") + "\n\n", "\n")
        amend(path, before + _section(history) + after)
    except OSError as error:
        raise UsageError(str(error.strerror).lower()) from None
    except UnicodeError:
        raise UsageError("it is not UTF-8") from None
