"""`bisect-nn serve`: the flags of the page's server."""

import argparse
import json
import sys

from bisect_nn.cli.arguments import add_out
from bisect_nn.core.progress import Progress
from bisect_nn.report.text import plain
from bisect_nn.web.server import DEFAULT_MAX_UNPACKED, DEFAULT_MAX_UPLOAD, DEFAULT_OUT, serve


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--port", type=int, default=0, metavar="N", help="on 127.0.0.1 (default: any free one)")
    add(
        "--side",
        action="append",
        default=[],
        metavar="SPEC",
        help="also offer this side, whose options may name programs and files; may be repeated",
    )
    add("--python", metavar="PATH", help="run every side under this interpreter, to test your own builds")
    add("--jobs", type=int, metavar="N", help="cores for a run (default: all)")
    for flag, default, what in (
        ("--max-upload", DEFAULT_MAX_UPLOAD, "the most that one request may send"),
        ("--max-unpacked", DEFAULT_MAX_UNPACKED, "the most that one zip may unpack to"),
    ):
        add(flag, type=int, default=default, metavar="MB", help=f"{what} (default: {default})")
    add_out(parser, DEFAULT_OUT)


def run(arguments: argparse.Namespace) -> int:
    def announce(url: str) -> None:
        if arguments.json:
            print(json.dumps({"schema_version": 1, "url": url}), flush=True)
        else:
            print(f"Open this page, and keep the address to yourself. Ctrl-C stops the server.\n{url}", flush=True)

    stage = None

    def show(progress: Progress) -> None:
        nonlocal stage
        if progress.stage != stage:  # a line for each stage, since a spinner would turn for hours
            stage = progress.stage
            print(f"running: {plain(stage)}", file=sys.stderr)

    return serve(
        arguments.port,
        side=arguments.side,
        python=arguments.python,
        jobs=arguments.jobs,
        max_upload=arguments.max_upload,
        max_unpacked=arguments.max_unpacked,
        out=arguments.out,
        ready=announce,
        progress=show,
    ).exit_code
