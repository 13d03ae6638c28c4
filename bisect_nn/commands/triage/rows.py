"""One model's row: made by a run, saved at once, and reused while nothing that it depends on can have changed."""

import hashlib
import os
import tempfile
import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from bisect_nn.commands.triage.child import search
from bisect_nn.commands.triage.collection import Finder, Task
from bisect_nn.commands.triage.machines import Cluster, Local
from bisect_nn.commands.triage.results import Hit, ModelRow
from bisect_nn.core.errors import UsageError
from bisect_nn.core.results import Finding, Report
from bisect_nn.graph.inputs import input_files
from bisect_nn.report.files import FileName, json_text, read_stored, write_json
from bisect_nn.report.folder import BISECT_NAMES, MANIFEST, OutFolder, digest_of

ROW, ROW_VERSION = "row.json", 2
MOST_FOLDERS = 100
NOT_FINAL = "the budget ran out before each fingerprint was final"


@dataclass(frozen=True)
class _SavedRow:
    row: ModelRow
    task: str  # a hash of the model, its inputs and the settings
    weights: dict[FileName, str | None]  # a hash of each file, by its path from the model
    build: str
    known: tuple[str, ...]  # the row's bugs that the baseline had, which were therefore not shrunk
    schema_version: int = ROW_VERSION


@dataclass(frozen=True)
class Made:
    row: ModelRow
    is_reused: bool = False
    compiles: int = 0


def unjudged(task: Task, message: str, seconds: float = 0.0) -> ModelRow:
    return ModelRow(task.name, "error", False, message.replace(task.model, task.name), seconds)


def row_for(
    task: Task, out: Path, aside: Path, builds: Collection[str | None], known: Collection[str], on: Local | Cluster
) -> Made:
    """Reuse or make a model's row. `builds` are the stamps of today's machines. A row redone moves to `aside`."""
    began, files = time.time(), _files_of(task)
    key = _task_key(task, files)
    with _row_folder(out / task.folder) as folder, tempfile.TemporaryDirectory(prefix="bisect-nn-") as scratch:
        if (
            (saved := _saved_in(folder))
            and (saved.task, saved.known) == (key, _known_in(saved.row, known))
            and saved.build in builds
            and saved.weights == _weight_digests(task, saved.weights)
        ):
            return Made(saved.row, is_reused=True)
        staging, started, home = Path(scratch), time.monotonic(), folder.path.relative_to(out)
        folder.set_last_run_aside(aside / home)
        try:
            found = on.run(search, staging, task.settings, task, sorted(known))
        except UsageError as error:
            folder.clear()
            return Made(unjudged(task, str(error), round(time.monotonic() - started, 2)))
        seconds = round(time.monotonic() - started, 2)
        row = _row(task, found.report, home.as_posix(), seconds)
        (staging / MANIFEST).unlink(missing_ok=True)
        # What ran out of time may well not do so again.
        if found.stamp and row.judged and all(hit.kind != "timeout" for hit in row.findings):
            weights = _weight_digests(task, found.weight_files)
            if not _changed_since(began, [*files, *(Path(task.model).parent / name for name in weights)]):
                write_json(staging / ROW, _SavedRow(row, key, weights, found.stamp, _known_in(row, known)))
        try:
            folder.publish(staging)
        except UsageError as error:
            row = unjudged(task, str(error), seconds)
    return Made(row, compiles=sum(found.report.compiles.values()))


@contextmanager
def _row_folder(usual: Path) -> Iterator[OutFolder]:
    """A folder in which a file was edited is neither trusted nor replaced. The row moves in next door."""
    for number in range(1, MOST_FOLDERS + 1):
        path = usual if number == 1 else usual.with_name(f"{usual.name}-{number}")
        with ExitStack() as stack:
            try:
                folder = stack.enter_context(OutFolder(path, names=(ROW, *BISECT_NAMES)))
            except UsageError:
                if number == MOST_FOLDERS:
                    raise
            else:
                folder.mark()  # so that a later run removes it, should this one be killed
                yield folder
                return


def _saved_in(folder: OutFolder) -> _SavedRow | None:
    with suppress(UsageError):
        return read_stored(folder.path / ROW, _SavedRow, ROW_VERSION, "") if folder.is_whole() else None
    return None


def _files_of(task: Task) -> list[Path]:
    paths = dict.fromkeys(input_files([task.model], task.inputs))
    return [file for path in paths for file in (Finder().files(path) if os.path.isdir(path) else [path])]


def _digest(path: Path) -> str | None:
    with suppress(OSError):
        return digest_of(path) if path.is_file() else None
    return None


def _task_key(task: Task, files: Iterable[Path]) -> str:
    """Contents count, not folders, so that a collection can move."""
    contents = [(file.name, _digest(file)) for file in files]
    names = [item.rpartition("=")[0] for item in task.inputs]
    settings = repr(task.settings)
    return hashlib.sha256(json_text([contents, names, task.shapes, settings]).encode()).hexdigest()


def _weight_digests(task: Task, names: Iterable[str]) -> dict[str, str | None]:
    return {name: _digest(Path(task.model).parent / name) for name in names}


def _changed_since(moment: float, files: Iterable[Path]) -> bool:
    """Then the hashes may be of other contents than the run saw."""
    return any(os.path.getctime(file) >= moment for file in files if os.path.exists(file))


def _known_in(row: ModelRow, known: Collection[str]) -> tuple[str, ...]:
    return tuple(hit.fingerprint for hit in row.findings if hit.fingerprint in known)


def _hit(f: Finding, folder: str) -> Hit:
    repro = f"{folder}/{f.repro}" if f.repro else ""
    kept = f.retained
    is_anonymous = bool(repro) and f.shrunk and not (kept.weights or kept.inputs or kept.names or kept.files)
    return Hit(f.fingerprint, f.title, f.kind, f.blame, repro, f.repro_elements, f.fingerprint_is_final, is_anonymous)


def _row(task: Task, report: Report, folder: str, seconds: float) -> ModelRow:
    hits = tuple(_hit(finding, folder) for finding in report.findings)
    is_final, is_over = all(hit.final for hit in hits), report.exit_code == 1 and not hits
    messages = [
        report.unresolved.reason if report.unresolved else "",
        "" if is_final else NOT_FINAL,
        f"the outputs are over your tolerance ({report.tolerance}), though no op is at fault" if is_over else "",
    ]
    judged = report.rest_agrees and report.verdict != "unresolved" and is_final
    message = "; ".join(filter(None, messages))
    return ModelRow(task.name, report.verdict, judged, message, seconds, f"{folder}/report.html", hits, is_over)
