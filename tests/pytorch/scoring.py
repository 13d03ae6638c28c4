"""bisect-nn's answer on a generated module, against the truth."""

import traceback
from pathlib import Path

import bisect_nn
from tests.pytorch.models import built

OUTCOMES = ("right", "false agree", "false finding", "wrong line", "unresolved", "crash")


def judged(made, is_wrong, folder):
    """One of OUTCOMES, and the answer in words. Every module is valid, so a refusal counts as a crash."""
    file = folder / f"seed_{made.seed}.py"
    arguments = built(made.source, file)
    try:
        report = bisect_nn.bisect(**arguments, shrink=False, out=folder / "out")
    except Exception:
        return "crash", traceback.format_exc(limit=-3).strip()
    places = [
        (each.stage, Path(each.pytorch.file).name, each.pytorch.line) if each.pytorch else (each.stage, "", 0)
        for each in report.findings
    ]
    words = [report.verdict, *(f"{stage} at {name}:{line}" for stage, name, line in places)]
    words += [report.unresolved.reason] if report.unresolved else []
    answer = "; ".join([*words, f"marked lines {made.lines}"])
    if report.verdict in ("agree", "noise"):
        return "false agree" if is_wrong else "right", answer
    if not places:
        return "unresolved", answer
    if not is_wrong:
        return "false finding", answer
    is_marked = all(name == file.name and line in made.lines for _, name, line in places)
    return "right" if is_marked else "wrong line", answer
