"""A backend with its options, as written on the command line: NAME[:key=value,...]."""

import os
import re
import shutil
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Any

from bisect_nn.backends import rewritten
from bisect_nn.backends.abilities import (
    HasLevels,
    HasPasses,
    HasSwitches,
    LocatesErrors,
    Specialising,
    Threaded,
    Tunable,
)
from bisect_nn.backends.protocol import Backend, Option, Options, Switch
from bisect_nn.backends.registry import folders, names, plugins
from bisect_nn.backends.rewritten import backend_class
from bisect_nn.core.errors import CannotRun, UsageError, listing
from bisect_nn.core.results import Failure, Source
from bisect_nn.core.settings import BELIEVED, EVALUATOR, PYTORCH_SIDE
from bisect_nn.environments.active import active_python
from bisect_nn.environments.distribution import Distribution, Release, is_in_the_cache

EVERY_SIDE = (
    Option(
        "python",
        "run it under this interpreter (3.10 or later), which needs numpy, onnx and the backend",
        names="interpreter",
    ),
    Option("version", "run this release, which is installed from your package index into a cache"),
    *rewritten.OPTIONS,
)
_WORDS_OR_NUMBER = r"\w[\w-]*(\+\w[\w-]*)*|-?\d*\.?\d+([eE]-?\d+)?"


@dataclass(frozen=True)
class Spec:
    name: str
    target: str  # MODULE:CLASS
    items: tuple[tuple[str, str], ...] = ()

    @property
    def options(self) -> dict[str, str]:
        """The options by key. With `version` they hold that release's `python` too, which `items` never does."""
        return dict(self.items) | ({"python": str(self.release.python)} if self.release else {})

    @property
    def distribution(self) -> Distribution:
        named = backend_class(self.target).distribution
        if not named:
            raise UsageError(
                f"{self.name} names no package, so it has no releases to install. Give python=PATH for an "
                "environment of your own. A plugin names its package with `distribution`."
            )
        return (Distribution(named) if isinstance(named, str) else named).for_options(dict(self.items))

    @cached_property
    def release(self) -> Release | None:
        """The release that `version` asks for. The pool installs it when the first worker is wanted."""
        version = dict(self.items).get("version")
        return self.distribution.release(version) if version else None

    def at_release(self, version: str) -> "Spec":
        return self.with_options({**self.options, "version": version})

    @cached_property
    def backend(self) -> Backend:
        return backend_class(self.target)(self.options)

    def with_options(self, options: Options) -> "Spec":
        implied = "python" if "version" in options else None
        tool = options.get(rewritten.REWRITE)
        target = self.target.partition("+")[0] + (f"+{tool}" if tool else "")
        return Spec(self.name, target, tuple(sorted(item for item in options.items() if item[0] != implied)))

    @property
    def rewriter(self) -> str | None:
        return dict(self.items).get(rewritten.REWRITE)

    @property
    def without_rewriter(self) -> "Spec":
        return self.with_options(rewritten.without_tool(self.options))

    def option(self, key: str) -> Option | None:
        return next((row for row in _all_options(backend_class(self.target)) if row.takes(key)), None)

    def part(self, module: str) -> Any:
        """A further module of this runtime's folder."""
        return import_module(f"{self.target.partition(':')[0].rpartition('.')[0]}.{module}")

    def levels(self) -> list[tuple[Options, str]]:
        return self.backend.levels() if isinstance(self.backend, HasLevels) else []

    def without(self, passes: Sequence[str]) -> tuple[Options, str]:
        assert isinstance(self.backend, HasPasses)
        return self.backend.without(passes)

    def levels_of(self, is_rewriter: bool) -> list[tuple[Options, str]]:
        """The level that leaves out only the rewriter, or those that lower only the runtime's optimisation."""
        if is_rewriter:
            return [(self.without_rewriter.options, f"leave out {self.rewriter}")]
        return self.backend.runtime_levels() if isinstance(self.backend, rewritten.Rewritten) else self.levels()

    def without_rewrites(self, passes: Sequence[str]) -> tuple[Options, str]:
        """Options that leave out these passes of the rewriter, and how a user of the tool does that."""
        assert isinstance(self.backend, rewritten.Rewritten)
        return self.backend.without_rewrites(passes)

    def switches(self, op_types: Collection[str]) -> list[Switch]:
        return self.backend.switches(op_types) if isinstance(self.backend, HasSwitches) else []

    def raised_at(self, failure: Failure) -> Source | None:
        return self.backend.raised_at(failure) if isinstance(self.backend, LocatesErrors) else None

    @property
    def one_thread(self) -> Switch | None:
        return self.backend.one_thread() if isinstance(self.backend, Threaded) else None

    @cached_property
    def symbolic(self) -> "Spec | None":
        """This side with the model's open dims left open. None where that would change nothing."""
        options = self.backend.symbolic() if isinstance(self.backend, Specialising) else None
        return None if options is None else self.with_options(options)

    @cached_property
    def is_symbolic(self) -> bool:
        return isinstance(self.backend, Specialising) and self.backend.is_symbolic

    @cached_property
    def input_files(self) -> list[Path]:
        """The files that these options name and that an earlier run may have written. They are never replaced."""
        return [self.backend.records_file] if isinstance(self.backend, Tunable) and self.backend.records_file else []

    @cached_property
    def is_self_contained(self) -> bool:
        """Whether it is a built-in runtime of this environment, with no option that names a file or a program."""
        return self.name in folders() and all(is_harmless(self.name, key, value) for key, value in self.items)

    @property
    def is_tuned(self) -> bool:
        """Whether it applies tuning records, so that a fault goes with the exact shapes."""
        return bool(self.input_files)

    @property
    def can_run_unoptimised(self) -> bool:
        """Whether no optional pass runs at the first of `levels()`, or with these options where that is empty."""
        return getattr(self.backend, "can_run_unoptimised", bool(self.levels()))

    @property
    def unoptimised(self) -> "Spec":
        """The same backend without its optimiser; itself when there is none to switch off."""
        levels = self.levels()
        return self.with_options(levels[0][0]) if levels else self

    @property
    def believed(self) -> "Spec":
        """The believed side, with the user's code that this side of the same runtime loads."""
        return self.with_options(BELIEVED_SIDE.options | {k: v for k, v in self.items if self._path_kind(k) == "code"})

    @property
    def public(self) -> str:
        """The spec without the folders of this machine, for files that get passed on."""
        # Without its rewriter, a side stays in the environment that was installed for a release of that.
        own = ((key, value) for key, value in self.items if key != "python" or not is_in_the_cache(value))
        return str(self.with_options({key: self._last_telling_part(key, value) for key, value in own}))

    def _path_kind(self, key: str) -> str:
        return row.names if (row := self.option(key)) else ""

    def _last_telling_part(self, key: str, path: str) -> str:
        """An interpreter is known by its environment: old/bin/python is `old`."""
        *parents, name = path.rstrip("/").split("/")
        homes = [part for part in parents if part not in ("", ".", "..", "bin")]
        return homes[-1] if homes and self._path_kind(key) == "interpreter" else name

    @property
    def title(self) -> str:
        return self.backend.title or self.name

    def __str__(self) -> str:
        return spec_text(self.name, self.items)


def spec_text(name: str, options: Iterable[tuple[str, str]]) -> str:
    listed = ",".join(f"{key}={value}" for key, value in options)
    return f"{name}:{listed}" if listed else name


class _Untyped(Option):
    """Of a plugin that gives only `options_help`. Any of its values might be opened or run."""

    def is_harmless(self, value: str) -> bool:
        words = set(value.split("+")) - {"true", "false", "yes"}  # these are programs too
        return super().is_harmless(value) and not any(shutil.which(w) or any(_files_called(w)) for w in words)


def _files_called(word: str) -> list[Path]:
    return [path for path in Path().iterdir() if word in (path.name, path.name.partition(".")[0])]


def options_of(kind: type[Backend]) -> tuple[Option, ...]:
    helps = getattr(kind, "options_help", {})
    untyped = (_Untyped(key, text, harmless=_WORDS_OR_NUMBER) for key, text in helps.items())
    return tuple({row.key: row for row in (*untyped, *kind.option_table)}.values())


def _all_options(kind: type[Backend]) -> tuple[Option, ...]:
    return (*options_of(kind), *EVERY_SIDE)


def harmless_options(name: str) -> dict[str, Option]:
    """The options that a received repro or the page may set, by key."""
    rows = _all_options(find_backend(name)[1])
    return {row.key: row for row in rows if row.can_be_harmless and not row.key.endswith(".")}


def is_harmless(name: str, key: str, value: str) -> bool:
    is_known = name in folders() or name in plugins()  # the search for plugins reads every package's metadata
    row = Spec(name, find_backend(name)[0]).option(key) if is_known else None
    return row is not None and bool(re.fullmatch(r"[\w.-]+", key)) and row.is_harmless(value)


def find_backend(name: str) -> tuple[str, type[Backend]]:
    if name == "dump":
        raise UsageError("A dump cannot be sliced and run again. Use `bisect-nn compare MODEL --b dump:path=...`.")
    if name == PYTORCH_SIDE:
        raise UsageError("The side pytorch runs a module, not an ONNX file. Give FILE.py:FUNCTION as the model.")
    target = folders().get(name) or plugins().get(name)
    if target is None:
        raise UsageError(f"There is no backend {name!r}. The backends are {listing(names())}.")
    try:
        found = backend_class(target)
    except Exception as error:
        raise CannotRun(f"The plugin {name} ({target}) cannot be loaded: {error!r}. Reinstall it.") from None
    for method in "version", "compile", "script":
        if getattr(found, method, None) in (None, getattr(Backend, method)):
            raise CannotRun(f"The plugin {name} ({target}) lacks `{method}`. See docs/backends.md for what it needs.")
    return target, found


def parse_options(name: str, rest: str, table: Sequence[Option]) -> dict[str, str]:
    """Reads what follows NAME: in a spec."""
    options: dict[str, str] = {}
    for item in filter(None, rest.split(",")):
        key, equals, value = (part.strip() for part in item.partition("="))
        if not any(row.takes(key) for row in table):
            valid = [row.key for row in table]
            raise UsageError(f"{name} has no option {key!r}. Its options are {listing(valid, most=20)}.")
        if not equals or not value or key in options:
            raise UsageError(f"The option {key!r} of {name} needs exactly one value. Write {name}:{key}=VALUE.")
        options[key] = os.path.expanduser(value)
    for key in (row.key for row in table if row.names == "interpreter" and row.key in options):
        if shutil.which(options[key]) is None:
            raise CannotRun(f"There is no interpreter at {options[key]}. Give one such as VENV/bin/python.")
    return options


def parse_spec(text: str, is_users: bool = True) -> Spec:
    """Parse and check a spec. A user's that names no environment runs in the active one, if that has its runtime."""
    name, _, rest = text.strip().partition(":")
    target, found = find_backend(name)
    options = parse_options(name, rest, _all_options(found))
    if rewritten.REWRITE in options or rewritten.SKIP in options:
        rewritten.require_tool(options)
    if is_users and not options.keys() & {"python", "version"} and (python := active_python(found.package)):
        options["python"] = python
    spec = Spec(name, target).with_options(options)
    if spec.release and "python" in options:
        raise UsageError(f"{name} has both version= and python=, and each names an environment. Give one of them.")
    _ = spec.backend  # checks the values
    return spec


BELIEVED_SIDE, REFERENCE = parse_spec(BELIEVED, is_users=False), parse_spec(EVALUATOR, is_users=False)
