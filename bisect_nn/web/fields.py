"""What a run on the page consists of. The form shows a field, and the run uses it, exactly while `when` holds."""

from collections.abc import Iterator

from bisect_nn.backends import registry
from bisect_nn.backends.protocol import Option
from bisect_nn.backends.rewriter import rewriter_names
from bisect_nn.backends.rewritten import REWRITE, SKIP
from bisect_nn.core.results import SIDES
from bisect_nn.core.settings import Settings
from bisect_nn.report.text import plain
from bisect_nn.web.jobs import JOBS
from bisect_nn.web.settings import LAYOUT, SECOND_MODEL, SETTINGS, Condition, Field, for_jobs
from bisect_nn.web.sides import OfferedSides
from bisect_nn.web.store import StoredModel

DUMP = "dump"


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
    yield Field("model_b", SECOND_MODEL, "files", hint, when={"job": ["compare"], "b": list(sides.backends)})
    yield Field("map", "Mapping", "kept", when=for_jobs("compare"))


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
    yield Field("inputs", "Your own inputs", "files", hint)
    for k, tensor in enumerate(model.inputs):
        name = plain(tensor.name, 80)
        if tensor.is_dynamic:
            default = tensor.default_shape or "such as 1x3x8x8"
            yield Field(f"shape.{k}", f"Shape of {name}", "text", plain(tensor.dims, 200), default)
        if model.inputs[1:]:
            yield Field(f"input.{k}", name, "file", replaced_by="inputs")
    if any(tensor.default_shape.count("x") == 3 or not tensor.default_shape for tensor in model.inputs):
        choices = {"": "NCHW, or what fits a dump", "NCHW": "NCHW", "NHWC": "NHWC"}
        yield Field(
            "layout", LAYOUT, "choice", "For .bin files, and for arrays that fit only as NHWC.", choices=choices
        )
