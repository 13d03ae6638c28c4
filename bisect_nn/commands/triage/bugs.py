"""Groups findings into bugs, and sets them against a baseline. That may be a stranger's, so no link is followed."""

import os
import shutil
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from bisect_nn.commands.repro_folder import ReproFolder
from bisect_nn.commands.triage.results import TRIAGE_VERSION, Bug, Hit, ModelRow, Triage
from bisect_nn.core.errors import UsageError
from bisect_nn.pytorch.request import is_pytorch
from bisect_nn.report.files import read_stored
from bisect_nn.search.fingerprint import FINGERPRINT_VERSION, family_of

_FIX = "Give the --out folder of a finished run."
ATTACHABLE = ("issue.md", "repro.py", "repro.zip")
_NOT_CARRIED = ("unshrunk", "__pycache__")


def read_baseline(given: Path, scratch: Path) -> tuple[Bug, ...]:
    """The bugs that were open then. Their repros are copied to `scratch`, and only the copies are used."""
    path = given if given.is_file() else given / "triage.json"
    if path.is_symlink():
        raise UsageError(f"{path} is a link, and none is followed in a baseline. Put the file itself there.")
    if not path.is_file():
        raise UsageError(f"The baseline {given} has no triage.json. {_FIX}")
    stored = _migrated(read_stored(path, Triage, TRIAGE_VERSION, _FIX))
    # A bug that was fixed and comes back is new. So is one that only a stopped run saw, which never exited 1 for it.
    still_open = ("known",) if stored.stopped else ("known", "new")
    bugs = {bug.fingerprint: bug for bug in stored.bugs if bug.status in still_open}
    for name in bugs if not (path.parent / "bugs").is_symlink() else ():
        try:
            copy_repro(path.parent / "bugs" / name, scratch / name)
        except (PermissionError, RecursionError):
            raise UsageError(f"Cannot read all of {path.parent / 'bugs' / name}. Make it readable.") from None
    return tuple(replace(bug, repro=bug.repro and str(scratch / name)) for name, bug in bugs.items())


def _migrated(stored: Triage) -> Triage:
    """Older fingerprints cannot be computed again, so each model that hit such a bug is matched with it once."""
    if stored.fingerprint_version >= FINGERPRINT_VERSION:
        return stored
    is_first = stored.fingerprint_version < 2  # version 3 changed only those of faults in a module's own code
    bugs = (replace(bug, unmatched=bug.models) if is_first or _is_in_the_code(bug) else bug for bug in stored.bugs)
    return replace(stored, bugs=tuple(bugs))


def _is_in_the_code(bug: Bug) -> bool:
    return not bug.repro and all(map(is_pytorch, bug.models))


def copy_repro(source: Path, target: Path) -> None:
    """Copy only plain files and folders: no link, pipe or device."""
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
class Recheck:
    """What a baseline bug's repro does today."""

    agrees: bool = False
    reproduces: bool = False
    note: str = "Its repro was not run."
    fingerprints: tuple[str, ...] = ()  # that today's search gives to its fault
    unjudged: tuple[str, ...] = ()  # functions that hit it, and must still show that it is gone


def group(rows: Sequence[ModelRow], out: Path, baseline: Sequence[Bug], rechecks: Mapping[str, Recheck]) -> list[Bug]:
    """Group the findings into bugs, each with its smallest repro as an absolute path."""
    today = {old: rechecks.get(old.fingerprint, Recheck()) for old in baseline}
    names = {old: old.fingerprints | set(today[old].fingerprints) for old in baseline}
    explained: set[str] = set().union(*names.values())
    renamed: set[str] = set()
    for old in baseline:
        successors = _successors(old, names[old], rows, out) - explained
        renamed |= successors
        if not hits_of(names[old], rows):  # or else it has turned out to be two bugs, both known
            names[old] |= successors
    bugs = [_known_bug(olds, shared, today, rows, out) for olds, shared in _overlapping(names)]
    taken: set[str] = set().union(*names.values())
    # A fingerprint that is not final may be a known bug's in the making, so it cannot count as new.
    rest = [hit for row in rows for hit in row.findings if hit.final or not baseline]
    for name in dict.fromkeys(hit.fingerprint for hit in rest if hit.fingerprint not in taken):
        bug = _from_hits({name}, rows, out)
        kin = next((old for old in bugs if family_of(name) in map(family_of, old.fingerprints)), None)
        note = kin and f"It has the ops of {kin.fingerprint}, but other settings or another error."
        bugs.append(replace(bug, status="known" if name in renamed else "new", note=note or ""))
    return sorted(bugs, key=lambda bug: (-len(bug.models), bug.status == "fixed", bug.title, bug.fingerprint))


def hits_of(fingerprints: Collection[str], rows: Sequence[ModelRow]) -> list[Hit]:
    return [hit for row in rows for hit in row.findings if hit.fingerprint in fingerprints]


def _from_hits(fingerprints: Collection[str], rows: Sequence[ModelRow], out: Path) -> Bug:
    hit = min(hits_of(fingerprints, rows), key=lambda hit: (not hit.is_anonymous, hit.elements))
    models = tuple(row.name for row in rows if hits_of(fingerprints, [row]))
    repro = hit.repro and str(out / hit.repro)
    bug = Bug(hit.fingerprint, "new", hit.title, hit.kind, hit.blame, models, repro, hit.elements)
    return replace(bug, is_anonymous=hit.is_anonymous)


def _successors(old: Bug, names: Collection[str], rows: Sequence[ModelRow], out: Path) -> set[str]:
    """Today's fingerprints for a bug of an older baseline, from the models that hit it then."""
    found, families = set(), set(map(family_of, old.fingerprints))
    for row in (row for row in rows if row.name in old.unmatched):
        for hit in (hit for hit in row.findings if hit.final):
            if family_of(hit.fingerprint) in families:
                found.add(hit.fingerprint)
            elif _is_in_the_code(old):
                found |= set() if hit.repro or hits_of(names, [row]) else {hit.fingerprint}
            elif old.kind == "error" and not hits_of(names, [row]):
                with suppress(UsageError):  # its repro may have been cut so that it is a sibling, in the same words
                    then, now = ReproFolder.open(Path(old.repro)), ReproFolder.open(out / hit.repro)
                    if then.about.mismatch and then.is_same_fault_as(now):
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


def _known_bug(
    olds: list[Bug], names: set[str], today: Mapping[Bug, Recheck], rows: Sequence[ModelRow], out: Path
) -> Bug:
    """Only the old repro can show a fix: a model that timed out or was removed proves nothing."""
    old = min(olds, key=lambda old: (not today[old].reproduces, today[old].agrees, old.elements))
    recheck = today[old]
    if not hits_of(names, rows):
        bug = replace(old, status="fixed" if recheck.agrees else "known", models=recheck.unjudged, note=recheck.note)
    else:
        bug = replace(_from_hits(names, rows, out), status="known")
        # Under a fingerprint that the baseline had, today's repro was not shrunk. Under another, it takes over.
        was_known = any(bug.fingerprint in each.fingerprints for each in olds)
        if was_known and recheck.reproduces and old.elements <= bug.elements:
            bug = replace(old, status="known", models=bug.models, note="")
    unmatched = {name for each in olds for name in each.unmatched} - {row.name for row in rows if row.judged}
    return replace(bug, aliases=tuple(sorted(names - {bug.fingerprint})), unmatched=tuple(sorted(unmatched)))
