"""Names a setting or a command in a message as the user's interface does: by a flag, or by a field of the page."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar


class Interface:
    """The command line. Its flags serve in Python too, whose arguments have their names."""

    reads_files = True  # so a setting may be a file that the user has edited, or their code

    def setting(self, name: str, value: str = "") -> str:
        return f"--{name.replace('_', '-')} {value}".rstrip()

    def command(self, name: str, arguments: str = "") -> str:
        return f"`{' '.join(filter(None, ['bisect-nn', '' if name == 'bisect' else name, arguments]))}`"


_COMMAND_LINE = Interface()
_current = ContextVar("interface", default=_COMMAND_LINE)


@contextmanager
def speaking_as(interface: Interface) -> Iterator[None]:
    token = _current.set(interface)
    try:
        yield
    finally:
        _current.reset(token)


def setting(name: str, value: object = "") -> str:
    """`name` is that of the public functions' argument."""
    return _current.get().setting(name, str(value))


def command(name: str, arguments: str = "") -> str:
    """`name` is that of the public function."""
    return _current.get().command(name, arguments)


def reads_files() -> bool:
    return _current.get().reads_files
