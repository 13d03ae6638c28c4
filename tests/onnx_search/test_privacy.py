"""Each model holds the digits 8421 or the word "secret" in one place. What may be attached must not."""

import struct
import zipfile

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from bisect_nn.report.text import retained_sentence
from tests.conftest import PLUGINS, run_script

FLOATS = "{84213.5, 84217.25}"
X = {"x": np.float32([84215.5, 2])}
LOOP = "y = Loop(n, go, x) <body = g (int64 i, bool c, float[2] s) => (bool d, float[2] t) %s { d = Identity(c) %s }>"
HIDING_PLACES = {
    "integer input": (
        "(int64[2] x, int64[2] d) => (int64[2] y) { y = Mod(x, d) }",
        {"x": np.int64([84213, 5]), "d": np.int64([7000084213, 7000084217])},
    ),
    "small integer weight": (
        "(int64[2] x) => (int64[2] y) <int64[2] ids = {84213, 84217}> { y = Add(x, ids) }",
        {"x": np.int64([1, 2])},
    ),
    "bound": ("(float[2] x) => (float[2] y) <float low = {84213.5}> { y = Clip(x, low) }", X),
    "float attribute": ("(float[2] x) => (float[2] y) { y = LeakyRelu<alpha = 0.84213>(x) }", X),
    "list attribute": (
        "(float[2] x) => (float[2] y) { y = ai.onnx.ml.Scaler<offset = [84213.5, 7.25], scale = [0.84213, 3.5]>(x) }",
        X,
    ),
    "labels": (
        """(string[2] x) => (int64[2] y) {
            y = ai.onnx.ml.LabelEncoder<keys_strings = ["secret a", "secret b"], values_int64s = [84213, 8421]>(x) }""",
        {"x": np.array(["secret a", "secret c"], object)},
    ),
    "pattern": (
        '(string[1] x) => (bool[1] y) { y = RegexFullMatch<pattern = "secret.*">(x) }',
        {"x": np.array(["secret a"], object)},
    ),
    "filling": (
        "(int64[1] x) => (float[?] y) { y = ConstantOfShape<value = float[1] {84213.5}>(x) }",
        {"x": np.int64([8421])},
    ),
    "sequence": (
        "(seq(float[2]) x) => (float[4] y) { y = ConcatFromSequence<axis = 0>(x) }",
        {"x": [X["x"], X["x"]]},
    ),
    "body": (
        "(float[2] x) => (float[2] y) <int64 n = {2}, bool go = {1}> { %s }"
        % (LOOP % (f"<float[2] w = {FLOATS}>", "k = Constant<value_float = 84219.5>() u = Mul(s, w) t = Add(u, k)")),
        X,
    ),
}


def model_of(text):
    imports = '"" : 20, "ai.onnx.ml" : 3, "secret" : 1'
    return onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{imports}]> secret_graph {text}")


def attachable(report):
    (finding,) = report.findings
    folder = report.out / finding.repro
    archive = zipfile.ZipFile(folder / "repro.zip")
    printed = onnx.printer.to_text(onnx.load(folder / "model.onnx")).encode()
    return b"".join([*map(archive.read, archive.namelist()), (folder / "issue.md").read_bytes(), printed])


def assert_nothing_is_left(report):
    (finding,) = report.findings
    content = attachable(report).replace(finding.fingerprint.encode(), b"")
    raw = [struct.pack(form, n) for form, n in [("f", 84213.5), ("f", 84215.5), ("q", 84213), ("q", 7000084213)]]
    assert [secret for secret in (b"8421", b"secret", *raw) if secret in content] == []
    assert (finding.retained.weights, finding.retained.inputs, finding.retained.names) == ((), (), False)


@pytest.mark.parametrize("place", HIDING_PLACES)
def test_values_are_replaced_wherever_they_are_stored(bisect, place):
    text, feeds = HIDING_PLACES[place]
    model = model_of(text)
    assert_nothing_is_left(bisect(model, feeds, b=f"planted:faults={model.graph.node[0].op_type}.error"))


def test_a_function_loses_its_names_and_values(bisect):
    model = model_of(f"""(float[2] x) => (float[2] y) {{ t = secret.SecretBlock<secret_gain = 0.84213>(x) y = Neg(t) }}
        <domain: "secret", opset_import: ["" : 20]>
        SecretBlock <secret_gain> (secret_in) => (secret_out) {{
            secret_w = Constant<value = float[2] secret_tensor {FLOATS}>()
            secret_sum = Add(secret_in, secret_w)
            secret_out = LeakyRelu<alpha: float = @secret_gain>(secret_sum) }}""")
    report = bisect(model, X, b="planted:faults=LeakyRelu>Neg.values")
    assert onnx.load(report.out / "finding-1/model.onnx").functions
    assert_nothing_is_left(report)
    assert b"Secret" not in attachable(report)


def test_a_sparse_tensor_loses_its_values_and_their_places(bisect):
    model = model_of("(float[1] x) => (float[9000] y) { y = Add(x, secret) }")
    values = numpy_helper.from_array(np.float32([84213.5, 3, 4]), "secret")
    places = numpy_helper.from_array(np.int64([8421, 8422, 8423]), "secret_places")
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, places, [9000]))
    report = bisect(model, {"x": np.float32([2])}, b="planted:faults=Add.error")
    assert_nothing_is_left(report)
    (sparse,) = onnx.load(report.out / "finding-1/model.onnx").graph.sparse_initializer
    assert numpy_helper.to_array(sparse.indices).tolist() == [0, 1]


@pytest.mark.parametrize(
    ("place", "weights"),
    [
        ("small integer weight", ("ids",)),
        ("bound", ("low",)),
        ("float attribute", ("LeakyRelu.alpha",)),
        ("labels", ("LabelEncoder.keys_strings", "LabelEncoder.values_int64s")),
        ("body", ("w", "k")),
    ],
)
def test_what_is_not_replaced_is_declared(bisect, place, weights):
    text, feeds = HIDING_PLACES[place]
    model = model_of(text)
    (finding,) = bisect(model, feeds, b=f"planted:faults={model.graph.node[0].op_type}.error", shrink=False).findings
    assert (finding.retained.weights, finding.retained.inputs) == (weights, ("x",))


def test_the_numbers_of_shape_arithmetic_are_settings(bisect):
    model = model_of("""(float[2,768] x) => (int64[2] y) <int64[2] heads = {1, 12}> {
        s = Shape(x) y = Div(s, heads) }""")
    (finding,) = bisect(model, b="planted:faults=Shape>Div.error").findings
    assert (finding.retained.weights, finding.retained.inputs, finding.retained.settings) == ((), (), ("b",))


def test_an_unshrunk_repro_has_no_exporter_metadata(bisect):
    model = model_of("(float[secret_batch,secret_batch] x) => (float[secret_batch,secret_batch] y) { y = Sin(x) }")
    model.graph.name = "g"
    del model.opset_import[1:]
    for part in model, model.graph, model.graph.node[0], model.graph.input[0]:
        part.doc_string = "secret"
        part.metadata_props.add(key="pkg.torch.onnx.stack_trace", value='File "/home/secret.py", line 3, in forward')
    report = bisect(model, {"x": np.ones((2, 2), np.float32)}, b="planted:faults=Sin.values", shrink=False)
    assert b"secret" not in attachable(report)
    first, second = onnx.load(report.out / "finding-1/model.onnx").graph.input[0].type.tensor_type.shape.dim
    assert first.dim_param == second.dim_param != ""
    assert run_script(report.out / "finding-1").returncode == 1


def test_a_file_that_is_copied_into_the_zip_is_declared(bisect):
    model = model_of("(float[2] x) => (float[2] y) { y = Relu(x) }")
    report = bisect(model, {"x": np.float32([-1, 2])}, b=f"tvm:pipeline={PLUGINS}/leaky_pipeline.py:pipeline")
    (name,) = report.findings[0].retained.files
    assert name in zipfile.ZipFile(report.out / "finding-1/repro.zip").namelist()
    assert f"still holds your files ({name})" in retained_sentence(report.findings[0])
