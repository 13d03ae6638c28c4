"""What the search and the process that holds the module say to each other."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Literal

from bisect_nn.core.results import CodeLine, Failure
from bisect_nn.core.store import LazyValue, Values, identity, tensors_in

# Options beside the exporter's: the rules that its optimiser must leave out, and the operators to decompose.
OWN_OPTIONS = ("without_rules", "decomposed")
# The options that bear on single operators.
FOR_EXCERPTS = ("dynamo", "opset_version", "optimize", "do_constant_folding", *OWN_OPTIONS)

# The names of the outputs that `Picking` adds. Each goes on with the number of the pick, from 1.
SCORES, CHOICE, MARGIN = "the scores of pick ", "the choice of pick ", "the margin of pick "
BACKWARD = "the backward of "  # stands before the op of such a `Place`


@dataclass(frozen=True)
class Snippet:
    """A few operators as the source of a module. Its names say nothing of the user's model."""

    statements: tuple[str, ...]
    values: Values  # of its inputs x0, x1, ... and its weights w0, w1, ...
    outputs: tuple[str, ...]
    # The shapes of the example that it is exported with, for the inputs that have dynamic dims.
    exported_at: Mapping[str, Sequence[int]] = field(default_factory=dict)

    @property
    def feeds(self) -> dict[str, LazyValue]:
        return {name: value for name, value in self.values.items() if name.startswith("x")}

    @property
    def weights(self) -> dict[str, LazyValue]:
        return {name: value for name, value in self.values.items() if name.startswith("w")}

    @property
    def source(self) -> str:
        lines = [
            *(f"{name} = self.{name}" for name in self.weights),
            *self.statements,
            f"return {', '.join(self.outputs)}",
        ]
        head = f"class Repro(torch.nn.Module):\n    def forward({', '.join(('self', *self.feeds))}):\n"
        return head + "".join(f"        {line}\n" for line in lines)

    @property
    def key(self) -> str:
        return self.source + identity(list(self.values.values())) + repr(self.exported_at)

    @property
    def elements(self) -> int:
        return sum(tensor.size for value in self.values.values() for tensor in tensors_in(value))


@dataclass(frozen=True)
class Variant:
    """Another way to run a module. A route's subclass is sent to the module's process, and used there."""

    # A context manager, as MODULE:FUNCTION. From the variant, what is loaded, the subject, the example and the feeds,
    # it gives what is called in place of the module.
    runner: ClassVar[str] = "bisect_nn.pytorch.hosted.eager:running"


@dataclass(frozen=True)
class Bits:
    """The floats that a module computes in, where they are not its own."""

    dtype: str = ""
    autocast: str = ""
    script: str = ""  # an apply.py, which casts the module and its inputs
    draws_in_float32: bool = False  # so that it draws the same random numbers as the module in float32


@dataclass(frozen=True)
class Picking:
    """Adds to the outputs each pick, such as an argmax, and the scores that it is made from."""

    like: Values = field(default_factory=dict)  # another run's. Its choice is taken over where the scores nearly tie
    near: float = 0.0  # as a share of the scores' spread
    only_tokens: bool = False  # a top-k or a sort is no pick
    # The first pass and the one behind the last. A pass ends with a pick. Only their scores are outputs then.
    window: tuple[int, int] | None = None


@dataclass(frozen=True)
class Subject:
    """Which module a call is about, and in which form. The user's own stays as it is."""

    snippet: Snippet | None = None  # in place of the user's module
    options: Mapping[str, Any] = field(default_factory=dict)  # for the exporter, over the user's own
    example: Values | None = None  # in place of the user's
    in_eval: bool = False
    has_fast_path: bool = False  # PyTorch's own Transformer layers may take theirs
    variant: Variant = Variant()
    # An export has only outputs. A caller also sees the arguments and buffers afterwards, and may ask for gradients.
    sees: Literal["outputs", "everything", "gradients"] = "outputs"
    wanted: tuple[str, ...] = ()  # of those, if not all
    bits: Bits = Bits()
    picking: Picking | None = None
    # For two modules that are not built alike:
    as_float32: bool = False  # the floats that are seen
    outputs: tuple[int, ...] | None = None  # those that the other has too, in its order
    state: Mapping[str, str] | None = None  # likewise all else that is seen, with the other's name for it


@dataclass(frozen=True)
class Feeds:
    values: Values  # for each tensor of the example, in order
    earlier: tuple[Values, ...] = ()


@dataclass(frozen=True)
class OpenAxis:
    """An axis that the export's options declare dynamic."""

    position: int
    name: str  # empty when the options leave it to the exporter; it may be a formula, such as "2*half"
    least: int = 0
    most: int | None = None


@dataclass(frozen=True)
class Argument:
    """One tensor of the example."""

    name: str  # from `input_names`, if the options have that
    own_name: str  # from `forward`
    axes: tuple[OpenAxis, ...] = ()


@dataclass(frozen=True)
class Description:
    name: str
    version: str
    arguments: tuple[Argument, ...]
    example: Values
    options: dict[str, Any]  # those for the exporter that a repro needs too
    output_names: tuple[str, ...]
    trains: bool  # some module is in training mode
    elements: int  # of its weights
    needs_dynamo: bool = False  # the options hold what only that exporter takes
    fast_module: str | None = None  # the first that has a fast path
    is_compiled: bool = False
    narrow: str = ""  # the dtype of its weights, if that has 16 bits


@dataclass(frozen=True)
class Returned:
    """One tensor of what a module returns."""

    path: str  # such as [0] or .logits
    shape: tuple[int, ...]
    dtype: str


@dataclass(frozen=True)
class Held:
    """A weight, a buffer or an argument, as far as is needed to find it in another module."""

    name: str  # such as "the weight head.bias"
    shape: tuple[int, ...]
    extremes: tuple[float, float]  # which outlast any new layout
    is_written: bool  # by a call


@dataclass(frozen=True)
class Survey:
    returned: tuple[Returned, ...]
    held: tuple[Held, ...]
    picks: int  # such as an argmax


@dataclass(frozen=True)
class Loss:
    """How an op loses its result in 16 bits."""

    kind: Literal["overflow", "underflow", "digits", "limit", "error"]
    values: str  # a clause with the numbers that show it


@dataclass(frozen=True)
class Place:
    """An op in one module that has to do with 16 bits."""

    line: CodeLine
    method: str  # of that module, in which it runs
    feeders: tuple[int, ...]  # the places whose results it reads


@dataclass(frozen=True)
class Mixing:
    """A run in which only some places compute in 16 bits. All others get float32 values, and give them."""

    narrow: frozenset[CodeLine] = frozenset()
    limits: tuple[tuple[float, float], ...] = ()  # numbers that come from `torch.finfo`, each with float32's
    seed: int | None = None  # varies the rounding
    lists_places: bool = False
    inspected: CodeLine | None = None


@dataclass(frozen=True)
class Mixed:
    outputs: Values | Failure
    places: tuple[Place, ...] = ()  # in the order in which they first run
    followers: tuple[CodeLine, ...] = ()  # narrow places that were given values too large for them
    loss: Loss | None = None


@dataclass(frozen=True)
class Exported:
    file: Path
    # The file's inputs in order, if the exporter tells: an argument's number, or a plain number of the example.
    inputs: tuple[int | LazyValue, ...] | None = None
    warned: frozenset[tuple[str, int]] = frozenset()  # the lines at which the tracer said that it keeps a constant
