import json
import shutil

import pytest
import torch
from playwright.sync_api import expect

from sba_core.demo import ADAPTER_FOLDER, LORA_FOLDER
from sba_core.file_format import save_adapter
from sba_core.formula import shares
from scripts.environment import ROOT
from tests.adapters import random_adapter
from tests.runs import pictures

expect.set_options(timeout=30_000)
WORKFLOWS = sorted(path.stem for path in (ROOT / "workflows").glob("*.json"))
LOAD = "app.graph.nodes.findLast((node) => node.type === 'LoadSBAAdapter')"
SLIDERS = f"{LOAD}?.widgets.filter((w) => w.name.startsWith('basis_'))"
STYLES = ["candy", "ink", "neon", "sunset"]
MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture(scope="module", autouse=True)
def files(server):
    models = server.base / "models"
    for name in ("my_style", "my_other_style"):
        shutil.copy(
            ADAPTER_FOLDER / "demo_styles.safetensors", models / "sba" / f"{name}.safetensors"
        )
    shutil.copy(LORA_FOLDER / "sba_demo_ink.safetensors", models / "loras" / "my_lora.safetensors")
    pictures(server.base / "input" / "my_pictures", count=2)
    metadata = {"modelspec.trigger_phrase": MARKUP, "ss_sd_model_name": MARKUP}
    two = random_adapter({"a": (2, 2)}, bases=2, basis_names=(MARKUP, "b"), metadata=metadata)
    save_adapter(two, models / "sba" / "two.safetensors")


def open_workflow(page, name):
    """With the demo model where it names SDXL."""
    workflow = json.loads((ROOT / "workflows" / f"{name}.json").read_bytes())
    for node in workflow["nodes"]:
        if node["type"] == "CheckpointLoaderSimple":
            node |= {"type": "LoadSBADemoModel", "widgets_values": [], "properties": {}}
    page.evaluate("(workflow) => app.loadGraphData(workflow)", workflow)
    return workflow


def set_widget(page, name, value, node=LOAD):
    page.evaluate(
        f"([name, value]) => {{ const w = {node}.widgets.find((w) => w.name === name); "
        "w.value = value; w.callback?.(value) }",
        [name, value],
    )


def values(page):
    return page.evaluate(f"{SLIDERS}.slice(0, 4).map((w) => w.value)")


def expect_sliders(page, labels):
    shown = f"{SLIDERS}.filter((w) => !w.hidden).map((w) => w.label)"
    page.wait_for_function(f"(labels) => String({shown}) === String(labels)", arg=labels)
    expect(page.locator(".sba-buttons button:visible").last).to_have_text("Reset")
    if page.vue:
        node = page.locator(f"[data-node-id='{page.evaluate(f'{LOAD}.id')}']")
        expect(node.get_by_role("slider")).to_have_count(len(labels))
        expect(
            node.get_by_text(labels[0], exact=True).and_(node.locator(":not(button, p)"))
        ).to_have_count(1)


def run(page, server):
    before = len(server.request("/history"))
    page.evaluate("app.queuePrompt(0, 1)")
    for _ in range(1200):
        if len(history := server.request("/history")) > before:
            return server.wait(list(history)[-1])
        page.wait_for_timeout(100)
    raise TimeoutError("The workflow was not run.")


def test_sliders_follow_the_file_and_markup_stays_text(page):
    open_workflow(page, "sba_demo")
    expect_sliders(page, STYLES)
    set_widget(page, "basis_4", 2.5)
    set_widget(page, "adapter_name", "two.safetensors")
    expect_sliders(page, [MARKUP, "b"])
    expect(page.locator(".sba-copy")).to_have_text(MARKUP)
    expect(page.locator("img[src=x]")).to_have_count(0)
    set_widget(page, "adapter_name", "demo_styles.safetensors")
    expect_sliders(page, STYLES)
    assert values(page) == [1, 1, 1, 2.5]


def test_solo_and_reset_survive_undo_save_and_copy(page):
    open_workflow(page, "sba_demo")
    expect_sliders(page, STYLES)
    page.get_by_title("Only neon").click()
    assert values(page) == [0, 0, 1, 0]
    page.get_by_title("Every slider to 1").click()
    assert values(page) == [1, 1, 1, 1]
    page.evaluate("app.extensionManager.command.execute('Comfy.Undo')")
    expect_sliders(page, STYLES)
    assert values(page) == [0, 0, 1, 0]

    page.evaluate("app.loadGraphData(JSON.parse(JSON.stringify(app.graph.serialize())))")
    expect_sliders(page, STYLES)
    page.evaluate(
        f"() => {{ app.canvas.copyToClipboard([{LOAD}]); app.canvas.pasteFromClipboard() }}"
    )
    expect(page.locator(".sba-buttons")).to_have_count(2)
    expect_sliders(page, STYLES)
    assert values(page) == [0, 0, 1, 0]


def test_the_plot_answers_a_slider_at_once_and_then_shows_the_run(page, server):
    name = f"plot {page.vue}.safetensors"
    shutil.copy(ADAPTER_FOLDER / "demo_styles.safetensors", server.base / "models/sba" / name)
    open_workflow(page, "sba_demo")
    set_widget(page, "adapter_name", name)
    caption, neon = (
        page.locator(".sba-panel figcaption"),
        page.locator(".sba-curves polyline").nth(2),
    )

    def height():
        return (88 - float(neon.get_attribute("points").split()[0].split(",")[1])) / 82

    expect(caption).to_have_text("Shares from the file's summary")
    assert height() < 0.5
    set_widget(page, "gate_override", 1)
    set_widget(page, "basis_3", 3)
    assert height() == pytest.approx(0.5)
    set_widget(page, "gate_override", 0)
    set_widget(page, "steps", 2, "app.graph.nodes.find((node) => node.type === 'SBABasisSheet')")
    run(page, server)
    expect(caption).to_have_text("Shares in the last run")
    assert height() > 0.9


@pytest.mark.parametrize("rule", ["softmax", "independent"])
def test_the_plots_shares_are_the_formulas(page, rule):
    logits, w = 9 * torch.randn(20, 5), torch.tensor([0, 0.3, 1, 2, 4])
    script = """async ([rows, rule, w]) => {
        const { shares } = await import("/extensions/comfyui-sba/shares.js");
        return rows.map((logits) => shares(logits, rule, w, 0.3));
    }"""
    drawn = page.evaluate(script, [logits.tolist(), rule, w.tolist()])
    torch.testing.assert_close(torch.tensor(drawn), shares(logits, rule, w, 0.3))


@pytest.mark.parametrize("name", WORKFLOWS)
def test_every_workflow_opens_whole_and_runs_to_a_picture(page, server, name):
    workflow = open_workflow(page, name)
    assert (ROOT / "workflows" / f"{name}.jpg").exists()
    assert page.evaluate(
        "app.graph.nodes.filter((n) => n.type in LiteGraph.registered_node_types).length"
    ) == len(workflow["nodes"])
    small = {
        "steps": 2,
        "width": 64,
        "height": 64,
        "name": "from the browser",
        "if_exists": "overwrite",
    }
    page.evaluate(
        "(small) => app.graph.nodes.flatMap((n) => n.widgets ?? [])"
        ".forEach((w) => { w.value = small[w.name] ?? w.value })",
        small,
    )
    made = server.pictures(run(page, server))
    assert made and all(path.stat().st_size for path in made)
    if name == "sba_train":
        expect(page.get_by_text("Saved from the browser.safetensors")).to_be_attached()
        expect(page.locator(".sba-curves")).to_have_count(2)
