"""Each test runs on several versions of the front end, and those that take `editor` in both of its renderers.

By default a test runs on the pinned version and on the newest, in a different renderer on each, and a few run on the
oldest too. A test with several cases deals them out among its versions. `--whole` runs every case everywhere, and
`--front-end` on one version.
"""

import zlib

import pytest
from lorasafe import installs
from tools import require, require_module

from . import front_ends

RENDERERS = ("canvas", "nodes2")


def pytest_generate_tests(metafunc):
    if "front_end" not in metafunc.fixturenames:
        return
    renderers = RENDERERS if "editor" in metafunc.fixturenames else RENDERERS[:1]
    named, draw = metafunc.config.getoption("--front-end"), zlib.crc32(metafunc.function.__name__.encode())
    versions = [named] if named else [front_ends.NEWEST, front_ends.PINNED, front_ends.OLDEST]
    if named or metafunc.config.getoption("--whole"):
        cases = [(version, renderer) for version in versions for renderer in renderers]
    else:
        sampled = versions if draw % 5 == 0 else versions[:2]
        cases = [(version, renderers[(draw // 4 + turn) % len(renderers)]) for turn, version in enumerate(sampled)]
    metafunc.parametrize(("front_end", "renderer"), cases, indirect=["front_end"], scope="package")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """One version's tests run together, so that its server and its page are started once."""
    if not (config.getoption("--whole") or config.getoption("--front-end")):
        left_out = _dealt_to_other_versions(list(filter(_is_ours, items)))
        items[:] = [item for item in items if item not in left_out]
    places = [index for index, item in enumerate(items) if _is_ours(item)]
    ours = [items[index] for index in places]
    ours.sort(key=lambda item: (item.callspec.params["front_end"], item.callspec.params["renderer"]))
    for index, item in zip(places, ours, strict=True):
        items[index] = item


def _is_ours(item):
    return "front_end" in getattr(item, "fixturenames", ())


def _dealt_to_other_versions(items):
    cases = {}
    for item in items:
        own = [value for name, value in item.callspec.params.items() if name not in ("front_end", "renderer")]
        if own:
            cases.setdefault(repr([item.originalname, own]), []).append(item)
    return {item for turn, runs in enumerate(cases.values()) for item in runs if item is not runs[turn % len(runs)]}


@pytest.fixture(scope="package")
def front_end(request, comfyui):
    require_module("playwright")
    from . import browser

    require(browser.chromium(), "chromium is not on the PATH")
    if installs.installed() not in (None, comfyui):
        pytest.skip("the editor's tests run on the installed ComfyUI, which serves every front end")
    return request.param


@pytest.fixture(scope="package")
def server(front_end, serve):
    with serve(front_ends.root(front_end)) as running:
        yield running


@pytest.fixture(scope="package")
def window(server):
    from . import browser

    browser.add_odd_files(server.base / "models/loras")
    with browser.editing(server.url) as opened:
        yield opened


def _using(window, renderer):
    window.use(renderer)
    window.errors.clear()
    yield window
    assert not window.errors


@pytest.fixture
def canvas(window, renderer):
    """The editor with its default renderer. None of our scripts may throw."""
    yield from _using(window, renderer)


@pytest.fixture
def editor(window, renderer):
    """The editor with each of its renderers."""
    yield from _using(window, renderer)
