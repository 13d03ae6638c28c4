"""Two bugs in one op have two fingerprints, and one bug has one."""

from dataclasses import replace
from pathlib import Path

import pytest

from bisect_nn.core.results import Failure, Source
from bisect_nn.graph.case import Case
from bisect_nn.onnx_search.diagnose.fingerprint import fingerprint_of
from bisect_nn.onnx_search.probe.symptom import Symptom
from bisect_nn.search.fingerprint import family_of
from tests.models import text_model

WRONG = Symptom("values")


def of(node, constant="int64[1] c = {0}", shape="2,3,4", symptom=WRONG, root=None, source=None):
    model = text_model(f"g (float[{shape}] x) => (float y) <{constant}> {{ y = {node} }}")
    return fingerprint_of(Case(model, {}, Path()), symptom, ["tvm"], [], root, source)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (["Softmax<axis=0>(x)"], ["Softmax<axis=1>(x)"]),
        (["LeakyRelu<alpha=-1.0>(x)"], ["LeakyRelu<alpha=2.0>(x)"]),
        (["MaxPool<kernel_shape=[2]>(x)"], ["MaxPool<kernel_shape=[3]>(x)"]),
        (["Transpose<perm=[0,2,1]>(x)"], ["Transpose<perm=[1,0,2]>(x)"]),
        (["ReduceSum(x, c)"], ["ReduceSum(x, c)", "int64[1] c = {1}"]),
        (["Pow(x, c)", "float c = {3}"], ["Pow(x, c)", "float c = {0.5}"]),
        (["Pad(x, c)", "int64[6] c = {0,0,1,0,0,1}"], ["Pad(x, c)", "int64[6] c = {0,0,-1,0,0,1}"]),
    ],
)
def test_a_number_that_chooses_what_an_op_does_tells_two_bugs_apart(first, second):
    assert of(*first) != of(*second) and family_of(of(*first)) == family_of(of(*second))


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (["Softmax<axis=0>(x)"], ["Softmax<axis=0>(x)", "int64[1] c = {0}", "7,9"]),
        (["Transpose<perm=[0,2,1]>(x)"], ["Transpose<perm=[1,0]>(x)", "int64[1] c = {0}", "7,9"]),
        (["Mul(x, c)", "float c = {3}"], ["Mul(x, c)", "float c = {0.5}"]),
        (["Reshape(x, c)", "int64[2] c = {6,4}"], ["Reshape(x, c)", "int64[1] c = {24}"]),
        (['Resize(x, "", c)', "float[3] c = {1,1,1.3}"], ['Resize(x, "", c)', "float[3] c = {1,1,0.75}"]),
    ],
)
def test_sizes_and_weights_do_not(first, second):
    assert of(*first) == of(*second)


def test_an_error_goes_by_its_words_and_its_function_but_not_its_line():
    def raising(message):
        return Symptom("error", "b", Failure("error", "import", message))

    first = of("Softmax<axis=0>(x)", symptom=raising("axis 0 is lost"))
    assert first == of("Softmax<axis=1>(x)", symptom=raising("axis 1 is lost"))
    assert first != of("Softmax<axis=0>(x)", symptom=raising("no kernel"))
    here = Source("frontend.py", 10, "Reshape.convert")
    places = [here, replace(here, line=11), replace(here, symbol="Tile.convert")]
    same, moved, another = (of("Neg(x)", symptom=raising(""), root=["NonZero"], source=each) for each in places)
    assert same == moved != another
