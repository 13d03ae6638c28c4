"""Keeps large weights in files, so that a slice is small until a backend needs them."""

import math
import os
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx

from bisect_nn.core.errors import UsageError
from bisect_nn.graph import walk

# Smaller tensors stay inline: shape inference has to read operands such as shapes and pads.
INLINE_BYTES = 16 * 1024
ALIGNMENT = 4096
MOST_IN_ONE_FILE = 1 << 30  # protobuf ends at twice that
_EXTERNAL = onnx.TensorProto.EXTERNAL
_SHARED_STORE_MARK = "blobs/.huggingface-shared-blobs"


def external_tensors(model: onnx.ModelProto) -> list[onnx.TensorProto]:
    return [tensor for tensor in walk.tensors(model) if tensor.data_location == _EXTERNAL]


def _extent(tensor: onnx.TensorProto, folder: Path) -> tuple[Path, int, int]:
    fields = {entry.key: entry.value for entry in tensor.external_data}
    path, offset = folder / fields.get("location", ""), int(fields.get("offset", 0))
    return path, offset, int(fields["length"]) if "length" in fields else length(tensor)


def length(tensor: onnx.TensorProto) -> int:
    """The bytes that a tensor's values take in a file."""
    dtype = np.dtype(onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type))
    bits = next((n for n in (2, 4) if f"t{n}" in dtype.name), 8 * dtype.itemsize)  # int4, float4_e2m1fn, ...
    return math.ceil(math.prod(tensor.dims) * bits / 8)


def external_bytes(model: onnx.ModelProto, folder: Path) -> int:
    return sum(_extent(tensor, folder)[2] for tensor in external_tensors(model))


def weight_files(model: onnx.ModelProto, folder: Path) -> list[Path]:
    return sorted({_extent(tensor, folder)[0] for tensor in external_tensors(model)})


def _read(tensor: onnx.TensorProto, folder: Path) -> bytes:
    path, offset, size = _extent(tensor, folder)
    with path.open("rb") as file:
        file.seek(offset)
        return file.read(size)


def inline(tensor: onnx.TensorProto, folder: Path) -> None:
    tensor.raw_data = _read(tensor, folder)
    tensor.ClearField("data_location")
    del tensor.external_data[:]


def to_array(tensor: onnx.TensorProto, folder: Path) -> np.ndarray:
    if tensor.data_location == _EXTERNAL:
        tensor = onnx.TensorProto(dims=tensor.dims, data_type=tensor.data_type, raw_data=_read(tensor, folder))
    return onnx.numpy_helper.to_array(tensor)


def mapped_initializers(model: onnx.ModelProto, folder: Path, alignment: int) -> dict[str, np.ndarray]:
    """Map the aligned external weights whose type NumPy has into memory. Writing to them changes no file."""
    files: dict[Path, np.ndarray] = {}
    mapped = {}
    for tensor in (tensor for tensor in model.graph.initializer if tensor.data_location == _EXTERNAL):
        path, offset, size = _extent(tensor, folder)
        dtype = np.dtype(onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type))
        if dtype.isbuiltin == 1 and dtype.kind in "fiu" and offset % alignment == 0 and 0 < size == length(tensor):
            with suppress(OSError):  # a file larger than the memory cannot be mapped, but its parts can be read
                file = files[path] = files[path] if path in files else np.memmap(path, mode="c")
                mapped[tensor.name] = file[offset : offset + size].view(dtype).reshape(tensor.dims)
    return mapped


def with_weights(model: onnx.ModelProto, folder: Path) -> onnx.ModelProto:
    """A copy with every weight in memory."""
    whole = walk.copy_of(model)
    for tensor in external_tensors(whole):
        inline(tensor, folder)
    return whole


def _append(tensor: onnx.TensorProto, content: bytes, path: Path) -> None:
    with path.open("ab") as file:
        file.write(bytes(-file.tell() % ALIGNMENT))
        fields = {"location": path.name, "offset": file.tell(), "length": len(content)}
        file.write(content)
    tensor.ClearField("raw_data")
    del tensor.external_data[:]
    tensor.data_location = _EXTERNAL
    for key, value in fields.items():
        tensor.external_data.add(key=key, value=str(value))


def spill(model: onnx.ModelProto, path: Path) -> onnx.ModelProto:
    """Move the large initializers of `model` to `path`. Returns a copy, which frees their memory."""
    for tensor in model.graph.initializer:
        content = tensor.raw_data
        if len(content) > INLINE_BYTES:
            _append(tensor, content, path)
    return walk.copy_of(model)


def save(model: onnx.ModelProto, folder: Path, path: Path, keeps_apart: bool = False) -> None:
    """Write a model that stands alone. Weights are copied, since a link would spoil the original."""
    if not keeps_apart and external_bytes(model, folder) + model.ByteSize() < MOST_IN_ONE_FILE:
        model = with_weights(model, folder)
    else:
        model = walk.copy_of(model)
        for tensor in external_tensors(model):
            _append(tensor, _read(tensor, folder), path.with_name(path.name + ".data"))
    path.write_bytes(model.SerializeToString())


def check_and_inline_small(model: onnx.ModelProto, folder: Path, model_file: Path | None) -> None:
    """Inline the small weights, and refuse weight files that are missing, short or outside the model's folder."""
    sizes: dict[Path, int] = {}
    for tensor in external_tensors(model):
        try:
            path, offset, size = _extent(tensor, folder)
        except (ValueError, KeyError):
            raise UsageError(f"The weight {tensor.name!r} has a broken file entry. Export the model again.") from None
        if path not in sizes:
            sizes[path] = _size_of_weight_file(path, folder, model_file)
        if offset < 0 or size < 0 or offset + size > sizes[path]:
            raise UsageError(
                f"The weight file {path} has {sizes[path]} bytes, and {tensor.name!r} ends at byte {offset + size}. "
                "It is truncated or a Git LFS pointer: download it again, or run `git lfs pull`."
            )
        if size <= INLINE_BYTES:
            inline(tensor, folder)


def _size_of_weight_file(path: Path, folder: Path, model_file: Path | None) -> int:
    if "\0" in str(path) or not (
        _real(path).is_relative_to(_real(folder)) or _is_cached_with(model_file, path, folder)
    ):
        raise UsageError(
            f"The weight file {path} is outside the model's folder, or links out of it. "
            "Copy the model and its weights into one folder as real files."
        )
    if not path.is_file():
        raise UsageError(f"The weight file {path} is missing. Put it beside the model.")
    return path.stat().st_size


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))  # `resolve` raises on a link to itself


def _is_cached_with(model_file: Path | None, path: Path, folder: Path) -> bool:
    """In the Hugging Face cache, the model and its weight files are links into one folder of blobs.

    Each blob may link on, into a store that all the cache's models share.
    """
    if model_file is None or not model_file.is_symlink() or not _real(path.parent).is_relative_to(_real(folder)):
        return False
    blobs, real = _real((folder / model_file.readlink()).parent), _real(path)
    stores = [cache / "blobs" for cache in blobs.parents if (cache / _SHARED_STORE_MARK).is_file()]
    return path.is_symlink() and (real.parent in (blobs, _real(model_file).parent) or real.parent.parent in stores)


def follow_links(model: onnx.ModelProto, folder: Path) -> Path:
    """Make the model name its real weight files, since runtimes refuse links. Returns the folder that holds them."""
    entries = [entry for tensor in external_tensors(model) for entry in tensor.external_data if entry.key == "location"]
    files = {location: _real(folder / location) for location in {entry.value for entry in entries}}
    home = _real(folder)
    if not all(file.is_relative_to(home) for file in files.values()):
        folder = home = Path(os.path.commonpath([file.parent for file in files.values()]))
    for entry in entries:
        entry.value = files[entry.value].relative_to(home).as_posix()
    return folder
