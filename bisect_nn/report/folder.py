"""The output folder. It never mixes two runs, and only files that bisect-nn wrote are ever moved or removed."""

import hashlib
import itertools
import os
import shutil
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import filelock

from bisect_nn.core.errors import UsageError, listing
from bisect_nn.report.files import FileName, read_stored, write_json, write_text

MANIFEST, _LOCK = ".bisect-nn.json", ".bisect-nn.lock"
MARKS = ".bisect-nn.*"  # a run that was killed at its start has left only the lock
BISECT_NAMES = ("report.json", "report.html", "backends.log")
MANIFEST_VERSION = 1
EARLIER = "earlier"


@dataclass(frozen=True)
class _Manifest:
    schema_version: int
    files: dict[FileName, str]  # each with its SHA-256


class OutFolder:
    """Holds a run's files, and a manifest with a hash of each, so that a user's edit is noticed."""

    def __init__(
        self,
        path: Path | None,
        names: Iterable[str] = BISECT_NAMES,
        adopted: Path | None = None,
        on_kept: Callable[[Path], None] | None = None,
    ) -> None:
        """Takes `path`, or a new temporary folder, for a run that is sure to write the files `names`.

        `adopted` is a file that the user may have edited in place and passed back. It stays as it is.
        With `on_kept`, the last run is moved aside and not replaced, and the function is told where to.
        """
        self._is_new = path is None or not path.exists()
        path = path or Path(tempfile.mkdtemp(prefix="bisect-nn-out-"))
        self.path, self._names, self._on_kept = path, list(names), on_kept
        is_inside = adopted is not None and adopted.resolve().is_relative_to(path.resolve())
        self._adopted = str(adopted.resolve().relative_to(path.resolve())) if adopted and is_inside else None

    def __enter__(self) -> "OutFolder":
        self._lock = filelock.FileLock(self.path / _LOCK, timeout=0, thread_local=False)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock.acquire()
        except filelock.Timeout:
            raise UsageError(f"Another run is writing to {self.path}. Wait for it, or give another --out.") from None
        except OSError as error:
            raise UsageError(f"Cannot write to the folder {self.path}: {error.strerror}. Give another --out.") from None
        try:
            if self._names:
                self._refuse_to_overwrite(self._names)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        (self.path / _LOCK).unlink(missing_ok=True)
        self._lock.release()
        if self._is_new:
            with suppress(OSError):  # only when the run left it empty
                self.path.rmdir()

    def protect(self, paths: Collection[Path]) -> None:
        written = [(self.path / name).resolve() for name in self._written()]
        for path in paths:
            if (
                path.exists()
                and path.name
                and any(own.is_relative_to(path.resolve()) for own in written if _feeds(path, own))
            ):
                raise UsageError(f"{path} is from the last run in {self.path}, and would be moved. Give another --out.")

    def _listed(self) -> dict[str, str]:
        if not os.path.lexists(self.path / MANIFEST):
            return {}
        fix = "Move its folder away, or give another --out."
        files = read_stored(self.path / MANIFEST, _Manifest, MANIFEST_VERSION, fix).files
        return {name: digest for name, digest in files.items() if self._holds(name) and name != self._adopted}

    def _holds(self, name: str) -> bool:
        return Path(os.path.realpath(self.path / name)).is_relative_to(os.path.realpath(self.path))

    def _written(self) -> dict[str, str]:
        """The files of the last run that are still there, with their hashes then."""
        return {name: digest for name, digest in self._listed().items() if os.path.isfile(self.path / name)}

    def is_whole(self) -> bool:
        """Tells whether all listed files are there, which a kill during `publish` can prevent."""
        return bool(self._listed()) and self._listed() == self._written()

    def _refuse_to_overwrite(self, names: Iterable[str]) -> None:
        written, fix = self._written(), "Move it away, or give another --out."
        if edited := [name for name, digest in written.items() if digest_of(self.path / name) != digest]:
            raise UsageError(f"{listing(edited)} in {self.path} changed since the last run. {fix}")
        if foreign := [n for n in names if n not in (*written, self._adopted) and os.path.lexists(self.path / n)]:
            raise UsageError(f"{self.path} holds {listing(foreign)}, which bisect-nn did not write. {fix}")

    def mark(self) -> None:
        """Show at once that this is an output folder, so that a search for models passes it by."""
        if not (self.path / MANIFEST).exists():
            self._list({})

    def _list(self, files: dict[str, str]) -> None:
        write_json(self.path / MANIFEST, _Manifest(MANIFEST_VERSION, files))

    @cached_property
    def aside(self) -> Path:
        """The folder in which this run keeps the last one."""
        if not self._holds(EARLIER):
            raise UsageError(f"{self.path / EARLIER} is a link. Move it away, or give another --out.")
        return next(path for n in itertools.count(1) if not os.path.lexists(path := self.path / EARLIER / str(n)))

    def set_last_run_aside(self, target: Path | None = None) -> Path | None:
        """Moves its files to a new folder, which is an output folder in its own right."""
        if not (written := self._written()):
            return None
        aside = target or self.aside
        with self._writing():
            aside.mkdir(parents=True)
            write_json(aside / MANIFEST, _Manifest(MANIFEST_VERSION, written))
            for name in written:
                (aside / name).parent.mkdir(parents=True, exist_ok=True)
                (self.path / name).rename(aside / name)
                self._remove_empty_folders(name)
        return aside

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise UsageError(f"Cannot write to {self.path}: {error.strerror}. Give another --out.") from None

    def publish(self, staging: Path) -> None:
        """Replace the last run's files with those under `staging`."""
        paths = {str(path.relative_to(staging)): path for path in sorted(staging.rglob("*")) if path.is_file()}
        new = {name: digest_of(path) for name, path in paths.items() if name != self._adopted}
        self._refuse_to_overwrite(new)
        if linked := [name for name in new if not self._holds(name)]:
            raise UsageError(f"{listing(linked)} in {self.path} would be written through a link. Give another --out.")
        if self._on_kept and (aside := self.set_last_run_aside()):
            self._on_kept(aside)
        self._on_kept = None  # what this run has published itself is replaced
        with self._writing():
            for name in self._written():
                self._remove(name)
            self._list(new)
            # The report comes last.
            for name in sorted(new, key=lambda name: (name.endswith(".json"), "/" not in name)):
                target = self.path / name
                target.parent.mkdir(parents=True, exist_ok=True)
                partial = target.with_name(f".{target.name}.partial")
                partial.unlink(missing_ok=True)  # a copy would follow a link of that name
                Path(shutil.move(paths[name], partial)).replace(target)

    def clear(self) -> None:
        """Remove all that bisect-nn wrote, and the folder if that leaves it empty."""
        for name in self._written():
            self._remove(name)
        for manifest in (self.path / MANIFEST, *self.path.glob(f".{MANIFEST}.*.partial")):
            manifest.unlink(missing_ok=True)
        self._is_new = True

    def _remove(self, name: str) -> None:
        (self.path / name).unlink()
        self._remove_empty_folders(name)

    def _remove_empty_folders(self, name: str) -> None:
        with suppress(OSError):  # a folder with a user's file in it stays
            for parent in Path(name).parents[:-1]:
                (self.path / parent).rmdir()


def amend(path: Path, text: str) -> None:
    """Rewrites a file of an earlier run. One that the user has edited goes on counting as edited."""
    path = path.resolve()
    with ExitStack() as stack:
        folders = [stack.enter_context(OutFolder(home, ())) for home in path.parents if _lists_as_it_is(home, path)]
        write_text(path, text)
        for folder in folders:
            folder._list(folder._listed() | {str(path.relative_to(folder.path)): digest_of(path)})


def _lists_as_it_is(home: Path, path: Path) -> bool:
    with suppress(UsageError):
        return OutFolder(home)._listed().get(str(path.relative_to(home))) == digest_of(path)
    return False


def _feeds(given: Path, own: Path) -> bool:
    """A folder given as input is read only for its test data."""
    return given.is_file() or own.suffix in (".pb", ".npy", ".bin")


def digest_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
