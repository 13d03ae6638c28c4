"""Edits the bodies of If, Loop and Scan. A node is known by its first output."""

import itertools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx
from onnx import helper, numpy_helper

from bisect_nn.graph import edit, walk
from bisect_nn.graph.case import Case
from bisect_nn.graph.slicing import add_constant, declare


@dataclass
class InnerValues:
    """What each tensor held the first time that its body ran."""

    arrays: dict[str, np.ndarray] = field(default_factory=dict)
    static: set[str] = field(default_factory=set)  # these follow from weights and shapes


def name_of(node: onnx.NodeProto) -> str:
    return next(filter(None, node.output), "")


def without_nodes(doomed: Collection[str], values: InnerValues, bypass: bool, case: Case) -> list[Case | None]:
    """Their readers get the recorded values or, with `bypass`, an operand of the same type.

    What only they read becomes an output, so that it is still computed.
    """
    surgery = _Surgery(case, values)
    try:
        surgery.remove(doomed, bypass)
    except KeyError:  # a value that was not recorded
        return []
    return [surgery.finished()]


def without_output(name: str, case: Case) -> list[Case | None]:
    """Without an output that no node reads, and all that served only it."""
    surgery = _Surgery(case)
    outputs = surgery.model.graph.output
    _keep(outputs, [entry.name != name for entry in outputs])
    surgery.spared.discard(name)
    is_made = any(name in node.output for node in edit.all_nodes(case.model))
    return [surgery.finished()] if outputs and is_made and name not in _read(surgery.model) else []


def with_branch_inlined(name: str, branch: int, case: Case) -> Case | None:
    surgery = _Surgery(case)
    for graph in edit.graphs(surgery.model):
        for index, node in enumerate(graph.node):
            if name_of(node) == name and node.op_type == "If":
                body = walk.subgraphs(node)[branch]
                ends = {outer: entry.name for entry, outer in zip(body.output, node.output, strict=False) if outer}
                graph.initializer.extend(body.initializer)
                walk.set_nodes(graph, [*graph.node[:index], *body.node, *graph.node[index + 1 :]])
                _redirect(graph, ends)
                return surgery.finished()
    return None


def with_trips(name: str, trips: int, case: Case) -> Case | None:
    surgery = _Surgery(case)
    for node in edit.all_nodes(surgery.model):
        if name_of(node) == name and node.op_type == "Loop":
            node.input[0] = add_constant(surgery.model, surgery.fresh("trips"), np.array(trips, np.int64))
            return surgery.finished()
    return None


def with_constants_outside(case: Case) -> Case | None:
    """The passes that crop weights see only those of the main graph."""
    model = walk.copy_of(case.model)
    for body in (body for node in walk.nested_nodes(model.graph.node) for body in walk.subgraphs(node)):
        ends = {entry.name for entry in (*body.input, *body.output)}
        movable = [
            n.op_type == "Constant" and n.attribute[0].HasField("t") and n.output[0] not in ends for n in body.node
        ]
        for node in itertools.compress(body.node, movable):
            model.graph.initializer.append(node.attribute[0].t)
            model.graph.initializer[-1].name = node.output[0]
        model.graph.initializer.extend(tensor for tensor in body.initializer if tensor.name not in ends)
        _keep(body.node, [not each for each in movable])
        _keep(body.initializer, [tensor.name in ends for tensor in body.initializer])
    return None if model == case.model else edit.rebuilt(model, case.feeds, case, keeps_dynamic=True)


class _Surgery:
    def __init__(self, case: Case, values: InnerValues | None = None) -> None:
        self.case, self.model, self.feeds = case, walk.copy_of(case.model), dict(case.feeds)
        self.model.ir_version = max(self.model.ir_version, 4)
        self.arrays, self.static = (dict(values.arrays), values.static) if values else ({}, set())
        made = {name for node in edit.all_nodes(self.model) for name in node.output}
        self.spared = made - _read(self.model)  # unread from the start, which the fault may need
        self.taken = made | _read(self.model) | set(self.feeds)

    def fresh(self, stem: str) -> str:
        name = next(name for k in itertools.count(len(self.taken)) if (name := f"{stem}{k}") not in self.taken)
        self.taken.add(name)
        return name

    def remove(self, doomed: Collection[str], bypass: bool) -> None:
        removed: dict[str, list[str]] = {}  # each output, with its node's operands

        def visit(graph: onnx.GraphProto) -> None:
            for node in graph.node:
                if name_of(node) in doomed:
                    removed.update((name, list(node.input)) for name in node.output if name)
                else:
                    for body in walk.subgraphs(node):
                        visit(body)
            _keep(graph.node, [name_of(node) not in doomed for node in graph.node])

        visit(self.model.graph)
        if not removed:
            raise KeyError(doomed)
        sources = {name: self._source(name, removed, bypass) for name in sorted(removed.keys() & _read(self.model))}
        _redirect(self.model.graph, sources)
        self._expose(self.model.graph, _read(self.model))

    def _source(self, name: str, removed: Mapping[str, list[str]], bypass: bool) -> str:
        if not bypass:
            return self._given(name)
        while name in removed:
            layout = self.arrays[name].dtype, self.arrays[name].shape
            known = {operand: self.arrays[operand] for operand in removed[name] if operand in self.arrays}
            name = {(value.dtype, value.shape): operand for operand, value in reversed(known.items())}[layout]
        return name

    def _given(self, name: str) -> str:
        """A new input or constant of the main graph, with this tensor's recorded value."""
        value, given = self.arrays[name], self.fresh("given")
        if name in self.static:
            self.model.graph.initializer.append(numpy_helper.from_array(value, given))
        else:
            self.model.graph.input.append(declare(given, value))
            self.feeds[given] = value
            if any(not dim.HasField("dim_value") for entry in self.case.model.graph.input for dim in _dims(entry)):
                for dim in _dims(self.model.graph.input[-1]):  # a case is dynamic only if it has to be
                    dim.Clear()
        return given

    def _expose(self, graph: onnx.GraphProto, read: set[str]) -> list[str]:
        """Returns what has lost its readers in a body. In the main graph, that becomes an output."""
        orphans = []
        for node in graph.node:
            if read.isdisjoint(node.output) and node.op_type not in ("Constant", "Identity"):
                orphans += [name for name in node.output if name in self.arrays and name not in self.spared][:1]
            for body in walk.subgraphs(node):
                orphans += [self._passed_out(name, body, node) for name in self._expose(body, read)]
        if graph is self.model.graph:
            graph.output.extend(declare(name, self.arrays[name]) for name in orphans)
        return orphans

    def _passed_out(self, name: str, body: onnx.GraphProto, owner: onnx.NodeProto) -> str:
        value, outer = self.arrays[name], self.fresh("exposed")
        for each in walk.subgraphs(owner):
            inner = name if each is body else self.fresh("other")
            if each is not body:
                each.node.append(_identity(self._given(name), inner))
            each.output.append(helper.make_tensor_value_info(inner, helper.np_dtype_to_tensor_dtype(value.dtype), None))
        for attribute in (a for a in owner.attribute if a.name.startswith("scan_output_")):
            attribute.ints.append(0)
        owner.output.append(outer)
        self.arrays[outer] = value if owner.op_type == "If" else value[None]
        return outer

    def finished(self) -> Case | None:
        while self._sweep(self.model.graph, read := _read(self.model)):
            pass
        for graph in edit.graphs(self.model):
            _keep(graph.initializer, [tensor.name in read for tensor in graph.initializer])
            del graph.value_info[:]
        _keep(self.model.graph.input, [entry.name in read for entry in self.model.graph.input])
        return edit.rebuilt(self.model, self.feeds, self.case, keeps_dynamic=True)

    def _sweep(self, graph: onnx.GraphProto, read: set[str]) -> bool:
        """Removes the nodes, and the outputs of bodies, that have lost their readers. Says whether there were any."""
        live = [not read.isdisjoint(node.output) or self.spared.issuperset(node.output) for node in graph.node]
        _keep(graph.node, live)
        changed = not all(live)
        for node in (node for node in graph.node if node.op_type in ("If", "Loop", "Scan")):
            for slot, name in reversed(list(enumerate(node.output))):
                if name not in read and name not in self.spared:
                    _drop_output(node, slot)
                    changed = True
            for body in walk.subgraphs(node):
                changed |= self._sweep(body, _read(self.model) if changed else read)
        return changed


def _drop_output(node: onnx.NodeProto, slot: int) -> None:
    """A body that reads a dropped state gets its first value on each iteration."""
    del node.output[slot]
    for body in walk.subgraphs(node):
        del body.output[slot + (node.op_type == "Loop")]
    if node.op_type == "If":
        return
    (body,), first = walk.subgraphs(node), 2 * (node.op_type == "Loop")
    states = len(body.input) - first - next((a.i for a in node.attribute if a.name == "num_scan_inputs"), 0)
    if slot < states:
        state, initial = body.input[first + slot].name, node.input[first + slot]
        del body.input[first + slot], node.input[first + slot]
        _redirect(body, {state: initial} if state != initial else {})
    else:
        for attribute in (a for a in node.attribute if a.name.startswith("scan_output_")):
            del attribute.ints[slot - states]


def _redirect(graph: onnx.GraphProto, sources: Mapping[str, str]) -> None:
    for node in graph.node:
        node.input[:] = [sources.get(name, name) for name in node.input]
        for body in walk.subgraphs(node):
            _redirect(body, sources)
    ends = dict.fromkeys(entry.name for entry in graph.output if entry.name in sources)
    graph.node.extend(_identity(sources[name], name) for name in ends)


def _dims(entry: onnx.ValueInfoProto) -> Sequence[onnx.TensorShapeProto.Dimension]:
    return entry.type.tensor_type.shape.dim


def _read(model: onnx.ModelProto) -> set[str]:
    ends = {entry.name for graph in edit.graphs(model) for entry in graph.output}
    return ends | {name for node in edit.all_nodes(model) for name in node.input if name}


def _identity(source: str, name: str) -> onnx.NodeProto:
    return helper.make_node("Identity", [source], [name])


def _keep(items: list, wanted: list[bool]) -> None:
    for index in reversed(range(len(wanted))):
        if not wanted[index]:
            del items[index]
