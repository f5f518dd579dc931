"""Drives ComfyUI's editor in a browser, as a user would where that matters."""

import shutil
from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

from tests.templates import on_demo_model

expect.set_options(timeout=30_000)

# `find(what)` is the last node of that type, title or id in the graph on screen.
HELPERS = """
window.find = (what) =>
  app.canvas.graph.nodes.findLast((n) => [n.type, n.title, String(n.id)].includes(what));
window.widget = (what, name) => find(what).widgets.find((w) => w.name === name);
"""


@contextmanager
def editing(server):
    """An `Editor` on the server's page. An uncaught error from the pack's scripts is a failure."""
    settings = {"TutorialCompleted": True, "Minimap.Visible": False, "VueNodes.Enabled": False}
    server.request("/settings", {f"Comfy.{key}": value for key, value in settings.items()})
    with sync_playwright() as playwright:
        # A software GPU costs several times the CPU of drawing without one.
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"),
            args=["--disable-gpu", "--disable-software-rasterizer"],
        )
        page = browser.new_page(viewport={"width": 1600, "height": 1000}, reduced_motion="reduce")
        page.route(lambda url: not url.startswith(server.url), lambda route: route.abort())
        page.add_init_script(HELPERS)
        page.set_default_timeout(60_000)
        editor = Editor(page, server)
        page.on("pageerror", lambda error: editor.errors.append(error.stack or ""))
        page.on("console", lambda message: editor.errors.append(message.text))
        editor.load()
        yield editor
        browser.close()


class Editor:
    def __init__(self, page, server):
        self.page, self.server = page, server
        self.js = page.evaluate
        self.vue = False
        self.errors = []

    def load(self):
        self.page.goto(self.server.url)
        self.page.wait_for_function("window.app?.extensionManager?.workflow?.activeWorkflow")

    def use_nodes_2(self, vue):
        self.vue = vue
        self.js("(on) => app.extensionManager.setting.set('Comfy.VueNodes.Enabled', on)", vue)

    def pack_errors(self):
        return [text for text in self.errors if "/comfyui-sba/" in text or text.startswith("SBA:")]

    def open(self, template, adapter=None, **values):
        """A small template in a new tab. `values` are for the widgets of those names."""
        workflow = on_demo_model(template)
        for node in workflow["nodes"]:
            if adapter and node["type"] == "LoadSBAAdapter":
                node["widgets_values"][0] = adapter
        self.js(
            """async ([workflow, values]) => {
                await app.loadGraphData(workflow);
                for (const w of app.graph.nodes.flatMap((node) => node.widgets ?? []))
                    if (w.name in values) w.value = values[w.name];
            }""",
            [workflow, {"steps": 1, "width": 64, "height": 64} | values],
        )
        self.record()
        return self.js("app.extensionManager.workflow.activeWorkflow.filename")

    def go_to_tab(self, name):
        self.page.locator(".workflow-tabs").get_by_text(name, exact=True).click()

    def add(self, kind, x, y, **links):
        """A node, with each named input linked to a (node, output)."""
        self.js(
            """([kind, pos]) => {
                app.graph.add(Object.assign(LiteGraph.createNode(kind), { pos }));
            }""",
            [kind, [x, y]],
        )
        self.link(kind, **links)

    def link(self, node, **links):
        self.js(
            """([node, links]) => Object.entries(links).forEach(([input, [source, output]]) =>
                find(source).connect(output, find(node), input === "first" ? 0 : input))""",
            [node, links],
        )
        self.record()

    def panel(self, node):
        """The node's panel, once it is in the page."""
        mark = self.js(
            """(node) => {
                const box = find(node).widgets.find((w) => w.type === "sba").element.firstChild;
                return (box.dataset.mark ??= crypto.randomUUID());
            }""",
            node,
        )
        return self.page.locator(f"[data-mark='{mark}']")

    def expect_sliders(self, node, labels):
        self.page.wait_for_function(
            """([node, labels]) => {
                const shown = find(node)?.widgets.filter((w) => w.type === "slider" && !w.hidden);
                return JSON.stringify(shown?.map((w) => w.label)) === JSON.stringify(labels);
            }""",
            arg=[node, labels],
        )
        if self.vue:
            expect(self.element(node).get_by_role("slider")).to_have_count(len(labels))
            rows = self.element(node).get_by_test_id("node-widget")
            expect(rows.filter(has=self.page.get_by_role("slider"))).to_have_text(labels)

    def element(self, node):
        """The node in Nodes 2.0."""
        return self.page.locator(f".lg-node[data-node-id='{self.js('(n) => find(n).id', node)}']")

    def bounds(self, node):
        """The node's body on the screen."""
        if self.vue:
            return self.element(node).bounding_box()
        return self.js(
            """(name) => {
                const { pos, size } = find(name), { scale } = app.canvas.ds;
                const [x, y] = app.canvasPosToClientPos([pos[0], pos[1]]);
                return { x, y, width: size[0] * scale, height: size[1] * scale };
            }""",
            node,
        )

    def drag(self, node, slider):
        """Drags a slider some way to the right, with the mouse."""
        if self.vue:
            row = self.element(node).get_by_label(slider, exact=True)
            knob = row.get_by_role("slider").bounding_box()
            x, y = knob["x"] + knob["width"] / 2, knob["y"] + knob["height"] / 2
        else:
            box = self.bounds(node)
            depth = self.js("([n, w]) => (widget(n, w).y + 10) / find(n).size[1]", [node, slider])
            x, y = box["x"] + 0.62 * box["width"], box["y"] + depth * box["height"]
        self.page.mouse.move(x, y)
        self.page.mouse.down()
        self.page.mouse.move(x + 20, y, steps=2)
        self.page.mouse.up()

    def record(self):
        """What the editor does when a mouse button or a key is let go."""
        self.js("window.dispatchEvent(new MouseEvent('mouseup'))")

    def set(self, node, name, value):
        self.js(
            "([node, name, v]) => { const w = widget(node, name); w.value = v; w.callback?.(v) }",
            [node, name, value],
        )
        self.record()

    def command(self, name):
        self.js("(name) => app.extensionManager.command.execute(name)", name)

    def undo(self):
        self.command("Comfy.Undo")

    def settle(self):
        """Waits until panels are drawn and nodes have their size, and lets the editor see it."""
        self.js("""async () => {
            await app.graphToPrompt();
            for (let frame = 0; frame < 6; frame++) await new Promise(requestAnimationFrame);
        }""")
        self.record()

    def queued(self, class_type):
        """The inputs that a run would give the last node of this type."""
        prompt = self.js("app.graphToPrompt().then(({ output }) => Object.values(output))")
        return [node for node in prompt if node["class_type"] == class_type][-1]["inputs"]

    def queue(self):
        with self.page.expect_response(lambda answer: answer.url.endswith("/prompt")) as answer:
            self.js("app.queuePrompt(0, 1)")
        return answer.value.json().get("prompt_id")

    def run(self):
        return self.server.wait(self.queue())
