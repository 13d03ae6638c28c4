"""Turns a search, finished or not, into the facts of the report."""

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

import onnx
from onnx import TensorProto

from bisect_nn.errors import listing
from bisect_nn.graph import walk
from bisect_nn.graph.index import Graph
from bisect_nn.report.text import count, number
from bisect_nn.tensors.store import Held
from bisect_nn.workflows.precision.float16 import Float16
from bisect_nn.workflows.precision.int8 import Int8
from bisect_nn.workflows.precision.quality import output_qualities
from bisect_nn.workflows.precision.ranking import PRODUCTS, Suspect, explain, shape_of, terms_summed
from bisect_nn.workflows.precision.request import FLOAT16_MAX
from bisect_nn.workflows.precision.results import KeptNode, MixedModel, Point, Samples
from bisect_nn.workflows.precision.search import NOTHING, Search
from bisect_nn.workflows.precision.trials import Trial

MOSTLY_FLOAT32 = 0.2


def describe(base: MixedModel, search: Search, trial: Trial, generated: bool) -> MixedModel:
    conversion, graph = trial.conversion, trial.conversion.graph
    error = trial.error(search.examples)
    kept = tuple(_kept_nodes(search, trial))
    narrow = set() if base.weights_only else set(conversion.candidates) - trial.keep
    runs = [(example.expected, result.outputs) for example, result in trial.results.items() if not result.failure]
    held_out = [example for example in search.held_out if example in trial.errors]
    plain = search.real.trials.get((search.plain, NOTHING))
    return replace(
        base,
        met=error <= search.limit and trial.has_run(search.searched),
        keep=tuple(entry.node.name for entry in kept),
        error=error,
        plain_error=plain.error(search.examples) if plain and plain.errors else None,
        minimal=trial is search.found
        and not any(d and d.has_failure("timeout") for d in _drops(search, trial).values()),
        kept=kept,
        candidates=len(conversion.candidates) + len(conversion.fixed),
        outputs=output_qualities(graph, runs) if runs else (),
        samples=Samples(
            sum(example in trial.errors for example in search.searched),
            len(held_out),
            len(search.joined),
            generated,
            trial.error(search.searched),
            trial.error(held_out) if held_out else None,
        ),
        recipe=str(conversion.recipe) if isinstance(conversion, Int8) else None,
        quantize_static=conversion.arguments if isinstance(conversion, Int8) else None,
        recipes=tuple(search.recipes),
        narrow_arithmetic=narrow_arithmetic(graph, narrow, search.values, search.ranges.extremes.keys()),
        trials=tuple(_points(search, trial)),
    )


def narrow_arithmetic(
    graph: Graph, narrow: Collection[str], values: Mapping[str, Held], floats: Collection[str]
) -> float:
    """The share of the multiply-adds. An op that is no product counts one for each element."""
    work = {}
    for i, node in enumerate(graph.nodes):
        if graph.writes[i] and graph.writes[i][0] in floats and graph.writes[i][0] not in graph.static:
            terms = terms_summed(graph, i, values) if node.op_type in PRODUCTS else 1
            work[node.name] = terms * math.prod(shape_of(graph, graph.writes[i][0], values))
    return sum(amount for name, amount in work.items() if name in narrow) / (sum(work.values()) or 1)


def narrow_weights(model: onnx.ModelProto) -> float | None:
    """The share of the stored values, apart from scales and zero points. None when it stores none."""
    nodes = [node for node in model.graph.node if node.op_type in ("QuantizeLinear", "DequantizeLinear")]
    settings, quantised = {name for node in nodes for name in node.input[1:]}, {node.input[0] for node in nodes}
    counts = {True: 0, False: 0}
    for tensor in walk.tensors(model):
        is_narrow = tensor.data_type == TensorProto.FLOAT16 or (
            tensor.data_type == TensorProto.INT8 and tensor.name in quantised
        )
        if tensor.name not in settings and (is_narrow or tensor.data_type == TensorProto.FLOAT):
            counts[is_narrow] += math.prod(tensor.dims)
    return counts[True] / total if (total := sum(counts.values())) else None


def _drops(search: Search, trial: Trial) -> dict[str, Trial | None]:
    """For each kept node, the trial without it."""
    known = (search.proof or search.real).trials | search.real.trials
    return {name: known.get((trial.conversion, trial.keep - {name})) for name in trial.keep}


def _kept_nodes(search: Search, trial: Trial) -> Iterator[KeptNode]:
    conversion, graph, drops = trial.conversion, trial.conversion.graph, _drops(search, trial)
    for i, node in enumerate(graph.nodes):
        if node.name in conversion.fixed:
            yield KeptNode(graph.describe([i])[0], "unsupported", conversion.fixed[node.name], None, None)
        elif node.name in trial.keep:
            suspect = search.suspects.get(node.name, Suspect())
            dropped = drops[node.name]
            if_dropped = dropped.error(search.searched) if dropped and dropped.errors else None
            cause, why = explain(conversion, i, suspect, search.values, search.ranges)
            yield KeptNode(graph.describe([i])[0], cause, why, suspect.error_alone, if_dropped)


def _points(search: Search, result: Trial) -> Iterator[Point]:
    """The trials with the result's recipe."""
    recipe = getattr(result.conversion, "recipe", None)
    for judge in filter(None, (search.stand_in, search.real)):
        for trial in judge.trials.values():
            if trial.errors and getattr(trial.conversion, "recipe", None) == recipe:
                error = trial.error(search.examples)
                is_partial = error > search.limit and not trial.has_run(search.searched)
                yield Point(len(trial.keep) + len(trial.conversion.fixed), error, is_partial, judge is not search.real)


def why_unmet(result: MixedModel, trial: Trial, float32_error: float | None) -> str:
    a, b = (backend.spec for backend in result.backends.values())
    if float32_error is not None and float32_error > result.max_error:
        return (
            f"Even the float32 model errs by {number(float32_error)} on {b}. Raise --max-error above that, or find "
            f"the cause with: bisect-nn MODEL --a {a} --b {b}"
        )
    if result.stopped:
        return f"The search ended early, since {result.stopped}. Give it more time."
    if trial.failure:
        return f"{b} cannot run any narrow model that was tried. It says: {trial.failure[-300:]}"
    other = ["--to fp16"] * (result.to == "int8") + ["--weights-only"] * (
        result.to == "int8" and not result.weights_only
    )
    return (
        f"Every model tried with a narrow node in it misses the limit, and the best errs by {number(result.error)}. "
        f"Raise --max-error{''.join(f', or try {flag}' for flag in reversed(other))}."
    )


def warnings(result: MixedModel, search: Search, trial: Trial) -> Iterator[str]:
    b = result.backends["b"].spec
    shares = [result.narrow_weights, None if result.weights_only else result.narrow_arithmetic]
    if max((share for share in shares if share is not None), default=0) < MOSTLY_FLOAT32:
        yield "The result is nearly all float32, so it gains little. A higher --max-error would narrow more."
    if all(run.coverage.untested for run in trial.results.values()):
        yield next(iter(trial.results.values())).coverage.untested
    if result.samples and result.samples.generated:
        yield "The inputs were generated. Real ones have other ranges: run again with --inputs before you ship this."
    elif len(search.examples) == 1:
        yield "One sample guided the search and none was held out. Give several --inputs before you ship this."
    graph = trial.conversion.graph
    if blank := [name for name in graph.outputs if name in search.ranges and not search.ranges.peak(name)]:
        yield f"Every value of {listing(blank, most=3)} in float32 is zero or not finite, so its error says little."
    if graph.random:
        drawn = listing((graph.nodes[i].name for i in sorted(graph.random)), most=3)
        yield f"The random draws of {drawn} count as error. Export the model with the noise as an input."
    if search.joined:
        yield (
            f"{count(len(search.joined), 'held-out sample')} missed the limit at first, by erring up to "
            f"{number(max(search.joined))}, and then joined the search. New inputs may miss it too: give more "
            "samples, or a lower --max-error for a margin."
        )
    if isinstance(trial.conversion, Float16) and math.isfinite(trial.error(search.examples)):
        narrow = set(trial.conversion.candidates) - trial.keep
        peaks = {
            node.name: search.ranges.peak(name)
            for node in graph.nodes
            for name in node.output
            if node.name in narrow and name in search.ranges and search.ranges.peak(name) > FLOAT16_MAX
        }
        if peaks:
            yield (
                f"In float32, the outputs of {listing(peaks, most=3)} reach {number(max(peaks.values()))}, past "
                f"float16's 65504. They are narrow, since {b} meets the limit all the same. Another backend may not."
            )


def notes(result: MixedModel, search: Search, trial: Trial) -> Iterator[str]:
    spec = search.real.spec
    if result.to == "fp16" and spec.float16_caveat:
        yield spec.float16_caveat
    nested = [node.name for node in trial.conversion.graph.nodes if walk.subgraphs(node)]
    if nested and (result.to == "int8" or not result.met or not trial.keep.isdisjoint(nested)):
        how = "stay in float32" if result.to == "int8" else "are narrow or kept as a whole"
        yield f"The bodies of {listing(nested, most=3)} {how}. Export a model without them for a finer result."
    if result.minimal and trial.keep and search.proof is not search.real:
        yield (
            "The drops were run on one switchable copy of the model, which gave the very values of the real "
            f"models on {spec.public}."
        )
    if spec.backend.slow and (shapes := len({example.shapes for example in search.examples})) > 1:
        yield f"The samples have {shapes} sets of shapes, and each costs its own compiles. Pad them to save time."
