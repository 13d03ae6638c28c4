"""Each job in Chromium, from the upload to the download."""

import copy
import csv
import re
import shlex
import shutil
import time
import zipfile

import numpy as np
import onnx
from playwright.sync_api import expect

from tests.conftest import run_script
from tests.models import Builder, chain, cnn, fault, text_model
from tests.web.browsing import (
    HANGS,
    INPUTS,
    MARKUP,
    PATIENCE,
    choose_ort_without_and_with_its_optimiser,
    download,
    file,
    is_as_wide_as_the_screen,
    opened,
    result,
    run,
    start,
    upload,
)
from tests.web.serving import Server, saved, zipped


def test_find_gives_a_repro_that_runs_and_the_issue_text(page, tmp_path):
    model, _ = fault("ort_layernorm_pow4")
    for k, node in enumerate(model.graph.node):
        node.name = f"{MARKUP}{k}"
    upload(page, model, "Find", "<b>net.onnx")
    expect(page.locator("#model-ops")).to_contain_text("Pow 1")
    choose_ort_without_and_with_its_optimiser(page)
    assert start(page) == "1 finding"
    expect(page.locator("h1")).to_contain_text("<b>net.onnx")
    expect(page.frame_locator("iframe").locator("section.card")).to_contain_text(MARKUP)

    page.get_by_role("button", name="Copy the issue text").click()
    expect(page.get_by_role("button", name="Copied")).to_be_visible()
    everything = zipfile.ZipFile(download(page, "Download all", tmp_path))
    assert page.evaluate("navigator.clipboard.readText()") == everything.read("finding-1/issue.md").decode()
    zipfile.ZipFile(download(page, "Download the repro", tmp_path)).extractall(tmp_path / "repro")
    done = run_script(next((tmp_path / "repro").rglob("repro.py")).parent)
    assert done.returncode == 1 and "REPRODUCED" in done.stdout


def test_fix_gives_a_model_that_is_right_with_its_external_data(page, tmp_path):
    model, feeds = fault("ort_layernorm_pow4")
    weight = np.random.default_rng(0).normal(0, 0.1, (run(model, feeds)[0].shape[-1], 2048)).astype("f")
    model.graph.initializer.append(onnx.numpy_helper.from_array(weight, "head"))
    model.graph.node.append(onnx.helper.make_node("MatMul", [model.graph.output[0].name, "head"], ["scores"]))
    model.graph.output[0].name = "scores"
    model.graph.output[0].type.tensor_type.shape.dim[-1].dim_value = 2048
    onnx.save(copy.deepcopy(model), tmp_path / "net.onnx", save_as_external_data=True, location="net.data")
    page.get_by_label("Choose an ONNX model").set_input_files([tmp_path / "net.onnx", tmp_path / "net.data"])
    page.get_by_role("button", name="Upload").click()
    page.get_by_role("radio", name=re.compile("^Fix")).check()
    choose_ort_without_and_with_its_optimiser(page)
    page.get_by_text("Tolerance and limits").click()
    page.get_by_label("Do not shrink the repros").check()
    assert start(page) == "fixed"
    assert "--no-shrink" in page.locator("#command").inner_text()
    expect(page.frame_locator("[title='The fix']").locator("h1")).to_contain_text("Fixed")
    zipfile.ZipFile(download(page, "Download the fixed model", tmp_path)).extractall(tmp_path / "got")
    fixed, right = onnx.load(next((tmp_path / "got").rglob("*.onnx"))), run(model, feeds, False)[0]
    assert not np.allclose(run(model, feeds)[0], right, atol=1e-3)
    np.testing.assert_allclose(run(fixed, feeds)[0], right, atol=1e-4)


def test_precision_gives_a_model_and_claims_nothing_on_generated_inputs(page, tmp_path):
    model, _ = cnn(blocks=1)
    upload(page, model, "Precision")
    page.get_by_label("Side b", exact=True).select_option("ort")
    page.get_by_label("Largest error").fill("0.02")
    feeds = dict(np.load(zipfile.ZipFile(download(page, INPUTS, tmp_path)).extract("inputs.npz", tmp_path)))
    assert start(page) == "limit not proven"
    mixed = onnx.load(download(page, "Download the converted model", tmp_path))
    assert onnx.TensorProto.FLOAT16 in {tensor.data_type for tensor in mixed.graph.initializer}
    right = run(model, feeds)[0]
    assert np.abs(run(mixed, feeds)[0] - right).max() <= 0.02 * np.abs(right).max()


def test_compare_takes_a_dump_and_a_corrected_mapping(page, cli, tmp_path):
    b = Builder()
    first = b.op("Sin", b.input((1, 2, 3, 4), MARKUP), name="first")
    second = b.op("Cos", first, name=f"second{MARKUP}")
    model = b.model(b.op("Exp", second, name="third"))
    upload(page, model, "Compare")
    expect(page.locator("#model-inputs")).to_contain_text(MARKUP)
    inputs = zipfile.ZipFile(download(page, INPUTS, tmp_path))
    x = np.frombuffer(inputs.read(inputs.namelist()[0]), np.float32).reshape(1, 2, 3, 4).transpose(0, 2, 3, 1)
    values = {"kernel1": np.sin(x), "kernel2": 1.5 * np.cos(np.sin(x)), "kernel3": np.exp(1.5 * np.cos(np.sin(x)))}
    dump = {f"{node}_output_0_shape_1_3_4_2_Float32_NHWC.bin": value.tobytes() for node, value in values.items()}
    names = list(dump)
    page.get_by_label("A second model", exact=True).set_input_files(file("hidden.onnx", b"no model"))
    page.get_by_label("Side b", exact=True).select_option("dump")
    packed = file("dump.zip", zipped({name: dump[name] for name in names[:2]}))
    page.get_by_label("Dump of side b").set_input_files([packed, file(names[2], dump[names[2]])])
    assert start(page) == "could not run"
    expect(page.locator("#mapping tbody tr").first).to_contain_text("float32 [1, 2, 3, 4]")

    arrays = [page.get_by_label(f"Array for {name}", exact=True) for name in (first, second, "third_out")]
    for array, source in zip(arrays, ("kernel8", "kernel9", names[2]), strict=True):
        array.fill(source)
    arrays[0].press("Enter")
    expect(page.locator("#mapping .error")).to_have_text([f"Side b has no array 'kernel{k}'." for k in (8, 9)])
    expect(arrays[0]).to_have_value("kernel8")
    expect(arrays[0]).to_be_focused()
    assert "--map" not in page.locator("#status").inner_text()
    for array, source in zip(arrays, names, strict=True):
        array.fill(source)
    arrays[0].press("Enter")
    expect(page.get_by_text("3 of 3 tensors matched", exact=True)).to_be_visible()
    page.get_by_role("link", name="Change and run again").click()
    expect(page.get_by_label(re.compile("Use the corrections of run"))).to_be_checked()
    assert start(page) == "diverges"
    assert [array.input_value() for array in arrays] == names
    used = zipfile.ZipFile(download(page, "Download its inputs", tmp_path))
    assert used.read(inputs.namelist()[0]) == inputs.read(inputs.namelist()[0])

    report = page.frame_locator("iframe")
    report.get_by_role("button", name="own error").click()
    expect(report.locator("#rows tbody td").first).to_have_text(second)
    report.get_by_label("Chart").select_option("cosine_similarity")
    expect(report.locator("#chart")).to_contain_text("cosine similarity")
    table = download(page, "Download tensors.csv", tmp_path).read_text()
    assert [row["tensor"] for row in csv.DictReader(table.splitlines()) if row["divergent"] == "1"] == [second]
    assert cli(*shlex.split(page.locator("#command").inner_text())[1:]).returncode == 1
    assert (tmp_path / "bisect-nn-compare" / "tensors.csv").read_text() == table


def test_by_keyboard_a_mistake_is_corrected_and_a_run_is_watched_cancelled_and_deleted(page):
    page.get_by_label("Choose an ONNX model").set_input_files(file("large.onnx", bytes(2 << 20)))
    page.get_by_role("button", name="Upload").press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("over the limit of 1 MB")
    upload(page, chain(3, {1: "Sin"})[0], "Find", "hangs.onnx")
    page.get_by_label("Side b", exact=True).select_option(HANGS)
    page.get_by_label("Seed").fill("-3")
    page.keyboard.press("Enter")
    expect(page.get_by_label("Seed")).to_be_focused()
    expect(page.get_by_label("Seed")).to_have_accessible_error_message("“Seed” is -3. Give a number that is 0 or more.")
    expect(page.get_by_label("Side b", exact=True)).to_have_value(HANGS)
    page.keyboard.press("Home")
    page.keyboard.press("Delete")
    page.keyboard.press("Enter")

    expect(page.locator("#detail")).to_contain_text("3 nodes left")
    page.reload()
    expect(page.locator("#detail")).to_contain_text("3 nodes left")
    page.get_by_role("button", name="Cancel").focus()
    expect(page.locator("#detail")).not_to_have_text(page.locator("#detail").inner_text())
    page.keyboard.press("Enter")  # the update left the focus where it was
    assert result(page) == "cancelled"
    expect(page.frame_locator("iframe").locator("body")).to_contain_text("interrupted")
    assert "--seed 3" in page.locator("#command").inner_text()
    page.get_by_role("button", name="Delete").press("Enter")
    expect(page.locator("#models")).to_contain_text("hangs.onnx")
    expect(page.get_by_role("link", name=re.compile("Find · hangs.onnx"))).to_have_count(0)


def start_a_run_that_hangs(page):
    upload(page, chain(3, {1: "Sin"})[0], "Find", "hangs.onnx")
    page.get_by_label("Side b", exact=True).select_option(HANGS)
    page.get_by_role("button", name="Start").click()
    expect(page.locator("#detail")).to_contain_text("3 nodes left")


def test_a_double_click_on_cancel_keeps_the_partial_result(page, browsed_server):
    server = browsed_server

    def keep_the_page(route):
        """As on a slow link, where the second click comes before the first one's answer."""
        if route.request.method != "POST":
            return route.abort()  # an update would disable the button
        route.fetch(max_redirects=0)
        return route.fulfill(status=204)

    start_a_run_that_hangs(page)
    page.route("**", keep_the_page)
    (job := server.job()).suspend()  # so that it has saved nothing yet at the second click
    for _ in range(2):
        with page.expect_response("**/cancel"):
            page.get_by_role("button", name="Cancel").click()
    job.resume()
    page.unroute("**")
    page.reload()
    assert result(page) == "cancelled"
    expect(page.frame_locator("iframe").locator("body")).to_contain_text("interrupted")


def test_the_next_server_shows_what_a_run_saved_when_its_server_was_killed(browser, tmp_path):
    with Server(tmp_path, "--side", HANGS) as old, opened(browser, old) as page:
        start_a_run_that_hangs(page)
        old.process.kill()
        expect(page.locator("#offline")).to_be_visible()
    limit = time.monotonic() + PATIENCE / 1000
    while not list(tmp_path.glob("runs/*/out/report.json")):
        assert time.monotonic() < limit
        time.sleep(0.1)
    with Server(tmp_path) as new, opened(browser, new) as page:
        page.get_by_role("link", name=re.compile("Find · hangs.onnx")).click()
        expect(page.get_by_role("alert")).to_contain_text("The server stopped before this run ended. This is what it")
        expect(page.frame_locator("iframe").locator("body")).to_contain_text("interrupted")


def test_mistakes_are_named_beside_their_fields_and_a_rewriter_runs_at_several_sizes(page, browsed_server):
    server = browsed_server

    def refusals():
        with page.expect_navigation():
            page.get_by_role("button", name="Start").click()
        return "\n".join(page.locator(".error").all_inner_texts())

    upload(page, text_model("g (float[n] p, float[n] q) => (float[n] y) { y = Sub(p, q) }"), "Fix")
    expect(page.get_by_label("Result to keep").locator("option").first).to_have_text("let bisect-nn choose")
    page.get_by_role("radio", name=re.compile("^Precision")).check()
    formats = ["float16", "bfloat16", "int8", "dynamic int8"]
    expect(page.get_by_label("Convert to").locator("option")).to_have_text(formats)
    page.get_by_role("radio", name=re.compile("^Find")).check()
    page.get_by_label("Side b", exact=True).select_option("ort")
    page.get_by_label("Shape of p").fill("2")
    page.get_by_label("Shape of q").fill("3")
    page.get_by_text("Tolerance and limits").click()
    page.get_by_label("Timeout").fill("inf")
    said = refusals()
    assert "'n' is 2 in 'p' and 3 in 'q'" in said and "“Timeout” is 'inf'" in said and "--" not in said

    for label in "Shape of p", "Shape of q", "Timeout":
        page.get_by_label(label).clear()
    both = file("both.npz", saved(np.savez, p=np.ones(2, "f"), q=np.ones(2, "f")))
    page.get_by_label("Your own inputs").set_input_files([both, file("q.npy", saved(np.save, np.zeros(2, "f")))])
    assert "Both both.npz and q.npy" in refusals()
    shutil.rmtree(next(server.out.rglob("both.npz")).parent.parent)
    assert "has been deleted" in refusals()

    page.locator("[name='b.ort.rewrite']").select_option("onnxslim")
    assert start(page) == "agree"
    expect(page.locator("#status")).to_contain_text("ort vs ort:rewrite=onnxslim")
    expect(page.frame_locator("iframe").locator("#tried")).to_contain_text(re.compile(r"n=\d+; n=\d+"))


def inputs_of_the_run(page, folder):
    return np.load(zipfile.ZipFile(download(page, "Download its inputs", folder)).extract("inputs.npz", folder))


def test_on_a_phone_the_run_uses_the_files_that_the_form_shows(page, tmp_path):
    def npy(name, value):
        return file(name, saved(np.save, np.full(2, value, "f")))

    page.set_viewport_size({"width": 360, "height": 740})
    upload(
        page, text_model("g (float[2] p, float[2] q) => (float[2] y) { y = Sub(p, q) }"), "Compare", "n" * 60 + ".onnx"
    )
    choose_ort_without_and_with_its_optimiser(page)
    page.get_by_label("Seed").fill("4")
    page.get_by_text("A file for each input").click()
    page.get_by_label("q", exact=True).set_input_files(npy("old.npy", 1))
    assert is_as_wide_as_the_screen(page) and start(page) == "agree"
    assert inputs_of_the_run(page, tmp_path)["q"].tolist() == [1, 1] and is_as_wide_as_the_screen(page)

    page.go_back()
    expect(page.get_by_label("Seed")).to_have_value("4")
    expect(page.locator("[name='a.ort.opt']")).to_be_visible()
    expect(page.locator("[name='a.ort.opt']")).to_have_value("off")
    expect(page.get_by_role("radio", name=re.compile("^Compare"))).to_be_checked()

    page.go_forward()
    page.get_by_role("link", name="Change and run again").click()
    expect(page.get_by_label("Use old.npy")).to_be_checked()
    new = [file("new.npz", saved(np.savez, q=np.float32([2, 5]))), npy("p.npy", 3)]
    page.get_by_label("Your own inputs").set_input_files(new)
    expect(page.get_by_label("Use old.npy")).not_to_be_checked()
    assert start(page) == "agree"
    assert {name: value[0] for name, value in inputs_of_the_run(page, tmp_path).items()} == {"p": 3, "q": 2}

    page.get_by_role("link", name="bisect-nn").click()
    newest = page.locator("#runs tbody tr")
    expect(newest.nth(0)).to_contain_text("Your own inputs: new.npz, p.npy")
    expect(newest.nth(1)).to_contain_text("q: old.npy")
    assert is_as_wide_as_the_screen(page)
