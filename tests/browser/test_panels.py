"""The panels in the real editor. What they say in each case is tested in tests/nodes/panels."""

import json

import pytest
from playwright.sync_api import expect

from sba_core.adapter import Adapter
from sba_core.file_format import save_adapter
from scripts.server import RunFailed, as_graph
from tests import templates
from tests.adapters import random_look
from tests.release import RELEASE

LOAD, APPLY, SAVE = "LoadSBAAdapter", "ApplySBAAdapter", "SaveSBAAdapter"
TRAIN = "TrainSBAAdapter"
LOOKS = ["dawn", "ink", "neon"]  # The template's prompt has the first.
BASES = ["early", "late"]
MARKUP = "<img src=x onerror=alert(1)>"
LONG = ["ネオン" * 20, "закат café " * 5 + "1", MARKUP]
LAST_RUN = "The last run used"


@pytest.fixture(scope="module")
def files(server):
    def write(name, *looks):
        layer = {"input_blocks.1.0.emb_layers.1": (256, 64)}
        adapter = Adapter(tuple(random_look(layer, bases=2, **look) for look in looks))
        save_adapter(adapter, server.base / "models" / "sba" / f"{name}.safetensors")

    write("looks", *({"name": name, "words": name} for name in LOOKS))
    write("bases", {"basis_names": tuple(BASES)})
    write("long", *({"name": name, "words": name * 2} for name in LONG))


def open_looks(editor):
    tab = editor.open("sba_sdxl_text_to_image", "looks.safetensors")
    editor.expect_sliders(LOAD, LOOKS)
    editor.settle()
    return tab


def controls(editor, node=LOAD):
    """The first three sliders and `always_on`, as a run would get them."""
    inputs = editor.queued(node)
    return [inputs[name] for name in ("basis_1", "basis_2", "basis_3", "always_on")]


def solo(editor, name, node=LOAD):
    editor.panel(node).get_by_title(f"Only {name},").click()


def assert_inside(editor, node):
    editor.settle()
    outer = editor.bounds(node)
    parts = editor.panel(node).locator("xpath=.|.//button|.//p|.//figure")
    for part in parts.evaluate_all("(parts) => parts.map((p) => p.getBoundingClientRect())"):
        assert outer["x"] <= part["left"] < part["right"] <= outer["x"] + outer["width"]
        assert part["bottom"] <= outer["y"] + outer["height"]


def test_solo_works_after_undo_and_undo_goes_all_the_way_back(editor):
    open_looks(editor)
    editor.set(LOAD, "strength", 0)  # which changes the panel's height
    editor.settle()
    solo(editor, "ink")
    assert controls(editor) == [0, 1, 0, "2"]
    editor.undo()
    editor.settle()
    assert controls(editor) == [1, 1, 1, ""]
    solo(editor, "neon")
    assert controls(editor) == [0, 0, 1, "3"]
    for _ in range(2):
        editor.undo()
        editor.settle()
    assert editor.queued(LOAD)["strength"] == 1
    editor.command("Comfy.Redo")
    assert editor.queued(LOAD)["strength"] == 0


def test_dragging_a_look_that_is_not_called_switches_it_on_in_the_same_step(editor):
    open_looks(editor)
    editor.drag(LOAD, "basis_1")
    editor.drag(LOAD, "basis_2")
    switch = editor.panel(LOAD).get_by_title("ink always on")
    expect(switch).to_be_checked()
    dawn, ink, _, always_on = controls(editor)
    assert dawn > 1 and ink > 1 and always_on == "2"
    editor.settle()
    editor.undo()
    assert controls(editor) == [dawn, 1, 1, ""]
    editor.panel(LOAD).get_by_title("neon always on").click()
    assert controls(editor) == [dawn, 1, 1, "3"]


def test_a_run_shows_only_on_its_own_file_and_workflow_and_comes_back(editor):
    first = open_looks(editor)
    running = editor.queue()
    editor.open("sba_sdxl_text_to_image", "bases.safetensors")
    editor.server.wait(running)
    editor.settle()
    editor.expect_sliders(LOAD, BASES)
    editor.set(LOAD, "adapter_name", "looks.safetensors")
    editor.expect_sliders(LOAD, LOOKS)
    expect(editor.panel(LOAD)).not_to_contain_text(LAST_RUN)
    editor.run()  # all from the host's cache
    expect(editor.panel(LOAD)).to_contain_text(f"{LAST_RUN} dawn.")

    editor.undo()
    editor.expect_sliders(LOAD, BASES)
    expect(editor.panel(LOAD)).not_to_contain_text(LAST_RUN)
    editor.go_to_tab(first)
    editor.expect_sliders(LOAD, LOOKS)
    expect(editor.panel(LOAD)).to_contain_text(f"{LAST_RUN} dawn.")


def test_a_second_tab_with_the_same_id_has_no_last_run(editor):
    open_looks(editor)
    editor.run()
    expect(editor.panel(LOAD)).to_contain_text(LAST_RUN)
    editor.js("app.loadGraphData(JSON.parse(JSON.stringify(app.graph.serialize())))")
    editor.settle()
    expect(editor.panel(LOAD)).to_contain_text("Solo")
    expect(editor.panel(LOAD)).not_to_contain_text(LAST_RUN)


def test_promoted_widgets_are_named_and_the_panel_follows_them(editor):
    open_looks(editor)
    editor.js(
        """(kind) => {
            const { subgraph, node } = app.graph.convertToSubgraph(new Set([find(kind)]));
            node.title = "Outer";
            const inner = subgraph.nodes[0];
            for (const name of ["adapter_name", "basis_2"]) {
                const slot = inner.inputs.find((input) => input.name === name);
                subgraph.addInput(name, slot.type).connect(slot, inner);
            }
        }""",
        LOAD,
    )
    editor.record()
    editor.page.wait_for_function("widget('Outer', 'basis_2').label === 'ink'")
    editor.set("Outer", "adapter_name", "bases.safetensors")
    editor.page.wait_for_function("widget('Outer', 'basis_2').label === 'late'")
    if editor.vue:
        expect(editor.element("Outer").get_by_text("late", exact=True)).to_be_visible()
    editor.js("app.canvas.openSubgraph(find('Outer').subgraph, find('Outer'))")
    editor.expect_sliders(LOAD, BASES)
    solo(editor, "early")
    assert controls(editor)[:2] == [1, 0]
    assert editor.js(f"widget('{LOAD}', 'basis_2').value") == 0
    editor.run()
    expect(editor.panel(LOAD)).to_contain_text(LAST_RUN)


def test_apply_follows_a_file_through_a_reroute(editor):
    open_looks(editor)
    editor.add("Reroute", 700, 700, first=(LOAD, 1))
    editor.add(APPLY, 1100, 500, adapter=("Reroute", 0))
    editor.expect_sliders(APPLY, LOOKS)
    editor.set(LOAD, "adapter_name", "bases.safetensors")
    editor.expect_sliders(APPLY, BASES)


def test_values_stay_with_their_look_for_the_very_next_run(editor):
    editor.open("sba_mix_loras")
    both = ["sba_demo_sunset", "sba_demo_ink"]
    editor.expect_sliders(APPLY, both)
    editor.set(APPLY, "basis_1", 0.25)
    editor.set(APPLY, "basis_2", 2)
    editor.panel(APPLY).get_by_title("sba_demo_ink always on").click()
    editor.settle()
    bypass_and_queue = """async () => {
        app.graph.nodes.find((node) => node.type === "SBAMixEntry").mode = 4;
        window.dispatchEvent(new MouseEvent("mouseup"));
        return (await app.graphToPrompt()).output[find("ApplySBAAdapter").id].inputs;
    }"""
    inputs = editor.js(bypass_and_queue)
    assert (inputs["basis_1"], inputs["always_on"]) == (2, "1")
    editor.expect_sliders(APPLY, both[1:])
    editor.settle()
    editor.undo()
    editor.expect_sliders(APPLY, both)
    assert controls(editor, APPLY) == [0.25, 2, 1, "2"]


def test_a_saved_file_joins_the_list_and_a_failure_replaces_the_old_result(editor):
    open_looks(editor)
    name = f"saved {editor.vue}"
    editor.add(SAVE, 1100, 500, adapter=(LOAD, 1))
    editor.set(SAVE, "name", name)
    editor.run()
    expect(editor.panel(SAVE)).to_contain_text(f"Saved {name}")
    listed = f"widget('{LOAD}', 'adapter_name').options.values.includes('{name}.safetensors')"
    editor.page.wait_for_function(listed)

    editor.set(SAVE, "name", "../outside")
    with pytest.raises(RunFailed):
        editor.run()
    expect(editor.panel(SAVE)).to_contain_text("is not a plain name")
    expect(editor.panel(SAVE)).not_to_contain_text("Saved")

    editor.set(LOAD, "adapter_name", "gone.safetensors")
    assert editor.queue() is None
    expect(editor.panel(LOAD)).to_contain_text("Value not in list")
    expect(editor.panel(SAVE)).to_be_empty()


def test_long_names_and_markup_stay_text_inside_the_node_with_the_side_panel_open(editor):
    editor.open("sba_sdxl_text_to_image", "long.safetensors")
    expect(editor.panel(LOAD).locator(".sba-copy").last).to_have_text(MARKUP * 2)
    expect(editor.page.locator("img[src=x]")).to_have_count(0)
    label = editor.js(f"widget('{LOAD}', 'basis_2').label")
    assert label.startswith("закат") and label.endswith("café 1") and len(label) < 30
    editor.js(f"app.canvas.selectItems([find('{LOAD}')])")
    toggle = editor.page.get_by_role("button", name="Toggle properties panel")
    toggle.click()
    expect(editor.page.get_by_test_id("properties-panel")).to_contain_text("gate_override")
    assert_inside(editor, LOAD)
    toggle.click()


def test_block_weights_shows_only_the_adapters_blocks(editor):
    weights = "SBABlockWeights"
    open_looks(editor)
    editor.add(weights, 1100, 300)
    editor.link(LOAD, block_weights=(weights, 0))
    shown = f"find('{weights}').widgets.filter((w) => w.type === 'number' && !w.hidden)"
    editor.page.wait_for_function(f"String({shown}.map((w) => w.name)) === 'down,input_blocks_1'")
    if editor.vue:
        expect(editor.element(weights).get_by_role("spinbutton")).to_have_count(2)


def test_a_training_run_stays_inside_its_node_and_comes_back_after_a_reload(editor):
    small = {"steps": 2, "rank": 1, "resolution": 64, "name": f"trained {editor.vue}"}
    editor.open("sba_train_demo", **small, samples=int(not editor.vue))
    editor.expect_sliders(APPLY, ["blueprint", "candy"])
    editor.run()
    editor.js("() => { app.canvas.ds.offset = [-500, 100] }")
    expect(editor.panel(TRAIN)).to_contain_text("Saved trained")
    assert_inside(editor, TRAIN)
    if editor.vue:
        return  # A reload is slow, and the same in both.
    editor.page.wait_for_function(
        f"""() => {{
            const node = find('{TRAIN}'), picture = node.widgets.at(-1);
            return node.imgs && picture.y + picture.computedHeight <= node.size[1];
        }}"""
    )
    editor.load()
    editor.page.wait_for_function(f"find('{TRAIN}')")
    expect(editor.panel(TRAIN).locator("figure")).to_be_attached()
    expect(editor.panel("SBADataset")).to_contain_text("24 pictures")
    expect(editor.panel(APPLY)).to_contain_text(f"{LAST_RUN} blueprint.")


def test_templates_and_released_workflows_open_with_every_value_and_link(browser):
    browser.use_nodes_2(False)
    workflows = [templates.on_demo_model(name) for name in templates.NAMES]
    for name in ("sba_explore_bases", "sba_mix_loras"):  # Their sockets have moved since.
        workflows.append(json.loads((RELEASE / "workflows" / f"{name}.json").read_bytes()))
    for workflow in workflows:
        queued = browser.js(
            """async (workflow) => {
                app.graph.configure(workflow); // without a tab for each, which is slow
                return (await app.graphToPrompt()).output;
            }""",
            workflow,
        )
        for number, node in as_graph(workflow, browser.server).items():
            assert node["inputs"].items() <= queued[number]["inputs"].items()


def test_small_settings_are_queued_as_they_were_typed(editor):
    editor.open("sba_train_demo")
    typed = {"sparsity": 0.002, "noise_offset": 0.0357}
    for name, value in typed.items():
        editor.set("SBATrainingSettings", name, value)
    assert typed.items() <= editor.queued("SBATrainingSettings").items()
