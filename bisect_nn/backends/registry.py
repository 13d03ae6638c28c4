"""Finds the runtimes: each folder whose backend.py has a `BACKEND`, and the plugins. Nothing else names one."""

import os
import pkgutil
from functools import cache
from pathlib import Path

from bisect_nn.backends.abilities import DumpedTensor, WritesDumps
from bisect_nn.backends.protocol import Backend
from bisect_nn.core.settings import NO_SPINNING, Settings

PLUGIN_GROUP = "bisect_nn.backends"


@cache
def folders() -> dict[str, str]:
    """MODULE:CLASS of each built-in runtime, the default sides first."""
    found = sorted(path.parent.name for path in Path(__file__).parent.glob("*/backend.py"))
    return {name: f"{__package__}.{name}.backend:BACKEND" for name in (Settings.a, Settings.b, *found)}


def plugins() -> dict[str, str]:
    from importlib.metadata import entry_points

    return {point.name: point.value for point in entry_points(group=PLUGIN_GROUP) if point.name not in folders()}


def names() -> list[str]:
    return [*folders(), *plugins()]


def built_in() -> dict[str, type[Backend]]:
    return {name: pkgutil.resolve_name(target) for name, target in folders().items()}


def telemetry_off() -> dict[str, str]:
    """The variables that switch off every runtime's telemetry, since a program or a plugin may wrap any."""
    return {key: off for kind in built_in().values() for key, off in kind.traits.telemetry_off.items()}


def telemetry_setup() -> str:
    """Source that sets the variables of `telemetry_off`, for a script that imports `os`."""
    return "\n".join(f'os.environ["{key}"] = "{off}"' for key, off in telemetry_off().items())


def child_environment() -> dict[str, str]:
    return NO_SPINNING | os.environ.copy() | telemetry_off()


def _dump_writers() -> list[WritesDumps]:
    kinds: list[object] = [*built_in().values()]
    return [kind for kind in kinds if isinstance(kind, WritesDumps)]


def dump_formats() -> list[str]:
    return [kind.dump_format for kind in _dump_writers()]


def dumped_tensor(file: Path) -> DumpedTensor | None:
    return next(filter(None, (kind.dumped_tensor(file) for kind in _dump_writers())), None)
