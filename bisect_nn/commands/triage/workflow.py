"""`bisect_nn.triage`."""

import os
import tempfile
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeVar

from bisect_nn.backends.spec import parse_spec
from bisect_nn.commands.triage import output
from bisect_nn.commands.triage.bugs import ATTACHABLE, Recheck, copy_repro, group, hits_of, read_baseline
from bisect_nn.commands.triage.child import recheck, why_unstampable
from bisect_nn.commands.triage.collection import Finder, Task, collect
from bisect_nn.commands.triage.machines import Cluster, Local
from bisect_nn.commands.triage.results import Bug, ModelRow, Triage
from bisect_nn.commands.triage.rows import Made, row_for, unjudged
from bisect_nn.core.errors import Stopped, UsageError
from bisect_nn.core.progress import Progress
from bisect_nn.core.results import SIDES, BackendInfo, SideName
from bisect_nn.core.scope import in_parallel, raise_if_stopped
from bisect_nn.core.settings import DEFAULT_TIMEOUT, DEFAULT_TRIAGE_BUDGET, Settings
from bisect_nn.onnx_search.probe.recording import Believed
from bisect_nn.pytorch.request import is_pytorch, is_pytorch_side
from bisect_nn.report.folder import MARKS, OutFolder
from bisect_nn.report.text import count
from bisect_nn.run import Listener, PathArgument, open_run
from bisect_nn.search.fingerprint import FINGERPRINT_VERSION
from bisect_nn.workers.pool import default_jobs

T = TypeVar("T")
UNFINISHED = "the run is still going, or was killed"


def triage(
    paths: PathArgument | Sequence[PathArgument],
    a: str = Settings.a,
    b: str = Settings.b,
    *,
    baseline: PathArgument | None = None,
    grad: bool = False,
    python: str | None = None,
    seed: int = 0,
    rtol: float | None = None,
    atol: float | None = None,
    strategy: str = "auto",
    timeout: float = DEFAULT_TIMEOUT,
    budget: float = DEFAULT_TRIAGE_BUDGET,
    jobs: int | None = None,
    memory: float | None = None,
    shrink: bool = True,
    scheduler: str | None = None,
    out: PathArgument | None = None,
    progress: Listener | None = None,
) -> Triage:
    """Search many models, and group what is found into bugs. The arguments are the flags of `bisect-nn triage`.

    The files go to `out`, or to a new temporary folder; see `Triage.out`. `progress` hears of each finished model,
    with the number of models left as `nodes_left`. Raises UsageError for bad input. After Ctrl-C the finished rows
    are saved before KeyboardInterrupt goes on.
    """
    settings = Settings(a, b, seed, rtol, atol, strategy, timeout, budget, shrink, python, grad=grad)
    for flag, value in ("jobs", jobs), ("memory", memory):
        if value is not None and not 0 < value < float("inf"):
            raise UsageError(f"--{flag} is {value}. Give a number above 0.")
    finder, listed = Finder(), [paths] if isinstance(paths, str | os.PathLike) else paths
    if not (tasks := collect([os.fspath(path) for path in listed], settings, finder)):
        raise UsageError("There is no model to triage. Give models, folders, globs or a .toml manifest.")
    notes = [f"{path} was not searched for models: {reason}." for path, reason in finder.missed.items()]
    cores, limit = jobs or default_jobs(), int((memory or 0) * 2**30)
    slots = min(cores, len(tasks))
    with open_run(replace(settings, budget=None), out, output.NAMES) as run:  # the budget is for each model
        assert run.folder
        earlier = read_baseline(Path(baseline), run.runner.scratch) if baseline else ()
        machines = Cluster(scheduler, limit, run.scope) if scheduler else Local(cores // slots, limit, slots)
        with closing(machines):
            return run.finish(_Night(tasks, settings, earlier, machines, run.folder, progress, notes).run())


@dataclass
class _Night:
    """One run, and what it has found so far."""

    tasks: Sequence[Task]
    settings: Settings
    baseline: Sequence[Bug]
    machines: Local | Cluster
    folder: OutFolder
    progress: Callable[[Progress], None] | None
    notes: list[str]
    backends: dict[SideName, BackendInfo] = field(default_factory=dict)
    builds: list[str | None] = field(default_factory=list)
    made: dict[str, Made] = field(default_factory=dict)  # by the model's name
    rechecks: dict[str, Recheck] = field(default_factory=dict)  # by the baseline bug's fingerprint
    _telling: threading.Lock = field(default_factory=threading.Lock)

    def run(self) -> Triage:
        try:
            self._start_backends()
            self._publish(UNFINISHED)  # no kill can now leave the last run's summary beside this run's reports
            self._each(self._make_row, self.tasks)
            self._each(self._recheck, self.baseline)
        except Stopped as reason:
            return self._publish(str(reason))
        result = self._publish(None)
        self._set_stale_rows_aside(result.models)
        return result

    def _start_backends(self) -> None:
        if is_pytorch_side(self.settings.b) and all(task.is_function for task in self.tasks):
            from bisect_nn.pytorch.routes.table import parse_side

            b = parse_side(self.settings.b)  # each function has its own interpreter, so there is no one version
            a = parse_side(self.settings.a if is_pytorch_side(self.settings.a) else b.name)
            self.backends = {"a": BackendInfo(a.name, a.public, ""), "b": BackendInfo(b.name, b.public, "")}
            return
        specs = {side: parse_spec(getattr(self.settings, side)) for side in SIDES}
        self.backends = {side: BackendInfo(spec.name, spec.public, "unknown") for side, spec in specs.items()}
        installed = self.machines.installed(self.settings.a, self.settings.b)
        self.builds = [each.stamp for each in installed]
        for side, version in zip(SIDES, installed[0].versions[1:], strict=True):
            self.backends[side] = replace(self.backends[side], version=version)
            if reason := why_unstampable(specs[side]):
                self.notes.append(f"Every run redoes every model, since side {side} {reason}.")

    def _each(self, work: Callable[[T], None], items: Sequence[T]) -> None:
        waiting = iter(items)

        def take_turns(_: int) -> None:
            with suppress(Stopped):
                for item in waiting:
                    raise_if_stopped()
                    work(item)

        in_parallel(take_turns, range(self.machines.slots))
        raise_if_stopped()

    def _make_row(self, task: Task) -> None:
        known = {fingerprint for bug in self.baseline for fingerprint in bug.fingerprints}
        made = row_for(task, self.folder.path, self.folder.aside, self.builds, known, self.machines)
        with self._telling:
            self.made[task.name] = made
            self._tell(output.progress_line(len(self.made), len(self.tasks), made.row, made.is_reused))

    def _recheck(self, old: Bug) -> None:
        hits = hits_of(old.fingerprints, [made.row for made in self.made.values()])
        if any(hit.elements < old.elements for hit in hits):
            return  # its repro gives way to a smaller one
        is_of_functions, settings = old.models and all(map(is_pytorch, old.models)), self.settings
        if is_of_functions and not Path(old.repro, "model.onnx").is_file():
            # Its repro is a program, and one from a baseline is never run. So the functions themselves must tell.
            left = tuple(name for name in old.models if name not in self.made or not self.made[name].row.judged)
            note = "These functions were not judged today." if left else "The functions that hit it no longer do."
            self.rechecks[old.fingerprint] = Recheck(agrees=not left and not hits, note=note, unjudged=left)
            return
        a, b = parse_spec(settings.a), parse_spec(settings.b)
        if is_of_functions or a == b:  # --a had no part in finding it, and a side always agrees with itself
            settings = replace(settings, a=str(Believed.beside([b]).spec))
        with self._telling:
            self._tell(f"baseline bug {old.fingerprint}: running its repro")
        try:
            if not Path(old.repro, "model.onnx").is_file():
                raise UsageError("It has lost its model.onnx.")
            self.rechecks[old.fingerprint] = self.machines.run(recheck, Path(old.repro), settings, bool(hits))
        except UsageError as error:
            self.rechecks[old.fingerprint] = Recheck(note=f"Its repro could not be run: {error}")

    def _tell(self, stage: str) -> None:
        if self.progress:
            self.progress(
                Progress(stage, len(self.tasks) - len(self.made), sum(m.compiles for m in self.made.values()))
            )

    def _publish(self, stopped: str | None) -> Triage:
        out = self.folder.path
        rows = tuple(self.made[t.name].row if t.name in self.made else unjudged(t, str(stopped)) for t in self.tasks)
        bugs = group(rows, out, self.baseline, self.rechecks)
        fails = any(bug.status == "new" for bug in bugs) or any(row.over_tolerance for row in rows)
        result = Triage(
            summary=_summary(bugs, rows, stopped),
            exit_code=3 if stopped else 1 if fails else 0 if all(row.judged for row in rows) else 3,
            backends=self.backends,
            bugs=tuple(replace(bug, repro=bug.repro and f"bugs/{bug.fingerprint}") for bug in bugs),
            models=rows,
            stopped=stopped,
            notes=tuple(self.notes),
            fingerprint_version=FINGERPRINT_VERSION,
            out=out,
        )
        with tempfile.TemporaryDirectory(prefix="bisect-nn-") as staging:
            for bug in (bug for bug in bugs if bug.repro):  # so that this run can be the next one's baseline
                copy_repro(Path(bug.repro), Path(staging, "bugs", bug.fingerprint))
                for name in ATTACHABLE if bug.is_anonymous else ():
                    copy_repro(Path(bug.repro, name), Path(staging, "shareable", bug.fingerprint, name))
            output.write_files(Path(staging), result)
            self.folder.publish(Path(staging))
        return result

    def _set_stale_rows_aside(self, rows: Sequence[ModelRow]) -> None:
        """Of models that have left the collection. A folder with an edited file stays."""
        out = self.folder.path
        current = {(out / row.report).parent for row in rows if row.report}
        for folder in {path.parent for path in out.glob(f"models/*/{MARKS}")} - current:
            with suppress(UsageError, OSError), OutFolder(folder) as stale:
                if not folder.is_symlink():
                    stale.set_last_run_aside(self.folder.aside / folder.relative_to(out))
                    stale.clear()
        for folder in out.glob(f"models/*-{'[0-9a-f]' * 8}"):  # a row that was killed before its first file
            with suppress(OSError):
                folder.rmdir()


def _summary(bugs: Sequence[Bug], rows: Sequence[ModelRow], stopped: str | None) -> str:
    statuses = Counter(bug.status for bug in bugs)
    not_judged, over = sum(not row.judged for row in rows), sum(row.over_tolerance for row in rows)
    left = {"could not be judged": not_judged, "went over your tolerance": over}
    parts = " and ".join(f"{number} {what}" for what, number in left.items() if number)
    models = count(len(rows), "model") + (f", of which {parts}" if parts else "")
    counts = f"{count(statuses['new'], 'new bug')}, {statuses['known']} known, {statuses['fixed']} fixed, in {models}"
    return f"Not finished, as {stopped}. So far: {counts}" if stopped else counts
