"""Values on disk. Workers and the main process pass tensors as files, never as pickles."""

from __future__ import annotations

import hashlib
import math
import weakref
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

import numpy as np

from bisect_nn.core.errors import full_disk_explained

# A tensor, a sequence, or an empty optional.
Value: TypeAlias = "np.ndarray | list[Value] | None"
# A value whose tensors may still be on disk.
LazyValue: TypeAlias = "np.ndarray | Stored | list[LazyValue] | list[Value] | None"
Values: TypeAlias = "Mapping[str, LazyValue]"


class Pack:
    """A scratch file of tensors. It is deleted when nothing refers to it."""

    def __init__(self, path: str) -> None:
        self.path = path
        weakref.finalize(self, Path(path).unlink, missing_ok=True)


@dataclass(frozen=True, eq=False)
class Stored:
    path: str
    offset: int
    dtype: np.dtype
    shape: tuple[int, ...]
    pack: Pack | None = field(default=None, metadata={"sent": False})

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def load(self) -> np.ndarray:
        raw = np.fromfile(self.path, np.uint8, self.nbytes, offset=self.offset)
        return raw.view(self.dtype).reshape(self.shape)


TENSOR = (np.ndarray, Stored)


def fetch(held: LazyValue) -> Value:
    if isinstance(held, list):
        return [fetch(item) for item in held]
    return held.load() if isinstance(held, Stored) else held


def fetch_tensor(held: LazyValue) -> np.ndarray:
    value = fetch(held)
    if not isinstance(value, np.ndarray):
        raise TypeError(f"expected a tensor, not {type(value).__name__}")
    return value


def tensors_in(held: LazyValue) -> list[np.ndarray | Stored]:
    if isinstance(held, list):
        return [tensor for item in held for tensor in tensors_in(item)]
    return [] if held is None else [held]


def identity(held: LazyValue) -> str:
    """Equal for the same stored tensor, and for arrays with the same contents."""
    if isinstance(held, Stored):
        return f"{held.path}@{held.offset}{held.shape}{held.dtype}"
    if isinstance(held, np.ndarray):
        content = repr(held.tolist()).encode() if held.dtype.kind in "OUS" else held.tobytes()
        return f"{held.dtype}{held.shape}{hashlib.sha1(content).hexdigest()}"
    return "none" if held is None else f"[{','.join(map(identity, held))}]"


def content_of(values: Values) -> str:
    """A key that is equal for equal contents, wherever they are stored."""
    return identity([fetch(value) for value in values.values()])


def on_disk(values: Values, path: str) -> dict[str, LazyValue]:
    """Appends to `path` the arrays that are still in memory."""
    return read(write(values, path))


def write(values: Mapping[str, LazyValue], path: str) -> dict[str, Any]:
    """Append the arrays to `path`. Returns JSON that `read` turns back into the values."""
    with full_disk_explained(), open(path, "ab") as file:
        return {name: _write(value, file, path) for name, value in values.items()}


def _write(held: LazyValue, file: BinaryIO, path: str) -> Any:
    if held is None:
        return None
    if isinstance(held, list):
        return [_write(item, file, path) for item in held]
    if isinstance(held, Stored):
        return {"path": held.path, "offset": held.offset, "dtype": held.dtype.name, "shape": held.shape}
    if held.dtype.kind in "OUS":
        texts = [x.decode(errors="replace") if isinstance(x, bytes) else str(x) for x in held.flat]
        return {"texts": texts, "shape": held.shape}
    offset = file.tell()
    file.write(np.ascontiguousarray(held).reshape(-1).view(np.uint8).data)
    return {"path": path, "offset": offset, "dtype": held.dtype.name, "shape": held.shape}


def read(entries: Mapping[str, Any], pack: Pack | None = None) -> dict[str, LazyValue]:
    return {name: _read(entry, pack) for name, entry in entries.items()}


def _read(entry: Any, pack: Pack | None) -> LazyValue:
    if entry is None:
        return None
    if isinstance(entry, list):
        return [_read(item, pack) for item in entry]
    if "texts" in entry:
        return np.array(entry["texts"], dtype=object).reshape(entry["shape"])
    return Stored(entry["path"], entry["offset"], np.dtype(entry["dtype"]), tuple(entry["shape"]), pack)
