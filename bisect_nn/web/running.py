"""Runs one job of the page, in a child."""

from pathlib import Path
from typing import Any

import bisect_nn
from bisect_nn.commands.warming import warm_for
from bisect_nn.core.interface import speaking_as
from bisect_nn.workers.child import tell
from bisect_nn.workers.pool import Pool
from bisect_nn.workers.sharing import reusing


def run_job(function: str, arguments: dict[str, Any]) -> None:
    with Pool(arguments.get("jobs")) as pool, reusing(pool):
        warm_for(pool, arguments)
        from bisect_nn.web.interface import PAGE
        from bisect_nn.web.uploads import require_no_python

        require_no_python(Path(arguments["model"]))  # a release that took no Python may have stored any name
        with speaking_as(PAGE):
            getattr(bisect_nn, function)(**arguments, progress=tell)
