"""What every backend is. This module and each backend's own import nothing heavy at the top."""

from __future__ import annotations

import difflib
import hashlib
import inspect
import re
import tempfile
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from bisect_nn.backends.issue_form import IssueForm
from bisect_nn.core.errors import CannotRun, UsageError, listing
from bisect_nn.environments.distribution import Distribution

if TYPE_CHECKING:
    import onnx

# Takes the inputs by name, in graph order. Returns the outputs in graph order.
Run = Callable[[dict[str, Any]], Sequence[Any]]
Options = Mapping[str, str]
RACE = "a race between threads"
# For testing a set-up. Identity would not do, since it needs no kernel.
TRIAL_MODEL = '<ir_version: 8, opset_import: ["" : 13]> t (float[1,2,2,3] x) => (float[1,2,2,3] y) { y = Relu(x) }'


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
    adds_bits: bool = False  # without it the runtime computes float32 in fewer bits, on purpose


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
    threads: int = field(default=1, kw_only=True)  # that the compile may use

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
    reads_weight_files: bool = False  # so `model` may come without its external weights
    compile: str = ""  # the start of `body`, which takes from `feeds` only their shapes, and can be run once

    @property
    def run(self) -> str:
        return self.body.removeprefix(self.compile).lstrip("\n")


@dataclass(frozen=True)
class Option:
    """A row of a backend's table of options. The spec parser, the page's form and the docs are made from the table."""

    key: str  # one that ends in "." stands for any key with that prefix
    help: str
    choices: tuple[str, ...] = ()
    default: str = ""
    # A regular expression for values, besides the choices, that a received repro or the page may set.
    # None of them may name a file or a program, or install anything.
    harmless: str = ""
    names: Literal["", "data", "code", "interpreter"] = ""  # what a value that is a path leads to
    is_required: bool = False

    def takes(self, key: str) -> bool:
        return key.startswith(self.key) if self.key.endswith(".") else key == self.key

    @property
    def can_be_harmless(self) -> bool:
        return bool(self.choices or self.harmless)

    def is_harmless(self, value: str) -> bool:
        return value in self.choices or bool(self.harmless and re.fullmatch(self.harmless, value))

    @property
    def hint(self) -> str:
        """The help for the harmless values alone."""
        choices = ", ".join(f"{each} (the default)" if each == self.default else each for each in self.choices)
        return choices or (f"{self.help} (default: {self.default})" if self.default else self.help)

    @property
    def description(self) -> str:
        return f"{self.help}: {self.hint}" if self.choices else self.hint


DIMS = Option("dims", "the model's open dims, when it is compiled", ("fixed", "symbolic"), "fixed")


@dataclass(frozen=True)
class Traits:
    """How a runtime behaves in its process."""

    variables: tuple[str, ...] = ()  # prefixes of the environment variables that it reads
    telemetry_off: Mapping[str, str] = field(default_factory=dict)  # variables to set before it is imported
    shares_process: bool = False  # it is known to live beside the others that do, which saves importing onnx again
    varying_words: str = ""  # a regular expression for the parts of its errors that tell no fault apart
    module: str = ""  # that it needs, where a program of its own imports that, and no worker does


class Backend:
    """A runtime. Subclasses implement `version` and `compile`, for workers, and `script`. See also `abilities`."""

    name: ClassVar[str]
    title: ClassVar[str] = ""
    option_table: ClassVar[tuple[Option, ...]] = ()
    install: ClassVar[str] = ""
    package: ClassVar[str] = ""  # the runtime's module: triage redoes its work when those files change
    distribution: ClassVar[Distribution | str] = ""  # its name on the package index, for `version=` and `releases`
    issue_form: ClassVar[IssueForm] = IssueForm()
    traits: ClassVar[Traits] = Traits()
    slow: ClassVar[bool] = False  # compiles take seconds, so the search scans it and spares it
    uses_device: bool = False  # a GPU or the like, where one error can spoil the process, so that it is replaced
    user_code: Hashable = ()  # names the user's own code that the options load into a worker, where it stays

    def __init__(self, options: Options) -> None:
        """Check the options, and raise UsageError for a bad one. This runs in the main process too."""
        self.options = options
        self.values = {option.key: options.get(option.key, option.default) for option in self.option_table}
        for option in self.option_table:
            if option.is_required and option.key not in options:
                raise UsageError(f"{self.name} needs {option.help}. Write {self.name}:{option.key}=VALUE.")
            value = options.get(option.key)
            if option.choices and not option.names and value not in (None, *option.choices):
                valid = listing(option.choices)
                raise UsageError(f"{self.name} has no {option.key}={value}. The valid values are {valid}.")

    @classmethod
    def load(cls) -> None:
        """Import the runtime and do no more: workers are forked from the process that calls this."""

    def version(self) -> str:
        """The runtime's version and, after commas, its build. Raise UsageError if it cannot serve these options.

        Where `distribution` is a tool that runs first, it ends in ", after TOOL VERSION".
        """
        raise NotImplementedError

    def compile(self, job: Job) -> Run:
        raise NotImplementedError

    def script(self, model: onnx.ModelProto) -> Script:
        """Source that runs `model` through the runtime's own API, with these options."""
        raise NotImplementedError

    def is_unsupported(self, error: BaseException) -> bool:
        """Whether the error says that an op is not implemented."""
        return isinstance(error, NotImplementedError)


def require_a_relu(backend: Backend, advice: str) -> None:
    """Raise CannotRun unless it runs one Relu. A set-up that runs nothing would look like a fault in every op."""
    import numpy as np
    import onnx

    x = np.arange(-6, 6, dtype=np.float32).reshape(1, 2, 2, 3)
    with tempfile.TemporaryDirectory() as scratch:
        job = Job(onnx.parser.parse_model(TRIAL_MODEL), Path(), {"x": x.shape}, print, print, Path(scratch))
        try:
            np.testing.assert_array_equal(backend.compile(job)({"x": x})[0], np.maximum(x, 0))
        except Exception as error:
            said = str(error).strip()[-400:]
            raise CannotRun(f"{backend.title} cannot run one Relu. {advice} It says: {said}") from None


def require_passes(title: str, names: Sequence[str], known: Collection[str]) -> None:
    """A runtime ignores a name that it does not know, and a pass that still ran would seem to be cleared."""
    for name in (name for name in names if name not in known):
        near = difflib.get_close_matches(name, known, cutoff=0.5)
        others = f"The nearest are {listing(near)}" if near else f"It has {listing(sorted(known), most=200)}"
        raise UsageError(f"{title} has no pass {name} to disable. {others}.")


def content_id(path: str | Path) -> str:
    """A short hash of a user's file, which stands for its version."""
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()[:8]


def source_of(function: Callable[..., Any], imported: str = "onnx") -> str:
    """A helper's own source for `repro.py`, so that the script does just what the worker did.

    Its imports of numpy, onnx and the module `imported` are left out, since the script has them.
    """
    source = re.sub(r": Any\b| -> Any\b", "", inspect.getsource(function))
    return "\n" + re.sub(rf"(?m)^(    import (numpy as np|onnx|{imported})\n)+\n?", "", source)
