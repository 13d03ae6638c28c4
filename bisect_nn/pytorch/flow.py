"""What the process that holds the module tells the search."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from bisect_nn.core.results import Failure, PyTorchLine

Entries = dict[str, Any]  # tensors on disk, from `store.write`
# Options beside the exporter's: the rules that its optimiser must leave out, and the operators to decompose.
OWN_OPTIONS = ("without_rules", "decomposed")
# The options that bear on single operators.
FOR_EXCERPTS = ("dynamo", "opset_version", "optimize", "do_constant_folding", *OWN_OPTIONS)


@dataclass(frozen=True)
class Operation:
    reads: tuple[str, ...]
    writes: tuple[str, ...]
    line: PyTorchLine
    statement: str = ""  # as Python, for those of an eager run
    is_random: bool = False
    is_alias: bool = False  # its result shares memory with what it reads
    changes: tuple[str, ...] = ()  # what it writes into


@dataclass(frozen=True)
class Dataflow:
    """The operations of an eager run or of a captured program, in order."""

    operations: tuple[Operation, ...]
    inputs: tuple[str, ...]  # one for each tensor of the example
    outputs: tuple[str, ...]
    weights: dict[str, str] = field(default_factory=dict)  # each with its name in the module, if it has one


@dataclass(frozen=True)
class Axis:
    """One that the export's options declare dynamic."""

    position: int
    name: str  # empty when the options leave it to the exporter; it may be a formula, such as "past + 1"
    least: int = 1
    most: int | None = None


@dataclass(frozen=True)
class Argument:
    """One tensor of the example."""

    name: str
    axes: tuple[Axis, ...] = ()
    aliases: tuple[str, ...] = ()


@dataclass(frozen=True)
class Description:
    name: str
    version: str
    arguments: tuple[Argument, ...]
    example: Entries
    options: dict[str, Any]  # those for the exporter that a repro needs too
    output_names: tuple[str, ...]
    training: tuple[str, ...]  # the modules in training mode
    needs_dynamo: bool = False  # the options hold what only that exporter takes


@dataclass(frozen=True)
class Raised:
    failure: Failure
    line: PyTorchLine | None = None  # the user's, when the traceback passes through their code


@dataclass(frozen=True)
class Exported:
    file: Path | None  # None for a program that goes to a compiler as it is
    # The file's inputs in order, if the exporter tells: an argument's number, or a plain number of the example.
    inputs: tuple[int | Entries, ...] | None = None


@dataclass(frozen=True)
class Excerpt:
    """A few operations of an eager run, as a module of their own."""

    source: str  # of the class `Repro`
    inputs: tuple[str, ...]
    weights: tuple[str, ...]
    outputs: tuple[str, ...]


@dataclass(frozen=True)
class Computed:
    values: Entries
    failures: dict[str, Failure]  # under the name of each result that an operation could not give
