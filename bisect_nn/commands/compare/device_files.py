"""Writes a comparison's inputs, for a device to run on."""

import re
import zipfile
from pathlib import Path

import numpy as np

from bisect_nn.core.store import TENSOR, Values, fetch_tensor

ALL_INPUTS = "inputs/inputs.npz"


def raw_file_name(position: int, name: str) -> str:
    return f"{position}_{re.sub(r'[^A-Za-z0-9_-]', '_', name)[:80]}.bin"


def write_npz(path: Path, feeds: Values) -> None:
    with zipfile.ZipFile(path, "w") as arrays:  # numpy.savez cannot take every tensor name
        for name, array in ((name, fetch_tensor(value)) for name, value in feeds.items() if isinstance(value, TENSOR)):
            with arrays.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array.astype(str) if array.dtype == object else array)


def write_inputs(folder: Path, feeds: Values, layout: str | None) -> dict[str, str]:
    """Writes each input as raw bytes for a device, and all in one file for bisect-nn."""
    (folder / "inputs").mkdir(parents=True)
    write_npz(folder / ALL_INPUTS, feeds)
    files = {}
    for k, (name, value) in enumerate(feeds.items()):
        if isinstance(value, TENSOR) and (array := fetch_tensor(value)).dtype != object:
            array = array.transpose(0, 2, 3, 1) if layout == "NHWC" and array.ndim == 4 else array
            files[name] = f"inputs/{raw_file_name(k, name)}"
            (folder / files[name]).write_bytes(np.ascontiguousarray(array).tobytes())
    return files
