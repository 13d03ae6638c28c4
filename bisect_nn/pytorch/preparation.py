"""Says how the deployed program's input differs from the example, and undoes that."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import permutations
from pathlib import Path

import numpy as np

from bisect_nn.core import files
from bisect_nn.core.errors import UsageError, listing
from bisect_nn.core.tolerance import Tolerance, compare, is_float
from bisect_nn.graph.inputs import InputsArgument

MOST_CHANNELS = 4
# What a fit may leave over, as a share of the spread of the values: float16's rounding, or one of 255 levels.
FITS = 0.006
_NEAR = 2e-3
_LAYOUTS = {
    (0, 3, 1, 2): ("NHWC", "NCHW"),
    (0, 2, 3, 1): ("NCHW", "NHWC"),
    (2, 0, 1): ("HWC", "CHW"),
    (1, 2, 0): ("CHW", "HWC"),
}
_IMAGENET = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])


@dataclass(frozen=True)
class Preparation:
    differences: tuple[str, ...]  # empty when they are not known
    undone: np.ndarray | None


def read_deployed(inputs: InputsArgument, names: Mapping[str, str]) -> dict[str, np.ndarray]:
    """Reads the arrays as they are, of any shape and dtype. `names` gives the module's name for each allowed one."""
    found: dict[str, np.ndarray] = {}
    for source in [inputs] if isinstance(inputs, str | os.PathLike | Mapping | np.ndarray) else inputs or ():
        if isinstance(source, Mapping | np.ndarray):
            found |= source if isinstance(source, Mapping) else {"arr_0": source}
            continue
        name, _, file = ("", "", os.fspath(source)) if os.path.exists(source) else os.fspath(source).rpartition("=")
        files.require_content(path := Path(file), "input file")
        if path.suffix.lower() not in (".npy", ".npz"):
            raise UsageError(f"--b-inputs needs the shape and dtype too, so it takes .npz and .npy files, not {path}.")
        found |= files.read_npz(path) if path.suffix.lower() == ".npz" else {name or "arr_0": files.read_npy(path)}
    own = list(dict.fromkeys(names.values()))
    known = {"arr_0": own[0], **names} if len(own) == 1 else names
    if unknown := [name for name in found if name not in known]:
        raise UsageError(f"--b-inputs names {listing(unknown)}, and the module's inputs are {listing(own)}.")
    return {known[name]: np.asarray(value) for name, value in found.items()}


def preparation_of(example: np.ndarray, deployed: np.ndarray) -> Preparation | None:
    """Finds the explanation with the fewest steps that fits. None when the two are the same."""
    if compare("", example, deployed, Tolerance(factor=0.01)) is None:
        return None
    dtype = [f"{deployed.dtype.name} in place of {example.dtype.name}"] if deployed.dtype != example.dtype else []
    fitting = []
    if example.size == deployed.size > 0 and deployed.dtype.kind not in "OUSc":
        for layout, moved in _layouts(example.shape, deployed.astype(np.float64)):
            for order, ordered in _orders(moved):
                if scaled := _scaling(example, ordered):
                    fitting.append(Preparation((*layout, *order, *scaled[0], *dtype), scaled[1].astype(example.dtype)))
    return min(fitting, key=lambda each: len(each.differences), default=Preparation((), None))


def _layouts(shape: tuple[int, ...], deployed: np.ndarray) -> Iterator[tuple[list[str], np.ndarray]]:
    ones = []
    if deployed.ndim != len(shape):
        ones = [f"the shape {list(deployed.shape)} in place of {list(shape)}"]
        yield ones, deployed.reshape(shape)
        deployed = deployed[None] if deployed.ndim < len(shape) else deployed
    for axes in permutations(range(len(shape))) if len(shape) == deployed.ndim <= 5 else ():
        before = tuple(shape[axes.index(k)] for k in range(len(shape)))
        said = (
            "{} in place of {}".format(*_LAYOUTS[axes])
            if axes in _LAYOUTS
            else f"its axes in another order (undo with transpose{axes})"
        )
        if deployed.shape == before:
            yield ones if axes == tuple(sorted(axes)) else [*ones, said], deployed.transpose(axes)
        elif deployed.shape == shape and axes in _LAYOUTS:
            yield (
                [f"{_LAYOUTS[axes][0]} data that was reshaped and not transposed"],
                deployed.reshape(before).transpose(axes),
            )


def _channel_axis(shape: tuple[int, ...]) -> int | None:
    axes = [k for k in (len(shape) - 3, len(shape) - 1) if len(shape) >= 3 and 1 < shape[k] <= MOST_CHANNELS]
    return axes[0] if axes else None


def _orders(deployed: np.ndarray) -> Iterator[tuple[list[str], np.ndarray]]:
    yield [], deployed
    if (axis := _channel_axis(deployed.shape)) is None:
        return
    for order in list(permutations(range(deployed.shape[axis])))[1:]:
        is_swap = order in ((2, 1, 0), (2, 1, 0, 3))
        said = (
            "its channels reversed (BGR for RGB, or RGB for BGR)" if is_swap else f"its channels in the order {order}"
        )
        yield [said], deployed.take(order, axis)


def _scaling(example: np.ndarray, deployed: np.ndarray) -> tuple[list[str], np.ndarray] | None:
    """Fits deployed = gain * example + offset, for all channels at once and then for each."""
    x = example.astype(np.float64)
    if not is_float(example.dtype) or not np.isfinite(x).all() or not np.isfinite(deployed).all():
        return ([], deployed) if np.array_equal(x, deployed, equal_nan=True) else None
    channel = _channel_axis(x.shape)
    for axes in dict.fromkeys([tuple(range(x.ndim)), tuple(k for k in range(x.ndim) if k != channel)]):
        own, theirs = (each - each.mean(axes, keepdims=True) for each in (x, deployed))
        spread = (own * own).sum(axes, keepdims=True)
        if x.size < 8 * spread.size or not spread.all():  # a line fits any two points
            continue
        gain = (own * theirs).sum(axes, keepdims=True) / spread
        offset = (deployed - gain * x).mean(axes, keepdims=True)
        if gain.all() and np.abs(theirs - gain * own).max() <= FITS * np.ptp(deployed):
            said = _said(gain.ravel(), offset.ravel(), float(np.ptp(x)))
            return said, (deployed - offset) / gain if said else deployed
    return None


def _said(gain: np.ndarray, offset: np.ndarray, spread: float) -> list[str]:
    def near(a: np.ndarray, b: np.ndarray | float, scale: np.ndarray | float) -> bool:
        return np.shape(b) in ((), a.shape) and bool(np.all(np.abs(a - b) <= _NEAR * np.abs(scale)))

    def shown(values: np.ndarray) -> str:
        return f"{values[0]:.4g}" if values.size == 1 else f"[{', '.join(f'{value:.4g}' for value in values)}]"

    if near(offset, 0, gain * spread):
        known = {
            1: [],
            255: ["values of 0-255 in place of 0-1"],
            1 / 255: ["values that are divided by 255 once too often"],
        }
        return next((said for k, said in known.items() if near(gain, k, k)), [f"values {shown(gain)} times as large"])
    for levels, said in (1, []), (255, ["values of 0-255"]):
        if near(gain, levels * _IMAGENET[1], gain) and near(offset, levels * _IMAGENET[0], levels):
            return [*said, "no normalising by ImageNet's mean and deviation"]
    return [f"another mean and deviation (the example is (x - {shown(offset)}) / {shown(gain)} of it)"]
