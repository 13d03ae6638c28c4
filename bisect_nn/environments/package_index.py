"""Calls uv on the user's own package index. Nothing else in bisect-nn reaches an index."""

import configparser
import errno
import os
import re
import subprocess
import sys
import tempfile
import tomllib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import platformdirs
import uv

from bisect_nn.backends.distribution import cache_folder
from bisect_nn.errors import CannotRun
from bisect_nn.scope import raise_if_stopped

_TICK = 0.05
_UV_INDEX_VARIABLES = ("UV_DEFAULT_INDEX", "UV_INDEX", "UV_INDEX_URL", "UV_EXTRA_INDEX_URL", "UV_CONFIG_FILE")
_UV_INDEX_KEYS = {"index", "index-url", "extra-index-url", "no-index"}
_FROM_PIP = {
    "index-url": "UV_DEFAULT_INDEX",
    "extra-index-url": "UV_INDEX",
    "trusted-host": "UV_INSECURE_HOST",
    "cert": "SSL_CERT_FILE",
    "client-cert": "SSL_CLIENT_CERT",
}
# These are meant for the user's own environment, and would change which release goes where.
_NOT_PASSED_ON = ("UV_SYSTEM_PYTHON", "UV_OVERRIDE", "UV_CONSTRAINT", "UV_VENV_SEED", "UV_WORKING_DIR", "UV_PYTHON")
_NO_NETWORK = re.compile("network was disabled|connectivity is disabled|failed to (fetch|download)", re.IGNORECASE)


class Unreachable(CannotRun):
    """The index does not answer."""


class Refused(CannotRun):
    """uv could not do it, and the message is its own."""


def list_versions(package: str) -> list[str]:
    """The final releases with a wheel for this machine, oldest first.

    uv has no command for this, so it is asked again and again for the newest before the last answer.
    """
    found: list[str] = []
    while True:
        wanted = f"{package}<{found[0]}" if found else package
        how = ["--no-deps", "--no-header", "--no-annotate", "--prerelease", "disallow", "--python", sys.executable]
        try:
            pinned = _pip("compile", "-", *how, given=wanted)
        except Refused as error:
            if "No solution found" not in str(error):
                raise
            return found
        found.insert(0, re.findall(r"(?m)^[\w.-]+==([^\s;+]+)", pinned)[0])


def make_environment(folder: Path, requirements: list[str], on_download: Callable[[str], None]) -> None:
    def on_line(line: str) -> None:
        if line.startswith("Downloading "):
            on_download(line.removeprefix("Downloading "))

    _run(["venv", "--no-project", "--python", sys.executable, str(folder)], {})
    _pip("install", "--python", str(folder / "bin" / "python"), "--", *requirements, on_line=on_line)


def _pip(command: str, *arguments: str, given: str = "", on_line: Callable[[str], None] | None = None) -> str:
    flags, variables = ([], {}) if _uv_names_an_index() else _as_pip_would()
    flags += ["--only-binary", ":all:", "--resolution", "highest"]
    return _run(["pip", command, *flags, *arguments], variables, given, on_line)


def _run(
    arguments: list[str], variables: dict[str, str], given: str = "", on_line: Callable[[str], None] | None = None
) -> str:
    own = {name: value for name, value in os.environ.items() if name not in _NOT_PASSED_ON}
    flags = ["--cache-dir", str(cache_folder() / "downloads"), "--color", "never", "--no-python-downloads"]
    with tempfile.TemporaryDirectory() as scratch:
        stdin, stdout, stderr = (Path(scratch, name) for name in ("in", "out", "err"))
        stdin.write_text(given)
        with stdin.open() as i, stdout.open("w") as o, stderr.open("w") as e, stderr.open(errors="replace") as said:
            process = subprocess.Popen(
                [uv.find_uv_bin(), *flags, *arguments],
                stdin=i,
                stdout=o,
                stderr=e,
                env=variables | own,
                cwd=cache_folder(),  # uv reads settings from its working folder, which may be a stranger's
                start_new_session=True,  # Ctrl-C must not look like a release that does not install
            )
            try:
                while process.returncode is None:
                    raise_if_stopped()
                    with suppress(subprocess.TimeoutExpired):
                        process.wait(_TICK)
                    for line in said.readlines():
                        if on_line:
                            on_line(line.strip())
            finally:
                process.kill()
                process.wait()
        if process.returncode:
            raise _error_from(stderr.read_text(errors="replace"))
        return stdout.read_text()


def _error_from(printed: str) -> Exception:
    message = " ".join((printed.partition("error: ")[2] or printed).split())
    if "No space left on device" in message:
        return OSError(errno.ENOSPC, message)
    return (Unreachable if _NO_NETWORK.search(message) else Refused)(message[:400])


def _settings_files(program: str, name: str) -> list[Path]:
    """Those of the machine, then the user's."""
    shared = platformdirs.site_config_dir(program, multipath=True).split(os.pathsep)
    folders = [*shared, os.path.expanduser(f"~/.config/{program}"), platformdirs.user_config_dir(program)]
    return [Path(folder, name) for folder in folders]


def _uv_names_an_index() -> bool:
    for path in (Path("/etc/uv/uv.toml"), *_settings_files("uv", "uv.toml")):
        with suppress(OSError, ValueError):  # uv itself reports a broken file
            settings = tomllib.loads(path.read_text())
            if _UV_INDEX_KEYS & {*settings, *settings.get("pip", ())}:
                return True
    return any(map(os.environ.get, _UV_INDEX_VARIABLES))


def _as_pip_would() -> tuple[list[str], dict[str, str]]:
    """uv ignores pip's settings, and would go to the public index. URLs may hold passwords, so they are no flags."""
    settings = _pip_settings()
    variables = {name: " ".join(settings[key].split()) for key, name in _FROM_PIP.items() if settings.get(key)}
    links = [link if "://" in link else os.path.abspath(link) for link in settings.get("find-links", "").split()]
    if links := [link for link in links if "://" in link or os.path.exists(link)]:  # pip only warns of the others
        variables["UV_FIND_LINKS"] = ",".join(links)
    variables["UV_INDEX_STRATEGY"] = "unsafe-best-match"  # pip's own rule: all indexes count alike
    return ["--no-index"] * (settings.get("no-index", "").lower() in ("1", "true", "yes", "on")), variables


def _pip_settings() -> dict[str, str]:
    named = os.environ.get("PIP_CONFIG_FILE", "")
    usual = [Path("/etc/pip.conf"), Path.home() / ".pip/pip.conf", *_settings_files("pip", "pip.conf")]
    parser = configparser.RawConfigParser()
    try:
        parser.read([] if named == os.devnull else [*usual, Path(sys.prefix, "pip.conf"), named])
    except (configparser.Error, UnicodeError) as error:
        raise CannotRun(f"pip's settings, which name your package index, cannot be read: {error}. Mend them.") from None
    entries = [entry for part in ("global", "install") if parser.has_section(part) for entry in parser.items(part)]
    entries += [(name.removeprefix("PIP_"), value) for name, value in os.environ.items() if name.startswith("PIP_")]
    return {key.lower().replace("_", "-"): value for key, value in entries if value}
