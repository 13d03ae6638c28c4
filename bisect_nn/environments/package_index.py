"""Calls uv on the user's own package index. Nothing else in bisect-nn reaches an index."""

import errno
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

import msgspec
import uv

from bisect_nn.core.errors import CannotRun
from bisect_nn.core.scope import TICK, raise_if_stopped
from bisect_nn.environments.distribution import cache_folder

Announce = Callable[[str], None]
# pip has no public way to give the settings that `pip install` would use. pip-tools asks in the same way.
_ASK_PIP = """
import json
from pip._internal.commands import create_command
from pip._internal.models.index import PyPI
options = create_command("install").parse_args([])[0]
print(json.dumps({**vars(options), "public_url": PyPI.simple_url}, default=str))
"""
# These are meant for the user's own environment, and would change which release goes where.
_NOT_PASSED_ON = ("UV_SYSTEM_PYTHON", "UV_OVERRIDE", "UV_CONSTRAINT", "UV_VENV_SEED", "UV_WORKING_DIR", "UV_PYTHON")
_NO_NETWORK = re.compile("network was disabled|connectivity is disabled|failed to (fetch|download)", re.IGNORECASE)
_NO_ACCESS = re.compile("401 Unauthorized|403 Forbidden")


class Unreachable(CannotRun):
    """The index does not answer."""


class Refused(CannotRun):
    """uv could not do it, and the message is its own."""


@dataclass
class _PipSettings:
    index_url: str
    public_url: str
    no_index: bool
    extra_index_urls: list[str] = field(default_factory=list)
    find_links: list[str] = field(default_factory=list)
    trusted_hosts: list[str] = field(default_factory=list)
    cert: str | None = None
    client_cert: str | None = None
    proxy: str | None = None

    @property
    def for_uv(self) -> dict[str, str]:
        """The settings as uv's variables, since URLs may hold passwords. A missing folder is left out, as by pip."""
        links = [link if "://" in link else os.path.abspath(os.path.expanduser(link)) for link in self.find_links]
        links = [link for link in links if "://" in link or os.path.exists(link)]
        variables = {
            "UV_DEFAULT_INDEX": self.index_url,
            "UV_INDEX": " ".join(self.extra_index_urls),
            "UV_INDEX_STRATEGY": "unsafe-best-match",  # pip's own rule: all indexes count alike
            "UV_FIND_LINKS": ",".join(filter(None, [*links, os.environ.get("UV_FIND_LINKS")])),
            "UV_INSECURE_HOST": " ".join(self.trusted_hosts),
            # pip's HTTP library lets these two overrule its own setting.
            "SSL_CERT_FILE": os.environ.get("REQUESTS_CA_BUNDLE") or os.environ.get("CURL_CA_BUNDLE") or self.cert,
            "SSL_CLIENT_CERT": self.client_cert,
        } | dict.fromkeys(("HTTP_PROXY", "HTTPS_PROXY"), self.proxy)
        return {name: value for name, value in variables.items() if value}


class PackageIndex:
    """The index that uv's settings name, or else pip's. Each program reads its own settings."""

    def __init__(self, announce: Announce) -> None:
        self._announce, here = announce, Path.cwd()
        # The working folder may be a stranger's. One that holds the user's own environment or cache is not.
        own = [Path(path).resolve() for path in (os.environ.get("VIRTUAL_ENV"), sys.prefix, cache_folder()) if path]
        self._folder = next(folder for folder in (here, *here.parents) if any(p.is_relative_to(folder) for p in own))
        unset = _indexes_in(here, {name: "" for name in os.environ if name.startswith("UV_")} | {"UV_NO_CONFIG": "1"})
        self._pip = _pip_settings() if _indexes_in(self._folder, {}) == unset else None
        is_public = self._pip and self._pip.index_url == self._pip.public_url and not self._pip.no_index
        if is_public and here != self._folder and _indexes_in(here, {}) != unset:
            raise CannotRun(
                f"uv's settings in or above {here} name an index, but that folder may be a stranger's. To use them, "
                "activate its environment, or name the file in UV_CONFIG_FILE. UV_NO_CONFIG=1 ignores them."
            )

    def versions(self, package: str) -> list[str]:
        """The final releases with a wheel for this machine, oldest first.

        uv has no command for this, so it is asked again and again for the newest before the last answer.
        """
        how = ["--no-deps", "--no-header", "--no-annotate", "--prerelease", "disallow", "--python", sys.executable]
        found: list[str] = []
        while True:
            try:
                pinned = self._ask("compile", "-", *how, given=f"{package}<{found[0]}" if found else package)
            except Refused as error:
                if "No solution found" not in str(error) or (_NO_ACCESS.search(str(error)) and not found):
                    raise
                return found
            found.insert(0, re.findall(r"(?m)^[\w.-]+==([^\s;+]+)", pinned)[0])

    def make_environment(self, folder: Path, requirements: list[str], on_line: Announce) -> None:
        _uv(["venv", "--no-project", "--python", sys.executable, str(folder)], self._folder, {})
        self._ask("install", "--python", str(folder / "bin" / "python"), "--", *requirements, on_line=on_line)

    def _ask(self, command: str, *arguments: str, given: str = "", on_line: Announce | None = None) -> str:
        pip, flags = self._pip, ["--only-binary", ":all:", "--resolution", "highest"]
        flags += ["--no-index"] if pip and pip.no_index else []
        try:
            return _uv(["pip", command, *flags, *arguments], self._folder, pip.for_uv if pip else {}, given, on_line)
        except Refused as error:
            if "was not found in" not in str(error) or "first-index" in arguments:
                raise
            arguments = ("--index-strategy", "first-index", *arguments)  # only so does uv tell of a refused login
        except Unreachable as error:
            urls = [pip.index_url, *pip.extra_index_urls] if pip else []
            silent = next((url for url in urls if f"{_without_login(url)}/" in str(error)), None)
            if pip is None or silent is None or len(urls) == 1:
                raise
            self._announce(f"going on without {_without_login(silent)}, which does not answer")  # as pip does
            urls.remove(silent)
            pip.index_url, *pip.extra_index_urls = urls
        return self._ask(command, *arguments, given=given, on_line=on_line)


def _without_login(url: str) -> str:
    return urlsplit(url).netloc.rpartition("@")[2] + urlsplit(url).path.rstrip("/")


def _indexes_in(folder: Path, variables: Mapping[str, str]) -> str:
    """Those that uv would ask from there."""
    how = ["--offline", "--no-header", "--emit-index-url", "--python", sys.executable]
    return _uv(["pip", "compile", "-", *how], folder, variables)


def _pip_settings() -> _PipSettings:
    done = subprocess.run([sys.executable, "-P", "-c", _ASK_PIP], capture_output=True, text=True)
    if done.returncode:
        said = (done.stderr or done.stdout).strip().rpartition("\n")[2]
        raise CannotRun(f"pip's settings, which name your package index, cannot be read: {said} Mend them.")
    return msgspec.json.decode(done.stdout, type=_PipSettings, strict=False)


def _uv(
    arguments: list[str], folder: Path, variables: Mapping[str, str], given: str = "", on_line: Announce | None = None
) -> str:
    """uv reads the settings in and above `folder`. An empty one of `variables` is unset."""
    merged = {**os.environ, **dict.fromkeys(_NOT_PASSED_ON, ""), **variables}
    flags = ["--cache-dir", str(cache_folder() / "downloads"), "--color", "never", "--no-python-downloads"]
    with tempfile.TemporaryDirectory() as scratch:
        stdin, result, printed = (Path(scratch, name) for name in ("in", "out", "printed"))
        stdin.write_text(given)
        result.touch()
        output = ["--output-file", str(result)] if "compile" in arguments else []  # or its settings might name one
        with stdin.open() as i, printed.open("w") as o, printed.open(errors="replace") as said:
            process = subprocess.Popen(
                [uv.find_uv_bin(), *flags, *arguments, *output],
                stdin=i,
                stdout=o,
                stderr=o,
                env={name: value for name, value in merged.items() if value},
                cwd=folder,
                start_new_session=True,  # Ctrl-C must not look like a release that does not install
            )
            try:
                while process.returncode is None:
                    raise_if_stopped()
                    with suppress(subprocess.TimeoutExpired):
                        process.wait(TICK)
                    for line in said.readlines():
                        if on_line:
                            on_line(line.strip())
            finally:
                process.kill()
                process.wait()
        if process.returncode:
            raise _error_from(printed.read_text(errors="replace"))
        return result.read_text()


def _error_from(printed: str) -> Exception:
    message = " ".join((printed.partition("error: ")[2] or printed).split())
    if "No space left on device" in message:
        return OSError(errno.ENOSPC, message)
    if denied := _NO_ACCESS.search(message):
        return Refused(f"{denied[0]}: check your login to the index. {message[:400]}")
    return (Unreachable if _NO_NETWORK.search(message) else Refused)(message[:400])
