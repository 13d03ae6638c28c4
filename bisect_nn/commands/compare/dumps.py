"""Reads dumps: .npz, .npy, a folder of .npy, Polygraphy's saved outputs, and the raw files that a runtime writes."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np

from bisect_nn.backends import registry
from bisect_nn.core import files, store
from bisect_nn.core.errors import UsageError

_NUMERIC = re.compile(r"float(16|32|64)|u?int(8|16|32|64)|bool")


@dataclass(frozen=True)
class Entry:
    """One array of a side, with what is known of where it came from."""

    source: str  # its name in mapping.csv
    value: store.LazyValue
    tensor: str | None = None
    node: str | None = None
    index: int = 0
    is_input: bool = False  # of that node
    layout: str = ""  # NCHW or NHWC, where the user has said so of a model's input


@dataclass
class Dump:
    entries: list[Entry] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def dump_path(spec: str) -> Path | None:
    """The path of a `dump:path=...` side, and None for a backend."""
    name, _, option = spec.strip().partition(":")
    if name != "dump":
        return None
    if not option.startswith("path=") or option == "path=":
        raise UsageError("dump has one option, path. Write dump:path=FILE or dump:path=FOLDER.")
    return Path(option.removeprefix("path=")).expanduser()


def read_dump(path: Path, spill: Path) -> Dump:
    """Arrays go to the file `spill` one by one, so that the dump is never in memory whole."""
    dump = Dump()

    def add(source: str, tensor: str, array: np.ndarray) -> None:
        native = array.astype(array.dtype.newbyteorder("="), copy=False)
        if not _NUMERIC.fullmatch(native.dtype.name) and native.dtype.kind not in "US":
            raise UsageError(f"its dtype {native.dtype} cannot be compared")
        dump.entries.append(Entry(source, store.read(store.write({"": native}, str(spill)))[""], tensor))

    held = sorted(file for file in path.rglob("*") if file.is_file() and not file.name.startswith((".DS_Store", "._")))
    archives = [file for file in held if file.suffix.lower() == ".npz"]
    if len(archives) == 1 and not any(file.suffix.lower() == ".npy" or registry.dumped_tensor(file) for file in held):
        path = archives[0]  # with a log beside it, say
    if path.is_dir():
        for file in held:
            name = file.relative_to(path).as_posix()
            try:
                if file.suffix.lower() == ".npy":
                    add(name, name[:-4], files.read_npy(file))
                else:
                    dump.entries.append(_raw_entry(file, name))
            except UsageError as problem:
                dump.skipped.append(f"{name}: {str(problem).replace(str(file), 'it')}")
    else:
        for name, read in _members(path, dump):
            try:
                add(name, name, read())
            except UsageError as problem:
                dump.skipped.append(f"{name}: {problem}")
    if not dump.entries:
        why = f" ({dump.skipped[0]})" if dump.skipped else ""
        kinds = " or ".join([".npy files", *registry.dump_formats()])
        raise UsageError(f"{path} holds no readable array{why}. Give an .npz, an .npy, or a folder of {kinds}.")
    return dump


def _members(path: Path, dump: Dump) -> Iterable[tuple[str, files.Reader]]:
    if path.suffix.lower() == ".npy":
        array = files.read_npy(path)
        return [(path.stem, lambda: array)]
    return _polygraphy_outputs(path, dump) if path.suffix.lower() == ".json" else files.npz_members(path)


def _raw_entry(file: Path, name: str) -> Entry:
    dumped = registry.dumped_tensor(file)
    if dumped is None:
        raise UsageError(f"it is not named like TENSOR.npy or {' or '.join(registry.dump_formats())}")
    dtype, shape = np.dtype(dumped.dtype), dumped.shape
    if (size := file.stat().st_size) != math.prod(shape) * dtype.itemsize:
        raise UsageError(f"it has {size} bytes, and {dtype} {list(shape)} needs {math.prod(shape) * dtype.itemsize}")
    value = store.Stored(str(file.absolute()), 0, dtype, shape)
    return Entry(name, value, node=dumped.node, index=dumped.index, is_input=dumped.is_input)


def _polygraphy_outputs(path: Path, dump: Dump) -> list[tuple[str, files.Reader]]:
    try:
        (runner, iterations), *others = files.read_json(path)["lst"]
        outputs = {name: lazy["values"] for name, lazy in iterations[0]["outputs"].items()}
    except (KeyError, TypeError, ValueError, IndexError, AttributeError):
        raise UsageError(f"{path} is not Polygraphy's saved outputs. Use `polygraphy run --save-outputs`.") from None
    if others or len(iterations) > 1:
        dump.notes.append(f"{path.name} holds several runs. The first of {runner} was used.")
    return [(name, partial(files.polygraphy_array, entry, "it")) for name, entry in outputs.items()]
