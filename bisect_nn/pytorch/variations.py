"""Inputs that the user did not give. An export is made from one example, and may be right for that one alone."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import TYPE_CHECKING

import numpy as np

from bisect_nn.core.errors import listing
from bisect_nn.core.results import Failure
from bisect_nn.core.store import LazyValue, fetch_tensor, identity
from bisect_nn.core.tolerance import HUGE, is_float, is_uniform, widened
from bisect_nn.pytorch.faults import place
from bisect_nn.pytorch.flow import Axis
from bisect_nn.pytorch.programs import entries
from bisect_nn.pytorch.routes import eager_outputs
from bisect_nn.pytorch.samples import ModuleInputs, other_sizes
from bisect_nn.workers.runner import Runner

if TYPE_CHECKING:
    from bisect_nn.pytorch.hosted.host import Host

LEAST_SIZES, MOST_PROPOSALS = 3, 40
# Gains and offsets, in units of an input's largest value, that may turn a test of a tensor the other way.
TURNS = ((4, 0), (30, 0), (0.03, 0), (-1, 0), (1, 2), (1, -2), (1000, 0), (0.001, 0), (0, 0))
Varied = Iterator[tuple[ModuleInputs, list[LazyValue]]]  # each with the module's outputs


class Variations:
    def __init__(self, host: "Host", runner: Runner, base: ModuleInputs, seed: int) -> None:
        self._host, self._runner, self._base, self._draw = host, runner, base, np.random.default_rng(seed)
        self.notes: list[str] = []  # on what could not be varied

    def sizes(self, axes: Mapping[str, Sequence[Axis]]) -> Varied:
        unvaried = {(name, axis.position): axis.name for name, own in axes.items() for axis in own}
        count = 0
        for sample in islice(other_sizes(self._base, axes), MOST_PROPOSALS):
            varied = {key for key in unvaried if sample.size(*key) != self._base.size(*key)}
            if (count < LEAST_SIZES or varied) and (outputs := self._outputs(sample)):
                yield sample, outputs
                count, unvaried = count + 1, {key: name for key, name in unvaried.items() if key not in varied}
        if unvaried:
            names = listing(dict.fromkeys(unvaried.values()))
            self.notes.append(f"No other size of {names} was found that the module takes. Give --inputs of one.")

    def values(self) -> Varied:
        """These show a value that was taken into Python, and so became a constant of the export."""
        feeds: dict[str, LazyValue] = {
            name: self._moved(fetch_tensor(value)) for name, value in self._base.feeds.items()
        }
        sample = ModuleInputs(feeds, f"{self._base.source}, with other values", is_made_up=True)
        is_new = any(identity(feeds[name]) != identity(fetch_tensor(old)) for name, old in self._base.feeds.items())
        if is_new and (outputs := self._outputs(sample)):
            yield sample, outputs

    def branches(self) -> Varied:
        """On which an `if` of the module that tests a tensor goes the other way."""
        taken = set(self._host.decisions(entries(self._base.feeds, self._runner)))
        lines = {line for line, _ in taken}
        for gain, offset in TURNS:
            if not (left := {line for line in lines if not taken >= {(line, True), (line, False)}}):
                return
            feeds = {name: _turned(value, gain, offset) for name, value in self._base.feeds.items()}
            sample = ModuleInputs(feeds, f"{self._base.source}, with other values", is_made_up=True)
            new = {each for each in self._host.decisions(entries(feeds, self._runner)) if each[0] in left} - taken
            if new and (outputs := self._outputs(sample)):
                yield sample, outputs
                taken |= new
        if left := {line for line in lines if not taken >= {(line, True), (line, False)}}:
            self.notes.append(
                f"The module tests a tensor's value at {', '.join(sorted(set(map(place, left)))[:4])}, and every input "
                "that was tried went the same way. Give --inputs that go the other way, if yours can."
            )

    def _outputs(self, sample: ModuleInputs) -> list[LazyValue]:
        """Empty where the module itself does not take these inputs, or makes NaN of values that were made up."""
        outputs = eager_outputs(self._host, sample.feeds, self._runner)
        if isinstance(outputs, Failure):
            return []
        arrays = (array for array in map(fetch_tensor, outputs) if sample.is_made_up and is_float(array.dtype))
        return [] if any(np.isnan(widened(array)).any() for array in arrays) else outputs

    def _moved(self, array: np.ndarray) -> np.ndarray:
        """Within the range of its own values. Masks and positions, which are in order or have two values, stay."""
        if not array.size or array.dtype.kind == "b":
            return array
        if not is_float(array.dtype):
            is_ordered = not array.ndim or (np.diff(array) >= 0).all() or len(np.unique(array)) <= 2
            return array if is_ordered else self._draw.permuted(array, axis=-1)
        wide = widened(array)
        if is_uniform(array):  # torch.zeros and torch.ones are the usual examples
            return np.asarray((wide.flat[0] or 1) * self._draw.uniform(0.1, 1, array.shape)).astype(array.dtype)
        if array.size > 2 and len(np.unique(wide)) == 2:
            return array
        moved = wide * self._draw.uniform(0.5, 0.9, array.shape)
        return np.where(np.abs(wide) < HUGE, moved, wide).astype(array.dtype)


def _turned(value: LazyValue, gain: float, offset: float) -> LazyValue:
    array = fetch_tensor(value)
    if not is_float(array.dtype):
        return value
    wide = widened(array)
    unit = np.abs(wide[np.isfinite(wide)]).max(initial=0) or 1.0
    with np.errstate(all="ignore"):
        return np.asarray(wide * gain + offset * unit).astype(array.dtype)
