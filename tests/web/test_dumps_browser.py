"""Dumps, input files and words on the page, in Chromium."""

import re
import zipfile

import numpy as np
from playwright.sync_api import expect

from tests.commands.compare.test_compare import tensors_of
from tests.models import cnn, fault, text_model
from tests.web.browsing import (
    INPUTS,
    choose_ort_without_and_with_its_optimiser,
    download,
    file,
    is_as_wide_as_the_screen,
    start,
    upload,
)
from tests.web.serving import saved, zipped

rng = np.random.default_rng(0)


def npy(name, array):
    return file(name, saved(np.save, np.asarray(array, "f")))


def npz(name, **arrays):
    return file(name, saved(np.savez, **arrays))


def words(page):
    """All that a user reads, but for the command that is meant to be copied."""
    reports = [frame.locator("body").inner_text() for frame in page.frames[1:]]
    return "\n".join([page.locator("#status").inner_text(), *reports])


def choose_a_dump(page, side, *files):
    page.get_by_label(f"Side {'a' if side == 'b' else 'b'}", exact=True).select_option("ort")
    page.get_by_label(f"Side {side}", exact=True).select_option("dump")
    page.get_by_label(f"Dump of side {side}").set_input_files(files)


def test_only_the_users_own_rows_are_carried_over_and_they_follow_the_dump(page):
    model = text_model("g (float[N,4] x) => (float[N,4] y) { s = Sin(x) c = Cos(s) e = Exp(c) y = Neg(e) }")
    x = rng.normal(size=(7, 4)).astype("f")
    wrong = np.exp(1.5 * np.cos(np.sin(x)))
    dump = npz("dump.npz", first=np.sin(x), c=np.log(wrong), e=wrong, y=-wrong)
    upload(page, model, "Compare")
    choose_a_dump(page, "b", dump)
    assert start(page) == "could not run"
    page.get_by_label("Array for s", exact=True).fill("first")
    page.get_by_role("button", name="Run again with this mapping").click()
    expect(page.locator("#mapping .error")).to_have_count(1)

    for side in "ba":
        page.get_by_role("link", name="Change and run again").click()
        page.get_by_label("Your own inputs").set_input_files(npy("x.npy", x))
        choose_a_dump(page, side, dump)
        assert start(page) == "diverges"
        expect(page.get_by_text("4 of 4 tensors matched", exact=True)).to_be_visible()


def test_an_input_under_another_name_is_mapped_in_a_zip_with_a_log(page):
    model, x = text_model("g (float[3,4] x) => (float[3,4] y) { s = Sin(x) y = Exp(s) }"), np.eye(3, 4, dtype="f")
    arrays = {"data": x, "s": np.sin(x), "y": np.exp(np.sin(x))}
    held = {f"run 1/{name}.npy": saved(np.save, array) for name, array in arrays.items()} | {"device.log": "done"}
    upload(page, model, "Compare")
    choose_a_dump(page, "b", file("dump.zip", zipped(held)))
    assert start(page) == "unresolved"
    page.get_by_label("Array for x", exact=True).fill("run 1/data.npy")
    page.get_by_role("button", name="Run again with this mapping").click()
    expect(page.locator("h1 .badge")).to_have_text("agree")


def test_inputs_that_come_with_the_model_are_offered_and_used(page):
    model, feeds = fault("ort_layernorm_pow4")
    page.get_by_label("Choose an ONNX model").set_input_files(
        [file("net.onnx", model.SerializeToString()), npz("real.npz", **feeds), file("config.json", b"{}")]
    )
    page.get_by_role("button", name="Upload").click()
    expect(page.get_by_label("Use real.npz, uploaded before")).to_be_checked()
    page.get_by_role("radio", name=re.compile("^Fix")).check()
    choose_ort_without_and_with_its_optimiser(page)
    page.set_viewport_size({"width": 360, "height": 740})
    assert start(page) == "fixed"
    expect(page.frame_locator("[title='The report']").locator("body")).to_contain_text("inputs: real.npz")
    assert "Next:" not in words(page) and is_as_wide_as_the_screen(page)
    page.get_by_role("button", name="Delete").click()
    page.locator("#models").get_by_role("link", name="net.onnx").first.click()
    expect(page.get_by_label("Use real.npz, uploaded before")).to_be_checked()


def test_exact_tensors_have_a_line_of_their_own_in_each_chart(page):
    model, x = text_model("g (float[3,4] x) => (float[3,4] y) { n = Neg(x) y = Abs(n) }"), np.eye(3, 4, dtype="f")
    upload(page, model, "Compare")
    choose_a_dump(page, "b", npz("dump.npz", x=x, n=-x, y=1.5 * x))
    assert start(page) == "diverges"
    report = page.frame_locator("iframe")
    for metric, label in ("sqnr_db", "exact"), ("accumulated_error", "0"):
        report.get_by_label("Chart").select_option(metric)
        exact, wrong = (float(dot.get_attribute("cy")) for dot in report.locator("#chart circle").all())
        line = report.locator("#chart text").filter(has_text=re.compile(f"^{label}$"))
        assert abs(exact - wrong) > 20 and abs(float(line.get_attribute("y")) - exact) < 5


def test_each_array_is_known_by_its_own_file(page, tmp_path):
    model = text_model("g (float[2] p, float[2] q, float[2] r) => (float[2] y) { y = Sum(p, q, r) }")
    model.graph.input[0].name = model.graph.node[0].input[0] = "bild/größe:0"
    upload(page, model, "Find")
    choose_ort_without_and_with_its_optimiser(page)
    device = zipfile.ZipFile(download(page, INPUTS, tmp_path))
    raw = [file(name.rpartition("/")[2], device.read(name)) for name in device.namelist()[:2]]
    page.get_by_label("Your own inputs").set_input_files([*raw, npy("r.npy", [0, 0])])
    page.get_by_text("A file for each input").click()
    page.get_by_label("q", exact=True).set_input_files(npy("long.npy", [1, 2, 3]))
    page.get_by_label("r", exact=True).set_input_files(npy("mine.npy", [1, 2]))
    page.get_by_role("button", name="Start").click()
    expect(page.locator(".error")).to_have_count(1)
    expect(page.get_by_label("q", exact=True)).to_have_accessible_error_message(re.compile("^long.npy gives 'q'"))
    page.get_by_label("q", exact=True).set_input_files(npy("short.npy", [1, 2]))
    assert start(page) == "agree"
    expect(page.frame_locator("iframe").locator("body")).to_contain_text("0_bild_gr__e_0.bin, short.npy, mine.npy")


def test_an_nhwc_array_is_taken_in_that_layout_by_every_job(page, tmp_path):
    model, image = (
        text_model("g (float[1,3,H,W] x) => (float[1,3,H,W] y) { y = Sin(x) }"),
        rng.normal(size=(1, 4, 5, 3)),
    )
    upload(page, model, "Find")
    choose_ort_without_and_with_its_optimiser(page)
    page.get_by_label("Your own inputs").set_input_files(npy("photo.npy", image))
    page.get_by_label("Layout of 4-D inputs").select_option("NHWC")
    assert start(page) == "agree"
    expect(page.frame_locator("iframe").locator("#tried")).to_contain_text("H=4, W=5")
    page.get_by_role("link", name="Change and run again").click()
    page.get_by_role("radio", name=re.compile("^Compare")).check()
    choose_a_dump(page, "b", npz("dump.npz", **tensors_of(model, {"x": image.transpose(0, 3, 1, 2).astype("f")})))
    assert start(page) == "agree"


def test_the_page_names_fields_and_jobs_and_can_be_read_on_a_phone(page):
    model, _ = cnn(blocks=1)
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "batch"
    model.graph.output[0].type.tensor_type.shape.dim[0].dim_param = "batch"
    page.set_viewport_size({"width": 360, "height": 740})
    upload(page, model, "Precision")
    page.get_by_label("Side b", exact=True).select_option("ort")
    assert start(page) == "limit not proven"
    labels = page.frame_locator("iframe").locator("#chart text")
    expect(labels.first).to_be_visible()
    assert min(label.bounding_box()["height"] for label in labels.all()) > 10 and is_as_wide_as_the_screen(page)
    said = words(page)
    assert "samples as your own inputs" in said and "“Shape” set to" in said
    assert not re.search("--[a-z]|bisect-nn [a-z]", said)

    page.get_by_role("link", name="bisect-nn").click()
    model, _ = fault("ort_layernorm_pow4")
    model.graph.node.reverse()
    upload(page, model, "Find")
    choose_ort_without_and_with_its_optimiser(page)
    assert start(page) == "1 finding"
    expect(page.frame_locator("iframe").locator("body")).to_contain_text("Next: the job Fix")
    assert not re.search("--[a-z]|bisect-nn [a-z]|/runs/", words(page))


def test_a_layout_that_was_guessed_on_other_inputs_is_not_kept(page, tmp_path):
    model = text_model("g (float[1,4,4,4] x) => (float[1,4,4,4] y) { s = Sin(x) c = Cos(s) y = Exp(c) }")
    upload(page, model, "Compare")
    page.get_by_label("Side b", exact=True).select_option("ort")
    assert start(page) == "agree"
    generated = np.load(
        zipfile.ZipFile(download(page, "Download its inputs", tmp_path)).extract("inputs.npz", tmp_path)
    )["x"]
    x = np.ascontiguousarray(generated.transpose(0, 2, 3, 1)) + rng.normal(0, 0.3, generated.shape).astype("f")
    page.get_by_role("link", name="Change and run again").click()
    choose_a_dump(page, "b", npz("dump.npz", data=x, **tensors_of(model, {"x": x})))
    assert start(page) == "unresolved"
    expect(page.locator("#mapping")).to_contain_text("read as NHWC")
    page.get_by_label("Array for x", exact=True).fill("data")
    page.get_by_role("button", name="Run again with this mapping").click()
    expect(page.locator("h1 .badge")).to_have_text("agree")
    expect(page.locator("#mapping")).not_to_contain_text("read as NHWC")
