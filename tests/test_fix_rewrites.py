"""Each rewrite keeps its op's meaning: on random nodes and data, and at every size that it did not pin."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from hypothesis import given, reject, settings
from hypothesis import strategies as st

from bisect_nn.graph.index import Graph
from bisect_nn.graph.slicing import cut
from bisect_nn.tensors.compare import Tolerance, compare_all
from bisect_nn.workflows.fix.curing import converted, other_opsets
from bisect_nn.workflows.fix.dims import dynamic_dims
from bisect_nn.workflows.fix.known import Knowledge
from bisect_nn.workflows.fix.patch import patched
from bisect_nn.workflows.fix.proof import other_sizes
from bisect_nn.workflows.fix.rewrites import REWRITES, neutral
from bisect_nn.workflows.fix.site import NotApplicable, Site, require
from tests import fix_nodes

SEPARATORS = [neutral.separate(0, kind) for kind in neutral.NEUTRAL_OPS]


def run(model, feeds):
    options = ort.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = ort.InferenceSession(model.SerializeToString(), options)
    return dict(zip((entry.name for entry in model.graph.output), session.run(None, feeds), strict=True))


def attempt(model, feeds):
    try:
        return run(model, feeds)
    except Exception:
        return None


def rewritten(rewrite, model, feeds):
    """The model with its last node rewritten, and the dims that may still vary."""
    graph = Graph(model, Path())
    index, node = len(graph.nodes) - 1, graph.nodes[-1]
    names = [name for i in graph.operators for name in graph.used_writes(i)]
    values = attempt(cut(graph, graph.operators, feeds, names, typed_outputs=False).model, feeds) or reject()
    knowledge = Knowledge(graph, feeds | values, dynamic_dims(graph, [feeds]))

    def evaluate(x):
        require(outputs := attempt(model, feeds | {node.input[0]: x}))
        return outputs[node.output[0]]

    site = Site(knowledge, index, evaluate)
    try:
        patch = site.patch(rewrite.build(site))
    except NotApplicable:
        return None, ()
    pins = knowledge.pins_for(site.facts)
    return (None, ()) if pins is None else (patched(model, [patch]), [d for d in knowledge.dims if d not in pins])


@pytest.mark.parametrize("rewrite", [neutral.fold, *REWRITES, *SEPARATORS], ids=lambda rewrite: rewrite.name)
def test_a_rewrite_keeps_the_meaning(rewrite, capsys):
    op_types = sorted(fix_nodes.SUITED.get(rewrite.name) or rewrite.op_types)
    applied = []

    @settings(max_examples=max(12, 4 * len(op_types)) * fix_nodes.EFFORT)
    @given(st.sampled_from(op_types), st.integers(0, 2**32))
    def check(op_type, seed):
        model, feeds = fix_nodes.draw(op_type, np.random.default_rng(seed))
        new, free = rewritten(rewrite, model, feeds)
        if new is None:
            return
        onnx.checker.check_model(new)
        rng = np.random.default_rng(seed)
        shuffled = {name: rng.permutation(value.ravel()).reshape(value.shape) for name, value in feeds.items()}
        for inputs in feeds, shuffled, *(other_sizes(shuffled, [dim]) for dim in free):
            if expected := attempt(model, inputs):
                try:
                    actual = run(new, inputs)
                except ort.capi.onnxruntime_pybind11_state.NotImplemented:  # no kernel for this dtype
                    return
                assert compare_all(expected, actual, Tolerance(1e-4, 1e-4)) is None, onnx.printer.to_text(new)
        applied.append(op_type)

    check()
    assert applied and not capsys.readouterr().out  # graphsurgeon prints its warnings there


@given(st.sampled_from(["Softmax", "Pad", "Squeeze", "ReduceL1", "Clip"]), st.integers(0, 2**32))
@settings(max_examples=20)
def test_another_opset_keeps_the_meaning_and_the_ends(op_type, seed):
    model, feeds = fix_nodes.draw(op_type, np.random.default_rng(seed))
    expected, own = attempt(model, feeds) or reject(), model.opset_import[0].version
    new = converted(model, other_opsets(model.graph.node[-1], own)[0]) or reject()
    assert new.opset_import[0].version != own
    assert (new.graph.input, new.graph.output) == (model.graph.input, model.graph.output)
    assert compare_all(expected, run(new, feeds), Tolerance()) is None
