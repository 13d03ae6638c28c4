"""The errors that users see, and the ones that end a search early."""

import errno
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class UsageError(Exception):
    """Bad usage or input. The message names the cause and the fix."""


class CannotRun(UsageError):
    """A backend does not load, or neither side runs the model. Under `git bisect` that skips a commit."""


class InSeveralLines(UsageError):
    """Its line breaks are its own. In any other message they come from a name, and are spelled out."""


class InUsersCode(InSeveralLines):
    """Code that the user named has raised an error. The message has their traceback."""


class Stopped(Exception):
    """The budget ran out, or the user pressed Ctrl-C."""


class Interrupted(KeyboardInterrupt):
    """Ctrl-C, once the results so far have been saved."""

    def __init__(self, result: object) -> None:
        self.result = result


class Stuck(Exception):
    """The search cannot go on. The message says why."""


@contextmanager
def full_disk_explained() -> Iterator[None]:
    """A full disk is no fault of a backend, nor of bisect-nn."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise UsageError("The disk is full. Free some space, or point TMPDIR and --out at a larger disk.") from None


def listing(names: Iterable[object], most: int = 8) -> str:
    """Quoted names for a message, cut short when there are many."""
    quoted = [repr(str(name)) for name in names]
    rest = f" and {len(quoted) - most} more" if len(quoted) > most else ""
    return ", ".join(quoted[:most]) + rest or "none"


def without_local_paths(message: str) -> str:
    """Cut paths of this machine down to their last part. Tensor names such as /layer/Add look alike, and stay."""

    def shorten(match: re.Match[str]) -> str:
        return match[0].rpartition("/")[2] if os.path.exists(match[1]) else match[0]

    return re.sub(r"(?<![\w./])(/[\w.@+~-]+/[\w.@+~-]+)[\w.@+~/-]*", shorten, message)
