"""Starts the workers first, so that they import their runtimes while this process imports the command."""

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from bisect_nn.backends.spec import BELIEVED_SIDE, parse_spec
from bisect_nn.core.errors import UsageError
from bisect_nn.core.settings import Settings
from bisect_nn.pytorch.request import is_pytorch
from bisect_nn.workers.pool import Pool


def warm_for(pool: Pool, flags: Mapping[str, Any]) -> None:
    """`flags` are a command's arguments. A module and a repro folder name their sides themselves."""
    model = flags["model"]
    if is_pytorch(model) or (isinstance(model, str | Path) and os.path.isdir(model)):
        return
    given = {name: flags[name] for name in ("a", "b", "python") if flags.get(name)}
    with suppress(UsageError):  # a dump, or what the command refuses in its own way
        sides = Settings(**({"b": given.get("a", Settings.a)} if "model_b" in flags else {}) | given)
        pool.warm([parse_spec(sides.a), parse_spec(sides.b), BELIEVED_SIDE])
