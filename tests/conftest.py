import itertools
import os
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
PLUGINS = str(Path(__file__).parent / "plugins")
sys.path.append(PLUGINS)
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [PLUGINS, os.environ.get("PYTHONPATH")]))

import hypothesis  # noqa: E402
import pytest  # noqa: E402
from hypothesis.internal.conjecture import providers  # noqa: E402

import bisect_nn  # noqa: E402
from bisect_nn.onnx_search.method import find_faults  # noqa: E402
from bisect_nn.onnx_search.session import Session  # noqa: E402
from bisect_nn.report.folder import BISECT_NAMES  # noqa: E402
from bisect_nn.run import open_run  # noqa: E402
from bisect_nn.workers.pool import Pool  # noqa: E402
from bisect_nn.workers.runner import Runner  # noqa: E402
from bisect_nn.workers.sharing import reusing  # noqa: E402

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(hypothesis.HealthCheck)
)
hypothesis.settings.load_profile("seeded")
# Or it also draws the literals of whichever of our modules are loaded, and the cases depend on the order of the tests.
providers._get_local_constants = lambda: providers._local_constants
# A shell ignores SIGINT in what it starts in the background, and children inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

COMMAND = [sys.executable, "-m", "bisect_nn"]
_WITHOUT_PRODUCT = "import runpy, sys; sys.modules['bisect_nn'] = None; runpy.run_path('repro.py', run_name='__main__')"


@pytest.fixture(scope="session")
def pool():
    with Pool(2) as shared:
        yield shared


@pytest.fixture
def runner(pool):
    return Runner(pool, 60)


@pytest.fixture
def bisect(pool, tmp_path):
    """`bisect_nn.bisect` on warm workers."""
    numbers = itertools.count()

    def run(model, inputs=None, pool=pool, **flags):
        with reusing(pool):
            return bisect_nn.bisect(model, inputs=inputs, out=tmp_path / f"out-{next(numbers)}", **flags)

    return run


@pytest.fixture
def warm(pool):
    """Every public function that the test calls runs on warm workers."""
    with reusing(pool):
        yield


@contextmanager
def open_session(pool, settings, model, inputs=None, listener=None, out=None):
    """For tests that reach into a run."""
    with reusing(pool), open_run(settings, out, BISECT_NAMES if out else (), listener) as run:
        yield Session.load(run, model, inputs)


def searched(session):
    return session.run.finish(find_faults(session))


@pytest.fixture
def cli(tmp_path):
    """The real command, in a folder of its own."""

    def run(*arguments, **options):
        return subprocess.run([*COMMAND, *map(str, arguments)], cwd=tmp_path, capture_output=True, text=True, **options)

    return run


@pytest.fixture(scope="session")
def browser():
    executable = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if executable is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Chromium is not on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable, args=["--disable-quic"])


@pytest.fixture
def open_page(browser):
    """Opens a file. The test fails if the page throws, shows a dialog or asks for anything else."""
    problems, context = [], browser.new_context(offline=True)

    def visit(path):
        page = context.new_page()
        page.on("pageerror", problems.append)
        page.on("dialog", lambda dialog: (problems.append(dialog.message), dialog.dismiss()))
        page.on("request", lambda request: request.url.startswith(("file:", "blob:")) or problems.append(request.url))
        page.goto(path.resolve().as_uri())
        return page

    yield visit
    context.close()
    assert not problems


def run_script(folder, prelude="", python=sys.executable, **options):
    """Run a folder's repro.py in a new interpreter that cannot import bisect-nn."""
    return subprocess.run(
        [python, "-c", prelude + _WITHOUT_PRODUCT], cwd=folder, capture_output=True, text=True, **options
    )


def named(report):
    return [[node.name for node in finding.nodes] for finding in report.findings]
