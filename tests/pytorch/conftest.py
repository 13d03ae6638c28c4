import pytest

import bisect_nn
from tests.pytorch.models import built


@pytest.fixture
def search(tmp_path):
    def run(source, **flags):
        return bisect_nn.bisect(**built(source, tmp_path / "model.py"), out=tmp_path / "out", **flags)

    return run
