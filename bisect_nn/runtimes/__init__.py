"""One folder for each runtime, whose `BACKEND` is its class, and the plugins. Nothing else names a runtime."""

import os
import pkgutil
from functools import cache
from importlib import import_module
from pathlib import Path

from bisect_nn.backends.abilities import DumpedTensor, WritesDumps
from bisect_nn.backends.protocol import Backend
from bisect_nn.runtimes.rewritten import behind
from bisect_nn.settings import Settings

PLUGIN_GROUP = "bisect_nn.backends"


def backend_class(target: str) -> type[Backend]:
    """From MODULE:CLASS, or from MODULE:CLASS+REWRITER."""
    runtime, _, rewriter = target.partition("+")
    module, _, name = runtime.partition(":")
    kind = getattr(import_module(module), name)
    return behind(rewriter, kind) if rewriter else kind


@cache
def folders() -> dict[str, str]:
    """MODULE:CLASS of each built-in runtime, the default sides first."""
    found = [module.name for module in pkgutil.iter_modules(__path__) if module.ispkg]
    return {name: f"{__name__}.{name}:BACKEND" for name in (Settings.a, Settings.b, *found)}


def plugins() -> dict[str, str]:
    from importlib.metadata import entry_points

    return {point.name: point.value for point in entry_points(group=PLUGIN_GROUP) if point.name not in folders()}


def names() -> list[str]:
    return [*folders(), *plugins()]


def built_in() -> dict[str, type[Backend]]:
    return {name: backend_class(target) for name, target in folders().items()}


def telemetry_off() -> dict[str, str]:
    """The variables of every runtime, since a program or a plugin may wrap any of them."""
    return {key: off for kind in built_in().values() for key, off in kind.traits.telemetry_off.items()}


def telemetry_setup() -> str:
    """The same as source, for a script that imports `os`."""
    return "\n".join(f'os.environ["{key}"] = "{off}"' for key, off in telemetry_off().items())


def child_environment() -> dict[str, str]:
    return os.environ | telemetry_off()


def _dump_writers() -> list[WritesDumps]:
    kinds: list[object] = [*built_in().values()]
    return [kind for kind in kinds if isinstance(kind, WritesDumps)]


def dump_formats() -> list[str]:
    return [kind.dump_format for kind in _dump_writers()]


def dumped_tensor(file: Path) -> DumpedTensor | None:
    return next(filter(None, (kind.dumped_tensor(file) for kind in _dump_writers())), None)
