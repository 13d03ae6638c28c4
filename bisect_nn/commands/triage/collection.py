"""The models to triage, each with its inputs and settings: from paths, or from a TOML manifest."""

import errno
import glob
import hashlib
import os
import re
import sys
import tomllib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec

from bisect_nn.core.errors import UsageError, listing
from bisect_nn.core.files import numbered
from bisect_nn.core.settings import Settings
from bisect_nn.core.shapes import parse_shapes
from bisect_nn.pytorch.request import is_pytorch
from bisect_nn.report.folder import MANIFEST
from bisect_nn.report.sheets import decoded

_TEXT, _NUMBER = (str, "text in quotes"), (float, "a number, without quotes")
_KEYS: dict[str, tuple[Any, str]] = {
    "path": _TEXT,
    "name": _TEXT,
    "inputs": (str | list[str] | dict[str, str], 'a file in quotes, a list of them, or { NAME = "FILE" }'),
    "shapes": (str | list[str] | dict[str, list[int]], '"NAME:1x3", a list of those, or { NAME = [1, 3] }'),
    "rtol": _NUMBER,
    "atol": _NUMBER,
    "seed": (int, "a whole number, without quotes"),
    "timeout": _NUMBER,
    "budget": _NUMBER,
}
MODEL_SUFFIXES = (".onnx", ".onnxtxt", ".onnxtext")


@dataclass(frozen=True)
class Task:
    name: str
    model: str
    inputs: tuple[str, ...]
    shapes: dict[str, tuple[int, ...]]
    settings: Settings
    is_function: bool = False  # of PyTorch. Only the command line or a call can make it so

    @property
    def folder(self) -> str:
        """Its folder within the output. The hash keeps apart names that differ only in unsafe characters."""
        digest = hashlib.sha256(self.name.encode(errors="surrogateescape")).hexdigest()[:8]
        return f"models/{re.sub(r'[^A-Za-z0-9_-]+', '_', self.name).strip('_-')[-80:]}-{digest}"


class Finder:
    def __init__(self) -> None:
        self.missed: dict[Path, str] = {}  # what may hold models and could not be searched, with the reason

    def models(self, text: str, base: Path) -> Iterator[tuple[str, Path]]:
        """Each model with its name, which is its path from the folder that was given."""
        path = base / Path(text).expanduser()
        if os.path.isfile(path):
            yield _name_as_given(text), path
            return
        root = next(folder for folder in (path, *path.parents) if os.path.isdir(folder))
        found: dict[tuple[str, str], Path] = {}
        for match in self._matches(root, path.relative_to(root).parts):
            between = [each for each in (match, *match.parents) if root in each.parents]
            if not any(map(_is_output, between)):
                for file in self.files(match) if os.path.isdir(match) else [match]:
                    if file.suffix.lower() in MODEL_SUFFIXES:
                        found.setdefault((os.path.realpath(file.parent), file.name), file)
        yield from ((model.relative_to(root).as_posix(), model) for model in found.values())

    def _matches(self, root: Path, parts: tuple[str, ...]) -> list[Path]:
        """Python's own `**` goes round and round in a loop of links."""
        if "**" not in parts:
            return sorted(root / match for match in glob.glob("/".join(parts), root_dir=root)) if parts else [root]
        at = parts.index("**")
        starts = list(filter(os.path.isdir, self._matches(root, parts[:at])))
        if not parts[at + 1 :]:
            return starts
        folders = (folder for start in starts for folder, _ in self._walk(start))
        return [match for folder in folders for match in self._matches(folder, parts[at + 1 :])]

    def files(self, root: Path) -> list[Path]:
        """The files below `root`, but for hidden ones and those in bisect-nn's own output."""
        return [folder / name for folder, names in self._walk(root) for name in names]

    def _walk(self, root: Path) -> Iterator[tuple[Path, list[str]]]:
        """Links wait for their turn, so that a folder which is reached both ways goes by its real name."""
        entered, starts = set(), [root]
        for start in starts:
            for text, folders, names in os.walk(start, onerror=self._miss):
                folder, real = Path(text), os.path.realpath(text)
                if real in entered:
                    folders.clear()
                    continue
                entered.add(real)
                folders[:] = sorted(name for name in folders if name[0] != "." and not _is_output(folder / name))
                starts += [folder / name for name in folders if os.path.islink(folder / name)]
                names = sorted(name for name in names if name[0] != ".")
                self._miss_broken_links(folder, names)
                yield folder, names

    def _miss_broken_links(self, folder: Path, names: list[str]) -> None:
        """Such as one to a disk that is not mounted. A broken link to a model gets a row of its own."""
        for name in names:
            if not name.lower().endswith(MODEL_SUFFIXES):
                try:
                    (folder / name).stat()
                except OSError as error:
                    self._miss(error)

    def _miss(self, error: OSError) -> None:
        if error.errno != errno.ELOOP:
            self.missed[Path(error.filename)] = str(error.strerror)


def collect(paths: Sequence[str], settings: Settings, finder: Finder | None = None) -> list[Task]:
    finder = finder or Finder()
    tasks: dict[str, Task] = {}
    for text in paths:
        if text.lower().endswith(".toml"):
            found = _from_manifest(Path(text), settings, finder)
        elif is_pytorch(text) and not os.path.isdir(text) and not glob.has_magic(text):
            found = [Task(_name_as_given(text), os.path.abspath(text), (), {}, settings, is_function=True)]
        else:
            found = [_task(*each, settings) for each in finder.models(text, Path())]
        if not found:
            raise UsageError(f"{text} has no .onnx or .onnxtxt model. Give models, folders, globs or a .toml manifest.")
        for task in found:
            if any(replace(task, name=other.name) == other for other in tasks.values() if other.model == task.model):
                continue
            names = (task.name, *(f"{task.name} ({k})" for k in range(2, len(tasks) + 3)))
            name = next(name for name in names if name not in tasks)
            tasks[name] = replace(task, name=name)
    return list(tasks.values())


def _name_as_given(text: str) -> str:
    return Path(text).name if Path(text).is_absolute() else Path(text).as_posix()


def _task(name: str, model: Path, settings: Settings) -> Task:
    beside = list(filter(os.path.isfile, (model.with_suffix(".npz"), model.with_name("inputs.npz"))))[:1]
    if not beside and os.path.isdir(model.parent):
        beside = numbered(model.parent, r"test_data_set_(\d+)")
    return Task(name, os.path.abspath(model), tuple(map(os.path.abspath, beside)), {}, settings)


def _from_manifest(path: Path, settings: Settings, finder: Finder) -> list[Task]:
    try:
        content = tomllib.loads(decoded(path))
    except OSError as error:
        raise UsageError(f"Cannot read the manifest {path}: {error.strerror}. Check the path.") from None
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"{path} is not valid TOML: {error}. Correct that line.") from None
    entries, defaults = content.get("models"), content.get("defaults", {})
    if not content:
        raise UsageError(f'{path} is empty. Add a [[models]] table for each model, with path = "MODEL.onnx".')
    if content.keys() - {"models", "defaults"} or not isinstance(entries, list) or not isinstance(defaults, dict):
        raise UsageError(f"{path} has {listing(content)}. A manifest has [[models]] tables, and may have [defaults].")
    tasks = []
    for number, entry in enumerate(entries, 1):
        table = entry if isinstance(entry, dict) else {"path": entry}
        try:
            tasks += _from_entry(defaults | table, path.parent, settings, finder)
        except UsageError as error:
            raise UsageError(f"{path}, model {number}: {error}") from None
    return tasks


def _from_entry(entry: dict[str, Any], base: Path, settings: Settings, finder: Finder) -> list[Task]:
    for key, value in entry.items():
        if key not in _KEYS:
            raise UsageError(f"there is no key {key!r}. The keys are {listing(_KEYS, most=20)}.")
        schema, wanted = _KEYS[key]
        try:
            msgspec.convert(value, schema)
        except msgspec.ValidationError:
            raise UsageError(f"{key} is {value!r}. Give {wanted}.") from None
    if "path" not in entry:
        raise UsageError('it has no path. Add path = "MODEL.onnx".')
    if is_pytorch(entry["path"]):
        raise UsageError(f"a manifest cannot make bisect-nn run Python. Give {entry['path']} on the command line.")
    changed = {key: entry[key] for key in ("rtol", "atol", "seed", "timeout", "budget") if key in entry}
    own = replace(settings, **changed)
    given = entry.get("inputs", [])
    given = [f"{name}={file}" for name, file in given.items()] if isinstance(given, dict) else given
    inputs = tuple(_located(item, base) for item in ([given] if isinstance(given, str) else given))
    text = _as_a_path(entry["path"])
    # A model that has gone costs its own row, not the night.
    found = list(finder.models(text, base)) or [(text, base / text)]
    tasks = [_task((entry.get("name") or name) if len(found) == 1 else name, model, own) for name, model in found]
    return [replace(task, inputs=inputs or task.inputs, shapes=parse_shapes(entry.get("shapes"))) for task in tasks]


def _located(item: str, base: Path) -> str:
    """FILE or NAME=FILE, with the file taken from the manifest's folder."""
    name, equals, file = ("", "", item) if (base / _as_a_path(item)).exists() else item.rpartition("=")
    return name + equals + os.path.abspath(base / Path(_as_a_path(file)).expanduser())


def _as_a_path(text: str) -> str:
    """A manifest may come from Windows. Under an ASCII locale the names on disk are still in UTF-8."""
    text = text.replace("\\", "/")
    return os.fsdecode(text.encode()) if sys.getfilesystemencoding() == "ascii" else text


def _is_output(folder: Path) -> bool:
    """The output of an earlier run is full of repro models."""
    return os.path.exists(folder / MANIFEST)
