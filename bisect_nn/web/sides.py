"""The sides that the page offers, and the options that it may set."""

import re
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass

from bisect_nn.backends import registry
from bisect_nn.backends.protocol import Option
from bisect_nn.backends.spec import Spec, find_backend, harmless_options, is_harmless, options_of, parse_spec, spec_text
from bisect_nn.core.errors import UsageError
from bisect_nn.core.scope import Scope
from bisect_nn.core.settings import Settings
from bisect_nn.web import child


@dataclass(frozen=True)
class Offer:
    key: str  # the spec that it stands for
    label: str
    is_available: bool


def _needs_a_flag(name: str) -> bool:
    """Whether only `--side` can offer it. That also says why a plugin does not load."""
    try:
        return any(option.is_required and not option.can_be_harmless for option in options_of(find_backend(name)[1]))
    except UsageError:
        return True


def _page_options(name: str) -> list[Option]:
    return [row for row in harmless_options(name).values() if row.key != "frontend"]  # the page takes ONNX alone


class OfferedSides:
    """The sides on offer. `backends` has the backend of each, and `options` what the page may set for each backend."""

    def __init__(self, given: Sequence[str], python: str | None, scope: Scope) -> None:
        self._python, self._scope = python, scope
        self._versions: Future[dict[str, str | None]] | None = None
        self._given = {text: parse_spec(text) for text in given}
        usable = [name for name in registry.names() if not _needs_a_flag(name)]
        self.backends = {key: spec.name for key, spec in self._given.items()} | {name: name for name in usable}
        self.options = {name: _page_options(name) for name in self.backends.values()}
        self.with_options(Settings.a, {})  # checks `python`

    def ask_versions(self) -> "Future[dict[str, str | None]]":
        """Start asking for the runtimes' versions. It takes seconds, which the choice of a file hides."""
        if self._versions is None or (self._versions.done() and self._versions.exception()):
            specs = {key: self._under_python(key) for key in self.backends}
            self._versions = self._scope.start(child.ask, child.versions, specs)
        return self._versions

    def _under_python(self, spec: str) -> str:
        return Settings(a=spec, python=self._python).a

    def offers(self) -> list[Offer]:
        offers = []
        for key, version in self.ask_versions().result().items():
            spec = self._given.get(key)
            name = spec.name if spec else key
            if version is None and not spec and any(given.name == name for given in self._given.values()):
                continue
            title = find_backend(name)[1].title or name
            label = f"{title} {re.split('[,-]', version)[0]}" if version is not None else f"{title} (not installed)"
            offers.append(Offer(key, f"{label}, as {key}" if spec else label, version is not None))
        return offers

    def with_options(self, key: str, options: Mapping[str, str]) -> Spec:
        name = self.backends[key]
        for option, value in options.items():
            if not is_harmless(name, option, value):
                raise UsageError(
                    f"The page cannot set {option}={value}. It takes only the values in the hint. "
                    f"For a program, a library or a file, start the server with --side {name}:KEY=VALUE."
                )
        merged = {**(self._given[key].options if key in self._given else {}), **options}
        return parse_spec(self._under_python(spec_text(name, merged.items())))
