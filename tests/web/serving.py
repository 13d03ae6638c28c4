"""The real `bisect-nn serve`, and a plain HTTP client for it."""

import contextlib
import html
import http.client
import io
import re
import subprocess
import time
import zipfile
from urllib.parse import urlsplit

import psutil
from werkzeug.datastructures import FileStorage, MultiDict
from werkzeug.test import encode_multipart

from tests.conftest import COMMAND


class Server:
    def __init__(self, out, *flags):
        self.out = out
        command = [*COMMAND, "serve", "--out", str(out), *flags]
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
        self.url = next(line for line in self.process.stdout if line.startswith("http")).strip()
        self.address, self.token = urlsplit(self.url).netloc, self.url.rpartition("=")[2]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.terminate()
        self.process.communicate(timeout=120)

    def request(self, path, fields=None, headers=()):
        """A field may be a file, as (name, content), or a list of those."""
        body, own = None, {}
        if fields is not None:
            parts = MultiDict()
            for field, value in fields.items():
                for each in value if isinstance(value, list) else [value]:
                    parts.add(field, each if isinstance(each, str) else FileStorage(io.BytesIO(each[1]), each[0]))
            boundary, body = encode_multipart(parts)
            own = {"Content-Type": f'multipart/form-data; boundary="{boundary}"'}
        connection = http.client.HTTPConnection(self.address, timeout=300)
        connection.request("GET" if fields is None else "POST", path, body, own | dict(headers))
        response = connection.getresponse()
        response.content = response.read()
        response.text, response.location = response.content.decode(errors="replace"), response.getheader("Location")
        connection.close()
        return response

    def upload(self, *files):
        return self.request(f"/{self.token}/", {"model": list(files)})

    def add(self, model, name="model.onnx"):
        """The path of the model's page."""
        return self.upload((name, model.SerializeToString())).location

    def job(self):
        """The child whose output goes to a run's folder."""
        while True:
            for process in psutil.Process(self.process.pid).children():
                with contextlib.suppress(psutil.Error):
                    if any("/runs/" in file.path for file in process.open_files()):
                        return process
            time.sleep(0.1)

    def wait_for(self, run, pattern=r'data-state="(?!queued|running)'):
        limit = time.monotonic() + 300
        while not re.search(pattern, page := self.request(run).text):
            assert time.monotonic() < limit, page
            time.sleep(0.3)
        return html.unescape(page)


def errors(response):
    """The message beside each field."""
    return {
        field: html.unescape(text) for field, text in re.findall(r'id="([^"]+)\.error"[^>]*>([^<]*)', response.text)
    }


def zipped(files):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return content.getvalue()


def saved(save, *arrays, **named):
    content = io.BytesIO()
    save(content, *arrays, **named)
    return content.getvalue()
