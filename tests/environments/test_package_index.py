"""Which index is asked. Every index here is a folder, or a server on loopback that the test starts."""

import json
import os
import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from bisect_nn.core.errors import CannotRun
from bisect_nn.environments import package_index
from bisect_nn.environments.package_index import PackageIndex, Refused, Unreachable
from bisect_nn.environments.release_cache import ReleaseCache
from tests.toy_index import GOOD, ToyIndex


@pytest.fixture
def index(tmp_path, monkeypatch):
    made = ToyIndex(tmp_path, monkeypatch)
    for version in "1.0", "2.0":
        made.publish(version, GOOD)
    monkeypatch.setenv("UV_HTTP_RETRIES", "0")
    monkeypatch.chdir(tmp_path)
    return made


@pytest.fixture
def server(index):
    """URL/STATUS is an index that answers with that status. Release N.0 went up in the year 202N."""

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_error(405)

        def do_GET(self):
            made.asked.append(self.path)
            _, status, name = self.path.split("/")[:3]
            names = {f"toy_runtime-{k}.0-py3-none-any.whl": f"202{k}-01-01T00:00:00Z" for k in (1, 2)}
            files = [{"filename": n, "url": f"../{n}", "hashes": {}, "upload-time": t} for n, t in names.items()]
            page = json.dumps({"meta": {"api-version": "1.1"}, "name": name, "files": files}).encode()
            body = (index.wheels / name).read_bytes() if name in names else page
            self.send_response(int(status))
            self.send_header("Content-Type", "application/vnd.pypi.simple.v1+json")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as made:
        made.asked, made.url = [], f"http://127.0.0.1:{made.server_port}"
        threading.Thread(target=made.serve_forever, args=[0.01], daemon=True).start()
        yield made
        made.shutdown()


def listed(index, pip_settings, said=None):
    index.settings.write_text("[global]\n" + pip_settings)
    with closing(ReleaseCache(print if said is None else said.append)) as cache:
        return cache.versions("toy-runtime")


@pytest.mark.parametrize("yes", ["y", "t", "On"])
def test_no_index_in_any_of_pips_spellings_asks_none(index, server, yes):
    assert listed(index, f"index-url = {server.url}/200\nno-index = {yes}\nfind-links = ~/../wheels") == ["1.0", "2.0"]
    assert server.asked == []


def test_a_named_file_of_pip_settings_stands_in_for_the_users_own(index, server, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_DIRS", str(tmp_path / "none"))
    (tmp_path / "config/pip/pip.conf").write_text(f"[global]\nextra-index-url = {server.url}/200\n")
    assert listed(index, f"index-url = {server.url}/404") == []
    assert set(server.asked) == {"/404/toy-runtime/"}


def test_uvs_settings_in_a_parent_folder_come_first_and_so_does_its_date(index, server, tmp_path, monkeypatch):
    (tmp_path / "uv.toml").write_text(f'index-url = "{server.url}/200"')
    monkeypatch.chdir(index.site)
    monkeypatch.setenv("UV_EXCLUDE_NEWER", "2021-06-01")
    assert listed(index, f"index-url = {server.url}/404") == ["1.0"]


def test_a_folder_that_may_be_a_strangers_chooses_no_index(index, server, monkeypatch):
    (index.site / "uv.toml").write_text(f'index-url = "{server.url}/200"\n[pip]\noutput-file = "mark"')
    monkeypatch.chdir(index.site)
    assert listed(index, f"index-url = {server.url}/404") == []
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    with pytest.raises(CannotRun, match="UV_CONFIG_FILE"):  # nor may the public one be asked in its place
        PackageIndex(print)
    monkeypatch.setenv("VIRTUAL_ENV", str(index.site / ".venv"))
    assert listed(index, "") == ["1.0", "2.0"] and not (index.site / "mark").exists()


def test_an_index_that_is_down_is_passed_over_as_pip_does(index, server):
    said, down = [], server.url.replace("//", "//me:secret@") + "/503"
    assert listed(index, f"index-url = {server.url}/200\nextra-index-url = {down}", said) == ["1.0", "2.0"]
    assert "going on without" in said[-1] and "secret" not in said[-1]
    with pytest.raises(Unreachable):
        listed(index, f"index-url = {down}")


@pytest.mark.parametrize("status", [401, 403])
def test_a_refused_login_is_named(index, server, status):
    with pytest.raises(Refused, match=f"{status} .*check your login"):
        listed(index, f"index-url = {server.url}/{status}")


def test_the_certificates_that_pip_trusts_are_trusted(index, monkeypatch):
    index.settings.write_text("[global]\ncert = from-pip.pem")
    for name in "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "PIP_CERT":
        monkeypatch.delenv(name, raising=False)
    assert package_index._pip_settings().for_uv["SSL_CERT_FILE"] == "from-pip.pem"
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", "company.pem")
    assert package_index._pip_settings().for_uv["SSL_CERT_FILE"] == "company.pem"
