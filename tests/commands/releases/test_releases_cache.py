import json
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import pytest

from bisect_nn.backends.spec import parse_spec
from bisect_nn.core.errors import CannotRun, UsageError
from bisect_nn.environments import release_cache
from bisect_nn.environments.package_index import PackageIndex
from bisect_nn.environments.release_cache import ReleaseCache
from bisect_nn.workers.pool import Pool
from bisect_nn.workers.runner import Runner
from tests.toy_index import GOOD, WRONG, ToyIndex


@pytest.fixture
def index(tmp_path, monkeypatch):
    made = ToyIndex(tmp_path, monkeypatch)
    made.publish("1.0", GOOD)
    return made


def install(release):
    said = []
    with closing(ReleaseCache(said.append)) as cache:
        cache.require(release)
    return said


def test_a_spec_shows_its_version_and_installs_nothing_until_it_runs(index):
    spec = parse_spec("ort:version=1.20.1,opt=basic")
    assert str(spec) == spec.public == "ort:opt=basic,version=1.20.1"
    assert str(spec.unoptimised) == "ort:opt=off,version=1.20.1"
    assert spec.options["python"] == str(spec.release.python) and release_cache.contents().bytes == 0


@pytest.mark.parametrize(
    ("spec", "package", "companion"),
    [
        ("tvm:version=0.25.0.post1", "apache-tvm", "apache-tvm-ffi==0.1.12"),
        ("tvm:version=0.27.0rc1", "apache-tvm", "apache-tvm-ffi<0.1.15"),
        ("ort:version=1.18.1", "onnxruntime", "numpy<2"),
        ("ort:version=1.19.0,provider=CUDA", "onnxruntime-gpu", "onnx"),
    ],
)
def test_a_release_gets_the_package_and_companions_that_fit(spec, package, companion):
    release = parse_spec(spec).release
    assert (release.package, release.companions[-1]) == (package, companion)


@pytest.mark.parametrize(
    ("spec", "said"),
    [
        ("tvm:version=../../x", "not a release's number"),
        ("tvm:version=1 --index-url x", "not a release's number"),
        ("tvm:version=0.26.0,python=python3", "Give one of them"),
        ("reference:version=1.0", "names no package"),
    ],
)
def test_a_bad_version_is_refused(spec, said):
    with pytest.raises(UsageError, match=said):
        parse_spec(spec)


def test_a_release_runs_and_not_the_build_on_pythonpath(index, monkeypatch):
    index.build("2.0.dev3", WRONG)
    (index.site / "toy_plugin.py").rename(index.wheels / "toy_plugin.py")  # which only this process can import
    monkeypatch.syspath_prepend(index.wheels)
    with Pool(1) as pool:
        assert Runner(pool, 60).version(parse_spec("mini:version=1.0")) == "1.0"


def test_a_variable_that_points_at_another_build_is_dropped(index, monkeypatch):
    monkeypatch.setenv("TOY_LIBRARY_PATH", "elsewhere")
    install(release := replace(parse_spec("mini:version=1.0").release, redirects=("TOY_LIBRARY_PATH", "UNSET")))
    printed = subprocess.check_output([release.python, "-c", "import os; print(*os.environ)"], text=True)
    assert "XDG_CACHE_HOME" in printed and "TOY_LIBRARY_PATH" not in printed


def test_only_final_releases_with_a_wheel_for_this_machine_count(index):
    for version in "1.0.post1", "1.1rc1", "1.10":
        index.publish(version, GOOD)
    index.publish("1.2", GOOD, tag="cp27-cp27m-win32")
    (index.wheels / "toy_runtime-1.3.tar.gz").touch()
    with closing(ReleaseCache(print)) as cache:
        assert cache.versions("toy-runtime") == ["1.0", "1.0.post1", "1.10"]
    with pytest.raises(CannotRun, match="no usable wheels"):
        install(parse_spec("mini:version=1.3").release)


def test_two_installs_of_one_release_make_it_once(index):
    release, together = parse_spec("mini:version=1.0").release, threading.Barrier(2)
    with ThreadPoolExecutor(2) as threads:
        first, second = threads.map(lambda _: (together.wait(), install(release))[1], range(2))
    assert (first + second).count("installing toy-runtime 1.0") == 1 and release_cache.is_ready(release)


def test_an_install_that_was_killed_is_not_believed(index, monkeypatch):
    release, make = parse_spec("mini:version=1.0").release, PackageIndex.make_environment

    def killed(index, folder, *rest):
        make(index, folder, *rest)
        folder.parent.rename(left := folder.parent.with_suffix(".left.partial"))  # out of the reach of any clean-up
        assert (left / "environment/bin/python").exists()
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(PackageIndex, "make_environment", killed)
        install(release)
    assert not release_cache.is_ready(release) and release_cache.contents().releases == ()
    assert install(release) and release_cache.is_ready(release)
    assert not list(release.folder.parent.glob("*.partial"))


def test_without_a_network_the_cache_serves_and_says_what_it_lacks(index, monkeypatch):
    index.publish("1.1", GOOD)
    install(parse_spec("mini:version=1.0").release)
    monkeypatch.setenv("UV_HTTP_RETRIES", "0")
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        index.settings.write_text(f"[global]\nindex-url = http://me:secret@127.0.0.1:{deaf.getsockname()[1]}/simple")
        assert install(parse_spec("mini:version=1.0").release) == []
        with pytest.raises(CannotRun, match=r"toy-runtime 1\.1 is not in the cache") as caught:
            install(parse_spec("mini:version=1.1").release)
    assert "secret" not in str(caught.value)


def test_the_cache_shows_its_size_and_is_cleared_only_when_idle(index, cli):
    install(release := parse_spec("mini:version=1.0").release)
    with closing(ReleaseCache(print)), pytest.raises(UsageError, match="Another run"):
        release_cache.clear()
    removed = json.loads(cli("backends", "--clear-cache", "--json").stdout)["removed"]
    assert removed["releases"] == ["toy-runtime 1.0"] and removed["bytes"] > 0
    assert not release_cache.is_ready(release) and release_cache.contents().bytes == 0
