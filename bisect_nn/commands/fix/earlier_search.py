"""Takes over the findings that a search of the same model and inputs has left in the output folder."""

import re
import shutil
from dataclasses import replace
from pathlib import Path

import msgspec

from bisect_nn.core.errors import UsageError
from bisect_nn.core.files import read_json
from bisect_nn.core.results import Report
from bisect_nn.onnx_search.session import Session
from bisect_nn.report.files import write_text

_ADVICE = re.compile(r'(?s)<section[^<>]* id="next">.*?</section>')


def earlier_search(session: Session) -> Report | None:
    """Only one that was finished, and whose faults show on the given inputs. `fix` tests each of them again."""
    folder = session.run.folder
    if not (folder and session.subject.files and folder.is_whole()):
        return None
    try:
        stored = read_json(folder.path / "report.json") | {"out": str(folder.path)}
        found = msgspec.convert(stored, Report, dec_hook=lambda _, text: Path(text))
    except (UsageError, msgspec.ValidationError, TypeError):
        return None
    are_plain = all(
        each.dims is None and not each.is_models_fault and each.repro == f"finding-{number}"
        for number, each in enumerate(found.findings, 1)
    )
    if not (found.findings and are_plain and found.rest_agrees) or found.warnings or found.subject != session.digest:
        return None
    session.start_backends()
    sample = next((each for each in session.samples if each.source == found.inputs), None)
    if sample is None or found.backends != session.backends:
        return None
    session.sample = sample
    return replace(
        found, notes=(*dict.fromkeys([*found.notes, "The findings are those of the last search in this folder."]),)
    )


def copy_its_files(found: Report, staging: Path) -> None:
    for name in filter(None, (finding.repro for finding in found.findings)):
        shutil.copytree(found.out / name, staging / name, symlinks=True)
    write_text(staging / "report.html", _ADVICE.sub("", (found.out / "report.html").read_text(encoding="utf-8")))
