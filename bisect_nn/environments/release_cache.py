"""An environment for each release, in the user's cache folder. Any number of runs may share it."""

import shutil
import subprocess
import tempfile
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import cached_property
from importlib import metadata
from pathlib import Path

import filelock
import msgspec
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from bisect_nn.core.errors import CannotRun, UsageError
from bisect_nn.core.scope import raise_if_stopped
from bisect_nn.environments.distribution import Distribution, Release, cache_folder
from bisect_nn.environments.package_index import Announce, PackageIndex, Refused, Unreachable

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


class ReleaseCache:
    """The installed releases. The cache cannot be cleared until this is closed."""

    def __init__(self, announce: Announce) -> None:
        self._announce, self._users = announce, _users_lock()
        self._users.acquire_read()
        cache_folder().mkdir(exist_ok=True)

    def close(self) -> None:
        self._users.close()

    @cached_property
    def _index(self) -> PackageIndex:
        return PackageIndex(self._announce)

    def install(self, release: Release) -> None:
        """Install the release unless it is there. Raises Unreachable or Refused."""
        if is_ready(release):
            return
        home, prefix = release.folder.parent, f".{release.folder.name}."
        home.mkdir(parents=True, exist_ok=True)
        with self._wait_for_lock(release, filelock.FileLock(home / f"{prefix}lock")):
            if is_ready(release):
                return
            self._announce(f"installing {release}")
            # A killed run's uv may still be writing to its folder, so each attempt has a new one.
            for stale in (release.folder, *home.glob(prefix + "*.partial")):
                shutil.rmtree(stale, ignore_errors=True)
            with tempfile.TemporaryDirectory(".partial", prefix, home) as partial:
                self._build(release, Path(partial, "environment"))
                Path(partial, "environment").rename(release.folder)

    def _wait_for_lock(self, release: Release, lock: filelock.BaseFileLock) -> filelock.AcquireReturnProxy:
        with suppress(filelock.Timeout):
            return lock.acquire(timeout=0.2)
        self._announce(f"waiting for another install of {release}")
        while True:
            raise_if_stopped()
            with suppress(filelock.Timeout):
                return lock.acquire(timeout=0.2)

    def _build(self, release: Release, folder: Path) -> None:
        def on_line(line: str) -> None:
            if line.startswith("Downloading "):
                self._announce(f"installing {release}: downloading {line.removeprefix('Downloading ')}")

        self._index.make_environment(folder, [f"{release.package}=={release.version}", *release.companions], on_line)
        site = next(folder.glob("lib/*/site-packages"))
        found = [package.version for package in metadata.distributions(name=release.package, path=[str(site)])]
        if not any(SpecifierSet(f"=={release.version}").filter(found, prereleases=True)):
            raise Refused(f"uv's own settings made it install {found[0] if found else 'nothing'} there")
        final_site = release.folder / site.relative_to(folder)
        start = _OWN_FILES_FIRST.format(site=ascii(str(final_site)), names=release.redirects)
        (site / "own_files_first.pth").write_text(start)

    def require(self, release: Release) -> None:
        """Install the release, with errors that say what to do."""
        try:
            self.install(release)
        except Unreachable as error:
            raise CannotRun(
                f"{release} is not in the cache, and the package index does not answer. Check your network, or use a "
                f"release that `bisect-nn backends` lists. uv says: {error}"
            ) from None
        except Refused as error:
            raise CannotRun(
                f"{release} cannot be installed from a wheel. Give another version=, or python=PATH for a build of "
                f"your own. uv says: {error}"
            ) from None

    def versions(self, package: str) -> list[str]:
        """The releases that the index has, oldest first. Raises Unreachable or Refused."""
        self._announce(f"listing the releases of {package}")
        versions, path = self._index.versions(package), _listing_file(package)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(msgspec.json.encode(_Listing(versions)))
        return versions


def _users_lock() -> filelock.ReadWriteLock:
    path = cache_folder().with_suffix(".users")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        fix = "Point XDG_CACHE_HOME at a folder that you can write to."
        raise UsageError(f"Cannot keep releases in {path.parent}: {error.strerror}. {fix}") from None
    return filelock.ReadWriteLock(path, is_singleton=False)


def is_ready(release: Release) -> bool:
    """Whether it is installed. An environment is named only once whole, but its interpreter's link can go stale."""
    return release.python.exists()


def remembered_versions(distribution: Distribution) -> list[str]:
    """The releases that the index had when it was last asked, and those that are installed."""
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
    root = cache_folder()
    # It counts hard links once, as from the environments to the downloads, in a fifth of the time that Python takes.
    used = subprocess.run(["du", "-sk", root], capture_output=True).stdout.split()
    found = sorted({(folder.parent.name, _version_in(folder)) for folder in root.glob("environments/*/[!.]*-*")})
    size = 1024 * int(used[0]) if used and any(root.glob("*")) else 0
    return CacheContents(str(root), size, tuple(f"{name} {version}" for name, version in found))


def clear() -> CacheContents:
    """Empty the cache. Returns what was removed."""
    with closing(_users_lock()) as users:
        try:
            users.acquire_write(blocking=False)
        except filelock.Timeout:
            raise UsageError("Another run is using the cache. Clear it when that run has ended.") from None
        removed, root = contents(), cache_folder()
        for part in list(root.glob("*")):
            # Moved first, so that a kill leaves no half of an environment under its name.
            shutil.rmtree(part.rename(Path(tempfile.mkdtemp(dir=root), "removed")).parent)
    return removed
