"""Gives a case plain names and a plain form, with nothing left of the model it came from."""

import itertools
from collections import defaultdict

import onnx
from onnx import helper

from bisect_nn.graph import edit, ops, walk
from bisect_nn.graph.case import Case
from bisect_nn.graph.generate import tensor_inside
from bisect_nn.graph.metadata import without_metadata
from bisect_nn.onnx_search.shrink.holdings import holdings
from bisect_nn.onnx_search.shrink.problem import Problem

FUNCTION_DOMAIN = "local"


def tidy(problem: Problem) -> None:
    """A dim stays dynamic only if the fault needs that, and named only if it needs two dims to be one."""
    plain = {case.key: case for keeps in (False, True) if (case := _plain(problem.case, keeps))}
    versions = [renamed(case, keeps)[0] for case in (*plain.values(), problem.case) for keeps in (False, True)]
    kept = problem.attempt({case.key: case for case in versions}.values(), at_once=1)
    problem.renamed = kept is not None and not kept.model.functions
    if kept is None:
        problem.attempt(plain.values())


def _plain(case: Case, keeps_dynamic: bool) -> Case | None:
    """Initializers for Constant nodes, and no attribute that repeats its default."""
    model = walk.copy_of(case.model)
    graph, model.ir_version = model.graph, max(model.ir_version, 4)
    for node in list(graph.node):
        if node.op_type == "Constant" and node.attribute[0].name == "value" and node.output[0] not in case.outputs:
            graph.initializer.append(node.attribute[0].t)
            graph.initializer[-1].name = node.output[0]
            graph.node.remove(node)
        elif schema := ops.schema_of(node, model):
            defaults = {name: each.default_value for name, each in schema.attributes.items() if each.default_value.type}
            for attribute in [a for a in node.attribute if a.name in defaults]:
                if helper.get_attribute_value(defaults[attribute.name]) == helper.get_attribute_value(attribute):
                    node.attribute.remove(attribute)
    for entry in [entry for entry in graph.input if entry.name not in case.feeds]:
        graph.input.remove(entry)
    domains = {"", "ai.onnx", *(node.domain for node in edit.all_nodes(model))}
    for opset in [opset for opset in model.opset_import if opset.domain not in domains]:
        model.opset_import.remove(opset)
    return edit.rebuilt(model, case.feeds, case, keeps_dynamic)


def rename(problem: Problem) -> None:
    """Once more, for functions and for what other passes added. A function's name is part of the fingerprint."""
    case = problem.case
    plain = _with_plain_functions(case)
    if problem.renamed and plain.model == case.model and not any(map(walk.subgraphs, case.model.graph.node)):
        return
    plain, origins = renamed(plain, keeps_dims=problem.renamed)
    if problem.attempt([plain]):
        problem.renamed = True
        attributes = {holding.key for holding in holdings(plain) if holding.node} & problem.replaced
        problem.replaced = attributes | {new for new, old in origins.items() if old in problem.replaced}


def renamed(case: Case, keeps_dims: bool = False) -> tuple[Case, dict[str, str]]:
    """Also returns the old name for each new one. No two bodies share a name afterwards."""
    model, origins = without_metadata(case.model)[0], {}
    numbers: dict[str, itertools.count] = defaultdict(itertools.count)

    def name(names: dict[str, str], old: str, stem: str) -> str:
        if old not in names:
            names[old] = next(new for k in numbers[stem] if (new := stem + str(k or "")) not in origins)
            origins[names[old]] = old
        return names[old]

    def role(tensor: str, otherwise: str) -> str:
        """What the schema calls an operand, such as `scales`."""
        formals = [ops.formal_input(node, slot, model) for node, slot in edit.uses(case, tensor) if slot]
        return formals[0].name.lower() if formals and formals[0] and formals[0].name.isidentifier() else otherwise

    def rename_graph(graph: onnx.GraphProto, names: dict[str, str]) -> None:
        graph.name = "repro"
        graph.ClearField("value_info")
        for tensor in (*graph.initializer, *(sparse.values for sparse in graph.sparse_initializer)):
            tensor.name = name(names, tensor.name, role(tensor.name, "c"))
        for sparse in graph.sparse_initializer:
            sparse.indices.ClearField("name")
        for entries, stem in (graph.input, "x"), (graph.output, "y"):
            for entry in entries:
                entry.name = name(names, entry.name, role(entry.name, stem) if stem == "x" else stem)
                for dim in (dim for dim in tensor_inside(entry.type).shape.dim if dim.dim_param and not keeps_dims):
                    dim.ClearField("dim_param")
        rename_nodes(graph, names)

    def rename_nodes(holder: onnx.GraphProto | onnx.FunctionProto, names: dict[str, str]) -> None:
        for node in holder.node:
            node.ClearField("name")
            node.input[:] = [name(names, old, "t") for old in node.input]
            for body in walk.subgraphs(node):
                # A body may reuse the name of its node's output, or of one further down.
                own = {old for inner in body.node for old in inner.output if old}
                rename_graph(body, {old: new for old, new in names.items() if old not in own})
            node.output[:] = [name(names, old, "t") for old in node.output]
            for attribute in node.attribute:
                _strip_tensor_names(attribute)

    outermost = {"": ""}
    rename_graph(model.graph, outermost)
    for function in model.functions:
        inner = {"": ""}
        function.ClearField("value_info")
        function.input[:] = [name(inner, old, "x") for old in function.input]
        function.output[:] = [name(inner, old, "y") for old in function.output]
        rename_nodes(function, inner)
        for default in function.attribute_proto:
            _strip_tensor_names(default)
    return Case(model, {outermost[old]: value for old, value in case.feeds.items()}, case.folder), origins


def _with_plain_functions(case: Case) -> Case:
    """With plain names for functions and their attributes, and no domain that is not used."""
    model = walk.copy_of(case.model)
    functions = {(f.domain, f.name, f.overload): f"Function{k or ''}" for k, f in enumerate(model.functions)}
    attributes: dict[str, str] = {}

    def plain(old: str) -> str:
        return attributes.setdefault(old, f"attribute{len(attributes) or ''}")

    for node in edit.all_nodes(model):
        is_call = (node.domain, node.op_type, node.overload) in functions
        for attribute in node.attribute:
            attribute.name = plain(attribute.name) if is_call else attribute.name
            if attribute.ref_attr_name:
                attribute.ref_attr_name = plain(attribute.ref_attr_name)
        if is_call:
            node.op_type, node.domain = functions[node.domain, node.op_type, node.overload], FUNCTION_DOMAIN
            node.ClearField("overload")
    for function, new in zip(model.functions, functions.values(), strict=False):
        function.name, function.domain = new, FUNCTION_DOMAIN
        function.ClearField("overload")
        function.attribute[:] = [*map(plain, function.attribute)]
        for default in function.attribute_proto:
            default.name = plain(default.name)
    used = {"", "ai.onnx", *(node.domain for node in edit.all_nodes(model))}
    for holder in (model, *model.functions):
        imports = {entry.domain: entry.version for entry in holder.opset_import} | {FUNCTION_DOMAIN: 1}
        if functions or not used.issuperset(entry.domain for entry in holder.opset_import):
            del holder.opset_import[:]
            holder.opset_import.extend(onnx.helper.make_opsetid(*each) for each in imports.items() if each[0] in used)
    return Case(model, case.feeds, case.folder)


def _strip_tensor_names(attribute: onnx.AttributeProto) -> None:
    sparse = [attribute.sparse_tensor] * attribute.HasField("sparse_tensor") + list(attribute.sparse_tensors)
    dense = [attribute.t] * attribute.HasField("t") + list(attribute.tensors)
    for tensor in (*dense, *(part for each in sparse for part in (each.values, each.indices))):
        tensor.ClearField("name")
