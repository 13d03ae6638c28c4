"""A field of the page, and those that are the same for every model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from bisect_nn.commands.precision.request import DEFAULT_LIMITS, TITLES
from bisect_nn.core.settings import DEFAULT_TIMEOUT

SECOND_MODEL, LAYOUT = "A second model", "Layout of 4-D inputs"
Condition = Mapping[str, Sequence[str]]  # other fields, each with the values that it must have one of


@dataclass(frozen=True)
class Field:
    name: str  # where it has a flag, that of the job's argument too
    label: str
    kind: Literal["text", "integer", "number", "choice", "tick", "files", "file", "kept"] = "text"
    hint: str = ""
    default: str = ""  # of a choice; for the rest, what an empty field means
    choices: Mapping[str, str] = field(default_factory=dict)
    when: Condition = field(default_factory=dict)
    replaced_by: str = ""  # a new upload to that field ends the use of what this one has kept


def for_jobs(*names: str) -> Condition:
    return {"job": names}


_SEARCHES, _WITH_TOLERANCE = for_jobs("find", "fix"), for_jobs("find", "fix", "compare")
_LIMIT_HINT = "Relative to each output's largest value. By default " + ", ".join(
    f"{limit} for {TITLES[name]}" for name, limit in DEFAULT_LIMITS.items()
)
SETTINGS = (
    Field(
        "keep",
        "Result to keep",
        "choice",
        "Where the evidence does not say which side is wrong.",
        choices={"": "let bisect-nn choose", "a": "that of side a", "b": "that of side b"},
        when=for_jobs("fix"),
    ),
    Field("to", "Convert to", "choice", default=next(iter(TITLES)), choices=TITLES, when=for_jobs("precision")),
    Field("max_error", "Largest error", "number", _LIMIT_HINT, when=for_jobs("precision")),
    Field(
        "weights_only",
        "Convert only the weights",
        "tick",
        when={"job": ["precision"], "to": [name for name in TITLES if name != "int8-dynamic"]},
    ),
    Field("seed", "Seed", "integer", default="0"),
    Field("rtol", "Relative tolerance", "number", "With either, NumPy's allclose rule is used.", when=_WITH_TOLERANCE),
    Field("atol", "Absolute tolerance", "number", when=_WITH_TOLERANCE),
    Field("timeout", "Timeout", "number", "Seconds for one compile and run.", f"{DEFAULT_TIMEOUT:g}"),
    Field("budget", "Budget", "number", "Seconds for the whole run.", "none"),
    Field("strategy", "Strategy", "choice", choices={"": "auto", "bisect": "bisection alone"}, when=_SEARCHES),
    Field("no_shrink", "Do not shrink the repros", "tick", when=_SEARCHES),
)
