"""Where a runtime's releases come from, and where one of them is kept. Workers import this, so imports wait."""

import hashlib
import os
import platform
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from bisect_nn.core.errors import UsageError


@dataclass(frozen=True)
class Distribution:
    name: str  # on the package index
    # What to install beside some releases, by their range: {"<2.0": "numpy<2"}.
    companions: Mapping[str, str] = field(default_factory=dict)
    repository: str = ""  # on GitHub, or wherever REPOSITORY/compare/TAG...TAG shows the commits
    tag: str = "v{}"
    redirects: tuple[str, ...] = ()  # environment variables that would make a release load another build's files
    needs: tuple[str, ...] = ()  # what to install beside every release; "{}" stands for its version

    def for_options(self, options: Mapping[str, str]) -> "Distribution":
        """The package that serves these options."""
        return self

    def release(self, version: str) -> "Release":
        from packaging.specifiers import SpecifierSet
        from packaging.version import InvalidVersion, Version

        try:
            parsed = Version(version)
        except InvalidVersion:
            raise UsageError(f"version={version} is not a release's number. Write one such as 1.20.1.") from None
        fitting = [need for span, need in self.companions.items() if SpecifierSet(span).contains(parsed, True)]
        fitting += [need.format(parsed) for need in self.needs]
        return Release(self.name, str(parsed), ("numpy", "onnx", *fitting), self.redirects)

    def comparison(self, older: str, newer: str) -> str | None:
        """A link to the commits between two releases."""
        tags = "...".join(map(self.tag.format, (older, newer)))
        return f"{self.repository}/compare/{tags}" if self.repository else None


@dataclass(frozen=True)
class Release:
    """One release, with all that goes into its environment."""

    package: str
    version: str
    companions: tuple[str, ...]
    redirects: tuple[str, ...]

    @property
    def folder(self) -> Path:
        made_from = (self.companions, self.redirects, os.path.realpath(sys.executable), platform.machine())
        digest = hashlib.sha256(repr(made_from).encode()).hexdigest()[:8]
        return cache_folder() / "environments" / self.package / f"{self.version}-{digest}"

    @property
    def python(self) -> Path:
        return self.folder / "bin" / "python"

    def __str__(self) -> str:
        return f"{self.package} {self.version}"


def cache_folder() -> Path:
    import platformdirs

    return platformdirs.user_cache_path("bisect-nn").absolute() / "releases"


def is_in_the_cache(path: str) -> bool:
    return Path(path).is_relative_to(cache_folder())


def installed_version(name: str) -> str:
    from importlib.metadata import version

    return version(name)
