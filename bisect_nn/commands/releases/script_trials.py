"""Trials of a PyTorch repro script. Side a is PyTorch, and side b the package that converts the module.

Only the package that varies is installed. All else, which may be gigabytes, comes from the user's interpreter.
"""

import sys
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from bisect_nn.commands.releases.trials import BuildTrial, Trials
from bisect_nn.core.errors import CannotRun, UsageError
from bisect_nn.core.results import BackendInfo
from bisect_nn.environments.distribution import Distribution, Release
from bisect_nn.pytorch.host import users_python
from bisect_nn.pytorch.projects import PYTORCH, converter_of
from bisect_nn.pytorch.script import Installed, Interpreter, read_script
from bisect_nn.run import open_run


@dataclass
class ScriptTrials(Trials):
    installed: Installed | None = None  # under the user's interpreter

    @property
    def script(self) -> Path:
        return Path(str(self.given.model))

    @cached_property
    def _packages(self) -> dict[str, Distribution]:
        return {"a": PYTORCH, "b": converter_of(read_script(self.script))}

    @property
    def distribution(self) -> Distribution:
        return self._packages[self.of]

    @property
    def label(self) -> str:
        return self.distribution.name

    @property
    def own_release(self) -> Release | None:
        return None

    @property
    def repro_folder(self) -> Path:
        return self.script.parent

    @property
    def check_command(self) -> list[str]:
        return self.given.command_line("check", {"python": "python", "git_bisect": True})

    def own(self) -> BuildTrial:
        self.installed, trial = self._run(users_python(self.settings.python), [])
        if self.installed.python != "{}.{}".format(*sys.version_info):
            raise UsageError(
                f"Releases are installed for bisect-nn's own Python, and PyTorch's is {self.installed.python}. "
                f"Install bisect-nn under Python {self.installed.python}."
            )
        names = {side: package.name for side, package in self._packages.items()}
        self.backends = {
            "a": BackendInfo(names["a"], names["a"], self.installed.versions[names["a"]]),
            "b": BackendInfo(names["b"], names["b"], self.installed.versions[names["b"]]),
        }
        return trial

    def try_release(self, release: Release) -> BuildTrial:
        assert self.installed is not None
        return self._run(str(release.python), self.installed.folders)[1]

    def _run(self, python: str, behind: list[str]) -> tuple[Installed, BuildTrial]:
        with (
            open_run(self.settings) as run,
            closing(Interpreter(python, run.runner.log, self.settings.timeout, behind)) as own,
        ):
            installed = own.describe([package.name for package in self._packages.values()])
            build = installed.versions[self.distribution.name]
            try:
                mismatch = own.run(self.script).mismatch()
            except CannotRun as error:
                return installed, BuildTrial(
                    f"cannot run the script: {str(error).partition(': ')[2] or error}", build, skip="skipped"
                )
        said = mismatch.failure.message if mismatch and mismatch.failure else ""
        # The script itself has told this fault from others, on whichever side the package stands.
        return installed, BuildTrial(said, build, mismatch and replace(mismatch, side=self.of), bool(mismatch) or None)
