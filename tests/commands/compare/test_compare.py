import base64
import csv
import io
import json

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx import helper, numpy_helper

from bisect_nn.cli.main import main
from bisect_nn.report.sheets import csv_text, read_rows
from tests.models import Builder, cnn, fault, host, quantised, save
from tests.onnx_search.test_repro_and_page import HOSTILE


@pytest.fixture
def compare(warm, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(model, feeds, *arguments):
        path, inputs = save(model, feeds or {}, tmp_path)
        status = main(
            ["compare", str(path), *(["--inputs", str(inputs)] if feeds else []), "--out", "out", *map(str, arguments)]
        )
        printed = capsys.readouterr()
        report = json.loads((tmp_path / "out/report.json").read_text()) if status != 2 else {}
        return {**report, "status": status, "printed": printed.out + printed.err}

    return run


def tensors_of(model, feeds):
    exposed = onnx.ModelProto.FromString(model.SerializeToString())
    del exposed.graph.output[:]
    exposed.graph.output.extend(onnx.ValueInfoProto(name=node.output[0]) for node in model.graph.node)
    session = ort.InferenceSession(exposed.SerializeToString())
    return dict(zip((entry.name for entry in exposed.graph.output), session.run(None, feeds), strict=True))


def with_scaled_weight(model, node_name, factor):
    copy = onnx.ModelProto.FromString(model.SerializeToString())
    name = next(node.input[1] for node in copy.graph.node if node.name == node_name)
    tensor = next(tensor for tensor in copy.graph.initializer if tensor.name == name)
    tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor) * np.float32(factor), name))
    return copy


def test_ort_against_tvm_on_a_real_fault(compare, tmp_path, open_page):
    model, feeds, ((culprit,),) = host("lppool_ceil")
    report = compare(model, feeds)
    tensor = next(node.output[0] for node in model.graph.node if node.name == culprit)
    assert (report["status"], report["first_divergent"], report["hides_fusion"]) == (1, tensor, [])
    rows = list(csv.DictReader((tmp_path / "out/tensors.csv").open()))
    assert [row["tensor"] for row in rows] == [node.output[0] for node in model.graph.node]
    assert [row["tensor"] for row in rows if float(row["local_error"]) > 1e-4] == [tensor]
    assert float(rows[-1]["cosine_similarity"]) < 1 and float(rows[-1]["accumulated_error"]) > 1e-4

    page = open_page(tmp_path / "out/report.html")
    page.click("[data-column=local_error]")
    assert page.inner_text("#rows tbody tr:first-child td:first-child") == tensor
    before = page.inner_html("#chart")
    page.select_option("#metric", "cosine_similarity")
    assert page.inner_html("#chart") != before and page.locator("#chart circle").count() == len(rows)
    with page.expect_download() as download:
        page.click("#download")
    assert download.value.path().read_bytes() == (tmp_path / "out/tensors.csv").read_bytes()


def test_it_says_when_exposing_tensors_hides_a_fusion(compare):
    report = compare(*fault("ort_layernorm_pow4"), "--b", "ort:opt=off")
    assert (report["status"], report["first_divergent"], report["hides_fusion"]) == (1, None, ["a"])
    assert "use `bisect-nn MODEL`" in report["printed"]


def mindspore_dump(folder, model, feeds):
    """Each Relu after a Conv is folded into it, and 4-D tensors are NHWC."""
    folder.mkdir()
    values, nodes = tensors_of(model, feeds) | feeds, list(model.graph.node)

    def write(node, role, value, ending=".bin"):
        value = value.transpose(0, 2, 3, 1)
        name = node.name.replace("/", ".") + "_fusion" * (node.op_type == "Conv")
        value.tofile(folder / f"{name}_{role}_0_shape_{'_'.join(map(str, value.shape))}_Float32_NHWC{ending}")

    write(nodes[0], "input", feeds["input"])
    for before, node, after in zip([None, *nodes], nodes, [*nodes[1:], None], strict=False):
        if node.op_type != "Relu" or before.op_type != "Conv":
            is_fused = node.op_type == "Conv" and after.op_type == "Relu"
            write(node, "output", values[(after if is_fused else node).output[0]], ".bin" * (1 + len(node.name) % 2))


def test_an_nhwc_mindspore_lite_dump_with_one_wrong_conv(compare, tmp_path):
    model, feeds = cnn(blocks=3, channels=8, size=8)  # as many channels as rows, so that shape cannot show the layout
    model.graph.node[4].name = "/block/Conv"
    mindspore_dump(tmp_path / "dump", with_scaled_weight(model, "Conv_10", 1.1), feeds)
    (tmp_path / "dump/Mul_5_output_0_shape_1_8_8_8_Float32_NHWC.bin.bin").write_bytes(bytes(10))
    (tmp_path / "dump/notes.txt").write_text("hello")
    report = compare(model, None, "--b", "dump:path=dump", "--input-layout", "nhwc")
    assert (report["status"], report["first_divergent"]) == (1, "Conv_10_out")
    assert [row["tensor"] for row in report["tensors"] if row["divergent"]] == ["Conv_10_out"]
    assert [problem.split(":")[0][:9] for problem in report["skipped"]] == ["Mul_5_out", "notes.txt"]
    assert report["mapping"]["b"]["unmatched"] == ["Conv_0_out", "Conv_2_out", "Mul_5_out", "Conv_8_out", "Conv_14_out"]
    assert (tmp_path / "out" / report["input_files"]["input"]).read_bytes() == feeds["input"].transpose(
        0, 2, 3, 1
    ).tobytes()


@pytest.mark.parametrize("form", ["dump.npz", "folder", "outputs.json"])
def test_dumps_keyed_by_tensor_name(compare, tmp_path, form):
    b = Builder()
    model = b.model(b.op("ArgMax", b.op("Relu", b.conv(b.input((1, 3, 4, 5)), 3, 2, name="/a/Conv")), axis=1))
    values = {name: v.astype(np.int32) if v.dtype == np.int64 else v for name, v in tensors_of(model, b.feeds).items()}
    np.savez("dump.npz", **values)
    (tmp_path / "folder").mkdir()
    encoded = {}
    for name, value in values.items():
        np.save(tmp_path / "folder" / name.replace("/", "_"), value)
        np.save(content := io.BytesIO(), value)
        encoded[name] = {
            "values": {"array": base64.b64encode(content.getvalue()).decode(), "polygraphy_class": "ndarray"}
        }
    (tmp_path / "outputs.json").write_text(json.dumps({"lst": [["runner", [{"outputs": encoded}]]]}))
    report = compare(model, b.feeds, "--b", f"dump:path={form}")
    assert (report["status"], report["mapping"]["b"]["share"]) == (0, 1)


def test_names_match_whole_and_a_corrected_map_is_obeyed(compare, tmp_path):
    b = Builder()
    x = b.op("Tanh", b.op("Neg", b.op("Sin", b.input((4,)), name="Conv_1"), name="Conv_12"), name="last")
    model, values = b.model(x), tensors_of(b.model(x), b.feeds)
    np.savez("dump.npz", Conv_12=values["Conv_12_out"], device_7=values[x], last_fusion=values[x], last_quant=values[x])
    coverage = compare(model, b.feeds, "--b", "dump:path=dump.npz")["mapping"]["b"]
    assert (coverage["unmatched"], coverage["ambiguous"], coverage["matched"]) == (["Conv_1_out"], ["last_out"], 1)
    mapping = tmp_path / "out/mapping.csv"
    corrected = mapping.read_text().replace("last_out,", "last_out,device_7").replace(",", ";").encode("utf-16")
    mapping.write_bytes(corrected)
    report = compare(model, b.feeds, "--b", "dump:path=dump.npz", "--map", mapping)
    assert (report["status"], report["mapping"]["b"]["matched"], mapping.read_bytes()) == (0, 2, corrected)
    mapping.write_text("tensor,source\nlast_out,ghost\nConv_1_out,spirit\n")
    assert (
        "'ghost'.\nmapping.csv, line 3"
        in compare(model, b.feeds, "--b", "dump:path=dump.npz", "--map", mapping)["printed"]
    )


@pytest.mark.parametrize(
    "name", ["=1+1", "+x", "-x", "@x", "\tx", "007", "1e5", "3-4", "TRUE", "'q", " pad ", "a,b\n;c", "名", "12"]
)
def test_a_name_is_never_a_formula_and_reads_back(tmp_path, name):
    (tmp_path / "t.csv").write_text(text := csv_text(["tensor", "n"], [[name, -1.5]]), newline="")
    (_, (cell, number)) = csv.reader(io.StringIO(text))
    assert (cell[0] in "=+-@\t", number) == (False, "-1.5")
    assert read_rows(tmp_path / "t.csv", ["tensor"])[0][1]["tensor"] == name


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"])
@pytest.mark.parametrize("name", ["y", "a€b", "ÉÀÖ", "ñ_ü_å", "µ±°"])
def test_a_short_table_reads_in_any_encoding(tmp_path, encoding, name):
    (tmp_path / "t.csv").write_text(f"tensor;source\n{name};y\n", encoding)
    assert read_rows(tmp_path / "t.csv", ["tensor"]) == [(2, {"tensor": name, "source": "y"})]


def test_hostile_names_on_the_page(compare, tmp_path, open_page):
    b = Builder()
    assert compare(b.model(b.op("Sin", b.input((2,), HOSTILE), name=HOSTILE)), None, "--b", "reference")["status"] == 0
    page = open_page(tmp_path / "out/report.html")
    assert "<img src=x" in page.inner_text("#rows") and not page.query_selector("img")


def weight_only_int8(model, badly_scaled):
    copy = onnx.ModelProto.FromString(model.SerializeToString())
    weights = {tensor.name: tensor for tensor in copy.graph.initializer}
    for node in [node for node in copy.graph.node if node.op_type == "Conv"]:
        tensor = weights[node.input[1]]
        weight, name = numpy_helper.to_array(tensor), tensor.name
        scale = np.abs(weight).max() / 127 * (40 if node.name == badly_scaled else 1)
        tensor.CopyFrom(numpy_helper.from_array(np.round(weight / scale).astype(np.int8), name + ".q"))
        copy.graph.initializer.append(numpy_helper.from_array(np.array(scale, np.float32), name + ".s"))
        node.input[1] = name + ".dq"
        copy.graph.node.insert(0, helper.make_node("DequantizeLinear", [name + ".q", name + ".s"], [name + ".dq"]))
    return copy


def test_a_weight_only_int8_copy_with_one_badly_scaled_layer(compare, tmp_path, open_page):
    model, feeds = cnn(blocks=3)
    onnx.save(weight_only_int8(model, "Conv_8"), "bad.onnx")
    report = compare(model, feeds, "--model-b", "bad.onnx")
    assert (report["status"], report["first_divergent"], report["ranking"][0]) == (1, "Conv_8_out", "Conv_8_out")
    assert max(report["weights"], key=lambda row: row["accumulated_error"])["node"]["name"] == "Conv_8"
    page = open_page(tmp_path / "out/report.html")
    assert page.inner_text("#rows tbody td") == "Conv_8_out"
    page.select_option("#order", "graph")
    assert page.inner_text("#rows tbody td") == report["tensors"][0]["tensor"]
    onnx.save(weight_only_int8(model, None), "good.onnx")
    assert compare(model, feeds, "--model-b", "good.onnx")["status"] == 0
    page = open_page(tmp_path / "out/report.html")
    page.select_option("#kind", "weights")
    with page.expect_download() as download:
        page.click("#download")
    assert download.value.path().read_bytes() == (tmp_path / "out/weights.csv").read_bytes()


@pytest.mark.parametrize("form", ["QDQ", "QOperator", "dynamic", "fp16", "simplified"])
def test_other_copies_are_dequantised_and_matched(compare, tmp_path, form):
    from onnxruntime import quantization
    from onnxruntime.transformers.float16 import convert_float_to_float16

    model, feeds = cnn()
    if form == "fp16":
        onnx.save(convert_float_to_float16(cnn()[0]), "b.onnx")
    elif form == "dynamic":
        quantization.quantize_dynamic(cnn()[0], tmp_path / "b.onnx", weight_type=quantization.QuantType.QUInt8)
    elif form == "simplified":
        options = ort.SessionOptions()
        options.graph_optimization_level, options.optimized_model_filepath = (
            ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED,
            "b.onnx",
        )
        ort.InferenceSession(model.SerializeToString(), options)
    else:
        unsigned = {"activation_type": quantization.QuantType.QUInt8, "weight_type": quantization.QuantType.QUInt8}
        quantised(model, feeds, tmp_path / "b.onnx", quant_format=quantization.QuantFormat[form], **unsigned)
    report = compare(model, feeds, "--a", "ort:opt=off", "--model-b", "b.onnx")
    assert (report["status"], report["first_divergent"]) == (0, None)
    assert report["mapping"]["b"]["share"] > 0.6 and len(report["weights"]) >= 5
    assert all(row["metrics"]["cosine_similarity"] > 0.999 for row in (*report["tensors"], *report["weights"]))


def test_a_dump_that_matches_nothing_is_refused_with_a_mapping_to_correct(compare, tmp_path):
    np.savez("dump.npz", stranger=np.ones(3), other=np.ones(3))
    report = compare(*cnn(), "--b", "dump:path=dump.npz")
    assert (report["status"], "--map" in report["printed"]) == (2, True)
    assert {row["source"] for _, row in read_rows(tmp_path / "out/mapping.csv", ["source"])} == {
        "",
        "stranger",
        "other",
    }
