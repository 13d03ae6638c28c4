"""What "the same fault" means: for the search, for shrinking, for `check` and for `repro.py`."""

import re
from collections.abc import Container
from dataclasses import dataclass, field
from functools import cache

from bisect_nn.backends.registry import built_in
from bisect_nn.core.results import Failure, Kind, Mismatch, SideName

WRONG_RESULTS = ("values", "nonfinite", "shape", "dtype", "nondeterministic")
MOST_WORDS, MOST_WORDS_IN_A_PHRASE = 24, 10


@dataclass(frozen=True)
class Symptom:
    kind: Kind
    side: SideName | None = None
    failure: Failure | None = None
    names: Container[str] = field(default=(), repr=False)  # of the model, which its error may quote

    @classmethod
    def of(cls, mismatch: Mismatch, names: Container[str] = ()) -> "Symptom":
        return cls(mismatch.kind, mismatch.side, mismatch.failure, names)

    def matches(self, found: Mismatch | None, names: Container[str] = (), same_kind: bool = False) -> bool:
        """Whether it is this fault. Any wrong result matches another, unless `same_kind`.

        One fault can give a wrong value or a NaN. `names` are those of the model that gave `found`, if another did.
        """
        if found is None:
            return False
        if self.kind in WRONG_RESULTS and not same_kind:
            return found.kind in WRONG_RESULTS
        is_alike = found.kind == self.kind and self.side in (None, found.side)
        return is_alike and (self.failure is None or self.matches_failure(found.failure, names))

    def matches_failure(self, found: Failure | None, names: Container[str] = ()) -> bool:
        """Whether it has the same kind, stage and words, numbers and names aside."""
        own = self.failure
        if own is None or found is None or found.kind != own.kind:
            return False
        if own.kind == "timeout":
            return True
        if own.kind == "unsupported":  # the message lists every such op in the slice
            return found.stage == own.stage
        same_words = self._words(found.message, names) == self._words(own.message, names)
        return (found.stage, found.signal) == (own.stage, own.signal) and same_words

    @property
    def last_stage(self) -> str:
        """How far a side has to go to show it."""
        return self.failure.stage if self.failure and self.kind != "timeout" else "run"

    @property
    def words(self) -> tuple[str, ...]:
        return tuple(self._words(self.failure.message, ())) if self.failure else ()

    @property
    def phrase(self) -> str:
        """The longest run of the words that `matches` compares. A script looks for it in the error."""
        message = self.failure.message[:600] if self.failure else ""
        runs = self._runs(message.partition(": ")[2] or message, ())  # a script's text lacks the error's class
        return " ".join(max(runs, key=lambda run: len(" ".join(run)), default=[])[:MOST_WORDS_IN_A_PHRASE])

    def _words(self, message: str, names: Container[str]) -> list[str]:
        return [word for run in self._runs(message, names) for word in run][:MOST_WORDS]

    def _runs(self, message: str, names: Container[str]) -> list[list[str]]:
        """Plain words that follow each other, outside quotes and brackets."""
        text, removed = _varying().sub(" | ", message), 1
        while removed:
            text, removed = re.subn(r"\([^()]*\)|\[[^\[\]]*\]|\{[^{}]*\}", " | ", text)
        runs: list[list[str]] = [[]]
        for token in text.split():
            word = token.strip(".,:;")
            if not token.startswith(word):
                runs.append([])
            is_plain = word.isalpha() and word not in self.names and word not in names
            if is_plain:
                runs[-1].append(word)
            if not is_plain or not token.endswith(word):
                runs.append([])
        return runs


@cache
def _varying() -> re.Pattern[str]:
    """Every built-in backend's wording counts, since a program or a plugin may wrap any of them."""
    known = (kind.traits.varying_words for kind in built_in().values())
    return re.compile("|".join([*filter(None, known), r"(?<!\w)'[^']*'", r'"[^"]*"']))
