"""Turns a search, finished or not, into the facts of the report."""

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

import onnx
from onnx import TensorProto

from bisect_nn.commands.precision.halves import HalfNodes
from bisect_nn.commands.precision.ranking import PRODUCTS, Suspect, explain, shape_of, terms_summed
from bisect_nn.commands.precision.request import TITLES
from bisect_nn.commands.precision.results import KeptNode, MixedModel, Samples, TriedModel
from bisect_nn.commands.precision.search import NOTHING, KeepSearch
from bisect_nn.commands.precision.trials import KeepTrial
from bisect_nn.core.errors import listing
from bisect_nn.core.interface import command, reads_files, setting
from bisect_nn.core.store import LazyValue
from bisect_nn.graph import walk
from bisect_nn.graph.index import Graph
from bisect_nn.report.text import count, number

MOSTLY_FLOAT32 = 0.2
_NARROW = TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.INT8, TensorProto.UINT8
_FIRST_SETTING = {"QuantizeLinear": 1, "DequantizeLinear": 1, "MatMulInteger": 2, "ConvInteger": 2}


def describe(base: MixedModel, search: KeepSearch, trial: KeepTrial, generated: bool) -> MixedModel:
    conversion, graph, split = trial.conversion, trial.conversion.graph, search.split
    error = trial.error(split.examples)
    kept = tuple(_kept_nodes(search, trial))
    narrow = set() if conversion.weights_only else set(conversion.candidates) - trial.keep
    results = trial.results | trial.worse_when_rounded
    runs = [(example, result.outputs) for example, result in results.items() if not result.failure]
    unseen = [example for example in split.unseen if trial.has_run([example])]
    unseen_error = trial.error(unseen) if unseen else None
    plain = search.real.trials.get((search.plain, NOTHING))
    return replace(
        base,
        weights_only=conversion.weights_only,
        met=None if split.why_no_claim else error <= search.limit and trial.has_run(split.examples),
        keep=tuple(entry.node.name for entry in kept),
        error=error,
        unseen_error=unseen_error,
        error_on_b=max(trial.errors_on_b.values()),
        plain_error=plain.error(split.examples) if plain and plain.errors else None,
        minimal=trial is search.found
        and not any(d and d.has_failure("timeout") for d in _trials_without_each(search, trial).values()),
        kept=kept,
        candidates=len(conversion.candidates) + len(conversion.fixed),
        outputs=search.real.error_measure.qualities(runs) if runs else (),
        samples=Samples(
            sum(example in trial.errors and not example.is_added for example in split.searched),
            len(unseen),
            len(split.joined),
            generated,
            trial.error(split.searched),
            unseen_error,
        ),
        recipe=str(conversion.recipe) if conversion.recipe else None,
        recipes=tuple(search.recipes),
        narrow_arithmetic=narrow_arithmetic(graph, narrow, search.values, search.ranges.extremes.keys()),
        trials=tuple(_tried_models(search, trial)),
    )


def narrow_arithmetic(
    graph: Graph, narrow: Collection[str], values: Mapping[str, LazyValue], floats: Collection[str]
) -> float:
    """The share of the multiply-adds that is narrow. An op that is no product counts one for each element."""
    work = {}
    for i, node in enumerate(graph.nodes):
        if graph.writes[i] and graph.writes[i][0] in floats and graph.writes[i][0] not in graph.static:
            terms = terms_summed(graph, i, values) if node.op_type in PRODUCTS else 1
            work[node.name] = terms * math.prod(shape_of(graph, graph.writes[i][0], values))
    return sum(amount for name, amount in work.items() if name in narrow) / (sum(work.values()) or 1)


def narrow_weights(model: onnx.ModelProto) -> float | None:
    """The share of the stored values that is narrow, apart from scales and zero points. None if it stores none."""
    settings = {name for node in model.graph.node for name in node.input[_FIRST_SETTING.get(node.op_type, 99) :]}
    tensors = [t for t in walk.tensors(model) if t.name not in settings and t.data_type in (*_NARROW, t.FLOAT)]
    total = sum(math.prod(tensor.dims) for tensor in tensors)
    return sum(math.prod(tensor.dims) for tensor in tensors if tensor.data_type in _NARROW) / total if total else None


def _trials_without_each(search: KeepSearch, trial: KeepTrial) -> dict[str, KeepTrial | None]:
    """For each kept node, the trial without it."""
    known = (search.proof or search.real).trials | search.real.trials
    return {name: known.get((trial.conversion, trial.keep - {name})) for name in trial.keep}


def _kept_nodes(search: KeepSearch, trial: KeepTrial) -> Iterator[KeptNode]:
    conversion, graph, drops = trial.conversion, trial.conversion.graph, _trials_without_each(search, trial)
    for i, node in enumerate(graph.nodes):
        if node.name in conversion.fixed:
            yield KeptNode(graph.describe([i])[0], *conversion.fixed[node.name], None, None)
        elif node.name in trial.keep:
            suspect = search.suspects.get(node.name, Suspect())
            dropped = drops[node.name]
            if_dropped = dropped.error(search.searched) if dropped and dropped.errors else None
            cause, why = explain(conversion, i, suspect, search.values, search.ranges)
            yield KeptNode(graph.describe([i])[0], cause, why, suspect.error_alone, if_dropped)


def _tried_models(search: KeepSearch, result: KeepTrial) -> Iterator[TriedModel]:
    """The trials with the result's recipe."""
    recipe = result.conversion.recipe, result.conversion.weights_only
    for judge in filter(None, (search.stand_in, search.real)):
        for trial in judge.trials.values():
            if trial.errors and (trial.conversion.recipe, trial.conversion.weights_only) == recipe:
                error = trial.error(search.split.examples)
                is_partial = error > search.limit and not trial.has_run(search.searched)
                kept = len(trial.keep) + len(trial.conversion.fixed)
                yield TriedModel(kept, error, is_partial, judge is not search.real)


def why_unmet(result: MixedModel, search: KeepSearch, trial: KeepTrial, float32_error: float | None) -> str | None:
    split = search.split
    is_missed = trial.error(split.examples) > search.limit or not trial.has_run(split.examples)
    reasons = [_why_missed(result, search, trial, float32_error) if is_missed else None, split.why_no_claim]
    return " ".join(filter(None, reasons)) or None


def _why_missed(result: MixedModel, search: KeepSearch, trial: KeepTrial, float32_error: float | None) -> str:
    a, b = (backend.spec for backend in result.backends.values())
    if float32_error is not None and float32_error > result.max_error:
        return (
            f"Even the float32 model errs by {number(float32_error)} on {b}. Raise {setting('max_error')} "
            f"above that, or find the cause with {command('bisect', f'MODEL --a {a} --b {b}')}."
        )
    if result.stopped:
        return f"The search ended early, since {result.stopped}. Give it more time."
    if trial is search.found:
        worst = max(search.split.unseen, key=lambda example: trial.errors.get(example, 0))
        return (
            f"It meets the limit on the samples that guided the search, but errs by {number(trial.errors[worst])} on "
            f"the unseen {worst.source}. Give more samples, with others like that one."
        )
    if trial.failure:
        return f"{b} cannot run any converted model that was tried. It says: {trial.failure[-300:]}"
    inexact = [q.name for q in result.outputs if q.error == 1 and q.cosine_similarity is None and not result.metric]
    whole = f" {listing(inexact, most=3)} must match exactly, since it holds no floats." if inexact else ""
    metric = "" if result.metric or not reads_files() else " or measure your task with --metric"
    return (
        f"Every model tried misses the limit unless all of it is float32, and the best errs by {number(result.error)}."
        f"{whole} Raise {setting('max_error')}{metric}{_other_formats(result)}."
    )


def _other_formats(result: MixedModel) -> str:
    flags = [setting("to", "int8-dynamic")] if result.to == "int8" else []
    if result.to == "int8-dynamic":
        flags.append(f"{setting('to', 'int8')} with {setting('weights_only')}")
    elif not result.weights_only and result.narrow_weights is not None:
        flags.append(setting("weights_only"))
    return f", or try {' or '.join(flags)}" if flags else ""


def warnings(result: MixedModel, search: KeepSearch, trial: KeepTrial) -> Iterator[str]:
    b, graph, split = result.backends["b"].spec, trial.conversion.graph, search.split
    shares = [result.narrow_weights, None if result.weights_only else result.narrow_arithmetic]
    if max((share for share in shares if share is not None), default=0) < MOSTLY_FLOAT32:
        yield f"The result is nearly all float32, so it gains little. To convert more, raise {setting('max_error')}."
    if not result.bytes.is_gain and not result.seconds.is_gain:
        speed = f"no faster on {b}" if result.seconds.after and result.seconds.before else "its speed was not measured"
        yield f"It is no smaller, and {speed}. Keep the float32 model{_other_formats(result)}."
    if result.weights_only and not search.request.weights_only:
        yield f"{b} cannot compute in {TITLES[result.to]}, so only the weights are stored that way."
    if all(run.coverage.untested for run in trial.results.values()):
        yield next(iter(trial.results.values())).coverage.untested
    if result.met and trial.likely_error(split.searched) > search.limit:
        yield "No model left a margin below the limit, so some new inputs may miss it."
    if untested := [entry.node.name for entry in result.kept if entry.cause == "untested"]:
        yield f"A branch that no sample runs keeps {count(len(untested), 'node')} in float32. Add samples that run it."
    if empty := [name for name in graph.outputs if name in search.ranges and not search.ranges.peak(name)]:
        yield f"Every value of {listing(empty, most=3)} in float32 is zero or not finite, so its error says little."
    if graph.random:
        drawn = listing((graph.nodes[i].name for i in sorted(graph.random)), most=3)
        yield f"The random draws of {drawn} count as error. Export the model with the noise as an input."
    if split.joined:
        yield (
            f"An earlier result erred by {number(split.first_miss)} on an unseen sample, so "
            f"{count(len(split.joined), 'sample')} joined the search. Your inputs vary: more samples would be safer."
        )


def notes(result: MixedModel, search: KeepSearch, trial: KeepTrial) -> Iterator[str]:
    spec, error_measure, examples = search.real.spec, search.real.error_measure, search.split.examples
    for name, mask in list(error_measure.padded.items())[:1]:
        others = f" and {len(error_measure.padded) - 1} more" if len(error_measure.padded) > 1 else ""
        yield f"Padding, where '{mask}' is 0, is left out of the figures for '{name}'{others}."
    for (name, axis, _), scales in list(error_measure.parts.items())[: 0 if error_measure.metric else 3]:
        least = number(scales.min())
        yield f"Along axis {axis}, '{name}' has parts as small as {least}. Each has its own relative error."
    is_hidden = isinstance(trial.conversion, HalfNodes) and (plain := search.real.trials[search.plain, NOTHING]).errors
    if is_hidden and max(plain.errors_on_b.values()) <= search.limit < max(plain.errors.values()):
        yield (
            f"{spec.public} would meet the limit with no node kept, as it skips some rounding to {TITLES[result.to]}. "
            "Hardware that rounds each result would not, so the search counted that too."
        )
    if added := next((example for example in examples if example.is_added), None):
        yield f"The samples were also run with a boolean input inverted, to reach the other branch: {added.source}."
    nested = [node.name for node in trial.conversion.graph.nodes if walk.subgraphs(node)]
    is_whole = isinstance(trial.conversion, HalfNodes)
    if nested and (not is_whole or result.met is False or not trial.keep.isdisjoint(nested)):
        how = "are converted or kept as a whole" if is_whole else "stay in float32"
        yield f"The bodies of {listing(nested, most=3)} {how}. Export a model without them for a finer result."
    if result.minimal and trial.keep and search.proof is not search.real:
        yield (
            "To save compiles, most trials ran on one model that holds each node in both formats. It gave exactly "
            f"the values of the real models on {spec.public}."
        )
    if spec.backend.slow and not spec.is_symbolic and (shapes := len({example.shapes for example in examples})) > 1:
        yield f"The samples have {shapes} sets of shapes, and each costs its own compiles. Pad them to save time."
