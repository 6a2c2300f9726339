"""Fixtures of the replay viewer's tests."""

import pytest

from tests.support.viewer import Viewer


@pytest.fixture
def open_viewer(visit, tmp_path):
    """A function that opens the page `html` and returns its first viewer."""

    def open_html(html, **context_options):
        (tmp_path / "page.html").write_text(html, encoding="utf-8")
        return Viewer(visit(tmp_path / "page.html", **context_options))

    return open_html
