"""How every command opens, stops and publishes its run."""

import math
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from bisect_nn.core.errors import Interrupted
from bisect_nn.core.progress import Progress, ProgressLog
from bisect_nn.core.scope import Scope
from bisect_nn.core.settings import Settings
from bisect_nn.report.folder import OutFolder
from bisect_nn.report.text import plain
from bisect_nn.workers.pool import Pool
from bisect_nn.workers.runner import Runner
from bisect_nn.workers.sharing import reusing, shared_pool

T = TypeVar("T")
PathArgument = str | os.PathLike[str]
Listener = Callable[[Progress], None]
# After Ctrl-C or the search's share of the budget, this is the time to verify and save what was found.
LEAST_GRACE, MOST_GRACE = 5.0, 20.0


@dataclass(frozen=True)
class Run:
    settings: Settings
    runner: Runner
    scope: Scope
    progress: ProgressLog
    started: float  # on the clock of `time.monotonic`
    staging: Path  # what is written here is published by `finish`
    folder: OutFolder | None

    @property
    def out(self) -> Path:
        return self.folder.path if self.folder else self.staging

    @property
    def seconds(self) -> float:
        return round(time.monotonic() - self.started, 2)

    def protect(self, paths: Collection[Path]) -> None:
        """Raises UsageError if publishing would replace one of these files, which the run reads."""
        if self.folder:
            self.folder.protect(paths)

    def finish(self, result: T) -> T:
        """Publishes the run. After Ctrl-C it then raises Interrupted, which carries the result."""
        if self.folder and any(self.staging.iterdir()):
            self.folder.publish(self.staging)
        if self.scope.was_interrupted:
            raise Interrupted(result)
        return result


@contextmanager
def open_run(
    settings: Settings,
    out: PathArgument | None = None,
    writes: Collection[str] = (),
    listener: Listener | None = None,
    adopted: Path | None = None,
    keeps_last_run: bool = True,
) -> Iterator[Run]:
    """`writes` are the files that the run is sure to put in `out`, or in a new temporary folder. Without any, there is
    no output folder. A run that is opened inside another shares its workers, and stops with it.
    """
    started = time.monotonic()
    reserve = min(MOST_GRACE, 0.2 * (settings.budget or math.inf))
    deadline = None if settings.budget is None else started + settings.budget - reserve
    with ExitStack() as stack:
        pool = shared_pool.get()
        if pool is None or settings.jobs not in (None, pool.jobs):
            pool = stack.enter_context(reusing(stack.enter_context(Pool(settings.jobs))))
        runner = Runner(pool, settings.timeout)
        stack.callback(shutil.rmtree, runner.scratch, ignore_errors=True)
        folder = None
        if writes:
            on_kept = _say_where_kept if keeps_last_run else None
            folder = stack.enter_context(OutFolder(Path(out) if out else None, writes, adopted, on_kept))
        scope = stack.enter_context(Scope(deadline, max(LEAST_GRACE, reserve), runner.log))
        stack.enter_context(scope.interruptible())
        progress = ProgressLog(lambda: sum(runner.compiles.copy().values()), listener)
        yield Run(settings, runner, scope, progress, started, Path(tempfile.mkdtemp(dir=runner.scratch)), folder)


def _say_where_kept(aside: Path) -> None:
    print(f"The last run's files are now in {plain(aside)}", file=sys.stderr)
