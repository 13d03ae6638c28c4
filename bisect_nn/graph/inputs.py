"""Binds the user's input files to a model's inputs, and generates what is missing."""

import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bisect_nn.core import files
from bisect_nn.core.errors import UsageError, listing
from bisect_nn.core.interface import setting
from bisect_nn.core.sample import Recipe, Sample
from bisect_nn.core.shapes import Shapes, ShapesArgument, parse_shapes, show_shapes
from bisect_nn.core.tolerance import is_float
from bisect_nn.graph.generate import choose_shapes, dims_of, dtype_of, generate_by, show_dims, show_fill
from bisect_nn.graph.index import Graph
from bisect_nn.graph.proto_values import read_proto_value

InputSource = str | os.PathLike[str] | Mapping[str, Any] | np.ndarray
InputsArgument = InputSource | Sequence[InputSource] | None
MOST_NAMED_DIMS = 8
AS_NHWC = ", read as NHWC"
NO_NAMES = ("", "?", "None", "-1")  # what exporters write for a dim that has none
_BY_DEFAULT = "Dynamic dims were set by default"
_BY_SEARCH = "The model refused the default dims, and accepts these"


class _Given(NamedTuple):
    value: Any
    file: str


def input_files(models: Sequence[object], inputs: InputsArgument) -> list[Path]:
    """The paths that a run's arguments may refer to."""
    texts = [os.fspath(source) for source in (*models, *_as_list(inputs)) if isinstance(source, str | os.PathLike)]
    return [Path(path) for text in texts for path in (text, text.rpartition("=")[2])]


def resolve_inputs(
    graph: Graph, inputs: InputsArgument, shapes: ShapesArgument, seed: int, may_be_nhwc: bool = False
) -> list[Sample]:
    """With `may_be_nhwc`, an array that fits its input only with the channels first is transposed."""
    asked = parse_shapes(shapes)
    for name, shape in asked.items():
        _require_input(graph, name, setting("shapes"))
        _require_shape(graph, name, shape, setting("shapes"))
    samples: list[tuple[str, dict[str, Any]]] = []
    named: dict[str, _Given] = {}
    for source in _as_list(inputs):
        if isinstance(source, Mapping):
            samples.append(("given arrays", dict(source)))
        elif isinstance(source, np.ndarray):
            samples.append(("a given array", {_lone_input(graph, "The array"): source}))
        elif (pair := _split_name(graph, os.fspath(source))) is not None:
            if pair[0] in named:
                raise UsageError(f"{named[pair[0]].file} and {pair[1].name} both give {pair[0]!r}. Give it once.")
            named[pair[0]] = _Given(_read_one(graph, pair[0], pair[1], asked), pair[1].name)
        else:
            samples += _read_samples(graph, Path(source), asked)
    bound = []
    for k, (file, arrays) in enumerate(samples or [(f"generated with seed {seed}", {})], 1):
        values = {name: _Given(value, file) for name, value in arrays.items()} | named
        if may_be_nhwc:
            values = {name: _channels_first(graph, name, given, asked) for name, given in values.items()}
        count = f"sample {k} of {len(samples)}, " if samples[1:] else ""
        source = ", ".join(dict.fromkeys(given.file for given in values.values())) or file
        bound.append(_bind(graph, values, count + source, asked, seed))
    return bound


def _channels_first(graph: Graph, name: str, given: _Given, asked: Shapes) -> _Given:
    if name not in graph.inputs or not isinstance(given.value, np.ndarray) or given.value.ndim != 4:
        return given
    dims, turned = asked.get(name) or dims_of(graph.inputs[name]), given.value.transpose(0, 3, 1, 2)
    if has_dims(given.value.shape, dims) or not has_dims(turned.shape, dims):
        return given
    return _Given(np.ascontiguousarray(turned), given.file + AS_NHWC)


def has_dims(shape: tuple[int, ...], dims: Sequence[int | str] | None) -> bool:
    """Whether a shape fits what is declared."""
    return dims is None or (
        len(dims) == len(shape) and all(isinstance(d, str) or d == n for d, n in zip(dims, shape, strict=True))
    )


def _as_list(inputs: InputsArgument) -> list[InputSource]:
    if inputs is None:
        return []
    return [inputs] if isinstance(inputs, str | os.PathLike | Mapping | np.ndarray) else list(inputs)


def _split_name(graph: Graph, text: str) -> tuple[str, Path] | None:
    if "=" not in text or os.path.exists(text):
        return None
    name = max((n for n in graph.inputs if text.startswith(n + "=")), key=len, default=text.partition("=")[0])
    _require_input(graph, name, setting("inputs"))
    return name, Path(text[len(name) + 1 :]).expanduser()


def _read_samples(graph: Graph, path: Path, asked: Shapes) -> list[tuple[str, dict[str, Any]]]:
    if path.is_dir():
        folders = files.numbered(path, r"test_data_set_(\d+)")
        if not folders and not any(path.glob("input_*.pb")) and (saved := files.array_files(path)):
            return [sample for file in saved for sample in _read_samples(graph, file, asked)]
        return [(folder.resolve().name, _read_test_data(graph, folder)) for folder in folders or [path]]
    files.require_content(path, "input file")
    if path.suffix.lower() == ".json":
        return [(path.name, sample) for sample in files.read_polygraphy_inputs(path)]
    if path.suffix.lower() == ".npz":
        arrays = files.read_npz(path)
        if list(arrays) == ["arr_0"] and "arr_0" not in graph.inputs:
            arrays = {_lone_input(graph, f"The array in {path}"): arrays["arr_0"]}
        return [(path.name, arrays)]
    name = _lone_input(graph, str(path))
    return [(path.name, {name: _read_one(graph, name, path, asked)})]


def _read_test_data(graph: Graph, folder: Path) -> dict[str, Any]:
    paths = files.numbered(folder, r"input_(\d+)\.pb")
    if len(paths) != len(graph.inputs):
        raise UsageError(
            f"{folder} has {len(paths)} input_K.pb files, and the model has {len(graph.inputs)} inputs. "
            "Give a test_data_set_N folder made for this model, or a folder of .npz files."
        )
    entries = zip(graph.inputs.values(), paths, strict=True)
    return {entry.name: read_proto_value(path, entry.type) for entry, path in entries}


def _read_one(graph: Graph, name: str, path: Path, asked: Shapes) -> Any:
    files.require_content(path, "input file")
    suffix = path.suffix.lower()
    if suffix == ".pb":
        return read_proto_value(path, graph.inputs[name].type)
    if suffix in (".bin", ".raw"):
        return _read_raw(graph, name, path, asked)
    if suffix not in (".npy", ".npz"):
        files.refuse_other_format(path)
        raise UsageError(f"Cannot tell the format of {path}. Use .npz, .npy, .bin, .pb, .json or a test data folder.")
    if suffix == ".npy":
        return files.read_npy(path)
    arrays = files.read_npz(path)
    if name not in arrays and len(arrays) != 1:
        raise UsageError(f"{path} has no array named {name!r}. It has {listing(arrays)}.")
    return arrays[name] if name in arrays else next(iter(arrays.values()))


def _read_raw(graph: Graph, name: str, path: Path, asked: Shapes) -> np.ndarray:
    dtype, size = dtype_of(graph.inputs[name]), path.stat().st_size
    dims: list[int | str] | None = [*asked[name]] if name in asked else dims_of(graph.inputs[name])
    if dims is None or sum(isinstance(d, str) for d in dims) > 1 or dtype.kind == "O":
        raise UsageError(
            f"{path} holds raw bytes, and {name!r} has {show_dims(dims)}. Give its shape with {setting('shapes')}."
        )
    unit = math.prod(d for d in dims if isinstance(d, int)) * dtype.itemsize
    is_dynamic = any(isinstance(d, str) for d in dims)
    if not unit or (size % unit if is_dynamic else size != unit):
        raise UsageError(
            f"{path} has {size} bytes, and {name!r} as {dtype} {show_dims(dims)} needs "
            f"{'a multiple of ' if is_dynamic else ''}{unit}. Check the file's dtype and shape."
        )
    return np.fromfile(path, dtype).reshape([d if isinstance(d, int) else -1 for d in dims])


def _lone_input(graph: Graph, what: str) -> str:
    if len(graph.inputs) != 1:
        raise UsageError(f"{what} has no name, and the model's inputs are {listing(graph.inputs)}. Write NAME=FILE.")
    return next(iter(graph.inputs))


def _require_input(graph: Graph, name: str, where: str) -> None:
    if name not in graph.inputs:
        what = "a weight, which cannot be fed" if name in graph.initializers else "no input of the model"
        raise UsageError(f"{where} names {name!r}, which is {what}. The inputs are {listing(graph.inputs)}.")


def _require_shape(graph: Graph, name: str, shape: tuple[int, ...], where: str) -> None:
    if not has_dims(shape, dims := dims_of(graph.inputs[name])):
        raise UsageError(f"{where} gives {name!r} the shape {list(shape)}, and the model needs {show_dims(dims)}.")


def _bind(graph: Graph, values: dict[str, _Given], source: str, asked: Shapes, seed: int) -> Sample:
    notes: list[str] = []
    feeds: dict[str, Any] = {}
    known = dict(asked)
    for name, (value, label) in values.items():
        _require_input(graph, name, label)
        declared = graph.inputs[name].type
        if not declared.HasField("tensor_type") and (value is None or isinstance(value, list)):
            feeds[name], known[name] = value, ()
            continue
        feeds[name] = _converted(np.asarray(value), dtype_of(graph.inputs[name]), name, label, notes)
        known[name] = feeds[name].shape
        _require_shape(graph, name, known[name], label)
        if asked.get(name, known[name]) != known[name]:
            raise UsageError(f"{label} and {setting('shapes')} give {name!r} different shapes. Leave out the latter.")
    missing = tuple(name for name in graph.inputs if name not in feeds)
    recipe = Recipe(missing, *choose_shapes(graph, known), seed)
    feeds |= generate_by(graph, recipe)
    if values and missing:
        notes.append(f"No value was given for {listing(missing)}: generated with seed {seed}.")
    if recipe.free:
        notes.append(f"{_BY_DEFAULT}{_show_sizes(graph, recipe)}")
    feeds, clash = {name: feeds[name] for name in graph.inputs}, _clash(graph, known)
    if clash and not values:
        raise UsageError(f"{clash} Give it one size in {setting('shapes')}.")
    return Sample(feeds, source, tuple(notes), recipe if missing else None, frozenset(asked), clash=clash)


def _clash(graph: Graph, shapes: Shapes) -> str:
    first: dict[str, tuple[str, int]] = {}
    for name, shape in shapes.items():
        for dim, size in zip(dims_of(graph.inputs[name]) or (), shape, strict=False):
            if isinstance(dim, str) and dim not in NO_NAMES:
                other, its_size = first.setdefault(dim, (name, size))
                if size != its_size:
                    return f"The model's dim {dim!r} is {its_size} in {other!r} and {size} in {name!r}."
    return ""


def regenerated(graph: Graph, sample: Sample, recipe: Recipe) -> Sample:
    """With its generated inputs made by another recipe, and notes that say how."""
    notes = list(sample.notes)
    if sample.recipe and recipe.shapes != sample.recipe.shapes:
        notes = [note for note in notes if not note.startswith((_BY_DEFAULT, _BY_SEARCH))]
        notes.append(f"{_BY_SEARCH}{_show_sizes(graph, recipe)}")
    if recipe.fills:
        held = "; ".join(f"{name!r} holds {show_fill(fill)}" for name, fill in recipe.fills.items())
        notes.append(f"The model refused the default values, so {held}. For a better test, give {setting('inputs')}.")
    return replace(sample, feeds={**sample.feeds, **generate_by(graph, recipe)}, notes=tuple(notes), recipe=recipe)


def _show_sizes(graph: Graph, recipe: Recipe) -> str:
    dims = {name: dims_of(graph.inputs[name]) or [] for name, _ in recipe.free}
    named = dict.fromkeys(f"{dims[name][k]}={recipe.shapes[name][k]}" for name, k in recipe.free if dims[name][k])
    by_name = f" ({', '.join(named)})" if 0 < len(named) <= MOST_NAMED_DIMS else ""
    return f"{by_name}, as with " + setting("shapes", show_shapes({name: recipe.shapes[name] for name in dims}))


def _converted(value: np.ndarray, dtype: np.dtype, name: str, file: str, notes: list[str]) -> np.ndarray:
    if value.dtype == dtype:
        return value
    if dtype.kind == "O" and value.dtype.kind in "US":
        return value.astype(str).astype(object)
    if re.fullmatch(r"void\d+", value.dtype.name) and dtype.kind == "V" and value.itemsize == dtype.itemsize:
        return value.view(dtype)  # NumPy's files keep bfloat16 as bare bytes
    both_float = is_float(value.dtype) and is_float(dtype)
    if both_float or (value.dtype.kind in "iub" and dtype.kind in "iub"):
        with np.errstate(all="ignore"):
            converted = value.astype(dtype)
        fits = np.array_equal(np.isfinite(converted), np.isfinite(value)) if both_float else np.all(converted == value)
        if not fits:
            raise UsageError(f"The values for {name!r} in {file} are {value.dtype} and do not fit the model's {dtype}.")
        notes.append(f"The input {name!r} was converted from {value.dtype} to {dtype}.")
        return converted
    raise UsageError(
        f"The values for {name!r} in {file} are {value.dtype}, and the model needs {dtype}. Convert them first."
    )
