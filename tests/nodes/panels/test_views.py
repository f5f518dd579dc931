"""What the panels' route answers, from a real ComfyUI."""

import json
import shutil
from dataclasses import replace
from uuid import uuid4

import pytest
import torch

from sba_core import metadata
from sba_core.adapter import Adapter, Gate, Window
from sba_core.file_format import save_adapter
from scripts.server import RunFailed
from tests.adapters import random_look

LAYER = {"input_blocks.1.0.emb_layers.1": (256, 64)}
ENTRY = {"strength": 1, "start_percent": 0, "end_percent": 1, "fade": 0, "prompt": ""}
CONTROLS = {"strength": 1, "gate_override": 0, "start_percent": 0, "end_percent": 1}
CONTROLS |= {f"basis_{k}": 1 for k in range(1, 17)} | {"always_on": ""}


@pytest.fixture(scope="module", autouse=True)
def files(server):
    folder = server.base / "models" / "sba"
    owl = random_look(LAYER, name="owl", words="owl")
    fox = random_look(LAYER, name="fox", words="fox, vixen", window=Window(0.5, 1))
    save_adapter(Adapter((owl, fox)), folder / "pair.safetensors")
    logits = [2.0, 1.0, -20.0]
    summary = {"timesteps": [999, 0], "logits": [logits, logits]}
    described = {metadata.GATE_SUMMARY: json.dumps(summary), metadata.TRAINING: "x" * 10**6}
    lone = random_look(LAYER, words="owl", basis_names=("a", "b", "idle"), metadata=described)
    lone = replace(lone, gate=Gate(torch.tensor([logits])))
    save_adapter(Adapter((lone,)), folder / "lone.safetensors")


def node(kind, **inputs):
    return {"class_type": kind, "inputs": inputs}


def graph(text="an owl", file="pair", **controls):
    load = {"adapter_name": f"{file}.safetensors", "model": ["demo", 0], "clip": ["demo", 1]}
    sampling = {"seed": 0, "steps": 1, "cfg": 1, "denoise": 1}
    sampling |= {"sampler_name": "euler", "scheduler": "normal", "latent_image": ["size", 0]}
    sampling |= {"model": ["load", 0], "positive": ["yes", 0], "negative": ["no", 0]}
    return {
        "demo": node("LoadSBADemoModel"),
        "load": node("LoadSBAAdapter", **load | CONTROLS | controls),
        "yes": node("CLIPTextEncode", text=text, clip=["load", 2]),
        "no": node("CLIPTextEncode", text="", clip=["load", 2]),
        "size": node("EmptyLatentImage", width=64, height=64, batch_size=1),
        "sampler": node("KSampler", **sampling),
        "end": node("PreviewAny", source=["sampler", 0]),
    }


def view(server, prompt, of="load", workflow=None):
    return server.request("/sba/panels", {"graph": prompt, "workflow": workflow})["views"][of]


def said(view):
    notes = [note for look in view.get("looks", []) for note in look["notes"]]
    return "\n".join(line["text"] for line in [*notes, *view["lines"]])


def heights(view, at):
    return [curve["points"][round(100 * at)][1] for curve in view["plot"]["curves"]]


def labels(view):
    return [widget["label"] for widget in view["widgets"].values() if not widget.get("hidden")]


def run(server, prompt, workflow):
    extra = {"extra_pnginfo": {"workflow": {"id": workflow}}}
    server.wait(server.request("/prompt", {"prompt": prompt, "extra_data": extra})["prompt_id"])


def test_a_looks_curve_is_its_slider_where_it_is_called_and_within_both_windows(server):
    shown = view(server, graph("a vixen, an owl", basis_2=-2, strength=0.5, end_percent=0.8))
    assert [heights(shown, at) for at in (0.2, 0.6, 0.9)] == [[0.5, 0], [0.5, -1], [0, 0]]
    assert heights(view(server, graph(basis_2=2)), 0.6) == [1, 0]
    assert heights(view(server, graph(basis_2=2, gate_override=0.25)), 0.2) == [1, 0.5]


def test_the_curves_of_bases_add_up_to_the_looks_strength(server):
    share = torch.tensor([2.0, 1.0]).softmax(0).tolist()
    shown = view(server, graph(file="lone", basis_1=2, basis_2=2, basis_3=2))
    assert heights(shown, 0.5) == pytest.approx([2 * share[0], 2 * share[1], 0], abs=1e-3)
    shown = view(server, graph(file="lone", basis_1=0))
    assert heights(shown, 0.5) == pytest.approx([0, share[1], 0], abs=1e-3)


@pytest.mark.parametrize(("file", "expected"), [("pair", [0, 1]), ("lone", [0, 1, 0])])
def test_solo_shows_its_look_or_basis_whatever_the_prompt(server, file, expected):
    values = view(server, graph("a heart", file))["buttons"][1]["values"]
    assert heights(view(server, graph("a heart", file, **values)), 0.6) == expected


@pytest.mark.parametrize(
    ("changes", "why"),
    [
        ({}, 'Off: the prompt doesn\'t have "fox" or "vixen".'),
        ({"strength": 0}, "No slider acts, as strength is 0."),
        ({"end_percent": 0.3}, "Off: its steps lie outside start_percent and end_percent."),
        ({"end_percent": 0}, "start_percent equals end_percent"),
        ({"basis_2": ["size", 0]}, "Set by other nodes: basis_2."),
        ({"always_on": "fox"}, "It takes the numbers of looks"),
        ({"basis_1": "much"}, "basis_1 is not a number"),
    ],
)
def test_the_node_says_why_a_slider_does_nothing(server, changes, why):
    assert why in said(view(server, graph(**changes)))


def test_an_unused_basis_is_named_and_the_offer_gives_it_a_say(server):
    shown = view(server, graph(file="lone"))
    (offer,) = [line for line in shown["lines"] if "button" in line]
    assert "leaves idle unused" in offer["text"]
    assert heights(view(server, graph(file="lone", **offer["button"]["values"])), 0.5)[2] > 0.1
    assert len(json.dumps(shown)) < 20_000  # though its metadata has a megabyte


def test_only_the_dragged_slider_of_a_look_that_is_not_called_switches_it_on(server):
    def after_dragging(prompt, slider):
        prompt["load"]["moved"] = [slider]
        return view(server, prompt)["edits"]["values"].get("always_on")

    assert after_dragging(graph(basis_2=2), 1) == "2"
    assert after_dragging(graph(basis_1=2), 0) is None
    assert after_dragging(graph(basis_2=0), 1) is None
    assert after_dragging(graph("a heart", "lone", basis_2=2), 1) == "1"
    pushed_away = graph(basis_2=2)
    pushed_away["no"]["inputs"]["text"] = "fox"
    assert after_dragging(pushed_away, 1) is None


def test_the_last_run_tells_where_the_graph_cannot(server):
    prompt, workflow = graph(["text", 0]), str(uuid4())
    prompt["text"] = node("StringConcatenate", string_a="an", string_b="owl", delimiter=" ")
    assert "Acts when the prompt has its words." in said(view(server, prompt))
    run(server, prompt, workflow)
    prompt["load"]["moved"] = [0, 1]
    shown = view(server, prompt, workflow=workflow)
    assert 'Last run. On: the prompt has "owl".' in said(shown)
    assert shown["edits"]["values"] == {"always_on": "2"}


def test_a_cached_run_brings_its_own_report(server):
    workflow = str(uuid4())
    for word in ("owl", "fox", "owl", "owl"):
        run(server, graph(word), workflow)
        assert f"The last run used {word}." in said(view(server, graph(word), workflow=workflow))
    assert "last run" not in said(view(server, graph(), workflow="another"))


def test_a_hook_shows_its_own_run(server):
    prompt, workflow = graph("a fox"), str(uuid4())
    prompt["hook"] = node("CreateSBAHook", adapter_name="pair.safetensors", **CONTROLS)
    props = {"strength": 1, "set_cond_area": "default", "hooks": ["hook", 0]}
    prompt["props"] = node("ConditioningSetProperties", cond_NEW=["yes", 0], **props)
    prompt["sampler"]["inputs"] |= {"model": ["demo", 0], "positive": ["props", 0]}
    assert 'On: the prompt has "fox".' in said(view(server, prompt, "hook"))
    run(server, prompt, workflow)
    assert "The last run used fox." in said(view(server, prompt, "hook", workflow))
    assert "until the first output is connected" in said(view(server, prompt, "load", workflow))


def test_a_fault_in_the_sampler_shows_on_the_adapters_node(server):
    prompt, workflow = graph(), str(uuid4())
    run(server, prompt, workflow)
    prompt["yes"]["inputs"] = {"text": "an owl, unheard", "clip": ["demo", 1]}
    assert "CLIP went round" in said(view(server, prompt))
    with pytest.raises(RunFailed):
        run(server, prompt, workflow)
    text = said(view(server, prompt, workflow=workflow))
    assert "The last run stopped. Every look in pair" in text
    assert "The last run used" not in text


def test_an_old_result_says_that_it_is_old(server):
    prompt, workflow = graph(), str(uuid4())
    prompts = {"prompt": "an owl", "other_prompt": ""}
    links = {"model": ["demo", 0], "clip": ["demo", 1], "adapter": ["load", 1]}
    prompt["inspect"] = node("InspectSBAGates", **prompts, **links)
    prompt["end"]["inputs"]["source"] = ["inspect", 1]
    run(server, prompt, workflow)
    fresh = said(view(server, prompt, "inspect", workflow))
    prompt["load"]["inputs"]["adapter_name"] = "lone.safetensors"
    assert "owl" in fresh
    assert said(view(server, prompt, "inspect", workflow)) == f"Before the last change:\n{fresh}"


def applying(**sources):
    prompt = graph() | sources
    links = {"model": ["demo", 0], "clip": ["demo", 1], "adapter": ["source", 0]}
    prompt["load"] = node("ApplySBAAdapter", **links, **CONTROLS)
    for encoder in ("yes", "no"):
        prompt[encoder]["inputs"]["clip"] = ["load", 1]
    return prompt


def test_a_mix_is_foreseen_as_it_then_runs(server):
    ink = {"lora_name": "sba_demo_ink.safetensors"}
    prompt = applying(
        first=node("SBAMixEntry", **ink, **ENTRY | {"strength": 0}),
        second=node("SBAMixAdapter", adapter_name="pair.safetensors", loras=["first", 0], **ENTRY),
        third=node("SBAMixEntry", **ink, loras=["second", 0], **ENTRY | {"prompt": "pen"}),
        source=node("MixLoRAsAsSBA", model=["demo", 0], clip=["demo", 1], loras=["third", 0]),
    )
    prompt["load"]["inputs"]["adapter"] = ["source", 2]
    foreseen = view(server, prompt)
    assert labels(foreseen) == ["sba_demo_ink 1", "owl", "fox", "sba_demo_ink 4"]
    assert heights(foreseen, 0.5) == [0, 1, 0, 0]
    assert "entry's strength is 0" in said(foreseen)
    run(server, prompt, "mix")
    after = view(server, prompt, workflow="mix")
    assert after["looks"] == foreseen["looks"]
    assert "The last run used" in said(after)


def test_a_new_folders_look_is_foreseen_after_those_that_training_starts_from(server):
    dataset = {"folder": "(demo pictures)", "trigger": "", "folders_as_bases": True}
    training = {"name": "not yet", "if_exists": "resume", "bases": 2, "dataset": ["dataset", 0]}
    prompt = applying(
        dataset=node("SBADataset", **dataset),
        source=node("TrainSBAAdapter", start_from="SBA: pair.safetensors", **training),
    )
    assert labels(view(server, prompt)) == ["owl", "fox", "blueprint", "candy"]
    prompt["source"]["inputs"]["start_from"] = "(none)"
    prompt["dataset"]["inputs"] |= {"folders_as_bases": False, "trigger": "zorb"}
    shown = view(server, prompt)
    assert (labels(shown), shown["looks"][0]["words"]) == (["basis 1", "basis 2"], "zorb")


def test_only_listed_files_are_read_and_a_changed_file_is_read_again(server):
    folder = server.base / "models" / "sba"
    outside = shutil.copy(folder / "pair.safetensors", server.base / "outside.safetensors")
    for name in ("../../outside.safetensors", str(outside), "", "\0"):
        assert "is not in models/sba" in said(view(server, graph(adapter_name=name)))
    path = shutil.copy(outside, folder / "replaced.safetensors")
    assert labels(view(server, graph(file="replaced"))) == ["owl", "fox"]
    path.write_text("<html>Log in</html>")
    shown = view(server, graph(file="replaced", basis_3=2))
    assert "fetch it again" in said(shown)
    assert [name for name, widget in shown["widgets"].items() if not widget["hidden"]] == [
        "basis_3"
    ]
