"""What a run on the page consists of. The form shows a field, and the run uses it, exactly while `when` holds."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from bisect_nn.backends import registry
from bisect_nn.backends.protocol import Option
from bisect_nn.backends.rewriter import rewriter_names
from bisect_nn.backends.rewritten import REWRITE, SKIP
from bisect_nn.commands.precision.request import DEFAULT_LIMITS, TITLES
from bisect_nn.core.results import SIDES
from bisect_nn.core.settings import DEFAULT_TIMEOUT, Settings
from bisect_nn.report.text import plain
from bisect_nn.web.jobs import JOBS
from bisect_nn.web.sides import OfferedSides
from bisect_nn.web.store import StoredModel

DUMP = "dump"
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


def _jobs(*names: str) -> Condition:
    return {"job": names}


_SEARCHES, _WITH_TOLERANCE = _jobs("find", "fix"), _jobs("find", "fix", "compare")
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
        when=_jobs("fix"),
    ),
    Field("to", "Convert to", "choice", default=next(iter(TITLES)), choices=TITLES, when=_jobs("precision")),
    Field("max_error", "Largest error", "number", _LIMIT_HINT, when=_jobs("precision")),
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
_INPUTS, _SECOND_MODEL, _LAYOUT = "Your own inputs", "A second model", "Layout of raw 4-D inputs"
_LABELS = {"--" + each.name.replace("_", "-"): each.label for each in SETTINGS} | {
    "--a": "Side a",
    "--b": "Side b",
    "--inputs": _INPUTS,
    "--shapes": "Shape",
    "--model-b": _SECOND_MODEL,
    "--input-layout": _LAYOUT,
    "--map": "Mapping",
}


def in_the_pages_words(message: str) -> str:
    """A message of the command line's, with a field for each flag. The server's own flags stay."""
    message = re.sub(r"\nCorrect the sources in .* --map\.$", " Correct the mapping below.", message)
    message = message.replace("`bisect-nn MODEL` without `compare`", "the job Find")
    return re.sub(
        r"(?<![\w-])--[a-z-]+", lambda flag: f"“{_LABELS[flag[0]]}”" if flag[0] in _LABELS else flag[0], message
    )


def fields_of(model: StoredModel, sides: OfferedSides) -> dict[str, Field]:
    titles = {name: job.title for name, job in JOBS.items()}
    fields = [Field("job", "Job", "choice", default="find", choices=titles), *_sides(sides), *_inputs(model), *SETTINGS]
    return {each.name: each for each in fields}


def _sides(sides: OfferedSides) -> Iterator[Field]:
    formats = ", ".join([*registry.dump_formats(), ".npy files"])
    for side in map(str, SIDES):
        choices = {key: key for key in (*sides.backends, DUMP)}
        yield Field(side, f"Side {side}", "choice", default=getattr(Settings, side), choices=choices)
        for backend, options in sides.options.items():
            when = {side: [key for key, name in sides.backends.items() if name == backend]}
            yield from (_option(f"{side}.{backend}.", option, when) for option in options)
        hint = f"{formats} or a zip of those; an .npz; or Polygraphy's JSON."
        yield Field(f"{side}.dump", f"Dump of side {side}", "files", hint, when={side: [DUMP]})
    hint = "Optional. A quantised or simplified copy for side b, with its weight files."
    yield Field("model_b", _SECOND_MODEL, "files", hint, when={"job": ["compare"], "b": list(sides.backends)})
    yield Field("map", "Mapping", "kept", when=_jobs("compare"))


def _option(prefix: str, option: Option, when: Condition) -> Field:
    name, values = prefix + option.key, {choice: choice for choice in option.choices}
    if option.key == REWRITE:
        return Field(name, "Simplify the model first with", "choice", choices={"": "nothing"} | values, when=when)
    if option.key == SKIP:
        return Field(name, option.key, "text", option.hint, "none", when={**when, prefix + REWRITE: rewriter_names()})
    if option.harmless:
        return Field(name, option.key, "text", option.hint, when=when)
    default = f"default ({option.default})" if option.default else "default"
    return Field(name, option.key, "choice", option.help, choices={"": default} | values, when=when)


def _inputs(model: StoredModel) -> Iterator[Field]:
    hint = "Optional. An .npz or Polygraphy's JSON for each sample, or a zip of test_data_set_N folders. "
    hint += "An .npy or raw .bin will do too" + (", if it has its input's name." if model.inputs[1:] else ".")
    yield Field("inputs", _INPUTS, "files", hint)
    for k, tensor in enumerate(model.inputs):
        name = plain(tensor.name, 80)
        if tensor.is_dynamic:
            default = tensor.default_shape or "such as 1x3x8x8"
            yield Field(f"shape.{k}", f"Shape of {name}", "text", plain(tensor.dims, 200), default)
        if model.inputs[1:]:
            yield Field(f"input.{k}", name, "file", replaced_by="inputs")
    if any(tensor.default_shape.count("x") == 3 or not tensor.default_shape for tensor in model.inputs):
        choices = {"": "NCHW, or what fits a dump", "NCHW": "NCHW", "NHWC": "NHWC"}
        yield Field("layout", _LAYOUT, "choice", "For .bin files that you upload or download.", choices=choices)
