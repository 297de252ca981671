import pytest
from lorasafe import hosts
from tools import require, require_module


@pytest.fixture(scope="package")
def window(server, host):
    require_module("playwright")
    from . import browser

    require(browser.chromium(), "chromium is not on the PATH")
    if hosts.installed() not in (None, host):
        pytest.skip("both hosts serve the same front end, and these tests run on the installed one")
    browser.add_odd_files(server.base / "models/loras")
    with browser.editing(server.url) as opened:
        yield opened


def _using(window, renderer):
    window.use(renderer)
    window.errors.clear()
    yield window
    assert not window.errors


@pytest.fixture
def canvas(window):
    """The editor with its default renderer. None of our scripts may throw."""
    yield from _using(window, "canvas")


@pytest.fixture(params=["canvas", "nodes2"])
def editor(window, request):
    """The editor with each of its renderers."""
    yield from _using(window, request.param)
