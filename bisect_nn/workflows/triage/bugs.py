"""Groups findings into bugs, and sets them against an earlier run's. That may come from a stranger, so no link in it is
followed.
"""

import os
import shutil
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from bisect_nn.errors import UsageError
from bisect_nn.report.files import read_stored
from bisect_nn.workflows.repro_folder import ReproFolder
from bisect_nn.workflows.triage.results import TRIAGE_VERSION, Bug, Hit, ModelRow, Triage

# Does "recheck" or "identify" with a repro folder, on today's backends.
Ask = Callable[[str, Path], dict[str, Any]]
_FIX = "Give the --out folder of a finished run."
_NOT_CARRIED = ("unshrunk", "__pycache__")


@dataclass(frozen=True)
class Baseline:
    bugs: tuple[Bug, ...] = ()  # those that were open then, each with the absolute path of its repro
    written_by: str = ""

    @property
    def fingerprints(self) -> set[str]:
        return {fingerprint for bug in self.bugs for fingerprint in bug.fingerprints}


def read_baseline(given: Path, scratch: Path) -> Baseline:
    """The repros are copied to `scratch`, and only the copies are used."""
    path = given if given.is_file() else given / "triage.json"
    if path.is_symlink():
        raise UsageError(f"{path} is a link, and none is followed in a baseline. Put the file itself there.")
    if not path.is_file():
        raise UsageError(f"The baseline {given} has no triage.json. {_FIX}")
    stored = read_stored(path, Triage, TRIAGE_VERSION, _FIX)
    # A bug that was fixed and comes back is new. So is one that only a stopped run saw, which never exited 1 for it.
    still_open = ("known",) if stored.stopped else ("known", "new")
    bugs = {bug.fingerprint: bug for bug in stored.bugs if bug.status in still_open}
    for name in bugs if not (path.parent / "bugs").is_symlink() else ():
        try:
            copy_repro(path.parent / "bugs" / name, scratch / name)
        except (PermissionError, RecursionError):
            raise UsageError(f"Cannot read all of {path.parent / 'bugs' / name}. Make it readable.") from None
    return Baseline(tuple(replace(bug, repro=str(scratch / name)) for name, bug in bugs.items()), stored.written_by)


def copy_repro(source: Path, target: Path) -> None:
    """Only plain files and folders: no link, pipe or device."""
    if source.is_symlink() or source.name in _NOT_CARRIED:
        return
    if source.is_dir():
        target.mkdir(parents=True)
        for name in os.listdir(source):
            copy_repro(source / name, target / name)
    elif source.is_file():
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, target)


@dataclass(frozen=True)
class Fate:
    """What a baseline bug's repro does today."""

    agrees: bool = False
    reproduces: bool = False
    note: str = "Its repro was not run."
    fingerprints: tuple[str, ...] = ()  # that today's search gives to its fault


def fate_of(old: Bug, rows: Sequence[ModelRow], ask: Ask) -> Fate:
    hits = _hits_of(old.fingerprints, rows)
    if any(hit.elements < old.elements for hit in hits):
        return Fate()  # it gives way to a smaller one
    repro = Path(old.repro)
    reply = ask("recheck", repro) if (repro / "model.onnx").is_file() else {"error": "It has lost its model.onnx."}
    if "error" in reply:
        return Fate(note=f"Its repro could not be run: {reply['error']}")
    if reply["agrees"]:
        return Fate(agrees=True, note="Its repro no longer reproduces.")
    if not reply["same"]:
        return Fate(note="No model hit it, but its repro still fails, in another way.")
    # Another release of bisect-nn, or of a backend, may give the same fault another fingerprint.
    today = () if hits else tuple(ask("identify", repro).get("fingerprints", ()))
    return Fate(reproduces=True, note="No model hit it, but its repro still reproduces.", fingerprints=today)


def group(rows: Sequence[ModelRow], out: Path, baseline: Baseline, fates: Mapping[str, Fate], own: str) -> list[Bug]:
    """Each bug with its smallest repro, as an absolute path. `own` is a hash of bisect-nn's source."""
    fate = {old: fates.get(old.fingerprint, Fate()) for old in baseline.bugs}
    names = {old: old.fingerprints | set(fate[old].fingerprints) for old in baseline.bugs}
    explained: set[str] = set().union(*names.values())
    renamed: set[str] = set()
    for old in baseline.bugs if baseline.written_by != own else ():
        successors = _same_error_in_its_models(old, names[old], rows, out) - explained
        renamed |= successors
        if not _hits_of(names[old], rows):  # or else it has turned out to be two bugs, both known
            names[old] |= successors
    bugs = [_known(olds, shared, fate, rows, out) for olds, shared in _overlapping(names)]
    taken: set[str] = set().union(*names.values())
    # A fingerprint that is not final may be a known bug's in the making, so it cannot count as new.
    rest = [hit for row in rows for hit in row.findings if hit.final or not baseline.bugs]
    for name in dict.fromkeys(hit.fingerprint for hit in rest if hit.fingerprint not in taken):
        bug = _from_hits({name}, rows, out)
        bugs.append(replace(bug, status="known") if name in renamed else bug)
    return sorted(bugs, key=lambda bug: (-len(bug.models), bug.status == "fixed", bug.title, bug.fingerprint))


def _hits_of(fingerprints: Collection[str], rows: Sequence[ModelRow]) -> list[Hit]:
    return [hit for row in rows for hit in row.findings if hit.fingerprint in fingerprints]


def _from_hits(fingerprints: Collection[str], rows: Sequence[ModelRow], out: Path) -> Bug:
    hit = min(_hits_of(fingerprints, rows), key=lambda hit: hit.elements)
    models = tuple(row.name for row in rows if _hits_of(fingerprints, [row]))
    return Bug(hit.fingerprint, "new", hit.title, hit.kind, hit.blame, models, str(out / hit.repro), hit.elements)


def _same_error_in_its_models(old: Bug, names: Collection[str], rows: Sequence[ModelRow], out: Path) -> set[str]:
    """Another bisect-nn may have cut a repro that is a sibling of the model's bug, with the same words."""
    found = set()
    for row in rows:
        if old.kind == "error" and row.name in old.models and not _hits_of(names, [row]):
            for hit in row.findings:
                with suppress(UsageError):
                    then, now = ReproFolder.open(Path(old.repro)), ReproFolder.open(out / hit.repro)
                    if hit.final and then.about.mismatch and then.is_same_fault_as(now):
                        found.add(hit.fingerprint)
    return found


def _overlapping(names: Mapping[Bug, set[str]]) -> list[tuple[list[Bug], set[str]]]:
    """Old bugs that share a fingerprint today are one."""
    groups: list[tuple[list[Bug], set[str]]] = []
    for old, own in names.items():
        met = [each for each in groups if each[1] & own]
        groups = [each for each in groups if not each[1] & own]
        groups.append(([*(bug for bugs, _ in met for bug in bugs), old], own.union(*(shared for _, shared in met))))
    return groups


def _known(olds: list[Bug], names: set[str], fate: Mapping[Bug, Fate], rows: Sequence[ModelRow], out: Path) -> Bug:
    """Only the old repro can show a fix: a model that timed out or was removed proves nothing."""
    old = min(olds, key=lambda old: (not fate[old].reproduces, fate[old].agrees, old.elements))
    if not _hits_of(names, rows):
        bug = replace(old, status="fixed" if fate[old].agrees else "known", models=(), note=fate[old].note)
    else:
        bug = replace(_from_hits(names, rows, out), status="known")
        # Under a fingerprint that the baseline had, today's repro was not shrunk. Under another, it takes over.
        was_known = any(bug.fingerprint in each.fingerprints for each in olds)
        if was_known and fate[old].reproduces and old.elements <= bug.elements:
            bug = replace(old, status="known", models=bug.models, note="")
    return replace(bug, aliases=tuple(sorted(names - {bug.fingerprint})))
