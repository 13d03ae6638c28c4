"""What a backend is. This module and each backend's own import nothing heavy at the top."""

from __future__ import annotations

import hashlib
import inspect
import re
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from bisect_nn.backends.distribution import Distribution
from bisect_nn.backends.issue_form import IssueForm
from bisect_nn.errors import UsageError, listing

if TYPE_CHECKING:
    import onnx

    from bisect_nn.results import Failure, Source

# Takes the inputs by name, in graph order. Returns the outputs in graph order.
Run = Callable[[dict[str, Any]], Sequence[Any]]
Options = Mapping[str, str]
# For testing a set-up. Identity would not do, since it needs no kernel.
TRIAL_MODEL = '<ir_version: 8, opset_import: ["" : 13]> trial (float[1] x) => (float[1] y) { y = Relu(x) }'


@dataclass(frozen=True)
class Coverage:
    """What a side's options came to for one model."""

    untested: str = ""  # why what they ask for had no part in it, and what to do about that
    records: Mapping[str, Sequence[int]] = field(default_factory=dict)  # each tuned kernel's lines, the applied first


@dataclass(frozen=True)
class Switch:
    """A setting that changes how a runtime computes."""

    options: Options  # on top of the side's own
    how: str  # a user of the runtime sets it
    cause: str  # of a fault that it cures; it follows "The cause is"


@dataclass(frozen=True)
class Job:
    """One model to compile."""

    skeleton: onnx.ModelProto  # its large weights are external data in `folder`
    folder: Path
    shapes: dict[str, tuple[int, ...]]  # of the tensor inputs, in graph order
    stage: Callable[[str], None]  # call with "import" or "compile" as each begins
    note: Callable[[str], None]  # call with something that the user should know about this compile
    scratch: Path  # for temporary files; removed when the run ends
    cover: Callable[[Coverage], None] = field(default=lambda _: None, kw_only=True)

    def model(self) -> onnx.ModelProto:
        """The model with all its weights in memory."""
        from bisect_nn.graph import weights

        return weights.with_weights(self.skeleton, self.folder)

    def save(self, path: Path) -> None:
        """Write the model with its weights, at any size."""
        from bisect_nn.graph import weights
        from bisect_nn.graph.walk import with_output_types

        weights.save(with_output_types(self.skeleton), self.folder, path)


@dataclass(frozen=True)
class Script:
    """A backend's part of `repro.py`."""

    imports: str  # an ImportError here means that the script cannot run
    body: str  # of a function of `model` and `feeds` that returns the outputs as a list
    setup: str = ""  # runs before any import of a backend
    stdlib: tuple[str, ...] = ()  # standard modules that the other parts use
    paths: Mapping[str, str] = field(default_factory=dict)  # variables of the body that hold local paths
    attached: tuple[str, ...] = ()  # those of `paths` that are copied into the repro


class Backend:
    """Subclasses implement `version` and `compile`, which run in worker processes, and `script`."""

    name: ClassVar[str]
    title: ClassVar[str] = ""
    options_help: ClassVar[Options] = {}  # a key that ends in "." stands for any key with that prefix
    install: ClassVar[str] = ""
    package: ClassVar[str] = ""  # the runtime's module: triage redoes its work when those files change
    distribution: ClassVar[Distribution | str] = ""  # its name on the package index, for `version=` and `releases`
    issue_form: ClassVar[IssueForm] = IssueForm()
    varying_words: ClassVar[str] = ""  # a regular expression for the parts of its errors that tell no fault apart
    records_pass: ClassVar[str] = ""  # the one of `passes` that applies tuning records
    slow: ClassVar[bool] = False  # compiles take seconds, so the search scans it and spares it

    def __init__(self, options: Options) -> None:
        """Check the options, and raise UsageError for a bad one. This runs in the main process too."""
        self.options = options

    @property
    def needs_exact_shapes(self) -> bool:
        """True when a fault goes with the shapes, as with tuning records, so that shrinking leaves them."""
        return False

    @property
    def user_code(self) -> Hashable:
        """Names the user's own code that these options load into a worker, where it stays. Empty for none."""
        return ()

    @property
    def input_files(self) -> list[Path]:
        """The files that these options name and that an earlier run may have written. They are never replaced."""
        return []

    @property
    def can_run_unoptimised(self) -> bool:
        """Whether no optional pass runs at the first of `levels()`, or with these options where that is empty."""
        return bool(self.levels())

    @property
    def uses_device(self) -> bool:
        """True for a GPU or the like, where one error can spoil the process, so that its worker is replaced."""
        return False

    @classmethod
    def load(cls) -> None:
        """Import the runtime and do no more: workers are forked from the process that calls this."""

    def version(self) -> str:
        """The runtime's version and, after commas, its build. Raise UsageError if it cannot serve these options."""
        raise NotImplementedError

    def compile(self, job: Job) -> Run:
        raise NotImplementedError

    def is_unsupported(self, error: BaseException) -> bool:
        """Whether the error says that an op is not implemented."""
        return isinstance(error, NotImplementedError)

    def raised_at(self, failure: Failure) -> Source | None:
        """The line of the runtime's own code that a maintainer should look at for this error."""
        return None

    def script(self, model: onnx.ModelProto) -> Script:
        """Source that runs `model` through the runtime's own API, with these options."""
        raise NotImplementedError

    def optimised_ops(self, job: Job) -> list[tuple[str, str]] | None:
        """The domain and type of each node that really runs, or None when that is unknown. Runs in a worker."""
        return None

    def levels(self) -> list[tuple[Options, str]]:
        """Options for less optimisation, from none upwards, each with how a user of the runtime asks for it."""
        return []

    def passes(self, job: Job) -> list[str]:
        """The optimiser passes that can be switched off, likeliest first. Runs in a worker."""
        return []

    def without(self, passes: Sequence[str]) -> tuple[Options, str]:
        """Options that switch these passes off, and how a user of the runtime does that."""
        raise NotImplementedError

    def switches(self, op_types: Collection[str]) -> list[Switch]:
        """The settings that are worth trying on a fault in these ops, likeliest first."""
        return []

    def without_records(self, lines: Collection[int], folder: Path) -> Options:
        """Copy the tuning database to `folder`, less these lines. Returns the options that use the copy."""
        raise NotImplementedError

    def choice(self, key: str, valid: Sequence[str], default: str) -> str:
        value = self.options.get(key, default)
        if value not in valid:
            raise UsageError(f"{self.name} has no {key}={value}. The valid values are {listing(valid)}.")
        return value


def content_id(path: str | Path) -> str:
    """A short hash of a user's file, which stands for its version."""
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()[:8]


def source_of(function: Callable[..., Any]) -> str:
    """A helper's own source for `repro.py`, so that the script does just what the worker did."""
    source = re.sub(r": Any\b| -> Any\b", "", inspect.getsource(function))
    return "\n" + re.sub(
        r"(?m)^(    import (numpy as np|onnx|onnxruntime as ort|openvino as ov|tvm)\n)+\n?", "", source
    )
