"""Steps that a user takes on the page."""

import contextlib
import re

import onnxruntime as ort
from playwright.sync_api import expect

HANGS = "planted:faults=Sin.hang"
MARKUP = '<img src=x onerror="alert(1)">'
INPUTS = "Download the inputs for a device"
PATIENCE = 120_000


@contextlib.contextmanager
def opened(browser, server):
    """The test fails if a page throws, opens an alert, breaks its policy or asks another server for anything."""
    problems, context = [], browser.new_context(permissions=["clipboard-read", "clipboard-write"])
    context.set_default_timeout(PATIENCE)
    expect.set_options(timeout=PATIENCE)
    page, own = context.new_page(), (f"http://{server.address}/", "blob:")
    page.on("pageerror", problems.append)
    page.on("console", lambda line: "Content Security Policy" in line.text and problems.append(line.text))
    page.on("dialog", lambda dialog: (dialog.type == "confirm" or problems.append(dialog.message), dialog.accept()))
    page.on("request", lambda request: request.url.startswith(own) or problems.append(request.url))
    page.goto(server.url)
    yield page
    context.close()
    expect.set_options(timeout=None)
    assert not problems


def file(name, content):
    return {"name": name, "mimeType": "application/octet-stream", "buffer": content}


def upload(page, model, job, name="model.onnx"):
    page.get_by_label("Choose an ONNX model").set_input_files(file(name, model.SerializeToString()))
    page.get_by_role("button", name="Upload").click()
    page.get_by_role("radio", name=re.compile(f"^{job}")).check()


def start(page):
    page.get_by_role("button", name="Start").click()
    return result(page)


def result(page):
    expect(page.locator("#status:not([data-live]), #form-errors")).to_be_visible()
    assert not page.locator(".error").all_inner_texts()
    return page.locator("h1 .badge").inner_text()


def download(page, text, folder):
    with page.expect_download() as started:
        page.get_by_text(text, exact=True).click()
    started.value.save_as(path := folder / started.value.suggested_filename)
    return path


def run(model, feeds, optimised=True):
    options = ort.SessionOptions()
    if not optimised:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return ort.InferenceSession(model.SerializeToString(), options).run(None, feeds)


def choose_ort_without_and_with_its_optimiser(page):
    page.get_by_label("Side b", exact=True).select_option("ort")
    page.get_by_text("Options of side a").locator("visible=true").click()
    page.locator("[name='a.ort.opt']").select_option("off")


def is_as_wide_as_the_screen(page):
    return all(frame.evaluate("document.documentElement.scrollWidth <= innerWidth") for frame in page.frames)
