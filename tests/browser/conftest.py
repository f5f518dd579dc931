import pytest

from tests.browser.editor import editing


@pytest.fixture(scope="module")
def browser(server, files):
    with editing(server) as editor:
        yield editor


@pytest.fixture(scope="module", params=["canvas", "Nodes 2.0"])
def front_end(request, browser):
    browser.use_nodes_2(request.param == "Nodes 2.0")
    return browser


@pytest.fixture
def editor(front_end):
    """The real editor, in each of its two front ends. An error in the pack's scripts fails."""
    front_end.errors.clear()
    yield front_end
    assert not front_end.pack_errors()
