"""Narrows a stage's fault to its line, its rule or its weights, and says what to do about it."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from bisect_nn.backends.onnxscript.rewriter import OnnxScript
from bisect_nn.core.bisection import halve, minimise, shortest_prefix
from bisect_nn.core.results import Failure, Mismatch, PyTorchLine
from bisect_nn.core.store import TENSOR, fetch_tensor
from bisect_nn.core.tolerance import Tolerance, compare, is_float
from bisect_nn.graph import weights
from bisect_nn.graph.index import Graph
from bisect_nn.onnx_search.probe.symptom import Symptom
from bisect_nn.pytorch.excerpts import Trial, with_views
from bisect_nn.pytorch.faults import NO_LINE, Fault, place, short
from bisect_nn.pytorch.flow import Exported, Operation, Raised
from bisect_nn.pytorch.gaps import Gap, GapSearch, fitted
from bisect_nn.pytorch.programs import Eager
from bisect_nn.pytorch.routes import OnnxRoute, Outputs, Route, is_direct, mismatch_of

MOST_SUSPECTS = 8
TrialOf = Callable[[Sequence[int]], Trial]


def signature(operation: Operation) -> tuple[PyTorchLine, str]:
    """Equal for the same call in two runs."""
    return operation.line, re.sub(r"\b[twx]\d+\b|\bobjects\[\d+\]", "", operation.statement)


def is_same_failure(own: object, other: object) -> bool:
    if not isinstance(own, Failure) or not isinstance(other, Failure):
        return False
    return Symptom(own.kind, "b", own).matches_failure(replace(other, stage=own.stage))


def first_line(eager: Eager, operations: Sequence[int]) -> PyTorchLine:
    """A view computes nothing, so it is named only if there is nothing else."""
    listed = [eager.flow.operations[k] for k in operations]
    return next((each for each in listed if each.changes or not each.is_alias), listed[0]).line


def _ops(trial: Trial) -> str:
    names = [short(trial.eager.line(k).op) for k in trial.operations]
    return ", ".join(names[:6]) + " and more" * (len(names) > 6)


def _exporter(trial: Trial) -> str:
    if is_direct(trial.side):
        return f"{trial.side.title}'s {trial.side.part('from_torch').IMPORTER}"
    return "torch.onnx.export" + "(dynamo=False)" * (not trial.options["dynamo"])


def translation(trial: Trial, line: PyTorchLine, mismatch: Mismatch) -> Fault:
    does = "fails on" if mismatch.failure else "gives a wrong result for"
    if mismatch.failure and mismatch.failure.stage != "export" and not is_direct(trial.side):
        does = "writes ONNX that does not run for"
    title = f"{_exporter(trial)} {does} {line.op}" + " with dynamic dims" * bool(trial.exported_at)
    advice = "Write this line with other operators" + ", or let `bisect-nn fix` try that" * (not is_direct(trial.side))
    return Fault("translation", line, title, mismatch, f"{advice}.", trial)


def ties(line: PyTorchLine, mismatch: Mismatch) -> Fault:
    title = f"{short(line.op)} meets equal values, and the export picks other ones than PyTorch does"
    advice = "Neither is wrong. If the choice matters, break the ties first, as by adding a tiny ramp."
    return Fault("translation", line, title, mismatch, advice, notes=("It is right once no two values are equal.",))


def kept_state(line: PyTorchLine, mismatch: Mismatch) -> Fault:
    title = "The module keeps state from one call to the next, and the export does not"
    advice = "Take the state in as an argument and return the new one, or reset it at the start of forward."
    proof = "The first call agrees. A second call on the same inputs first gives another result at this line."
    return Fault("capture", line, title, mismatch, advice, proof=proof)


def optimiser_rule(trial: Trial, mismatch: Mismatch, is_right: Callable[[Outputs], bool]) -> Fault:
    (switch,) = trial.unoptimising
    title = f"The optimiser of {_exporter(trial)} changes the result of {_ops(trial)}"
    line, advice = first_line(trial.eager, trial.operations), f"torch.onnx.export(..., {switch}=False)"
    plain = trial.route(optimised=False)
    rules = _guilty_rules(trial, plain, is_right) if trial.options["dynamo"] and isinstance(plain, OnnxRoute) else ()
    advice += ", or `bisect-nn fix`, which leaves out only that rule" * bool(rules)
    notes = (f"It is right without the rule {', '.join(rules)} of {OnnxScript.name}.",) * bool(rules)
    return Fault("optimiser", line, title, mismatch, advice, trial, rules, notes=notes)


def _guilty_rules(trial: Trial, plain: OnnxRoute, is_right: Callable[[Outputs], bool]) -> tuple[str, ...]:
    names = trial.host.optimiser_rules()

    def cures(some: Sequence[int], *_: Sequence[int]) -> bool:
        file = trial.host.optimise(plain.file, [names[k] for k in some])
        exported = Exported(file, tuple(range(len(trial.excerpt.inputs))))
        route = OnnxRoute(plain.host, trial.runner, trial.side, exported, trial.feeds(), len(trial.expected))
        return is_right(route.outputs(trial.feeds(), route.believed))

    everything = range(len(names))
    return tuple(names[k] for k in minimise(halve(everything, cures), cures)) if cures(everything) else ()


def capture(gap: Gap, search: GapSearch, mismatch: Mismatch) -> Fault:
    """For a gap of the captured program, whose nodes know their lines."""
    program, eager = search.program, [search.eager.line(k) for k in gap.operations]
    captured = [program.lines[k] for k in gap.nodes if _computes(program.graph, k, gap)]
    ran = {replace(each.line, op=None) for each in search.eager.flow.operations}
    ran |= {replace(line, op=None, module=own.module) for line in eager for own in captured}
    kept = {(line.file, line.line) for line in program.lines}
    if extra := [line for line in captured if line.line and replace(line, op=None) not in ran]:
        advice = (
            "Make the export take the path that the module takes. Look above this line for a test of "
            "is_in_onnx_export(), is_tracing() or is_compiling(), or for a branch that a value or a size decides."
        )
        return Fault("capture", extra[0], "The export runs a line that the module does not run here", mismatch, advice)
    if missing := [line for line in eager if (line.file, line.line) not in kept]:
        advice = (
            "The export keeps only the path that it took on the example. Write the branch with torch.where or "
            "torch.cond, or a loop as tensor operations."
        )
        return Fault("capture", missing[0], "The export leaves out a line that the module runs here", mismatch, advice)
    advice = (
        "Look for a size or a value that this line takes from Python, as through int(), len(), .item() or .numpy(), "
        "and keep it a tensor or a plain x.shape[k]. Or the line takes another path during the export."
    )
    return Fault("capture", eager[0], "The export froze a size, a value or a choice in this line", mismatch, advice)


def _computes(graph: Graph, node: int, gap: Gap) -> bool:
    """An eager run has no operator for a constant or for arithmetic on sizes, so their lines tell nothing."""
    results = [gap.values.get(name) for name in graph.writes[node] if name not in graph.constant]
    return any(isinstance(each, TENSOR) and (each.shape or is_float(each.dtype)) for each in results)


def random_operator(eager: Eager, operations: Sequence[int], random: Sequence[int], mismatch: Mismatch) -> Fault:
    """Nothing behind a draw has a twin, so the other `operations` just before it could not be tested."""
    line, graph = eager.line(random[0]), eager.graph
    drawn = {*random, *graph.descendants(random, operations)}
    before = [k for k in operations if k not in drawn and not set(graph.writes[k]) <= graph.constant]
    doubt = f"the random values hide whether {place(first_line(eager, before))} is right" if before else ""
    title = f"The module is random: {short(line.op)} draws new values on each run"
    advice = "Pass the random values in as an input, or switch them off. F.dropout needs training=self.training."
    proof = "With PyTorch's values put in behind this line, the operators behind it are right again."
    return Fault("mode", line, title, mismatch, advice, proof=proof, doubt=doubt)


def training_mode(line: PyTorchLine, mismatch: Mismatch) -> Fault:
    title = f"A module is in training mode, which changes {short(line.op)}"
    return Fault("mode", line, title, mismatch, "Call .eval() on the whole module before you export it or compare.")


def other_weights(gap: Gap, trial: Trial, search: GapSearch, mismatch: Mismatch) -> Fault | None:
    """If the file's own nodes are right once they are given the module's weights, folded or not."""
    eager, program = search.eager, search.program
    named = {name: eager.flow.weights[name] for name in trial.names if eager.flow.weights.get(name)}
    held = _float_weights(program.graph, gap.nodes)
    raw = [fetch_tensor(eager.values[name]) for name in named]
    for own in _forms(raw, trial) if named else ():
        spare = [array for array in own if not any(_is_equal(array, each) for each in held.values())]
        put = {}
        for name, array in held.items():
            fitting = [k for k, each in enumerate(spare) if (each.shape, each.dtype) == (array.shape, array.dtype)]
            if fitting and not any(_is_equal(array, each) for each in own):
                put[name] = spare.pop(fitting[0])
        got = program.run(gap.nodes, gap.values, put).get(gap.wrong) if put else None
        right = eager.values[gap.right]
        if got is not None and not isinstance(got, Failure) and not compare("", right, fitted(got, right), Tolerance()):
            missing = [name for name, array in zip(named, raw, strict=True) if not _is_among(array, held)] or [*named]
            reader = next(k for k in trial.operations if missing[0] in eager.graph.reads[k])
            which = ", ".join(named[name] for name in missing)
            title = f"The file holds other weights than the module: {'among ' * (len(missing) > 1)}{which}"
            advice = "Load the checkpoint that the file was exported from, or export the module again."
            return Fault("weights", eager.line(reader), title, mismatch, advice)
    return None


def _forms(raw: list[np.ndarray], trial: Trial) -> Iterator[list[np.ndarray]]:
    yield raw
    yield [array.T for array in raw]
    if isinstance(route := trial.route(), OnnxRoute):
        yield [array for array in _float_weights(route.graph, route.graph.operators).values() if array.ndim]


def _float_weights(graph: Graph, nodes: Sequence[int]) -> dict[str, np.ndarray]:
    tensors = {name: graph.initializers[name] for k in nodes for name in graph.reads[k] if name in graph.initializers}
    arrays = {name: weights.to_array(tensor, graph.folder) for name, tensor in tensors.items()}
    return {name: array for name, array in arrays.items() if is_float(array.dtype)}


def _is_equal(a: np.ndarray, b: np.ndarray) -> bool:
    return compare("", a, b, Tolerance(factor=0.01)) is None


def _is_among(array: np.ndarray, held: dict[str, np.ndarray]) -> bool:
    return any(_is_equal(form, each) for form in (array, array.T) for each in held.values())


def failed_export(raised: Raised, eager: Eager, trial_of: TrialOf) -> Fault | None:
    """An error in the user's own frames comes from the capture. Any other is sought among the operators."""
    listed, mismatch, line = eager.flow.operations, Mismatch("error", "b", failure=raised.failure), raised.line

    def fails(some: Sequence[int], *_: Sequence[int]) -> bool:
        route = trial_of(some).route()
        return isinstance(route, Raised) and is_same_failure(raised.failure, route.failure)

    some: Sequence[int] | None
    if line:
        at_line = [k for k, each in enumerate(listed) if replace(each.line, op=None) == line]
        some = next(([k] for k in at_line[::-1][:MOST_SUSPECTS] if fails([k])), None)
        some = some or (minimise(at_line, fails) if len(at_line) > 1 and fails(at_line) else None)
        advice = (
            "Rewrite this line with tensor operations alone: torch.where or torch.cond for a branch on a value, and "
            "PyTorch's own functions in place of NumPy's."
        )
        line = replace(line, op=eager.line(some[-1]).op) if some else line
        title = "The module cannot be captured" + (f": it fails at {line.op}" if some else "")
        return Fault("capture", line, title, mismatch, advice, trial_of(some) if some else None)
    words = set(re.findall(r"\w+", raised.failure.message))
    named = {signature(each): k for k, each in enumerate(listed) if not words.isdisjoint(_spellings(each.line.op))}
    some = next(([k] for k in list(named.values())[:MOST_SUSPECTS] if fails([k])), None) or narrowed(eager, fails)
    if some is None:
        return _refused_by_name(listed, mismatch, raised.failure.message)
    trial = trial_of(some)
    if not is_direct(trial.side) and not isinstance(trial.route(optimised=False), Raised):
        (switch,) = trial.unoptimising
        title = f"The optimiser of {_exporter(trial)} fails on {_ops(trial)}"
        return Fault(
            "optimiser", first_line(eager, some), title, mismatch, f"torch.onnx.export(..., {switch}=False)", trial
        )
    return translation(trial, eager.line(some[-1]), mismatch)


def _refused_by_name(listed: Sequence[Operation], mismatch: Mismatch, message: str) -> Fault | None:
    """No excerpt can be exported of an operator that takes an object, such as packed weights."""
    said = re.search(r"operator '?(\w+)::(\w+)'? .*not supported", message)
    line = next((each.line for each in listed if said and f"{each.line.op}.".startswith(f"{said[1]}.{said[2]}.")), None)
    advice = "Write this line with other operators."
    return Fault("translation", line, f"The exporter does not support {line.op}", mismatch, advice) if line else None


def _spellings(op: str | None) -> tuple[str, ...]:
    return short(op), short(op).strip("_"), f"_{short(op)}"


def narrowed(eager: Eager, fails: Callable[..., bool]) -> Sequence[int] | None:
    """A few operations that fail as all of them do."""
    everything = [k for k, each in enumerate(eager.flow.operations) if each.writes]
    if not everything or not fails(everything):
        return None
    return sorted(with_views(eager, minimise(shortest_prefix(halve(everything, fails), fails), fails)))


def compiler_options(route: Route, eager: Eager, trial_of: TrialOf, is_mended: Callable[..., bool]) -> Fault | None:
    """For a compiler that takes the program itself, and is right without its options.

    `is_mended` tells whether the whole model is right on a side.
    """
    side = route.side

    def differs(some: Sequence[int], *_: Sequence[int]) -> Mismatch | None:
        trial = trial_of(some)
        return mismatch_of(plain, trial.outputs(spec=side), Tolerance()) if (plain := _plain(trial)) else None

    some = narrowed(eager, lambda some, *_: differs(some) is not None)
    if some is None or (mismatch := differs(some)) is None:
        return None
    trial, advice, passes = trial_of(some), side.levels()[0][1], tuple[str, ...]()
    for name in route.host.compiler_passes(side):
        options, how = side.without([name])
        spec = side.with_options(options)
        if not mismatch_of(_plain(trial) or [], trial.outputs(spec=spec), Tolerance()) and is_mended(spec):
            advice, passes = how, (name,)
            break
    title = f"{side.title}'s {passes[0] if passes else 'pipeline'} changes the result of {_ops(trial)}"
    proof = "The whole model is right with " + (f"{passes[0]} switched off." if passes else "the default pipeline.")
    return Fault("runtime", first_line(eager, some), title, mismatch, advice, trial, passes, proof=proof)


def _plain(trial: Trial) -> list | None:
    outputs = trial.outputs()
    return None if isinstance(outputs, Failure) else outputs


def frozen_dim(names: Sequence[str], mismatch: Mismatch, line: PyTorchLine | None) -> Fault:
    title = f"The export fixed the size of {', '.join(names)}, which the options declare dynamic"
    advice = "Look for int(), len() or range() of that size, or a test of it, and keep it a plain x.shape[k]."
    return Fault("capture", line or NO_LINE, title, mismatch, advice)


def refused_dims(raised: Raised, fixed: Sequence[tuple[int, PyTorchLine]]) -> Fault | None:
    """The exporter says that a dynamic dim came out fixed only at the end, far from the line that fixed it."""
    said = re.search(r"(?:static shape of|specialized it to be a constant) \(?(\d+)", raised.failure.message)
    line = next((line for size, line in fixed if said and size == int(said[1])), None)
    return frozen_dim(["a dim"], Mismatch("error", "b", failure=raised.failure), line) if line else None
