"""Reads arrays from the files that users have. Nothing here unpickles."""

import base64
import io
import json
import lzma
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np

from bisect_nn.core.errors import UsageError
from bisect_nn.core.formats import NUMPY, by_content

Reader = Callable[[], np.ndarray]
_SAVE_PLAIN_ARRAYS = "Save plain arrays with numpy.savez(path, NAME=array)."
# RuntimeError is zipfile's for a password or an unknown compression, and TokenError NumPy's for a damaged header.
_UNREADABLE = (
    *(OSError, ValueError, EOFError, MemoryError, RuntimeError, SyntaxError, TokenError),
    *(zipfile.BadZipFile, zlib.error, lzma.LZMAError),
)


def require_content(path: Path, what: str) -> None:
    """Refuse a file that is missing, empty, or a stand-in left by Git LFS."""
    try:
        with path.open("rb") as file:
            start = file.read(64)
    except OSError as error:
        raise UsageError(f"Cannot read the {what} {path}: {error.strerror}. Check the path.") from None
    if not start:
        raise UsageError(f"The {what} {path} is empty. Export or download it again.")
    if start.startswith(b"version https://git-lfs"):
        raise UsageError(f"The {what} {path} is a Git LFS pointer, not the data. Run `git lfs pull` there.")


def refuse_other_format(path: Path) -> None:
    """For a file that was given as arrays, and is known to be something else."""
    other = by_content(path)
    if other and other is not NUMPY:
        step = other.step_for(path) if other.is_archive else _SAVE_PLAIN_ARRAYS
        raise UsageError(f"{path} is {other.name}. {step}")


@contextmanager
def _reading_numpy(path: Path) -> Iterator[None]:
    try:
        yield
    except _UNREADABLE as error:
        if "pickle" in str(error):
            raise UsageError(
                f"{path} holds pickled objects, and bisect-nn never unpickles. {_SAVE_PLAIN_ARRAYS}"
            ) from None
        raise UsageError(f"{path} is truncated or is no NumPy file ({error}). Save it again.") from None


def read_npy(path: Path) -> np.ndarray:
    require_content(path, "file")
    refuse_other_format(path)
    with _reading_numpy(path), path.open("rb") as file:
        return np.lib.format.read_array(file, allow_pickle=False)


def npz_members(path: Path) -> Iterator[tuple[str, Reader]]:
    """Each array's name, and a function that reads it while the iteration lasts."""
    require_content(path, "file")
    if path.suffix.lower() != ".npz" or not zipfile.is_zipfile(path):
        refuse_other_format(path)
    with _reading_numpy(path):
        archive = zipfile.ZipFile(path)

    def read(member: str) -> np.ndarray:
        with _reading_numpy(path), archive.open(member) as file:
            return np.lib.format.read_array(file, allow_pickle=False)

    with archive:
        yield from ((member.removesuffix(".npy"), partial(read, member)) for member in archive.namelist())


def read_npz(path: Path) -> dict[str, np.ndarray]:
    return {name: read() for name, read in npz_members(path)}


def read_json(path: Path) -> Any:
    require_content(path, "file")
    try:
        return json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not valid JSON ({error}). Save it again.") from None


def polygraphy_array(entry: object, where: str) -> np.ndarray:
    if isinstance(entry, dict) and entry.get("polygraphy_class") == "Tensor":
        raise UsageError(f"{where} is a pickled PyTorch tensor, which is never loaded. Save NumPy arrays instead.")
    if not isinstance(entry, dict) or not isinstance(entry.get("array"), str):
        raise UsageError(f"{where} is not an array as Polygraphy saves it. Use `polygraphy run --save-inputs`.")
    try:
        loaded = np.load(io.BytesIO(base64.b64decode(entry["array"])), allow_pickle=False)
        return loaded if isinstance(loaded, np.ndarray) else loaded[loaded.files[0]]
    except _UNREADABLE as error:
        raise UsageError(f"{where} cannot be decoded ({error}). Save it again as a plain array.") from None


def read_polygraphy_inputs(path: Path) -> list[dict[str, np.ndarray]]:
    content = read_json(path)
    samples = content if isinstance(content, list) else [content]
    if not samples or not all(isinstance(sample, dict) for sample in samples):
        raise UsageError(f"{path} holds no samples. Write it with `polygraphy run --save-inputs`.")
    return [{name: polygraphy_array(v, f"{name!r} in {path}") for name, v in sample.items()} for sample in samples]


def numbered(folder: Path, pattern: str) -> list[Path]:
    """The entries whose names match, in the order of the number that `pattern` captures."""
    matches = [(int(m[1]), p) for p in folder.iterdir() if (m := re.fullmatch(pattern, p.name))]
    return [path for _, path in sorted(matches)]


def array_files(folder: Path) -> list[Path]:
    """Its .npz files, or else its .npy or .json files, with 2 before 10. Hidden files are an archiver's leftovers."""

    def order(path: Path) -> list[str]:
        return [part.zfill(20) if part.isdecimal() else part for part in re.split(r"(\d+)", path.name)]

    paths = sorted((path for path in folder.iterdir() if not path.name.startswith(".")), key=order)
    kinds = ([path for path in paths if path.suffix.lower() == suffix] for suffix in (".npz", ".npy", ".json"))
    return next(filter(None, kinds), [])
