"""What the server answers to each request: the first page, a model's form, a run, and the downloads."""

import time
import zipfile
from collections.abc import Iterable, Sequence
from pathlib import Path

from flask import Blueprint, abort, redirect, render_template, request, send_file, send_from_directory, url_for
from flask.typing import ResponseReturnValue

from bisect_nn.commands.compare.device_files import ALL_INPUTS
from bisect_nn.core.errors import UsageError
from bisect_nn.report.repro import LOCAL_PATHS
from bisect_nn.report.text import plain
from bisect_nn.web import child, mapping, uploads
from bisect_nn.web.form import Form
from bisect_nn.web.jobs import command_line
from bisect_nn.web.site import scratch, site
from bisect_nn.web.store import StoredModel, StoredRun, new_id

models = Blueprint("models", __name__)
runs = Blueprint("runs", __name__, url_prefix="/runs/<key>")
REFUSED = 422
REPORTS = {"fix.html": "The fix", "report.html": "The report"}
_LOG_CHARACTERS = 8000


def _model(key: str) -> StoredModel:
    return site().store.models.get(key) or abort(404, "There is no such model. It may have been deleted.")


@models.get("/")
def home(error: str = "") -> str:
    store = site().store
    site().sides.ask_versions()
    newest = sorted(store.models.values(), key=lambda model: -model.created)
    return render_template("home.html", models=newest, runs=store.newest_runs(), error=error)


@models.post("/")
def upload() -> ResponseReturnValue:
    store, folder = site().store, scratch() / "model"
    files = [file for file in request.files.getlist("model") if file.filename]
    if not files:
        return home("Choose an .onnx file first."), REFUSED
    try:
        uploads.keep(files, folder, site().limits)
        model = child.ask(child.describe, scratch(), folder, inputs := scratch() / "uploads" / new_id())
    except UsageError as error:
        return home(str(error)), REFUSED
    store.folder(model).mkdir()
    folder.rename(store.folder(model) / "model")
    if model.own_inputs:
        inputs.parent.rename(store.uploads(model))
    store.save(model)
    return redirect(url_for(".show_model", key=model.id), 303)


def _form_page(form: Form) -> str:
    return render_template("model.html", model=form.model, form=form, runs=site().store.newest_runs(form.model))


@models.get("/models/<key>")
def show_model(key: str) -> str:
    if "like" not in request.args:
        return _form_page(Form(site(), _model(key), {"inputs": _model(key).own_inputs}))
    form = Form.of(site(), earlier := _run(request.args["like"]))
    form.check_offers()
    if earlier.state == "refused":
        form.errors[""] = f"Run {earlier.number} could not run. {earlier.message}"
    return _form_page(form)


@models.post("/models/<key>")
def submit(key: str) -> ResponseReturnValue:
    form = Form(site(), _model(key), request.form.to_dict())
    form.receive(request.files)
    if request.form.get("action") == "inputs":
        form.write_inputs(path := scratch() / "inputs.zip")
        return (_form_page(form), REFUSED) if form.errors else send_file(path, as_attachment=True)
    run = form.make_run()
    return _start(run) if run else (_form_page(form), REFUSED)


def _start(run: StoredRun) -> ResponseReturnValue:
    site().store.save(run)
    return redirect(url_for("runs.show_run", key=run.id), 303)


@models.post("/models/<key>/delete")
def delete_model(key: str) -> ResponseReturnValue:
    model = _model(key)
    if any(run.is_active for run in site().store.newest_runs(model)):
        abort(409, "A run of this model has not ended. Cancel it first.")
    site().store.delete_model(model)
    return redirect(url_for(".home"), 303)


def _run(key: str) -> StoredRun:
    return site().store.runs.get(key) or abort(404, "There is no such run. It may have been deleted.")


def _files_of(results: Path, models: Iterable[str]) -> list[Path]:
    """With their weights, and the script that joins several. Those lie in a model's folder, or begin with its name."""
    starts = tuple(name.rpartition("/")[0] + "/" if "/" in name else name.partition(".")[0] + "." for name in models)
    return [file for file in uploads.files_in(results) if file.relative_to(results).as_posix().startswith(starts)]


@runs.get("")
def show_run(key: str) -> str:
    run, store = _run(key), site().store
    results, log = store.results(run), store.log(run)
    model_files = _files_of(results, run.outcome.models if run.outcome else ())
    issues = [results / folder / "issue.md" for _, folder in run.outcome.repros] if run.outcome else []
    return render_template(
        "run.html",
        run=run,
        model=store.models[run.model],
        now=time.time(),
        command=command_line(run),
        issues=[path.read_text(encoding="utf-8") if path.exists() else "" for path in issues],
        model_files=[file.relative_to(results).as_posix() for file in model_files],
        has={path.name for path in results.glob("*")} if run.outcome else set(),
        reports=REPORTS,
        editor=mapping.MappingEditor.of(store, run),
        log=log.read_text(errors="replace")[-_LOG_CHARACTERS:] if run.state == "crashed" and log.exists() else "",
    )


@runs.post("/cancel")
def cancel(key: str) -> ResponseReturnValue:
    site().queue.cancel(_run(key), "at_once" in request.form)
    return redirect(url_for(".show_run", key=key), 303)


@runs.post("/delete")
def delete_run(key: str) -> ResponseReturnValue:
    if _run(key).is_active:
        abort(409, "This run has not ended. Cancel it first.")
    site().store.delete_run(_run(key))
    return redirect(url_for("models.home"), 303)


@runs.post("/mapping")
def correct(key: str) -> ResponseReturnValue:
    run, store = _run(key), site().store
    editor = mapping.MappingEditor.of(store, run) or abort(404, "This run has no mapping.")
    # From the form again: the stored arguments may name programs that this server's flags do not offer.
    form = Form(site(), store.models[run.model], run.form | {"map": ""})
    again = form.make_run() or abort(409, " ".join(form.errors.values()))
    return _start(editor.apply(request.form, store, again))


@runs.get("/files/<path:name>")
def file(key: str, name: str) -> ResponseReturnValue:
    run = _run(key)
    results = site().store.results(run)
    if name.endswith(".onnx") and (together := _files_of(results, [name]))[1:] and results / name in together:
        return _send_zip(run, together, run.job)
    response = send_from_directory(results, name, as_attachment=name not in REPORTS)
    if name in REPORTS:  # it has inline styles and scripts, under a policy of its own
        response.headers["Content-Security-Policy"] = "frame-ancestors 'self'"
    return response


@runs.get("/results.zip")
def results_zip(key: str) -> ResponseReturnValue:
    run = _run(key)
    return _send_zip(run, uploads.files_in(site().store.results(run)), "results")


@runs.get("/inputs.zip")
def inputs_zip(key: str) -> ResponseReturnValue:
    run = _run(key)
    return _send_zip(run, uploads.files_in(site().store.results(run) / "inputs"), "inputs")


def _send_zip(run: StoredRun, files: Sequence[Path], what: str) -> ResponseReturnValue:
    store, path = site().store, scratch() / "download.zip"
    with zipfile.ZipFile(path, "w") as archive:
        for each in files:
            if not each.name.startswith(".") and each.name != LOCAL_PATHS:
                name = each.relative_to(store.results(run)).as_posix()
                archive.write(each, each.name if name == ALL_INPUTS else name)
    stem = plain(Path(store.models[run.model].name).stem, 100)
    return send_file(path, as_attachment=True, download_name=f"{stem}-{what}.zip")
