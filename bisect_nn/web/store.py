"""The server's folder: models/ID holds a model and what was uploaded for it, and runs/ID one run."""

import itertools
import secrets
import shutil
import time
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, TypeVar

import msgspec
from filelock import FileLock, Timeout

from bisect_nn.core.errors import UsageError
from bisect_nn.report.files import write_json

FORMAT_VERSION = 1
State = Literal["queued", "running", "done", "cancelled", "refused", "crashed"]
Tone = Literal["good", "bad", "warn", "open", "busy", "soft"]


@dataclass(frozen=True)
class Tensor:
    name: str
    dtype: str
    dims: str
    is_dynamic: bool = False
    default_shape: str = ""


@dataclass(frozen=True)
class StoredModel:
    id: str
    created: float
    file: str  # in the model's folder
    size: int
    opset: int
    nodes: int
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    ops: tuple[tuple[str, int], ...]
    own_inputs: str = ""  # the id of those that were uploaded with it
    schema_version: int = FORMAT_VERSION

    @property
    def name(self) -> str:
        return self.file.rpartition("/")[2]


@dataclass(frozen=True)
class RunSummary:
    """The few facts of a report that the pages show around it."""

    label: str
    tone: Tone
    repros: tuple[tuple[str, str], ...] = ()  # each finding's title and folder
    models: tuple[str, ...] = ()  # that the job wrote
    is_mapped: bool = False


@dataclass(frozen=True)
class StoredRun:
    id: str
    created: float
    model: str  # its id
    job: str
    sides: tuple[str, str]
    form: dict[str, str]  # the fields that were shown and filled in
    arguments: dict[str, Any]  # of the job's function
    corrections: dict[str, tuple[str, str]] = field(default_factory=dict)  # "SIDE:TENSOR" to its source and layout
    state: State = "queued"
    started: float | None = None
    ended: float | None = None
    message: str = ""
    outcome: RunSummary | None = None
    number: int = 0  # for people
    schema_version: int = FORMAT_VERSION

    @property
    def is_active(self) -> bool:
        return self.state in ("queued", "running")


T = TypeVar("T", StoredModel, StoredRun)
MARK = ".bisect-nn-serve"


def new_id() -> str:
    return secrets.token_hex(6)


class Store:
    def __init__(self, root: Path) -> None:
        self.root = root.absolute()
        self.incoming = self.root / "incoming"  # of requests that are under way
        self._lock = FileLock(self.root / f"{MARK}.lock")

    def __enter__(self) -> "Store":
        try:
            self.root.mkdir(0o700, parents=True, exist_ok=True)
            if any(self.root.iterdir()) and not (self.root / MARK).exists():
                raise UsageError(f"{self.root} holds files that `bisect-nn serve` did not write. Give another --out.")
            (self.root / MARK).touch()
            self._lock.acquire(blocking=False)
        except Timeout:
            raise UsageError(f"Another server is using {self.root}. Open its page, or give another --out.") from None
        except OSError as error:
            raise UsageError(f"Cannot use {self.root} as a folder: {error.strerror}. Give another --out.") from None
        shutil.rmtree(self.incoming, ignore_errors=True)
        for name in "incoming", "models", "runs":
            (self.root / name).mkdir(exist_ok=True)
        self.models = self._load("models/*/model.json", StoredModel)
        runs = self._load("runs/*/run.json", StoredRun)
        self.runs = {key: run for key, run in runs.items() if run.model in self.models}
        self._numbers = itertools.count(max((run.number for run in self.runs.values()), default=0) + 1)
        for run in (run for run in reversed(self.newest_runs()) if not run.number):
            with suppress(OSError):
                self.save(replace(run, number=next(self._numbers)))
        return self

    def __exit__(self, *_: object) -> None:
        self._lock.release()

    def _load(self, pattern: str, kind: type[T]) -> dict[str, T]:
        """A damaged record, or one from a newer release, is left on disk and out of the lists."""
        found: dict[str, T] = {}
        for path in self.root.glob(pattern):
            with suppress(OSError, msgspec.DecodeError):
                record = msgspec.json.decode(path.read_bytes(), type=kind)
                if record.schema_version <= FORMAT_VERSION and record.id == path.parent.name:
                    found[record.id] = record
        return found

    def folder(self, record: StoredModel | StoredRun) -> Path:
        return self.root / "models" / record.id if isinstance(record, StoredModel) else self.run_folder(record.id)

    def run_folder(self, key: str) -> Path:
        return self.root / "runs" / key

    def new_run(
        self,
        key: str,
        model: StoredModel,
        job: str,
        sides: tuple[str, str],
        form: dict[str, str],
        arguments: dict[str, Any],
    ) -> StoredRun:
        return StoredRun(key, time.time(), model.id, job, sides, form, arguments, number=next(self._numbers))

    def model_path(self, model: StoredModel) -> Path:
        return self.folder(model) / "model" / model.file

    def uploads(self, model: StoredModel) -> Path:
        return self.folder(model) / "uploads"

    def results(self, run: StoredRun) -> Path:
        return self.folder(run) / "out"

    def log(self, run: StoredRun) -> Path:
        return self.folder(run) / "log.txt"

    def save(self, record: StoredModel | StoredRun) -> None:
        self.folder(record).mkdir(exist_ok=True)
        if isinstance(record, StoredModel):
            write_json(self.folder(record) / "model.json", record)
            self.models[record.id] = record
        else:
            write_json(self.folder(record) / "run.json", record)
            self.runs[record.id] = record

    def newest_runs(self, model: StoredModel | None = None) -> list[StoredRun]:
        runs = [run for run in list(self.runs.values()) if model is None or run.model == model.id]
        return sorted(runs, key=lambda run: -run.created)

    def delete_run(self, run: StoredRun) -> None:
        """Delete a run, with the uploads that no other run uses."""
        del self.runs[run.id]
        model = self.models[run.model]
        unused = set(run.form.values()).difference(*(other.form.values() for other in self.newest_runs(model)))
        unused.discard(model.own_inputs)
        for folder in self.folder(run), *(path for path in self.uploads(model).glob("*") if path.name in unused):
            shutil.rmtree(folder)

    def delete_model(self, model: StoredModel) -> None:
        for run in self.newest_runs(model):
            self.delete_run(run)
        del self.models[model.id]
        shutil.rmtree(self.folder(model))
