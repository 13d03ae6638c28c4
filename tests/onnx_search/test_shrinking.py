"""The passes on their own: a fault is a predicate here, and unoptimised ONNX Runtime says what is a working model."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import TensorProto, helper, numpy_helper

from bisect_nn.backends.spec import BELIEVED_SIDE
from bisect_nn.core.results import Failure, Retained
from bisect_nn.core.store import fetch_tensor
from bisect_nn.graph import edit
from bisect_nn.graph.case import Case
from bisect_nn.onnx_search.probe.pair import Outcome
from bisect_nn.onnx_search.shrink import driver
from bisect_nn.onnx_search.shrink.holdings import holdings
from bisect_nn.onnx_search.shrink.problem import MOST_FRUITLESS_NODES, Problem
from bisect_nn.onnx_search.shrink.trees import Forest
from bisect_nn.search.cropping import shrink_dims
from bisect_nn.workers.runner import Result, Runner
from tests.models import text_model


def shrunk(runner, model, feeds, has_fault):
    def still_fails(case):
        return Outcome(case, {}, None) if has_fault(case) else None

    problem = Problem(
        Outcome(Case(model, feeds, Path()), {}, None), lambda c: [runner.run(BELIEVED_SIDE, c)], still_fails, 1
    )
    assert problem.runs(problem.case) and has_fault(problem.case)
    driver.find_essence(problem)
    driver.shrink(problem, keep_shapes=False)
    return problem


def op_types(case):
    return [node.op_type for node in edit.all_nodes(case.model) if node.op_type not in ("Identity", "Constant")]


def holds_only_settings(problem):
    kept = problem.retained
    return kept == Retained((), (), kept.settings, names=False)


def nested(owners, depth=0, source="x"):
    """Text that computes `y{depth}`: a few ops around each body, and a Sin in the innermost."""
    a, b, y, inner = (f"{stem}{depth}" for stem in ("a", "b", "y", "s"))
    start = f"{a} = MatMul({source}, w) {b} = Tanh({a})"
    if depth == len(owners):
        return f"{start} z = Sin({b}) {y} = Add(z, {a})"
    kind, end = owners[depth], f"float[6,6] y{depth + 1}"
    body = nested(owners, depth + 1, b if kind == "If" else inner)
    owner = {
        "If": f"""If(go) <then_branch = t () => ({end}) {{ {body} }},
            else_branch = e () => (float[6,6] e{depth}) {{ e{depth} = Exp({b}) }}>""",
        "Loop": f"""Loop(n, go, {b}) <body = l (int64 i{depth}, bool c{depth}, float[6,6] {inner})
            => (bool d{depth}, {end}) {{ d{depth} = Identity(c{depth}) {body} }}>""",
        "Scan": f"""Scan({b}, w) <num_scan_inputs = 1, body = s (float[6,6] {inner}, float[6] r{depth})
            => ({end}) {{ {body} }}>""",
    }[kind]
    return f"{start} o{depth} = {owner} {y} = Abs(o{depth})" if depth else f"{b} = Identity(x) {y} = {owner}"


@settings(max_examples=6)
@given(st.lists(st.sampled_from(["If", "Loop", "Scan"]), min_size=1, max_size=2))
def test_bodies_keep_only_what_the_fault_needs(pool, owners):
    model = text_model(f"m (float[6,6] x, bool go) => (float[6,6] y0) <int64 n = {{9}}> {{ {nested(owners)} }}")
    model.graph.initializer.append(numpy_helper.from_array(np.full((6, 6), 0.1234, np.float32), "w"))
    feeds = {"x": np.full((6, 6), 0.4321, np.float32), "go": np.array(True)}
    problem = shrunk(Runner(pool, 60), model, feeds, lambda case: "Sin" in op_types(case))
    assert op_types(problem.case) == [owners[0], *(kind for kind in owners[1:] if kind != "If"), "Sin"]
    assert holds_only_settings(problem)
    onnx.checker.check_model(problem.case.model, full_check=True)


def test_a_loop_that_only_its_condition_ends_keeps_that_condition(runner):
    model = text_model("""m (float x, bool go) => (float y) <float step = {1.0}, float most = {3.0}> {
        y = Loop("", go, x) <body = g (int64 i, bool c, float s) => (bool d, float t) {
            t = Add(s, step)  unused = Exp(t)  d = Less(t, most) }> }""")
    feeds = {"x": np.array(0.0, np.float32), "go": np.array(True)}
    problem = shrunk(runner, model, feeds, lambda case: not case.model.graph.node[0].input[0])
    assert op_types(problem.case) == ["Loop", "Add", "Less"]
    assert not problem._endless  # no time went into a candidate that never ends


def test_a_candidate_whose_loop_never_ends_is_given_up(runner, monkeypatch):
    monkeypatch.setattr("bisect_nn.onnx_search.shrink.problem.MOST_LOOP_SECONDS", 0.5)
    model = text_model("""m (float x, bool go) => (float y) {
        y = Loop("", go, x) <body = g (int64 i, bool c, float s) => (bool d, float t) {
            t = Neg(s)  d = Identity(c) }> }""")
    case = Case(model, {"x": np.array(1, np.float32), "go": np.array(True)}, Path())
    problem = Problem(Outcome(case, {}, None), lambda each: [runner.run(BELIEVED_SIDE, each)], lambda _: None, 1)
    assert problem.run_in_time(case) is None and not problem.runs(case)


def test_a_branch_that_does_not_run_is_not_cropped_into_nonsense(runner):
    model = text_model("""m (float[1,1,90] x, float[1,1,9] w, bool go) => (float[1,1,?] y) {
        y = If(go) <then_branch = t () => (float[1,1,?] a) { a = Sin(x) },
            else_branch = e () => (float[1,1,?] b) { b = Conv<kernel_shape = [9]>(x, w) }> }""")
    feeds = {"x": np.ones((1, 1, 90), np.float32), "w": np.ones((1, 1, 9), np.float32), "go": np.array(True)}
    case = shrunk(runner, model, feeds, lambda case: {"Sin", "Conv"} <= set(op_types(case))).case
    flipped = {name: np.array(~value) if value.dtype == bool else value for name, value in case.feeds.items()}
    assert case.elements < 50 and runner.run(BELIEVED_SIDE, Case(case.model, flipped, Path())).failure is None


def ensemble(op_type, trees=6, depth=3, features=20):
    """Full trees, stored breadth first. The leaves' weights are 100.5, 101.5 and so on."""
    rng, branches = np.random.default_rng(0), 2**depth - 1
    if op_type == "TreeEnsemble":
        tree, k = np.divmod(np.arange(trees * branches), branches)
        lists = {"tree_roots": np.arange(trees) * branches, "n_targets": 3}
        for way, child in ("true", 2 * k + 1), ("false", 2 * k + 2):
            lists[f"nodes_{way}leafs"] = (child >= branches).astype(int)
            lists[f"nodes_{way}nodeids"] = (
                np.where(child < branches, tree * branches, tree * 2**depth - branches) + child
            )
        leaves = np.arange(trees * 2**depth)
        lists |= {"leaf_targetids": leaves % 3, "leaf_weights": numpy_helper.from_array(np.float32(leaves + 100.5))}
        lists["nodes_splits"] = numpy_helper.from_array(rng.normal(size=len(k)).astype(np.float32))
        lists["nodes_modes"] = numpy_helper.from_array(np.zeros(len(k), np.uint8))
    else:
        tree, k = np.divmod(np.arange(trees * (2 * branches + 1)), 2 * branches + 1)
        is_leaf, votes = k >= branches, "class" if op_type.endswith("Classifier") else "target"
        lists = {"nodes_treeids": tree, "nodes_nodeids": k, "nodes_values": rng.normal(size=len(k))}
        lists["nodes_modes"] = np.where(is_leaf, "LEAF", "BRANCH_LEQ")
        lists |= {"nodes_truenodeids": (2 * k + 1) * ~is_leaf, "nodes_falsenodeids": (2 * k + 2) * ~is_leaf}
        leaves = np.arange(is_leaf.sum())
        lists |= {f"{votes}_treeids": tree[is_leaf], f"{votes}_nodeids": k[is_leaf], f"{votes}_ids": leaves % 3}
        lists[f"{votes}_weights"] = leaves + 100.5
        lists |= {"classlabels_strings": ["cat", "dog", "owl"]} if votes == "class" else {"n_targets": 3}
    lists["nodes_featureids"] = rng.integers(0, features, len(k))
    attributes = {name: value.tolist() if isinstance(value, np.ndarray) else value for name, value in lists.items()}
    outputs = [helper.make_tensor_value_info("y", TensorProto.FLOAT, [4, 3])]
    outputs[:0] = [helper.make_tensor_value_info("label", TensorProto.STRING, [4])] * op_type.endswith("Classifier")
    node = helper.make_node(op_type, ["x"], [entry.name for entry in outputs], domain="ai.onnx.ml", **attributes)
    graph = helper.make_graph([node], "g", [helper.make_tensor_value_info("x", 1, [4, features])], outputs)
    opsets = [helper.make_opsetid("", 18), helper.make_opsetid("ai.onnx.ml", 5 if op_type == "TreeEnsemble" else 3)]
    model = helper.make_model(graph, ir_version=10, opset_imports=opsets)
    return model, {"x": rng.normal(size=(4, features)).astype(np.float32)}


ENSEMBLES = ["TreeEnsembleRegressor", "TreeEnsembleClassifier", "TreeEnsemble"]


@pytest.mark.parametrize("op_type", ENSEMBLES)
def test_trees_that_are_written_back_compute_the_same(runner, op_type):
    model, feeds = ensemble(op_type)
    before = fetch_tensor(runner.run(BELIEVED_SIDE, Case(model, feeds, Path())).outputs["y"])
    forest, (other, _) = Forest(model.graph.node[0]), ensemble(op_type)
    forest.write(forest.trees[::-1], other.graph.node[0])
    assert other != model
    assert fetch_tensor(runner.run(BELIEVED_SIDE, Case(other, feeds, Path())).outputs["y"]) == pytest.approx(before)


@pytest.mark.parametrize("op_type", ENSEMBLES)
def test_an_ensemble_shrinks_to_a_stump_of_made_up_numbers(runner, op_type):
    problem = shrunk(runner, *ensemble(op_type), lambda _: True)
    assert holds_only_settings(problem) and problem.case.elements <= 8
    assert max(holding.size for holding in holdings(problem.case)) <= 3
    assert b"owl" not in problem.case.model.SerializeToString()


@pytest.mark.parametrize("op_type", ENSEMBLES[::2])
def test_the_leaf_that_a_fault_needs_is_kept_and_declared(runner, op_type):
    def weights(case):
        return next(holding for holding in holdings(case) if holding.key.endswith("weights"))

    problem = shrunk(runner, *ensemble(op_type), lambda case: 137.5 in weights(case).read())
    assert weights(problem.case).size == 2 and problem.retained.weights == (weights(problem.case).key,)


def test_the_lists_of_a_linear_model_shrink_with_its_features(runner):
    attributes = f"coefficients = {(np.arange(300) + 0.125).tolist()}, intercepts = [1.25, 2.25, 3.25], targets = 3"
    model = text_model(f"m (float[1,100] x) => (float[1,3] y) {{ y = ai.onnx.ml.LinearRegressor<{attributes}>(x) }}")
    model.opset_import.append(helper.make_opsetid("ai.onnx.ml", 1))
    problem = shrunk(runner, model, {"x": np.ones((1, 100), np.float32)}, lambda _: True)
    assert driver.size_of(problem).elements <= 10 and holds_only_settings(problem)


def test_only_the_element_that_a_fault_needs_is_kept(runner):
    def has_fault(case):
        return any(x.size == 8 and 84215 in x for x in case.feeds.values())

    model, feeds = text_model("m (int64[8] x) => (int64[8] y) { y = Neg(x) }"), {"x": np.arange(84210, 84218)}
    problem = shrunk(runner, model, feeds, has_fault)
    assert problem.case.feeds["x"].tolist() == [1, 1, 1, 1, 1, 84215, 1, 1]
    assert problem.retained.inputs == ("x",)


def test_a_round_is_repeated_when_plainer_values_free_a_tensor(runner):
    def has_fault(case):
        (x,) = case.feeds.values()
        return x.size >= 400 or bool((x == np.round(x)).all())

    model, feeds = text_model("m (float[400] x) => (float[400] y) { y = Sin(x) }"), {"x": np.full(400, 0.123, "f")}
    assert shrunk(runner, model, feeds, has_fault).case.elements == 1


def test_a_small_repro_is_not_asked_about_twice(runner, monkeypatch):
    model = text_model("m (float[3,5] x) => (float[3,5] y) <float[5] w = {1.5,2,3,4,5}> { y = Add(x, w) }")
    runs = []
    counted = [each._replace(run=lambda p, run=each.run: (runs.append(run), run(p))) for each in driver.PASSES]
    monkeypatch.setattr(driver, "PASSES", counted)
    problem = shrunk(runner, model, {"x": np.full((3, 5), 0.123, "f")}, lambda case: case.elements >= 6)
    assert problem.case.elements < 20 and len(runs) == len(counted)


def test_cropping_gives_up_on_a_large_case_that_no_crop_helps():
    names = [f"x{k}" for k in range(12)]
    steps = " ".join(f"t{k + 1} = Neg(t{k})" for k in range(198))
    inputs = ", ".join(f"float[9,9] {name}" for name in names)
    model = text_model(f"m ({inputs}) => (float[9,9] y) {{ t0 = Sum({', '.join(names)}) {steps} y = Neg(t198) }}")
    tried = []

    def refuse(case):
        tried.append(case)
        return [Result(Failure("error", "run", "no"))]

    case = Case(model, dict.fromkeys(names, np.ones((9, 9), np.float32)), Path())
    problem = Problem(Outcome(case, {}, None), refuse, lambda _: None, 1)
    with problem.while_it_pays():
        shrink_dims(problem)
    assert (len({each.key for each in tried}), problem.case) == (MOST_FRUITLESS_NODES // 200, case)
    assert not problem.runs(case)  # the passes that follow are not held back
