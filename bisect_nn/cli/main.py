"""The entry point. Heavy imports wait until the workers have been started."""

import atexit
import gc
import logging
import os
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from importlib import import_module

from bisect_nn.cli import commands
from bisect_nn.cli.arguments import COMMANDS, parser_for
from bisect_nn.cli.streams import GuardedStream, guarded_streams
from bisect_nn.core.errors import InSeveralLines, UsageError, full_disk_explained
from bisect_nn.core.printable import plain
from bisect_nn.core.settings import NO_SPINNING

BAD_USAGE, OWN_FAULT, INTERRUPTED, CLOSED_PIPE = 2, 4, 130, 141
# For `git bisect run`, where any other code below 128 would mark the commit as bad.
ABORT_GIT_BISECT = 255


def main(argv: Sequence[str] | None = None) -> int:
    atexit.register(gc.freeze)  # Python's last collections take a tenth of a second
    gc.set_threshold(150_000)  # and so do those while it imports
    os.environ.update(NO_SPINNING | os.environ.copy())
    with guarded_streams() as stdout:
        return _run(list(sys.argv[1:] if argv is None else argv), stdout)


def _dispatch(command: str, words: list[str]) -> int:
    parser = parser_for(command)
    if command in commands.FLAGS:
        commands.FLAGS[command](parser)
        run = partial(commands.call, command)
    else:
        module = import_module(f"bisect_nn.cli.{command}")
        module.add_arguments(parser)
        run = module.run
    arguments = parser.parse_args(words)
    with _logging_steps() if vars(arguments).pop("verbose") else nullcontext():
        return run(arguments)


class _PlainFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return f"{record.relativeCreated / 1000:7.2f} s  {plain(record.getMessage())}"


@contextmanager
def _logging_steps() -> Iterator[None]:
    logger, handler = logging.getLogger("bisect_nn"), logging.StreamHandler(sys.stderr)
    handler.setFormatter(_PlainFormatter())
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(logging.NOTSET)


def _run(words: list[str], stdout: GuardedStream) -> int:
    """Progress that stderr cannot take is dropped. A result that stdout cannot take gives no verdict."""
    command = words.pop(0) if words and words[0] in COMMANDS else "bisect"
    for_git = "--git-bisect" in words
    try:
        with full_disk_explained():
            status = _dispatch(command, words)
        stdout.flush()
        if isinstance(stdout.error, BrokenPipeError):
            return CLOSED_PIPE
        if stdout.error:
            raise UsageError(f"Cannot write to stdout: {stdout.error.strerror}. Send it somewhere else.")
        return status
    except UsageError as error:
        lines = str(error).splitlines() if isinstance(error, InSeveralLines) else [str(error)]
        print("bisect-nn: " + "\n".join(map(plain, lines)), file=sys.stderr)
        return ABORT_GIT_BISECT if for_git else BAD_USAGE
    except KeyboardInterrupt:
        print("bisect-nn: interrupted", file=sys.stderr)
        return INTERRUPTED
    except Exception:
        traceback.print_exc()
        print("bisect-nn: this is a fault of bisect-nn, not of your model. Please report it.", file=sys.stderr)
        return ABORT_GIT_BISECT if for_git else OWN_FAULT
