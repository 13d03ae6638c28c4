"""What the pages share."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

from flask import current_app, g

from bisect_nn.web.queue import Queue
from bisect_nn.web.sides import OfferedSides
from bisect_nn.web.store import Store
from bisect_nn.web.uploads import Limits


@dataclass(frozen=True)
class SiteState:
    store: Store
    queue: Queue
    sides: OfferedSides
    limits: Limits
    jobs: int | None


def site() -> SiteState:
    return current_app.extensions["site"]


def scratch() -> Path:
    """A folder that goes with the request. It is on the store's disk, so that keeping an upload is a rename."""
    if "scratch" not in g:
        g.scratch = Path(tempfile.mkdtemp(dir=site().store.incoming))
    return g.scratch
