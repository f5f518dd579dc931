"""The view of a node with sliders: its looks, whether each will act, and why."""

from contextlib import suppress
from dataclasses import replace
from itertools import cycle
from typing import Any

from ...sba_core.adapter import Adapter, Window
from ...sba_core.controls import Controls, UnknownWords, alone, called_anywhere, look_numbers
from ...sba_core.errors import SBAError
from ...sba_core.report.calls import reasons
from ...sba_core.report.drawing import COLOURS
from ...sba_core.words import phrases
from ..bridge.graph import Graph, sources, users
from ..bridge.inputs import SLIDERS
from ..bridge.results import Execution
from .elements import Element, button, line, plot
from .forecast import Facts, sketch
from .memory import Seat, Widgets, reseated
from .strengths import strengths
from .texts import texts_for

SOME_OVERRIDE = 0.5  # what is offered for a basis that the gate leaves out


class LooksView:
    """One node's view. Its `controls` are those that the widgets hold once `edits` are made."""

    def __init__(self, graph: Graph, node_id: str, facts: Facts, execution: Execution) -> None:
        self.graph, self.node_id, self.facts = graph, node_id, facts
        self.node = graph[node_id]
        self.inputs = self.node["inputs"]
        self.linked = sources(graph, node_id)
        self.adapter = sketch(facts)
        self.lone = len(self.adapter.looks) == 1
        self.texts = texts_for(graph, node_id)
        self.reports = reports_on(execution, node_id, facts)
        self.ran_with = execution.graph.get(node_id, {}).get("inputs", {})

        self.window = Window(self._number("start_percent", 0), self._number("end_percent", 1))
        always_on = "" if "always_on" in self.linked else self.inputs.get("always_on") or ""
        sliders = [self._number(name, 1) for name in SLIDERS]
        self.held = Widgets(sliders, look_numbers(str(always_on)), self.node.get("memory"))
        self.seated = self._reseated()
        self.controls = Controls(
            self._number("strength", 1),
            self._number("gate_override", 0),
            self.seated.sliders,
            always_on=self.seated.always_on,
        )
        self.controls.check(self.adapter)
        self.by_words = self._called_by_words()
        self.controls = replace(self.controls, always_on={*self.controls.always_on, *self._woken()})

    def view(self) -> Element:
        if self.node["class_type"] == "ExportSBAAsLoRA":
            return self._export_view()
        return {
            "widgets": self._widgets(),
            "buttons": self._buttons(),
            "looks": self._looks(),
            "plot": self._plot(),
            "lines": [*self._idle_sliders(), *last_calls(self.reports), *self._summary()],
            "edits": self._edits(),
        }

    def _export_view(self) -> Element:
        """Export's widgets only amend its model's settings, so they alone foretell nothing."""
        text = (
            "It takes the settings of the Load or Apply node on its model. "
            "A control that you move here replaces that one value."
        )
        return {
            "widgets": self._widgets(),
            "looks": [look | {"notes": []} for look in self._looks()],
            "lines": [line(text, "quiet")],
            "edits": self._edits(),
        }

    def _number(self, name: str, otherwise: float) -> float:
        value = otherwise if name in self.linked else self.inputs.get(name, otherwise)
        if not isinstance(value, int | float):
            raise SBAError(f"{name} is not a number.")
        return value

    def _reseated(self) -> Widgets:
        if self.linked.keys() & {*SLIDERS, "always_on"}:  # Another node's value can't be moved.
            return self.held._replace(memory=None)
        seats = []
        for look in self.facts["looks"]:
            count = len(look["bases"]) if self.lone else 1
            seats.append(Seat(look.get("own_name", look["name"]), look.get("origin", ""), count))
        return reseated(self.held, seats)

    def _called_by_words(self) -> list[bool | None]:
        """Whether words call each look, by the graph or else the last run; None if unknown."""
        if self.texts:
            return self._called(Controls())
        known: list[bool | None] = []
        were_on = str(self.ran_with.get("always_on", "")).replace(",", " ").split()
        for i, look in enumerate(self.adapter.looks):
            if not phrases(look.words):
                known.append(True)
            elif self.reports and str(i + 1) not in were_on:
                known.append(any(report["looks"][i]["called"] for report in self.reports))
            else:
                known.append(None)
        return known

    def _called(self, controls: Controls) -> list[Any]:
        assert self.texts
        rows = [[False] * len(self.adapter.looks)]
        for positive in self.texts.positives:
            with suppress(UnknownWords):
                rows.append(controls.called(self.adapter, positive, self.texts.negative))
        return called_anywhere(rows)

    def _woken(self) -> list[int]:
        """The numbers of the looks whose slider was just dragged, and would do nothing."""
        woken = []
        for k, value in enumerate(self.controls.slider_values(self.adapter)):
            i = 0 if self.lone else k
            dragged = value != 0 and k in (self.node.get("moved") or ())
            if dragged and self.by_words[i] is False and self.controls.gate_override < 1:
                woken.append(i + 1)
        return [] if "always_on" in self.linked else woken

    def _edits(self) -> Element | None:
        values: dict[str, Any] = {}
        for name, old, new in zip(SLIDERS, self.held.sliders, self.seated.sliders, strict=True):
            if new != old:
                values[name] = new
        if self.controls.always_on != self.held.always_on:
            values["always_on"] = _as_text(self.controls)
        if values or self.seated.memory != self.held.memory:
            return {"values": values, "memory": self.seated.memory}
        return None

    def _widgets(self) -> Element:
        names = self.adapter.slider_names
        widgets: Element = {"always_on": {"hidden": True}}
        for k, slider in enumerate(SLIDERS):
            if k < len(names):
                widgets[slider] = {"label": names[k], "colour": COLOURS[k]}
            else:
                widgets[slider] = {"label": f"{slider} (spare)", "hidden": True}
        return widgets

    def _buttons(self) -> list[Element]:
        buttons = []
        names = self.adapter.slider_names
        for k, name in enumerate(names if len(names) > 1 else ()):
            values = _as_values(self.adapter, alone(self.adapter, k))
            buttons.append(button(name, f"Only {name}, whatever the prompt", values, COLOURS[k]))
        title = "Every slider to 1, and the prompt chooses"
        return [*buttons, button("Reset", title, _as_values(self.adapter, Controls()))]

    def _looks(self) -> list[Element]:
        now = self._reasons()
        rows = []
        for i, look in enumerate(self.adapter.looks):
            worded = bool(phrases(look.words))
            rows.append({
                "number": i + 1,
                "name": look.name,
                "colour": None if self.lone else COLOURS[i],
                "words": look.words or (self.facts["trigger"] if self.lone else ""),
                "switchable": worded and "always_on" not in self.linked,
                "on": i + 1 in self.controls.always_on,
                "notes": self._notes(i, now[i] if now else None),
            })  # fmt: skip
        return rows

    def _notes(self, i: int, now: str | None) -> list[Element]:
        """What a look will do, and what it did in the last run if that was something else."""
        look, last = self.adapter.looks[i], last_reason(self.reports, i)
        if self.facts["looks"][i].get("muted"):
            return [line("Off: its mix entry's strength is 0.", "quiet")]
        if self._misses_window(look.window):
            return [line("Off: its steps lie outside start_percent and end_percent.", "quiet")]
        notes = []
        if now:
            notes.append(line(now, "text" if now.startswith("On") else "quiet"))
        elif phrases(look.words) and i + 1 not in self.controls.always_on and not last:
            notes.append(line("Acts when the prompt has its words.", "quiet"))
        if last and last != now:
            notes.append(line(f"Last run. {last}", "quiet"))
        return notes

    def _reasons(self) -> list[str]:
        """Why each look will act or not in the next run, where the graph tells."""
        if not self.texts or self.node.get("off") or not self.controls.strength or self._given():
            return []
        called = self._called(self.controls)
        return reasons(self.adapter, self.controls, self.texts.positives, called)

    def _given(self) -> list[str]:
        """The controls whose values come from other nodes, and so are unknown."""
        used = SLIDERS[: len(self.adapter.slider_names)]
        names = ["strength", "gate_override", "start_percent", "end_percent", *used, "always_on"]
        return [name for name in names if name in self.linked]

    def _misses_window(self, window: Window) -> bool:
        nearest = min(max(window.start, self.window.start), self.window.end)
        return window.at(nearest) == 0 and self.controls.gate_override == 0

    def _gate(self) -> dict[str, Any]:
        """What has a lone look's `curve` and `unused`: the last run, or else the file."""
        traced = [report for report in self.reports if report["curve"]]
        return traced[-1] if traced else self.facts["looks"][0]

    def _gates_prompt(self) -> str:
        return "a typical prompt" if self._gate() is self.facts["looks"][0] else "the last prompt"

    def _plot(self) -> Element | None:
        if self._given():
            return None
        always = self.controls.always_on
        called = [i + 1 in always or by is not False for i, by in enumerate(self.by_words)]
        curves = strengths(self.adapter, self.controls, self.window, called, self._gate()["curve"])
        for curve, look in zip(curves, cycle(self.facts["looks"]), strict=False):
            if look.get("muted"):
                curve[:] = [[x, 0] for x, _ in curve]
        guessed = any(by is None and i + 1 not in always for i, by in enumerate(self.by_words))
        caption = "Strength at each step"
        if self.lone and self.adapter.looks[0].gated and self.controls.gate_override < 1:
            caption = f"Strength, for {self._gates_prompt()}"
        if guessed:
            caption += ", if called"
        drawn = plot(curves, ("noise", "picture"), caption)
        return drawn and drawn | {"high": max(1, drawn["high"])}

    def _idle_sliders(self) -> list[Element]:
        """Says why sliders do nothing, where the cause is not one look's."""
        lines = []
        if self._given():
            lines.append(line(f"Set by other nodes: {', '.join(self._given())}.", "quiet"))
        if self.controls.strength == 0:
            lines.append(line("No slider acts, as strength is 0."))
        if "block_weights" in self.linked:
            weights = self.graph[self.linked["block_weights"]]["inputs"]
            if all(weights.get(side) == 0 for side in ("down", "middle", "up")):
                lines.append(line("No slider acts, as the block weights are all 0."))
        if self.window.start == self.window.end:
            lines.append(line("No slider acts, as start_percent equals end_percent."))
        if not self.node.get("off") and not users(self.graph, self.node_id):
            lines.append(line("No slider acts until the first output is connected."))
        if self.lone and not self._gate()["curve"]:
            lines.append(line("Run once to see when each basis acts.", "quiet"))
        unused = [self.adapter.slider_names[k] for k in self._gate()["unused"] if self.lone]
        if unused and self.controls.gate_override == 0:
            text = f"For {self._gates_prompt()}, the gate leaves {', '.join(unused)} unused."
            title = "Gives the sliders a say, whatever the gate chooses"
            offer = button("Raise gate_override", title, {"gate_override": SOME_OVERRIDE})
            lines.append(line(text, button=offer))
        return lines

    def _summary(self) -> list[Element]:
        facts = self.facts
        ranks = dict.fromkeys(look["rank"] for look in facts["looks"] if look["rank"])
        remarks = [
            f"Rank {', '.join(ranks)}" if ranks else "",
            ", ".join(facts["targets"]).replace("_", "-"),
            f"trained on {facts['model']}" if facts["model"] else "",
        ]
        lines = [line(" · ".join(filter(None, remarks)), "quiet")] if any(remarks) else []
        if facts["remainders"]:
            lines.append(line(f"Also load as LoRA: {', '.join(facts['remainders'])}"))
        return lines


def reports_on(execution: Execution, node_id: str, facts: Facts) -> list[dict[str, Any]]:
    """Each sampler's report on this node in the last run, if it had the same file and looks."""
    ran_with = execution.graph.get(node_id, {}).get("inputs", {}).get("adapter_name")
    if isinstance(ran_with, str) and facts.get("file", ran_with) != ran_with:
        return []
    reports = execution.results.get(node_id, {}).get("sampling", [])
    return [report for report in reports if _identity(report["facts"]) == _identity(facts)]


def last_reason(reports: list[dict[str, Any]], look: int) -> str | None:
    """Of several samplers' reasons, the first that called the look."""
    said = [report["looks"][look] for report in reports]
    called = [each for each in said if each["called"]]
    return (called or said)[0]["why"] if said else None


def last_calls(reports: list[dict[str, Any]]) -> list[Element]:
    if not reports:
        return []
    names = []
    for i, look in enumerate(reports[0]["facts"]["looks"]):
        if str(last_reason(reports, i)).startswith("On"):
            names.append(look["name"])
    return [line(f"The last run used {', '.join(names) or 'no look'}.")]


def _identity(facts: Facts) -> list[Any]:
    return [(look["name"], len(look["bases"])) for look in facts["looks"]]


def _as_values(adapter: Adapter, controls: Controls) -> dict[str, Any]:
    sliders = dict(zip(SLIDERS, controls.slider_values(adapter), strict=False))
    return sliders | {"gate_override": controls.gate_override, "always_on": _as_text(controls)}


def _as_text(controls: Controls) -> str:
    return ", ".join(map(str, sorted(controls.always_on)))
