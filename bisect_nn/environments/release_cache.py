"""An environment for each release, in the user's cache folder. Any number of runs may share it."""

import fcntl
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import IO

import filelock
import msgspec
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from bisect_nn.backends.distribution import Distribution, Release, cache_folder
from bisect_nn.environments import package_index
from bisect_nn.environments.package_index import Refused, Unreachable
from bisect_nn.errors import CannotRun, UsageError
from bisect_nn.scope import raise_if_stopped

Announce = Callable[[str], None]
# Runs as the interpreter starts. PYTHONPATH is the usual way to a source build, which must not pass for the release.
_OWN_FILES_FIRST = "import os, sys; sys.path.insert(0, {site}); list(map(os.environ.pop, {names}, {names}))\n"


@dataclass(frozen=True)
class _Listing:
    versions: list[str]
    schema_version: int = 1


@dataclass(frozen=True)
class CacheContents:
    folder: str
    bytes: int
    releases: tuple[str, ...]


def hold() -> IO[str]:
    """Keeps the cache from being cleared, until the file is closed."""
    file = _users_file()
    fcntl.flock(file, fcntl.LOCK_SH)
    cache_folder().mkdir(exist_ok=True)
    return file


def _users_file() -> IO[str]:
    path = cache_folder().with_suffix(".lock")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        return path.open("a+")
    except OSError as error:
        fix = "Point XDG_CACHE_HOME at a folder that you can write to."
        raise UsageError(f"Cannot keep releases in {path.parent}: {error.strerror}. {fix}") from None


def is_ready(release: Release) -> bool:
    """An environment gets its name only once it is whole. Its interpreter is a link, which can go stale."""
    return release.python.exists()


def install(release: Release, announce: Announce) -> None:
    """Raises Unreachable or Refused. The caller holds the cache."""
    if is_ready(release):
        return
    home = release.folder.parent
    home.mkdir(parents=True, exist_ok=True)
    with _turn_at(release, announce):
        if is_ready(release):
            return
        announce(f"installing {release}")
        # A killed run's uv may still be writing to its folder, so each attempt has a new one.
        prefix = f".{release.folder.name}."
        for stale in (release.folder, *home.glob(prefix + "*.partial")):
            shutil.rmtree(stale, ignore_errors=True)
        with tempfile.TemporaryDirectory(".partial", prefix, home) as partial:
            _build(release, Path(partial, "environment"), announce)
            Path(partial, "environment").rename(release.folder)


@contextmanager
def _turn_at(release: Release, announce: Announce) -> Iterator[None]:
    lock, has_waited = filelock.FileLock(release.folder.with_name(f".{release.folder.name}.lock")), False
    while not lock.is_locked:
        raise_if_stopped()
        try:
            lock.acquire(timeout=0.2)
        except filelock.Timeout:
            if not has_waited:
                announce(f"waiting for another install of {release}")
            has_waited = True
    try:
        yield
    finally:
        lock.release()


def _build(release: Release, folder: Path, announce: Announce) -> None:
    wanted = [f"{release.package}=={release.version}", *release.companions]
    package_index.make_environment(folder, wanted, lambda wheel: announce(f"installing {release}: downloading {wheel}"))
    site = next(folder.glob("lib/*/site-packages"))
    found = [package.version for package in metadata.distributions(name=release.package, path=[str(site)])]
    if not any(SpecifierSet(f"=={release.version}").filter(found, prereleases=True)):
        raise Refused(f"uv's own settings made it install {found[0] if found else 'nothing'} there")
    final = release.folder / site.relative_to(folder)
    (site / "own_files_first.pth").write_text(_OWN_FILES_FIRST.format(site=ascii(str(final)), names=release.redirects))


def require(release: Release, announce: Announce) -> None:
    """As `install`, with errors that say what to do."""
    try:
        install(release, announce)
    except Unreachable as error:
        raise CannotRun(
            f"{release} is not in the cache, and the package index does not answer. Check your network, or use a "
            f"release that `bisect-nn backends` lists. uv says: {error}"
        ) from None
    except Refused as error:
        raise CannotRun(
            f"{release} cannot be installed from a wheel. Give another version=, or python=PATH for a build of your "
            f"own. uv says: {error}"
        ) from None


def list_versions(package: str, announce: Announce) -> list[str]:
    """From the index, oldest first. Raises Unreachable. The caller holds the cache."""
    announce(f"listing the releases of {package}")
    versions = package_index.list_versions(package)
    path = _listing_file(package)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(msgspec.json.encode(_Listing(versions)))
    return versions


def remembered_versions(distribution: Distribution) -> list[str]:
    """Those that the index had when it was last asked, and those that are installed."""
    path = _listing_file(distribution.name)
    versions = {_version_in(folder) for folder in path.parent.glob("[!.]*-*")}
    versions = {version for version in versions if not version.is_prerelease}
    with suppress(OSError, ValueError, msgspec.MsgspecError):  # lost, or cut short by a kill
        versions = {*map(Version, msgspec.json.decode(path.read_bytes(), type=_Listing).versions), *versions}
    return list(map(str, sorted(versions)))


def _listing_file(package: str) -> Path:
    return cache_folder() / "environments" / package / "versions.json"


def _version_in(folder: Path) -> Version:
    return Version(folder.name.rpartition("-")[0])


def contents() -> CacheContents:
    root, sizes = cache_folder(), {}
    for path in root.rglob("*"):
        with suppress(OSError):  # another run is at work
            status = path.lstat()
            sizes[status.st_ino] = 512 * status.st_blocks  # environments are hard links to the downloads
    found = sorted({(folder.parent.name, _version_in(folder)) for folder in root.glob("environments/*/[!.]*-*")})
    return CacheContents(str(root), sum(sizes.values()), tuple(f"{name} {version}" for name, version in found))


def clear() -> CacheContents:
    """Returns what was removed."""
    with _users_file() as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UsageError("Another run is using the cache. Clear it when that run has ended.") from None
        removed, root = contents(), cache_folder()
        for part in list(root.glob("*")):
            # Moved first, so that a kill leaves no half of an environment under its name.
            shutil.rmtree(part.rename(Path(tempfile.mkdtemp(dir=root), "removed")).parent)
    return removed
