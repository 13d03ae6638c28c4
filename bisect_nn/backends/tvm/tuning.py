"""Applies a MetaSchedule database to a Relax module, and says which record went to which kernel."""

import functools
import json
import shutil
from collections.abc import Collection
from pathlib import Path
from statistics import fmean
from typing import Any

from bisect_nn.backends.protocol import Coverage, Job
from bisect_nn.core.errors import CannotRun, UsageError

WORKLOADS, RECORDS = "database_workload.json", "database_tuning_record.json"
MOST_NAMED_KERNELS = 6
_FAILED_SECONDS = 1e10  # what the tuner stores for a candidate that did not run


def require_database(path: Path) -> None:
    if (path / WORKLOADS).is_file() and (path / RECORDS).is_file():
        return
    if any(map(_is_relay_log, sorted(path.iterdir())[:50] if path.is_dir() else [path])):
        raise UsageError(
            f"{path} holds an AutoTVM or auto-scheduler log. Its records are for Relay, which today's TVM no longer "
            "has, so nothing can apply them. Tune again with MetaSchedule and give its work folder."
        )
    raise UsageError(f"{path} is not a MetaSchedule database. Give the folder that holds {WORKLOADS} and {RECORDS}.")


def _is_relay_log(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(4096)
    return b'{"input":' in start or b'{"i":' in start


def open_database(folder: Any) -> Any:
    import tvm

    return tvm.s_tir.meta_schedule.database.JSONDatabase(work_dir=folder, allow_missing=False)


def fuse_as_tuned(module: Any, target: Any, database: Any) -> Any:
    """Fuse so that the most kernels match a record. TVM's tuning pipeline decomposes ops first, and others do not."""
    import tvm

    relax, choices = tvm.relax, []
    normalise = tvm.s_tir.meta_schedule.tune_context._normalize_mod
    fusing = [step for step in relax.pipeline.legalize_passes(target) if step.info.name != "ApplyDefaultSchedule"]
    decomposing = [relax.transform.DecomposeOpsForInference(), relax.transform.CanonicalizeBindings()]
    for first in relax.pipeline.library_dispatch_passes(target), decomposing:
        with target:
            fused = tvm.transform.Sequential([*first, *fusing])(module)
        kernels = {var.name_hint: f for var, f in fused.functions_items() if not isinstance(f, relax.Function)}
        records = {name: database.query_tuning_record(normalise(f), target, name) for name, f in kernels.items()}
        choices.append((fused, records))
        if all(record is not None for record in records.values()):
            break
    return max(choices, key=lambda choice: sum(record is not None for record in choice[1].values()))


def compile_tuned(fused: Any, target: Any, database: Any) -> Any:
    """Apply the records and compile. A GPU's default schedules come after, since they take every kernel left."""
    import tvm

    defaults = [step for step in tvm.relax.pipeline.legalize_passes(target) if step.info.name == "ApplyDefaultSchedule"]
    with target, database:
        tuned = tvm.transform.Sequential([tvm.relax.transform.MetaScheduleApplyDatabase(), *defaults])(fused)
    return tvm.compile(tuned, target=target, relax_pipeline="default_build")


class Database:
    def __init__(self, folder: Path, _stamp: object) -> None:
        from tvm.s_tir.meta_schedule.database import Workload

        self.folder = folder
        try:
            self.usable = [  # each record's line, workload and seconds
                (line, workload, fmean(times))
                for line, (workload, ((steps, _), times, *_)) in enumerate(_rows(folder / RECORDS), 1)
                if steps and times and min(times) < _FAILED_SECONDS
            ]
            self.workloads = [Workload.from_json(row).mod for row in _rows(folder / WORKLOADS)]
            self.opened = open_database(str(folder))
        except UsageError:
            raise
        except Exception as error:
            raise CannotRun(
                f"This TVM cannot read the database {folder}: {str(error)[:200]}. A database holds the IR of the TVM "
                "that wrote it, so give that one with python= or version=, or tune again."
            ) from None

    def build(self, module: Any, target: Any, job: Job) -> Any:
        fused, records = fuse_as_tuned(module, target, self.opened)
        tuned = {name: self._lines_of(record) for name, record in sorted(records.items()) if record is not None}
        names = ", ".join(list(tuned)[:MOST_NAMED_KERNELS]) + (", ..." if len(tuned) > MOST_NAMED_KERNELS else "")
        job.note(f"{len(tuned)} of {len(records)} kernels were tuned{': ' if tuned else ''}{names}.")
        if foreign := {r.target.kind.name for r in records.values() if r is not None and r.target} - {target.kind.name}:
            job.note(f"The records were tuned for {', '.join(sorted(foreign))}, and the target is {target.kind.name}.")
        job.cover(Coverage("" if tuned else self._why_unused(len(records)), tuned))
        return compile_tuned(fused, target, self.opened)

    def _lines_of(self, record: Any) -> list[int]:
        """Of all the records for this one's kernel. TVM takes the fastest, and the first of equals."""
        from tvm_ffi import structural_equal

        indices = {k for k, workload in enumerate(self.workloads) if structural_equal(workload, record.workload.mod)}
        taken = fmean(map(float, record.run_secs))
        return [line for _, line in sorted((abs(s - taken), line) for line, k, s in self.usable if k in indices)]

    def _why_unused(self, kernels: int) -> str:
        start = f"The database {self.folder} applies to none of this model's {kernels} kernels, so it was not tested."
        if not self.usable:
            return f"{start} It holds no record that was measured without an error. Tune again."
        return (
            f"{start} A record matches only a whole fused kernel at exact shapes and dtypes. Check that it was tuned "
            "for this model, at these input shapes, with this version of TVM, with the weights as "
            "constants, and after the same passes (pipeline=FILE.py:FUNCTION)."
        )


def _rows(path: Path) -> list[Any]:
    rows = []
    for number, line in enumerate(path.read_bytes().splitlines(), 1):
        try:
            rows.append(json.loads(line))
        except ValueError:
            raise CannotRun(
                f"Line {number} of {path} is not JSON, as when the tuner was killed while it wrote. Delete that line."
            ) from None
    return rows


_remembered = functools.lru_cache(2)(Database)


def database_at(folder: Path) -> Database:
    """The database in this folder, read once in each worker, since reading it replays every record."""
    states = [(folder / name).stat() for name in (WORKLOADS, RECORDS)]
    return _remembered(folder, tuple((state.st_ino, state.st_size, state.st_mtime_ns) for state in states))


def copy_without(folder: Path, lines: Collection[int], to: Path) -> None:
    to.mkdir(parents=True)
    shutil.copyfile(folder / WORKLOADS, to / WORKLOADS)
    records = (folder / RECORDS).read_bytes().splitlines(keepends=True)
    (to / RECORDS).write_bytes(b"".join(record for line, record in enumerate(records, 1) if line not in lines))
