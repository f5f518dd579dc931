import shutil

import pytest
from playwright.sync_api import sync_playwright


@pytest.fixture(scope="module", params=["canvas", "Nodes 2.0"])
def page(request, server):
    """The real front end. Any uncaught error from the pack's scripts fails the module."""
    vue = request.param == "Nodes 2.0"
    settings = {"TutorialCompleted": True, "VueNodes.Enabled": vue, "Minimap.Visible": False}
    server.request("/settings", {f"Comfy.{key}": value for key, value in settings.items()})
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page, errors = browser.new_page(viewport={"width": 1600, "height": 1000}), []
        page.route(lambda url: not url.startswith(server.url), lambda route: route.abort())
        page.on("pageerror", lambda error: errors.append(error.stack or ""))
        page.set_default_timeout(60_000)
        page.goto(server.url)
        page.wait_for_function("window.app?.extensionManager?.workflow?.activeWorkflow")
        page.vue = vue
        yield page
        browser.close()
    assert not [error for error in errors if "comfyui-sba" in error]
