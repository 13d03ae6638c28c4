"""What `bisect-nn MODEL` and `bisect-nn fix MODEL` have in common: their flags, and how they start."""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from bisect_nn.cli.arguments import add_budget, add_model, add_search, add_sides, add_tolerance, settings_from
from bisect_nn.runtimes.spec import TRUSTED, parse_spec
from bisect_nn.workers.pool import Pool

if TYPE_CHECKING:
    from bisect_nn.run.session import Session


def add_search_arguments(parser: argparse.ArgumentParser) -> None:
    for add in add_model, add_sides, add_tolerance, add_search, add_budget:
        add(parser)


@contextmanager
def started(arguments: argparse.Namespace) -> Iterator[tuple["Session", list[Path]]]:
    """The session, and the user's files. Import heavy modules inside it, while the workers start."""
    settings = settings_from(arguments)
    with Pool(arguments.jobs) as pool:
        pool.warm([parse_spec(settings.a), parse_spec(settings.b), TRUSTED])
        from bisect_nn.graph.inputs import input_files
        from bisect_nn.report.terminal import ProgressLine
        from bisect_nn.run.session import Session

        with (
            ProgressLine() as line,
            Session(pool, settings, arguments.model, arguments.inputs, arguments.shapes, line) as session,
        ):
            yield session, input_files([arguments.model], arguments.inputs)
