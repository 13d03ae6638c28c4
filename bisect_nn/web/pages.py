"""What the server answers to each request: the first page, a model's form, a run, and the downloads."""

import shutil
import time
import zipfile
from collections.abc import Sequence
from pathlib import Path

from flask import Blueprint, abort, redirect, render_template, request, send_file, send_from_directory, url_for
from flask.typing import ResponseReturnValue

from bisect_nn.errors import UsageError
from bisect_nn.report.script import LOCAL_PATHS
from bisect_nn.report.text import plain
from bisect_nn.runtimes.spec import parse_spec
from bisect_nn.web import child, mapping, uploads
from bisect_nn.web.form import DUMP, Form
from bisect_nn.web.jobs import command_line
from bisect_nn.web.site import scratch, site
from bisect_nn.web.store import Model, Run, new_id

models = Blueprint("models", __name__)
runs = Blueprint("runs", __name__, url_prefix="/runs/<key>")
REFUSED = 422
REPORTS = {"fix.html": "The fix", "report.html": "The report"}
_LOG_CHARACTERS = 8000


def _model(key: str) -> Model:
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
        model = child.ask(child.describe, scratch(), folder)
    except UsageError as error:
        return home(str(error)), REFUSED
    store.folder(model).mkdir()
    folder.rename(store.folder(model) / "model")
    store.save(model)
    return redirect(url_for(".show_model", key=model.id), 303)


def _form_page(form: Form) -> str:
    return render_template("model.html", model=form.model, form=form, runs=site().store.newest_runs(form.model))


@models.get("/models/<key>")
def show_model(key: str) -> str:
    earlier = site().store.runs.get(request.args.get("like", ""))
    form = Form(site(), _model(key), earlier.form if earlier else {})
    if earlier and earlier.state == "refused":
        form.errors[""] = earlier.message
    return _form_page(form)


@models.post("/models/<key>")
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
    return redirect(url_for("runs.show_run", key=run.id), 303)


def _device_inputs(form: Form) -> ResponseReturnValue:
    arguments, path = form.input_arguments(), scratch() / "inputs.zip"
    form.check(arguments)
    if not form.errors:
        layout = "NHWC" if form.values.get("layout") == "NHWC" else "NCHW"
        with form.beside("inputs"):
            child.ask(child.device_inputs, scratch(), path, layout, **arguments)
            return send_file(path, as_attachment=True)
    return _form_page(form), REFUSED


@models.post("/models/<key>/delete")
def delete_model(key: str) -> ResponseReturnValue:
    model = _model(key)
    if any(run.is_active for run in site().store.newest_runs(model)):
        abort(409, "A run of this model has not ended. Cancel it first.")
    site().store.delete_model(model)
    return redirect(url_for(".home"), 303)


def _run(key: str) -> Run:
    return site().store.runs.get(key) or abort(404, "There is no such run. It may have been deleted.")


def _mapping_file(run: Run) -> Path | None:
    if run.outcome and run.outcome.is_mapped:
        return site().store.results(run) / "mapping.csv"
    earlier = site().store.folder(run) / mapping.EARLIER
    return earlier if earlier.exists() and not run.is_active else None


def _model_files(run: Run) -> list[Path]:
    """The models that a job wrote. Their weights, and the script that joins several, lie in their folder."""
    if not run.outcome:
        return []
    results = site().store.results(run)
    starts = tuple(name.rpartition("/")[0] + "/" if "/" in name else name for name in run.outcome.models)
    return [file for file in uploads.files_in(results) if file.relative_to(results).as_posix().startswith(starts)]


@runs.get("")
def show_run(key: str) -> str:
    run, store = _run(key), site().store
    results, log, links = store.results(run), store.log(run), _mapping_file(run)
    issues = [results / folder / "issue.md" for _, folder in run.outcome.repros] if run.outcome else []
    return render_template(
        "run.html",
        run=run,
        model=store.models[run.model],
        now=time.time(),
        command=command_line(run),
        issues=[path.read_text(encoding="utf-8") if path.exists() else "" for path in issues],
        model_files=[file.relative_to(results).as_posix() for file in _model_files(run)],
        has={path.name for path in results.glob("*")} if run.outcome else set(),
        reports=REPORTS,
        editor=links and mapping.Editor(run, links),
        log=log.read_text(errors="replace")[-_LOG_CHARACTERS:] if run.state == "crashed" and log.exists() else "",
    )


@runs.post("/cancel")
def cancel(key: str) -> ResponseReturnValue:
    site().queue.cancel(_run(key))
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
    links = _mapping_file(run) or abort(404, "This run has no mapping.")
    # From the form again: the stored arguments may name programs that this server's flags do not offer.
    form = Form(site(), store.models[run.model], run.form)
    arguments = form.job_arguments()
    if form.errors:
        abort(409, " ".join(form.errors.values()))
    corrections = mapping.Editor(run, links).corrected(request.form)
    again = Run(new_id(), time.time(), run.model, run.job, run.sides, run.form, arguments, corrections)
    store.folder(again).mkdir()
    shutil.copyfile(links, store.folder(again) / mapping.EARLIER)
    mapping.write_map(store.folder(again) / mapping.MAP, corrections)
    arguments["map"] = str(store.folder(again) / mapping.MAP)
    store.save(again)
    return redirect(url_for(".show_run", key=again.id), 303)


@runs.get("/files/<path:name>")
def file(key: str, name: str) -> ResponseReturnValue:
    response = send_from_directory(site().store.results(_run(key)), name, as_attachment=name not in REPORTS)
    if name in REPORTS:  # it has inline styles and scripts, under a policy of its own
        response.headers["Content-Security-Policy"] = "frame-ancestors 'self'"
    return response


@runs.get("/results.zip")
def results_zip(key: str) -> ResponseReturnValue:
    run = _run(key)
    return _send_zip(run, uploads.files_in(site().store.results(run)), "results")


@runs.get("/models.zip")
def models_zip(key: str) -> ResponseReturnValue:
    run = _run(key)
    return _send_zip(run, _model_files(run), run.job)


def _send_zip(run: Run, files: Sequence[Path], what: str) -> ResponseReturnValue:
    store, path = site().store, scratch() / "download.zip"
    with zipfile.ZipFile(path, "w") as archive:
        for each in files:
            if not each.name.startswith(".") and each.name != LOCAL_PATHS:
                archive.write(each, each.relative_to(store.results(run)))
    stem = plain(Path(store.models[run.model].name).stem, 100)
    return send_file(path, as_attachment=True, download_name=f"{stem}-{what}.zip")
