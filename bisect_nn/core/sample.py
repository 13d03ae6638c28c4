"""One set of inputs for a model, and the dims in which it may be resized."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from bisect_nn.core.shapes import Shapes
from bisect_nn.core.store import LazyValue, Values

Axis = tuple[str, int]  # of an input
Fill = tuple[int, ...] | Literal["bits", "counting", "fractions"]  # a tuple's numbers are repeated


@dataclass(frozen=True)
class Recipe:
    """How the inputs that the user left out are made."""

    names: tuple[str, ...]
    shapes: Shapes  # of every input
    free: tuple[Axis, ...]  # the dynamic dims whose size the user did not settle
    seed: int
    fills: Mapping[str, Fill] = field(default_factory=dict)  # in place of the default values


@dataclass(frozen=True)
class Sample:
    feeds: dict[str, LazyValue]
    source: str = ""  # for people; holds no folder
    notes: tuple[str, ...] = ()
    recipe: Recipe | None = None  # for what was generated, if anything was
    pinned: frozenset[str] = frozenset()  # the inputs whose shapes `--shapes` gave
    dims: dict[str, int] | None = None  # of the open dims, when it was resized
    instead_of: "Sample | None" = None  # the generated values that it replaces, on which outputs showed nothing
    clash: str = ""  # says which dim it gives two sizes
    is_made_up: bool = False  # its values were changed, so rounding on them says nothing of the user's
    has_ties: bool = False  # equal values were put in, so a choice among them says nothing of the user's
    earlier: tuple[Values, ...] = ()  # the calls that come before it, on the same instance of the model

    @property
    def is_generated(self) -> bool:
        """Whether some of its values were generated."""
        return self.recipe is not None


@dataclass(frozen=True, order=True)
class Dim:
    """Axes of the inputs that have one size, which the model leaves open."""

    label: str  # its name in the model, or INPUT[AXIS] when it has none of its own
    size: int
    axes: tuple[Axis, ...]
    least: int = field(default=0, compare=False)
    most: int | None = field(default=None, compare=False)
    # The gain and offset of each axis that is derived from the dim, as 2 * half is.
    derived: Mapping[Axis, tuple[int, int]] = field(default_factory=dict, compare=False)

    def lengths(self, size: int) -> dict[Axis, int]:
        """The length of each of its axes at this size."""
        return dict.fromkeys(self.axes, size) | {axis: a * size + b for axis, (a, b) in self.derived.items()}
