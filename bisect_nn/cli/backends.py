"""`bisect-nn backends`: lists the runtimes, their options and the cache of releases."""

import argparse
from importlib import metadata
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path

from rich.filesize import decimal

from bisect_nn.backends import registry
from bisect_nn.backends.spec import EVERY_SIDE, Spec, find_backend, options_of, parse_spec
from bisect_nn.core.errors import CannotRun, UsageError
from bisect_nn.core.scope import Scope, in_parallel
from bisect_nn.core.settings import DEFAULT_TIMEOUT
from bisect_nn.environments import release_cache
from bisect_nn.report.files import json_text
from bisect_nn.report.terminal import say
from bisect_nn.report.text import count, plain
from bisect_nn.workers.pool import Pool


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--clear-cache", action="store_true", help="remove the releases that version= and `releases` have installed"
    )


def run(arguments: argparse.Namespace) -> int:
    if arguments.clear_cache:
        return _clear_cache(arguments.json)
    with Pool() as pool, Scope() as scope:
        measuring = scope.start(release_cache.contents)
        described = in_parallel(lambda name: _describe(name, pool), registry.names())
        cache = measuring.result()
    if arguments.json:
        print(json_text({"schema_version": 1, "backends": described, "cache": cache}), end="")
        return 0
    for backend in described:
        state = (backend["version"] or "available") if backend["available"] else "missing"
        say(plain(f"{backend['name']}  {state}"), "bold")
        if backend["python"]:
            say(f"  from the active environment: {plain(backend['python'])}")
        if backend["problem"]:
            say(f"  {plain(backend['problem'])}", "yellow")
        for key, meaning in backend["options"].items():
            say(f"  {key + 'KEY' if key.endswith('.') else key:<19} {meaning}")
    say("every backend", "bold")
    for option in EVERY_SIDE:
        say(f"  {option.key:<19} {option.description}")
    say(f"cache  {decimal(cache.bytes)} in {plain(cache.folder)}", "bold")
    for package, releases in groupby(map(str.split, cache.releases), key=lambda release: release[0]):
        say(f"  {plain(package)} {', '.join(version for _, version in releases)}")
    if cache.bytes:
        say("  Clear it with: bisect-nn backends --clear-cache", "dim")
    return 0


def _clear_cache(as_json: bool) -> int:
    removed = release_cache.clear()
    if as_json:
        print(json_text({"schema_version": 1, "removed": removed}), end="")
    else:
        releases = count(len(removed.releases), "release")
        say(f"Removed {releases}, {decimal(removed.bytes)}, from {plain(removed.folder)}")
    return 0


def _describe(name: str, pool: Pool) -> dict:
    described = {"name": name, "available": True, "version": None, "problem": None, "install": None, "options": {}}
    described["python"] = None  # the active environment's, where the runtime is taken from there
    try:
        found = find_backend(name)[1]
        described["install"] = found.install or None
        described["options"] = {row.key: row.description for row in options_of(found)}
        spec = parse_spec(name)
        described |= {
            "version": _installed_version(spec) or _loaded_version(spec, pool),
            "python": spec.options.get("python"),
        }
    except CannotRun as error:
        described |= {"available": False, "problem": str(error)}
    except UsageError:  # it needs an option before it has a version, as cmd does
        pass
    return described


def _installed_version(spec: Spec) -> str | None:
    """Spares the seconds that a runtime takes to load. None for a plugin, a source build or another environment."""
    backend = spec.backend
    top = (backend.package or backend.traits.module).partition(".")[0]
    if spec.items or not top or spec.name not in registry.folders():
        return None
    if (module := find_spec(top)) is None:
        raise CannotRun(f"It is not installed. Install it with: {backend.install}")
    for found in metadata.distributions(name=spec.distribution.name if backend.distribution else top):
        if module.origin and Path(module.origin).parent == found.locate_file(top):
            return found.version
    return None


def _loaded_version(spec: Spec, pool: Pool) -> str:
    from bisect_nn.workers.runner import Runner

    return Runner(pool, DEFAULT_TIMEOUT).version(spec)
