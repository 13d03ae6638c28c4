"""A backend with its options, as written on the command line: NAME[:key=value,...]."""

import os
import shutil
from dataclasses import dataclass
from functools import cached_property
from importlib import import_module

from bisect_nn.backends.distribution import Distribution, Release
from bisect_nn.backends.protocol import Backend, Options
from bisect_nn.errors import CannotRun, UsageError, listing

BUILT_IN = {
    "ort": "bisect_nn.runtimes.ort:OnnxRuntime",
    "tvm": "bisect_nn.runtimes.tvm:Tvm",
    "reference": "bisect_nn.runtimes.reference:Reference",
    "openvino": "bisect_nn.runtimes.openvino:OpenVino",
    "mslite": "bisect_nn.runtimes.mslite:MindSporeLite",
    "cmd": "bisect_nn.runtimes.cmd:Command",
}
PLUGIN_GROUP = "bisect_nn.backends"
COMMON_OPTIONS = {
    "python": "run it under this interpreter (3.10 or later), which needs numpy, onnx and the backend",
    "version": "run this release, which is installed from your package index into a cache",
}
# These are known to live together in one process, which saves importing onnx for each.
SHARE_IMPORTS = {"ort", "tvm", "reference"}


def backend_class(target: str) -> type[Backend]:
    module, _, name = target.partition(":")
    return getattr(import_module(module), name)


@dataclass(frozen=True)
class Spec:
    name: str
    target: str  # MODULE:CLASS
    items: tuple[tuple[str, str], ...] = ()

    @property
    def options(self) -> dict[str, str]:
        """With `version`, also the `python` of that release's environment, which `items` never holds."""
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
        """What `version` asks for. The pool installs it when the first worker is wanted."""
        version = dict(self.items).get("version")
        return self.distribution.release(version) if version and self._has_releases else None

    @property
    def _has_releases(self) -> bool:
        return "version" not in backend_class(self.target).options_help  # a plugin's own option keeps its meaning

    def at_release(self, version: str) -> "Spec":
        if not self._has_releases:
            raise UsageError(f"{self.name} has an option `version` of its own. Rename it to try its releases.")
        return self.with_options({**self.options, "version": version})

    @cached_property
    def backend(self) -> Backend:
        return backend_class(self.target)(self.options)

    def with_options(self, options: Options) -> "Spec":
        implied = "python" if "version" in options and self._has_releases else None
        return Spec(self.name, self.target, tuple(sorted(item for item in options.items() if item[0] != implied)))

    @property
    def unoptimised(self) -> "Spec":
        """The same backend without its optimiser; itself when there is none to switch off."""
        levels = self.backend.levels()
        return self.with_options(levels[0][0]) if levels else self

    @property
    def trusted(self) -> "Spec":
        """For ONNX Runtime: the trusted runner with this side's custom ops."""
        return self.with_options({**TRUSTED.options, **{k: v for k, v in self.items if k == "custom_ops"}})

    @property
    def public(self) -> str:
        """The spec without the folders of this machine, for files that get passed on."""
        return str(self.with_options({key: _last_telling_part(key, value) for key, value in self.items}))

    @property
    def title(self) -> str:
        return self.backend.title or self.name

    def __str__(self) -> str:
        return self.name + ":" * bool(self.items) + ",".join(f"{key}={value}" for key, value in self.items)


def _last_telling_part(key: str, path: str) -> str:
    """An interpreter is known by its environment: old/bin/python is `old`."""
    *folders, name = path.rstrip("/").split("/")
    homes = [part for part in folders if part not in ("", ".", "..", "bin")]
    return homes[-1] if homes and key in ("python", "interpreter") else name


def plugins() -> dict[str, str]:
    from importlib.metadata import entry_points

    return {point.name: point.value for point in entry_points(group=PLUGIN_GROUP) if point.name not in BUILT_IN}


def find_backend(name: str) -> tuple[str, type[Backend]]:
    if name == "dump":
        raise UsageError("A dump cannot be sliced and run again. Use `bisect-nn compare MODEL --b dump:path=...`.")
    target = BUILT_IN.get(name) or plugins().get(name)
    if target is None:
        raise UsageError(f"There is no backend {name!r}. The backends are {listing([*BUILT_IN, *plugins()])}.")
    try:
        found = backend_class(target)
    except Exception as error:
        raise CannotRun(f"The plugin {name} ({target}) cannot be loaded: {error!r}. Reinstall it.") from None
    for method in "version", "compile", "script":
        if getattr(found, method, None) in (None, getattr(Backend, method)):
            raise CannotRun(f"The plugin {name} ({target}) lacks `{method}`. See docs/backends.md for what it needs.")
    return target, found


def parse_spec(text: str) -> Spec:
    name, _, rest = text.strip().partition(":")
    target, found = find_backend(name)
    valid = {**found.options_help, **COMMON_OPTIONS}
    options: dict[str, str] = {}
    for item in filter(None, rest.split(",")):
        key, equals, value = (part.strip() for part in item.partition("="))
        if not any(key.startswith(known) if known.endswith(".") else key == known for known in valid):
            raise UsageError(f"{name} has no option {key!r}. Its options are {listing(valid, most=20)}.")
        if not equals or not value or key in options:
            raise UsageError(f"The option {key!r} of {name} needs exactly one value. Write {name}:{key}=VALUE.")
        options[key] = os.path.expanduser(value)
    if "python" in options and shutil.which(options["python"]) is None:
        raise CannotRun(f"There is no interpreter at {options['python']}. Give one such as VENV/bin/python.")
    spec = Spec(name, target).with_options(options)
    if spec.release and "python" in options:
        raise UsageError(f"{name} has both version= and python=, and each names an environment. Give one of them.")
    _ = spec.backend  # checks the values
    return spec


TRUSTED = Spec("ort", BUILT_IN["ort"], (("opt", "off"),))
REFERENCE = Spec("reference", BUILT_IN["reference"])
