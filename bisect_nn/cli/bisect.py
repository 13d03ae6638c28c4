"""`bisect-nn MODEL`."""

import argparse

from bisect_nn.backends.pool import Pool
from bisect_nn.backends.spec import TRUSTED, parse_spec
from bisect_nn.cli.arguments import settings_from


def run(arguments: argparse.Namespace) -> int:
    settings = settings_from(arguments)
    with Pool(arguments.jobs) as pool:
        pool.warm([parse_spec(settings.a), parse_spec(settings.b), TRUSTED])
        # Imported only now, while the workers start.
        from bisect_nn import api
        from bisect_nn.graph.inputs import input_files
        from bisect_nn.report.files import json_text
        from bisect_nn.report.terminal import ProgressLine, print_report
        from bisect_nn.steps.session import Session

        with (
            ProgressLine() as line,
            Session(pool, settings, arguments.model, arguments.inputs, arguments.shapes, line) as session,
        ):
            report = api.run(session, arguments.out, input_files([arguments.model], arguments.inputs))
    if arguments.json:
        print(json_text(report), end="")
    else:
        print_report(report)
    return report.exit_code
