"""The jobs of the page: which function each calls, its command line, and what its report says in a word."""

import json
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bisect_nn.report.text import count
from bisect_nn.web.store import RunSummary, StoredRun, Tone


@dataclass(frozen=True)
class JobKind:
    function: str  # of bisect_nn, and the command of that name
    title: str
    purpose: str


JOBS = {
    "find": JobKind("bisect", "Find", "Which op differs, on which side, with a tiny repro."),
    "fix": JobKind("fix", "Fix", "Find the faults, and write a model that avoids them."),
    "compare": JobKind("compare", "Compare", "Every tensor side by side: backends, a dump or a second model."),
    "precision": JobKind("precision", "Precision", "Go to fewer bits, with the fewest nodes left in float32."),
}
_TONES: dict[str, Tone] = {
    **dict.fromkeys(("agree", "not_needed", "fixed", "split"), "good"),
    **dict.fromkeys(("diverges", "failed"), "bad"),
    **dict.fromkeys(("noise", "partial"), "warn"),
}
_LIMIT_LABELS: dict[bool | None, tuple[str, Tone]] = {
    True: ("limit met", "good"),
    False: ("limit missed", "bad"),
    None: ("limit not proven", "open"),
}
_FIX_LABELS = {"not_needed": "no fix needed", "failed": "not fixed", "partial": "partly fixed"}


def command_line(run: StoredRun) -> str:
    function = JOBS[run.job].function
    words = ["bisect-nn", *([] if function == "bisect" else [function]), run.arguments["model"]]
    for name, value in run.arguments.items():
        flag = "--" + name.replace("_", "-")
        if isinstance(value, bool):
            words.append(flag if value else f"--no-{flag[2:]}")
        elif name != "model":
            for each in map(str, value if isinstance(value, list) else [value]):
                words += [f"{flag}={each}"] if each.startswith("-") else [flag, each]
    return shlex.join(words)


def outcome_in(results: Path, job: str) -> RunSummary | None:
    """The summary of a job's report. None without one, as after a crash."""
    try:
        return _outcome(json.loads((results / "report.json").read_bytes()), job)
    except (OSError, ValueError, KeyError):
        return None


def _outcome(report: dict[str, Any], job: str) -> RunSummary:
    if job == "precision":
        models = (report["result"],) if report["result"] else ()
        return RunSummary(*_LIMIT_LABELS[report["met"]], (), models)
    findings = report.get("findings", ())
    repros = tuple((finding["title"], finding["repro"]) for finding in findings if finding["repro"])
    if fix := report.get("fix"):
        status, parts = fix["status"], tuple(part["model"] for part in fix["parts"])
        return RunSummary(_FIX_LABELS.get(status, status), _TONES.get(status, "open"), repros, parts)
    label = count(len(findings), "finding") if findings else report["verdict"]
    return RunSummary(label, _TONES.get(report["verdict"], "open"), repros, is_mapped=bool(report.get("mapping")))
