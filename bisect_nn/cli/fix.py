"""`bisect-nn fix MODEL`."""

import argparse

from bisect_nn.cli.arguments import add_out
from bisect_nn.cli.searching import add_search_arguments, started
from bisect_nn.results import SIDES


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_search_arguments(parser)
    parser.add_argument("--keep", choices=SIDES, help="the side whose result to keep where blame is undecided")
    add_out(parser, "bisect-nn-out")
    parser.epilog = "exit codes: 0 fixed, split or not needed, 1 not fixed, 2 bad usage or input, 3 unresolved"


def run(arguments: argparse.Namespace) -> int:
    with started(arguments) as (session, protected):
        from bisect_nn.report.files import json_text
        from bisect_nn.workflows.fix import output, workflow

        report = workflow.run(session, arguments.out, protected, arguments.keep)
    if arguments.json:
        print(json_text(report), end="")
    else:
        output.print_fix(report)
    return report.exit_code
