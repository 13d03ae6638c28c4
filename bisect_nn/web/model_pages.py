"""The first page, and a model's page with its form."""

import time

import msgspec
from flask import Blueprint, abort, redirect, render_template, request, send_file, url_for
from flask.typing import ResponseReturnValue

from bisect_nn.errors import UsageError
from bisect_nn.runtimes.spec import parse_spec
from bisect_nn.web import tasks, uploads
from bisect_nn.web.form import DUMP, Form
from bisect_nn.web.site import scratch, site
from bisect_nn.web.store import Model, Run, new_id

pages = Blueprint("models", __name__)
REFUSED = 422


def _model(key: str) -> Model:
    return site().store.models.get(key) or abort(404, "There is no such model. It may have been deleted.")


@pages.get("/")
def home(error: str = "") -> str:
    store = site().store
    site().sides.ask_versions()
    models = sorted(store.models.values(), key=lambda model: -model.created)
    return render_template("home.html", models=models, runs=store.newest_runs(), error=error)


@pages.post("/")
def upload() -> ResponseReturnValue:
    store, folder = site().store, scratch() / "model"
    files = [file for file in request.files.getlist("model") if file.filename]
    if not files:
        return home("Choose an .onnx file first."), REFUSED
    try:
        uploads.keep(files, folder, site().limits)
        path = uploads.model_in(folder)
        facts = tasks.ask("describe", {"model": str(path)})
    except UsageError as error:
        return home(str(error)), REFUSED
    except tasks.Refused as refused:
        return home(refused.messages[""]), REFUSED
    size = sum(file.stat().st_size for file in uploads.files_in(folder))
    own = {"id": new_id(), "created": time.time(), "file": str(path.relative_to(folder)), "size": size}
    model = msgspec.convert(facts | own, Model)
    store.folder(model).mkdir()
    folder.rename(store.folder(model) / "model")
    store.save(model)
    return redirect(url_for(".show", key=model.id), 303)


def _form_page(form: Form) -> str:
    return render_template("model.html", model=form.model, form=form, runs=site().store.newest_runs(form.model))


@pages.get("/models/<key>")
def show(key: str) -> str:
    earlier = site().store.runs.get(request.args.get("like", ""))
    form = Form(site(), _model(key), earlier.form if earlier else {})
    if earlier and earlier.state == "refused":
        form.errors[""] = earlier.message
    return _form_page(form)


@pages.post("/models/<key>")
def submit(key: str) -> ResponseReturnValue:
    form = Form(site(), _model(key), request.form.to_dict())
    form.receive(request.files)
    if form.values.pop("action", "") == "inputs":
        return _device_inputs(form)
    arguments = form.job_arguments()
    if form.errors:
        return _form_page(form), REFUSED
    a, b = (DUMP if form.values[side] == DUMP else parse_spec(arguments[side]).public for side in "ab")
    run = Run(new_id(), time.time(), key, form.values["job"], (a, b), form.values, arguments)
    site().store.save(run)
    return redirect(url_for("runs.show", key=run.id), 303)


def _device_inputs(form: Form) -> ResponseReturnValue:
    arguments, path = {"seed": 0, **form.input_arguments()}, scratch() / "inputs.zip"
    form.check(arguments)
    if not form.errors:
        layout = "NHWC" if form.values.get("layout") == "NHWC" else "NCHW"
        try:
            tasks.ask("device inputs", {**arguments, "layout": layout, "path": str(path)})
            return send_file(path, as_attachment=True)
        except tasks.Refused as refused:
            form.errors["inputs"] = refused.messages[""]
    return _form_page(form), REFUSED


@pages.post("/models/<key>/delete")
def delete(key: str) -> ResponseReturnValue:
    model = _model(key)
    if any(run.is_active for run in site().store.newest_runs(model)):
        abort(409, "A run of this model has not ended. Cancel it first.")
    site().store.delete_model(model)
    return redirect(url_for(".home"), 303)
