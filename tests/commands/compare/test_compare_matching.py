"""Tensors that only their values, their place or their module tell apart."""

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import helper
from onnx.reference import ReferenceEvaluator

from bisect_nn.commands.compare.second_model import match_tensors
from bisect_nn.core.side import Side
from bisect_nn.core.tolerance import Tolerance
from bisect_nn.graph.index import Graph
from tests.commands.compare.test_compare import tensors_of, with_scaled_weight
from tests.commands.compare.test_compare_answers import LAYERS, WEIGHTS, X, compare, model  # noqa: F401
from tests.models import cnn, quantised

STEPS = ("{o} = Sin({i})", "{o} = MatMul({i}, u)", "{o} = Add({i}, {earlier})", "{o} = Cos({i})")


def renamed(original, **options):
    return onnx.compose.add_prefix(original, "t/", **{"rename_inputs": False, "rename_outputs": False} | options)


def evaluated(graph, nodes, values, put=()):
    values = {"u": WEIGHTS["u"], **values, **dict(put)}
    for node in (graph.nodes[k] for k in nodes if graph.nodes[k].output[0] not in put):
        values[node.output[0]] = ReferenceEvaluator(node).run(None, {name: values[name] for name in node.input})[0]
    return {name: values[name] for k in nodes for name in graph.writes[k]}


class Evaluated(Side):
    name = "the model"

    def __init__(self, graph):
        self.graph = graph

    def rerun(self, sample, trace, ops, values, put):
        return evaluated(self.graph, ops, X | values, put)


@settings(max_examples=30)
@given(st.lists(st.sampled_from(STEPS), min_size=6, max_size=14), st.sets(st.sampled_from([0, 2, 4])))
def test_each_tensor_finds_its_twin_past_any_number_of_faults(steps, faulty):
    def graph_of(prefix, faulty):
        names = ["x", *(f"{prefix}{k}" for k in range(len(steps) - 1)), "y"]
        lines = ["{o} = Softplus({i})" if k in faulty else step for k, step in enumerate(steps)]
        body = (line.format(i=names[k], o=names[k + 1], earlier=names[k // 2]) for k, line in enumerate(lines))
        return Graph(model(" ".join(body)), None)

    ours, theirs = graph_of("a", ()), graph_of("b", faulty)
    a, b = (graph.as_trace().holding(evaluated(graph, graph.operators, X)) for graph in (ours, theirs))
    pairs = match_tensors(Evaluated(ours), a, b, {"y": "y"}, Tolerance())
    assert pairs == {"y": "y"} | {f"a{k}": f"b{k}" for k in range(len(steps) - 1)}


def test_a_fused_layer_before_one_that_begins_with_the_same_op():
    ours = Graph(model("c = MatMul(x, u)  q = Sin(c)  d = MatMul(q, u)  e = Cos(d)  y = Tanh(e)"), None)
    theirs = Graph(model("tq = MatMul(x, u)  td = MatMul(tq, u)  te = Cos(td)  y = Tanh(te)"), None)
    a, b = (graph.as_trace().holding(evaluated(graph, graph.operators, X)) for graph in (ours, theirs))
    b = b.holding({**b.values, **evaluated(theirs, theirs.operators, X, {"tq": 2 * b.values["tq"]})})
    assert match_tensors(Evaluated(ours), a, b, {"y": "y"}, Tolerance())["q"] == "tq"


def test_a_wrong_fusion_among_renamed_tensors(compare):  # noqa: F811
    body = "c = MatMul(x, u)  r = Tanh(c)  d = MatMul(r, v)  {}  e = Sin(q)  y = MatMul(e, w)"
    rows = np.float32([[1], [-2], [3], [0.5]])
    original = model(body.format("q = Mul(d, rows)"), rows=rows)
    folded = model(body.format("").replace("(q)", "(d)"), v=WEIGHTS["v"] * np.tile(rows.T, 2))
    comparison, _ = compare(original, model_b=renamed(folded))
    assert [row.tensor for row in comparison.tensors if row.divergent] == ["q"]
    assert (comparison.mapping["b"].unmatched, len(comparison.span.nodes)) == (("d",), 2)
    healthy, _ = compare(original, model_b=renamed(original, rename_outputs=True))
    assert (healthy.verdict, healthy.mapping["b"].share) == ("agree", 1)


def test_names_that_a_tool_has_dealt_out_anew(compare):  # noqa: F811
    shuffled = "d = MatMul(x, u)  c = Relu(d)  e = MatMul(c, v)  r = Tanh(e)  y = MatMul(r, w)"
    assert compare(model(LAYERS), model_b=model(shuffled))[0].verdict == "agree"
    assert compare(model(LAYERS), model_b=model(shuffled.replace("Tanh", "Sin")))[0].first_divergent == "e"


def test_an_output_without_a_twin_does_not_agree(compare):  # noqa: F811
    other = model(LAYERS.replace("y = MatMul(e, w)", "z = Transpose(e)"), "float[8,4] z")
    assert compare(model(LAYERS), model_b=other)[0].verdict == "unresolved"


def test_a_quantised_copy_with_other_names(compare, tmp_path):  # noqa: F811
    original, feeds = cnn(channels=4, size=8)
    for source, first in (original, None), (with_scaled_weight(original, "Conv_8", -1), "Relu_9_out"):
        copy = renamed(onnx.load(quantised(source, feeds, tmp_path / "q.onnx")))
        comparison, _ = compare(original, inputs=feeds, model_b=copy)
        assert (comparison.first_divergent, comparison.mapping["b"].share > 0.6) == (first, True)


@pytest.mark.parametrize("exporter", ["dynamo", "tracing"])
def test_a_dump_from_forward_hooks(compare, exporter):  # noqa: F811
    """`norm` is folded into `fc`, and `relu` runs twice, so its hook keeps the second result."""
    body = """linear = MatMul(x, u)  relu = Relu(linear)  d = MatMul(relu, v)  e = Tanh(d)
        relu_1 = Relu(e)  y = Neg(relu_1)"""
    scopes = [["fc"], ["relu"], ["blocks", "blocks.0", "blocks.0.mix"], ["blocks", "blocks.0"], ["relu"], []]
    traced = ["/fc/", "/relu/", "/blocks/blocks.0/mix/", "/blocks/blocks.0/", "/relu_1/", "/"]

    def exported(**weights):
        built = model(body, **weights)
        for node, scope, path in zip(built.graph.node, scopes, traced, strict=True):
            if exporter == "dynamo":
                helper.set_metadata_props(node, {"pkg.torch.onnx.name_scopes": repr(["", *scope, node.op_type])})
            else:
                node.name = path + node.op_type
        return built

    right = tensors_of(exported(), X)
    names = {"norm": "linear", "relu": "relu_1", "blocks.0.mix": "d", "blocks.0": "e", "blocks": "e"}
    hooked = {"fc": right["linear"] / 3 + 1} | {module: right[tensor] for module, tensor in names.items()}
    healthy, printed = compare(exported(), hooked)
    assert (healthy.exit_code, healthy.first_divergent) == (3, None) and "lacks 1 output of the model: 'y'" in printed
    healthy, _ = compare(exported(), hooked | {"y": right["y"]})
    assert (healthy.verdict, [row.tensor for row in healthy.tensors]) == ("agree", ["linear", "d", "e", "relu_1", "y"])
    wrong, printed = compare(exported(v=WEIGHTS["v"] * 1.1), hooked)
    assert wrong.first_divergent == "d" and "'d' (matched with 'blocks.0.mix')" in printed
