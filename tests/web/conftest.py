import pytest

from tests.web.browsing import HANGS, opened
from tests.web.serving import Server


@pytest.fixture(scope="package")
def browsed_server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("served"), "--max-upload=1", "--side", HANGS) as running:
        yield running


@pytest.fixture
def page(browser, browsed_server):
    with opened(browser, browsed_server) as page:
        yield page
