"""`bisect_nn.assert_agree`."""

import shutil
from typing import Any

import bisect_nn
from bisect_nn.commands.warming import warm_for
from bisect_nn.core.results import Report
from bisect_nn.workers.sharing import warm_between_calls


def assert_agree(model: Any, *arguments: Any, **flags: Any) -> Report:
    """Raises AssertionError unless the sides agree, or differ only by rounding. It is for test suites, and takes the
    arguments of `bisect`. A tolerance of your own is held to in either case. A call that passes leaves
    files only in `out`.
    """
    __tracebackhide__ = True  # pytest then shows the caller's line
    with warm_between_calls(flags.get("jobs")) as pool:
        warm_for(pool, {"model": model, **dict(zip("ab", arguments, strict=False)), **flags})
        report = bisect_nn.bisect(model, *arguments, **flags)
    if report.exit_code:
        from bisect_nn.report.summary import describe
        from bisect_nn.report.terminal import as_text

        raise AssertionError(as_text(describe(report)).rstrip())
    if not flags.get("out"):
        shutil.rmtree(report.out)
    return report
