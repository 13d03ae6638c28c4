"""Writes `issue.md` after the blamed project's bug template, and a zip of what may be attached."""

import zipfile
from pathlib import Path

from bisect_nn.errors import without_local_paths
from bisect_nn.report import text
from bisect_nn.report.files import write_text
from bisect_nn.report.repro import Repro
from bisect_nn.report.script import LOCAL_PATHS
from bisect_nn.report.templating import render
from bisect_nn.results import SIDES, Finding, other
from bisect_nn.tensors.store import TENSOR, Held, fetch

_NOT_FOR_ATTACHING = {"unshrunk", LOCAL_PATHS, "repro.zip", "issue.md", "__pycache__"}


def write_issue(
    folder: Path, finding: Finding, repro: Repro, backends: text.Backends, environment: dict[str, str]
) -> None:
    outcome, suspect = repro.outcome, repro.suspect
    assert outcome.mismatch is not None
    failure, difference = outcome.mismatch.failure, outcome.mismatch.difference
    name = difference.tensor if difference else outcome.case.outputs[0]
    if failure:
        actual = f"{failure.kind} in the {failure.stage} stage: {text.plain(failure.message)}"
    elif outcome.mismatch.side and outcome.differing:
        actual = "\nand on another run\n".join(_shown(outputs[name]) for outputs in outcome.differing)
    else:
        actual = _shown(outcome.results[suspect].outputs[name])
    script = (folder / "repro.py").read_text(encoding="utf-8")
    issue = render(
        "issue.md.jinja",
        project=backends[suspect].name if finding.blame in SIDES else None,
        provider=repro.pair.spec(suspect).options.get("provider", "CPU"),
        finding=finding,
        backends=backends,
        good=backends[other(suspect)],
        bad=backends[suspect],
        expected=_shown(repro.expected[name]),
        actual=actual,
        difference=difference and text.mismatch_sentence(outcome.mismatch, backends),
        votes=text.vote_sentences(finding, backends),
        size=text.size_sentence(finding, backends),
        script=script,
        needs_files="HERE" in script,
        environment=environment,
    )
    write_text(folder / "issue.md", without_local_paths(issue))
    # GitHub does not accept .onnx attachments.
    with zipfile.ZipFile(folder / "repro.zip", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for path in sorted(folder.rglob("*")):
            if path.is_file() and _NOT_FOR_ATTACHING.isdisjoint(path.relative_to(folder).parts):
                archive.write(path, path.relative_to(folder))


def _shown(value: Held) -> str:
    layout = f"{value.dtype} {list(value.shape)}\n" if isinstance(value, TENSOR) else ""
    return layout + "\n".join(text.plain(line) for line in str(fetch(value)).splitlines()[:40])
