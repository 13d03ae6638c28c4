"""`bisect-nn MODEL`."""

import argparse

import bisect_nn
from bisect_nn.cli.arguments import add_out
from bisect_nn.cli.searching import add_search_arguments, started


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_search_arguments(parser)
    add_out(parser, "bisect-nn-out")
    parser.add_argument("--version", action="version", version=f"bisect-nn {bisect_nn.__version__}")


def run(arguments: argparse.Namespace) -> int:
    with started(arguments) as (session, protected):
        from bisect_nn.report.files import json_text
        from bisect_nn.report.terminal import print_report
        from bisect_nn.run import method as api

        report = api.run(session, arguments.out, protected)
    if arguments.json:
        print(json_text(report), end="")
    else:
        print_report(report)
    return report.exit_code
