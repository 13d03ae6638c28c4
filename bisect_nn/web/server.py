"""The page's server. It imports nothing heavy at the top, so that `--help` is quick and needs no extra."""

import os
import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from bisect_nn.core.errors import UsageError
from bisect_nn.core.progress import Progress
from bisect_nn.core.scope import Scope

DEFAULT_OUT = "bisect-nn-serve"
DEFAULT_MAX_UPLOAD, DEFAULT_MAX_UNPACKED = 4096, 16384  # in MB
LOOPBACK = "127.0.0.1"


@dataclass(frozen=True)
class Served:
    url: str
    out: Path
    exit_code: int = 0


def _print(url: str) -> None:
    print(url, flush=True)


def serve(
    port: int = 0,
    *,
    side: Sequence[str] = (),
    python: str | None = None,
    jobs: int | None = None,
    max_upload: int = DEFAULT_MAX_UPLOAD,
    max_unpacked: int = DEFAULT_MAX_UNPACKED,
    out: str | os.PathLike[str] = DEFAULT_OUT,
    ready: Callable[[str], None] = _print,
    progress: Callable[[Progress], None] | None = None,
) -> Served:
    """Serve the page on loopback until Ctrl-C or SIGTERM. The arguments are the flags of `bisect-nn serve`.

    `ready` is given the URL, which holds the token. Raises UsageError for bad input, or without the `serve` extra.
    """
    try:
        import flask  # noqa: F401
        import waitress
    except ImportError as error:
        raise UsageError(
            f"The page needs {error.name}, from the serve extra. Run `pip install '.[serve]'` in bisect-nn's folder."
        ) from None
    from bisect_nn.web.app import create_app
    from bisect_nn.web.queue import SHUTDOWN_SECONDS, Queue
    from bisect_nn.web.sides import OfferedSides
    from bisect_nn.web.site import SiteState
    from bisect_nn.web.store import Store
    from bisect_nn.web.uploads import Limits

    if not 0 <= port <= 65535:
        raise UsageError(f"--port is {port}. Give a number from 1 to 65535, or 0 for any free port.")
    for flag, value in ("--jobs", jobs), ("--max-upload", max_upload), ("--max-unpacked", max_unpacked):
        if value is not None and value < 1:
            raise UsageError(f"{flag} is {value}. Give 1 or more.")
    limits, token = Limits(max_upload, max_unpacked), secrets.token_hex(24)
    with Scope(grace=SHUTDOWN_SECONDS) as scope, scope.interruptible():
        sides = OfferedSides([side] if isinstance(side, str) else side, python, scope)
        with Store(Path(out)) as store:
            queue = Queue(store, progress)
            try:
                server = waitress.create_server(
                    create_app(SiteState(store, queue, sides, limits, jobs), token),
                    host=LOOPBACK,
                    port=port,
                    threads=8,
                    ident="bisect-nn",
                    asyncore_use_poll=True,
                    max_request_body_size=2 * limits.upload_bytes,  # below this, the page itself explains the limit
                )
            except OSError as error:
                raise UsageError(f"Cannot listen on port {port}: {error.strerror}. Give another --port.") from None
            scope.start(server.run)
            url = f"http://{LOOPBACK}:{server.effective_port}/?token={token}"
            try:
                ready(url)
                queue.work(scope)
            finally:
                server.task_dispatcher.shutdown()
                server.trigger.pull_trigger(lambda: waitress.wasyncore.close_all(server._map))
    return Served(url, store.root)
