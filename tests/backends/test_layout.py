from tests.models import ROOT


def test_the_docs_show_the_plugin_that_is_tested():
    assert (ROOT / "docs/examples/plugin/rounded_backend.py").read_text() in (ROOT / "docs/backends.md").read_text()
