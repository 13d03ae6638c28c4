"""The errors that users see, and the ones that end a search early."""

from collections.abc import Iterable


class UsageError(Exception):
    """Bad usage or input. The message names the cause and the fix."""


class Stopped(Exception):
    """The budget ran out, or the user pressed Ctrl-C."""


class Stuck(Exception):
    """The search cannot go on. The message says why."""


def listing(names: Iterable[object], most: int = 8) -> str:
    """Quoted names for a message, cut short when there are many."""
    quoted = [repr(str(name)) for name in names]
    rest = f" and {len(quoted) - most} more" if len(quoted) > most else ""
    return ", ".join(quoted[:most]) + rest or "none"
