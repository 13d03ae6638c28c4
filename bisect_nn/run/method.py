"""The method."""

import os
import tempfile
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from pathlib import Path

from bisect_nn.errors import Stopped, Stuck
from bisect_nn.graph.inputs import InputsArgument, input_files
from bisect_nn.locate import causes
from bisect_nn.locate.ledger import Doubt, Ledger, verdict_of
from bisect_nn.locate.method import locate_faults
from bisect_nn.locate.search import Guesser, Search
from bisect_nn.probe.steadiness import require_no_chance_failure
from bisect_nn.progress import Progress
from bisect_nn.report.folder import OutFolder
from bisect_nn.results import Report
from bisect_nn.run.conclusion import write_report
from bisect_nn.run.findings import make_findings
from bisect_nn.run.prefetch import prefetch
from bisect_nn.run.session import ModelArgument, Session
from bisect_nn.scope import overtime
from bisect_nn.settings import DEFAULT_TIMEOUT, Settings
from bisect_nn.tensors.shapes import ShapesArgument
from bisect_nn.workers.pool import Pool


def bisect(
    model: ModelArgument,
    a: str = "ort",
    b: str = "tvm",
    inputs: InputsArgument = None,
    *,
    shapes: ShapesArgument = None,
    seed: int = 0,
    rtol: float | None = None,
    atol: float | None = None,
    strategy: str = "auto",
    timeout: float = DEFAULT_TIMEOUT,
    budget: float | None = None,
    jobs: int | None = None,
    shrink: bool = True,
    out: str | os.PathLike[str] | None = None,
    progress: Callable[[Progress], None] | None = None,
) -> Report:
    """Find why `model` differs between the backends `a` and `b`. The arguments are the command's flags.

    The report and repros go to `out`, or to a new temporary folder; see `Report.out`. Raises
    UsageError for bad input. After Ctrl-C the results so far are saved before KeyboardInterrupt goes on.
    """
    settings = Settings(a, b, seed, rtol, atol, strategy, timeout, budget, shrink)
    with Pool(jobs) as pool, Session(pool, settings, model, inputs, shapes, progress) as session:
        report = run(session, Path(out or tempfile.mkdtemp(prefix="bisect-nn-out-")), input_files([model], inputs))
        if session.scope.was_interrupted:
            raise KeyboardInterrupt
    return report


def run(session: Session, out: Path, protected: Collection[Path] = (), known: Collection[str] = ()) -> Report:
    """`protected` files are never replaced, and bugs with a `known` fingerprint are not shrunk."""
    with OutFolder(out, [*protected, *session.side_files]) as folder, session.scope.interruptible():
        staging = Path(tempfile.mkdtemp(dir=session.runner.scratch))
        with prefetch(session, known) as guesser:
            ledgers = search_samples(session, guesser)
        found = make_findings(session, ledgers, staging, known)  # diagnose, shrink, verify
        report = write_report(session, ledgers, found, staging, out)  # the verdict follows from the ledgers alone
        folder.publish(staging)
    return report


def search_samples(session: Session, guesser: Guesser) -> list[Ledger]:
    """A ledger for each of `session.samples`, until one has a cause and no other branch is left to run."""
    ledgers = [Ledger(session.graph)]  # all open, which means unresolved
    search = None
    try:
        session.start_backends()
        for k, sample in enumerate(session.samples):
            ledgers += [Ledger(session.graph)] * bool(k)
            search = Search(
                session.graph, sample.feeds, session.pair, session.settings.strategy, session.progress, guesser
            )
            search.confirm(ledgers[-1], partial(session.confirm, sample))
            locate_faults(search, ledgers[-1])
            if ledgers[-1].causes and not session.has_other_branches:
                break
        if verdict_of(ledgers) in ("agree", "noise"):
            session.require_tested()
            require_no_chance_failure(session.pair)
    except (Stopped, Stuck) as reason:
        ledgers[-1].add_doubt(search.doubt(reason) if search else Doubt(str(reason)))
        with suppress(Stopped, Stuck), overtime():  # what was located is still worth a finding
            if search:
                causes.settle(search, ledgers[-1])
    return ledgers
