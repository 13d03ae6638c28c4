"""The server's guards, limits and queue, over plain HTTP."""

import contextlib
import html
import io
import json
import re
import shutil
import socket
import subprocess
import sys
import time
import zipfile

import numpy as np
import onnx
import psutil
import pytest

from bisect_nn import UsageError, serve
from bisect_nn.web.running import run_job
from tests.models import FIXTURES, chain, cnn, text_model
from tests.web.serving import Server, errors, saved, zipped

HANGS = "planted:faults=Sin.hang"
TWO_INPUTS = "g (float[n,3,h,4] x, int64[n] k) => (float[n,3,h,4] y, int64[n] m) { y = Sin(x) m = Neg(k) }"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("served"), "--max-upload=1", "--max-unpacked=2", "--side", HANGS) as running:
        yield running


@pytest.fixture(scope="module")
def form(server):
    return server.add(text_model(TWO_INPUTS))


def test_a_dump_that_lacks_an_output_is_unresolved(server):
    form = server.add(text_model("g (float[4] x) => (float[4] y) { t = Neg(x) y = Sin(t) }"))
    x = np.arange(4, dtype="f")
    dump = "dump.npz", saved(np.savez, x=x, t=-x)
    run = server.request(form, {"job": "compare", "a": "ort", "b": "dump", "b.dump.files": dump}).location
    page = server.wait_for(run)
    report = html.unescape(server.request(re.search(r'<iframe [^>]*src="([^"]+)"', page)[1]).text)
    server.request(f"{form}/delete", {})  # and its run, since the server is shared
    assert "unresolved" in page and "lacks 1 output of the model: 'y'" in report


def test_every_request_needs_the_token(server, form):
    for path in "/", "/static/page.css", form.removeprefix(f"/{server.token}"):
        assert server.request(f"/{server.token}{path}").status == 200
        assert server.request(f"{path}?token={server.token}").status == 200
        for wrong in path, f"{path}?token=", f"{path}?token={server.token[:-1]}", f"/{server.token[::-1]}{path}":
            refusal = server.request(wrong)
            assert refusal.status == 403 and server.token not in refusal.text
    assert server.request("/?token=%C3%A9").status == 403
    assert server.request(form.removeprefix(f"/{server.token}") + "/delete", {}).status == 403
    assert server.request(form).status == 200


def test_a_foreign_host_or_origin_is_refused(server, form):
    foreign = [{"Host": host} for host in ("example.com", "127.0.0.1.example.com", "localhost@example.com", "")]
    foreign += [{"Origin": origin} for origin in ("http://example.com", "null", "http://127.0.0.1:1")]
    for headers in foreign:
        assert server.request(form, headers=headers).status == 403
        assert server.request(f"{form}/delete", {}, headers).status == 403
    tunnel = {"Host": "localhost:9000", "Origin": "http://localhost:9000"}
    assert server.request(form, headers=tunnel).status == 200


def test_it_listens_on_loopback_only(server):
    sockets = psutil.Process(server.process.pid).net_connections()
    assert [each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN] == ["127.0.0.1"]


def test_the_page_sets_no_program_or_file(server, form, tmp_path):
    code = tmp_path / "passes.py"
    code.write_text(f"open({str(tmp_path / 'ran')!r}, 'w')\ndef run(module): return module")
    options = {
        "a.ort.custom_ops": "library.so",
        "a.ort.python": "python3",
        "a.ort.version": "1.20.0",
        "a.ort.config.ep.context_file_path": "file",
        "a.ort.opt": f"off,python={sys.executable}",
        "b.tvm.pipeline": f"{code}:run",
        "b.tvm.tuning": "folder",
    }
    said = errors(server.request(form, options))
    assert said.keys() == {"a", "a.ort.opt", "b", "b.tvm.pipeline"}
    assert all("--side" in message for message in said.values())
    for side in f"cmd:run={sys.executable}", f"ort:python={sys.executable}", f"dump:path={tmp_path}", "cmd":
        assert "does not offer" in errors(server.request(form, {"job": "compare", "b": side}))["b"]
    assert not (tmp_path / "ran").exists() and "Runs of this model" not in server.request(form).text


def test_no_python_that_it_receives_is_run(server, tmp_path):
    code, model = ("net.py", f"open({str(tmp_path / 'ran')!r}, 'w')".encode()), cnn()[0].SerializeToString()
    assert "never runs" in errors(server.upload(code))["model"]
    (tmp_path / code[0]).write_bytes(code[1])
    with pytest.raises(UsageError, match="never runs"):
        run_job("bisect", {"model": str(tmp_path / "net.py:build")})
    fields = {"job": "precision", "b": "ort", "metric": f"{tmp_path}/net.py:f", "onnx": "net.py", "model": "net.py:f"}
    page = server.upload(("net.py:build.onnx", model), code).location
    shown = server.wait_for(server.request(page, fields | {"budget": "0.01"}).location)
    assert "net.py:f" not in shown and not (tmp_path / "ran").exists()
    server.request(f"{page}/delete", {})


@pytest.mark.parametrize("name", ["../escaped", "a/../../../../escaped", r"..\\escaped", "{outside}/escaped"])
def test_names_cannot_leave_the_folder(server, tmp_path, name):
    name, model = name.format(outside=tmp_path), ("model.onnx", cnn()[0].SerializeToString())
    for file in (name, b"x"), ("model.zip", zipped({name: b"x"})):
        assert "leads out of the upload's folder" in errors(server.upload(model, file))["model"]
    assert not list(server.out.parent.rglob("escaped")) and not list((server.out / "incoming").iterdir())


def test_a_link_in_a_zip_becomes_a_plain_file(server, tmp_path):
    link = zipfile.ZipInfo("link")
    link.external_attr = 0o120777 << 16
    page = server.upload(("m.zip", zipped({"m.onnx": cnn()[0].SerializeToString(), link: str(tmp_path)}))).location
    kept = server.out / "models" / page.rpartition("/")[2] / "model" / "link"
    assert not kept.is_symlink() and kept.read_text() == str(tmp_path)


def test_uploads_have_limits(server, form):
    large = server.upload(("model.onnx", bytes(3 << 19)))
    assert large.status == 413 and "limit of 1 MB" in large.text and "--max-upload" in large.text
    assert "limit of 2 MB" in errors(server.upload(("m.zip", zipped({"m.onnx": bytes(3 << 20)}))))["model"]
    arrays = saved(np.savez_compressed, x=np.zeros(3 << 20, np.uint8))
    for file in ("x.npz", arrays), ("x.zip", zipped({"x.npz": arrays})):
        assert "limit of 2 MB" in errors(server.request(form, {"inputs.files": file}))["inputs"]


def test_a_bad_model_gets_the_command_lines_message(server, cli, tmp_path):
    (tmp_path / "cut.onnx").write_bytes(content := cnn()[0].SerializeToString()[:900])
    assert f"bisect-nn: {errors(server.upload(('cut.onnx', content)))['model']}\n" == cli("cut.onnx", "--b=ort").stderr
    assert "not a zip" in errors(server.upload(("model.zip", content)))["model"]
    assert "Give one model" in errors(server.upload(("a.onnx", content), ("b.onnx", content)))["model"]


def test_a_model_comes_with_its_external_data(server, tmp_path):
    onnx.save(cnn()[0], tmp_path / "net.onnx", save_as_external_data=True, location="net data é.bin")
    model, weights = ((name, (tmp_path / name).read_bytes()) for name in ("net.onnx", "net data é.bin"))
    assert errors(server.upload(model))["model"].startswith("The weight file net data é.bin is missing")
    from_finder = zipped({f"net/{model[0]}": model[1], f"net/{weights[0]}": weights[1], "__MACOSX/._net.onnx": b"x"})
    for files in [model, weights], [("net.zip", from_finder)]:
        assert "float32 [1, 3, 12, 12]" in server.request(server.upload(*files).location).text


def test_each_message_stands_beside_its_field_and_the_form_keeps_its_files(server, form):
    fields = {"rtol": "-1", "timeout": "inf", "a.ort.opt": "fast", "b": "dump", "shape.0": "1x3x2x4", "shape.1": "1x1"}
    said = errors(server.request(form, fields))
    assert said.keys() == {"rtol", "timeout", "a.ort.opt", "b", "shape.1"}
    assert said["rtol"] == "“Relative tolerance” is -1.0. Give a number that is 0 or more."
    assert said["timeout"] == "“Timeout” is 'inf'. Give a finite number, or leave it empty."
    assert said["shape.1"] == "“Shape” gives 'k' the shape [1, 1], and the model needs [n]."
    assert "'n'" in errors(server.request(form, {"shape.0": "2x3x2x4", "shape.1": "3"}))["shape.1"]

    files = {"input.0.files": ("x.npy", saved(np.save, np.ones((2, 3, 1, 4), "f"))), "input.1.files": ("k.bin", b"abc")}
    dump = {"job": "compare", "b": "dump", "b.dump.files": ("notes.txt", b"x"), "a.ort.provider": "Missing"}
    refused = server.request(form, files | dump)
    assert errors(refused).keys() == {"input.1", "b.dump", "a"}
    assert errors(refused)["input.1"].startswith("k.bin has 3 bytes")
    kept = re.search(r'name="input\.0" value="(\w+)" checked', refused.text)[1]
    arrays = zipfile.ZipFile(io.BytesIO(server.request(form, {"input.0": kept, "action": "inputs"}).content))
    np.testing.assert_array_equal(np.load(io.BytesIO(arrays.read("inputs.npz")))["x"], np.ones((2, 3, 1, 4)))


def test_an_input_without_a_rank_asks_for_its_shape(server):
    page = server.add(text_model("g (float[] x) => (float[] y) { y = Sin(x) }"))
    assert "declares no shape" in errors(server.request(page, {}))["shape.0"]


def test_generated_inputs_download_in_the_devices_layout(server, form):
    content = server.request(form, {"shape.0": "2, 3, 5, 4", "layout": "NHWC", "action": "inputs"}).content
    archive = zipfile.ZipFile(io.BytesIO(content))
    arrays = np.load(io.BytesIO(archive.read("inputs.npz")))
    assert arrays["x"].shape == (2, 3, 5, 4) and arrays["k"].shape == (2,)
    assert archive.read("inputs/0_x.bin") == arrays["x"].transpose(0, 2, 3, 1).tobytes()
    again = server.request(form, {"inputs.files": ("inputs.zip", content), "seed": "5", "action": "inputs"}).content
    assert zipfile.ZipFile(io.BytesIO(again)).read("inputs/0_x.bin") == arrays["x"].tobytes()


def test_no_input_file_is_left_out(server, form):
    x, k = np.ones((2, 3, 1, 4), "f"), np.array([7, 8])
    both, array = ("both.npz", saved(np.savez, x=x, k=k)), saved(np.save, k)
    assert (
        "Both both.npz and k.npy" in errors(server.request(form, {"inputs.files": [both, ("k.npy", array)]}))["inputs"]
    )
    assert "which input" in errors(server.request(form, {"inputs.files": [both, ("ids.npy", array)]}))["inputs"]
    assert "has been deleted" in errors(server.request(form, {"input.1": "0123456789ab"}))["input.1"]


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE


def test_runs_wait_their_turn_and_a_crash_ends_only_its_own(server):
    page = server.add(chain(3, {1: "Sin"})[0])
    first, second, third = (server.request(page, {"job": "compare", "b": b}).location for b in (HANGS, "ort", "ort"))
    server.wait_for(first, "compile")
    assert "Waiting behind 2 runs" in server.request(third).text
    assert server.request(f"{first}/delete", {}).status == server.request(f"{page}/delete", {}).status == 409
    server.request(f"{second}/cancel", {})
    server.job().kill()
    assert "process was killed" in server.wait_for(first)
    assert "before it began" in server.wait_for(second)
    assert 'badge good">agree' in server.wait_for(third)
    for name in "../run.json", "..%2Frun.json":
        assert server.request(f"{third}/files/{name}").status == 404
    server.request(f"{page}/delete", {})
    assert not list((server.out / "runs").iterdir()) and server.request(third).status == 404


def test_a_run_that_is_refused_reopens_its_form(server):
    page = server.add(text_model("g (int64[2] k) => (int64[2] m) { m = Neg(k) }"))
    run = server.request(page, {"job": "precision", "b": "ort", "max_error": "0.25"}).location
    shown = server.wait_for(run)
    message = re.search(r'notice bad" role="alert">([^<]+)', shown)[1]
    again = html.unescape(server.request(re.search(r'href="([^"]+)">Change and run', shown)[1]).text)
    assert "could not run" in shown and message in again and 'value="0.25"' in again


def test_runs_outlive_the_server_but_their_processes_do_not(tmp_path):
    with Server(tmp_path, "--side", HANGS) as old:
        with pytest.raises(UsageError, match="Another server is using"):
            serve(out=tmp_path)
        page = old.add(chain(3, {1: "Sin"})[0])
        done, cut, waiting = (old.request(page, {"job": "compare", "b": b}).location for b in ("ort", HANGS, HANGS))
        old.wait_for(cut, "compile")
        family = [old.job(), *old.job().children(recursive=True)]
        old.process.kill()
    limit = time.monotonic() + 120
    while family := [each for each in psutil.wait_procs(family, 0.5)[1] if is_alive(each)]:
        assert time.monotonic() < limit, family
    (tmp_path / "runs" / "damaged").mkdir()
    (tmp_path / "runs" / "damaged" / "run.json").write_text("{")
    with Server(tmp_path) as new:
        assert new.request(done).status == 403
        done, cut, waiting = (path.replace(old.token, new.token) for path in (done, cut, waiting))
        assert all(path in new.request(f"/{new.token}/").text for path in (done, cut, waiting))
        assert "The server stopped" in new.request(cut).text and "The server stopped" in new.request(waiting).text
        late = tmp_path / "runs" / waiting.rpartition("/")[2] / "out"  # as if its process had outlived the first server
        assert "/files/report.html" in new.request(cut).text and "/files/report.html" not in new.request(waiting).text
        shutil.copytree(tmp_path / "runs" / cut.rpartition("/")[2] / "out", late)
        assert "/files/report.html" in new.request(waiting).text
        assert new.request(f"{done}/files/tensors.csv").text.startswith("tensor,")
        new.request(f"{done}/delete", {})
        assert not (tmp_path / "runs" / done.rpartition("/")[2]).exists()
    assert new.process.returncode == 0


def test_bad_flags_get_one_message(tmp_path):
    (tmp_path / "mine.txt").write_text("mine")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for message, arguments in {
            "did not write": {"out": tmp_path},
            "Give another --port": {"port": taken.getsockname()[1]},
            "--port is 70000": {"port": 70000},
            "no backend 'nothing'": {"side": ["nothing"]},
            "no interpreter": {"python": "/missing/python"},
            "--max-upload is 0": {"max_upload": 0},
        }.items():
            with pytest.raises(UsageError, match=message):
                serve(**{"out": tmp_path / "out"} | arguments)


def test_without_the_extra_the_command_says_what_to_install(tmp_path):
    code = "import sys; sys.modules['flask'] = None; from bisect_nn.cli.main import main; sys.exit(main(['serve']))"
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1) and "[serve]" in done.stderr


def require_to_be_shown_whole(server, stored):
    home = server.request(f"/{server.token}/").text
    for run in stored:
        page, folder = f"/{server.token}/runs/{run['id']}", server.out / "runs" / run["id"] / "out"
        assert page in home and f"/models/{run['model']}" in home
        shown = server.wait_for(page)
        assert (run["outcome"]["label"] if run["outcome"] else "no array 'kernel8'") in shown
        for link in re.findall(r'(?:href|src)="([^"]*/files/([^"]+))"', shown):
            assert server.request(link[0]).content == (folder / link[1]).read_bytes()
        assert ("/files/report.html" in shown) == bool(run["outcome"])


def test_a_store_from_the_second_release_opens_whole(tmp_path):
    store = shutil.copytree(FIXTURES / "stored/ac48bc1/serve", tmp_path / "store")
    stored = [json.loads(path.read_text()) for path in store.glob("runs/*/run.json")]
    assert sorted(run["job"] for run in stored) == ["compare", "find", "fix"]
    with Server(store) as server:
        require_to_be_shown_whole(server, stored)


def test_a_store_from_the_first_release_opens_whole_and_a_model_comes_with_its_weights(tmp_path):
    shutil.copytree(FIXTURES / "serve-v1", tmp_path / "store")
    stored = [json.loads(path.read_text()) for path in (tmp_path / "store").glob("runs/*/run.json")]
    assert len(stored) == 5
    with Server(tmp_path / "store") as server:
        require_to_be_shown_whole(server, stored)
        fixed = next(run for run in stored if run["job"] == "fix")
        (tmp_path / "store/runs" / fixed["id"] / "out/fixed/model.onnx.data").write_bytes(b"weights")
        linked = server.request(f"/{server.token}/runs/{fixed['id']}/files/fixed/model.onnx").content
        assert zipfile.ZipFile(io.BytesIO(linked)).namelist() == ["fixed/model.onnx", "fixed/model.onnx.data"]
        corrected = next(run for run in stored if run["corrections"] and run["outcome"])
        again = server.request(f"/{server.token}/runs/{corrected['id']}/mapping", {}).location
        assert "3 of 3 tensors matched" in server.wait_for(again)
