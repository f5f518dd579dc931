// On a node with sliders: shows only the file's own, says what the file is, and plots its shares.
import { app } from "../../scripts/app.js";
import { addPanel, element, fit } from "./dom.js";
import { COLOURS, linePlot } from "./plot.js";
import { shares } from "./shares.js";

export class AdapterPanel {
  constructor(node) {
    this.node = node;
    this.sliders = node.widgets.filter((widget) => /^basis_\d+$/.test(widget.name));
    this.box = addPanel(node, "sba_adapter");
    this.figure = element("figure");
    this.show();
  }

  value(name, otherwise) {
    return this.node.widgets.find((widget) => widget.name === name)?.value ?? otherwise;
  }

  /** `facts` come from `describe` in sba_core/report/description.py, or are missing before a run. */
  show(facts) {
    this.facts = facts?.bases && facts;
    if (this.facts) this.node.properties.sba_bases = facts.bases;
    const remembered = this.node.properties.sba_bases;
    this.showSliders(Array.isArray(remembered) ? remembered.map(String) : []);
    if (!this.facts) {
      const className = facts?.error ? "sba-error" : "sba-quiet";
      const words = facts?.error ?? "Run once to see this adapter's bases and gate.";
      return this.box.replaceChildren(element("p", { className }, words));
    }
    this.box.replaceChildren(this.buttons(), this.figure, ...this.summary());
    this.plot();
  }

  showSliders(labels) {
    this.sliders.forEach((slider, k) => {
      // Until the adapter is known, any slider that has been moved may be acting.
      const hidden = k >= labels.length && Boolean(this.facts || slider.value === 1);
      slider.hidden = slider.options.hidden = hidden;
      slider.label = labels[k] || slider.name;
      slider.options.slider_color = `${COLOURS[k]}80`;
    });
    // Nodes 2.0 looks at widgets again only when the list changes.
    const { widgets } = this.node;
    widgets.splice(0, widgets.length, ...[...widgets]);
    fit(this.node);
  }

  buttons() {
    const { bases } = this.facts;
    const button = (words, title, weight) => element("button", { title, onclick: () => this.set(weight) }, words);
    const solos = bases.map((label, k) => {
      const solo = button(label, `Only ${label}`, (j) => Number(j === k));
      solo.style.borderColor = COLOURS[k];
      return solo;
    });
    const reset = button("Reset", "Every slider to 1", () => 1);
    return element("div", { className: "sba-buttons" }, element("span", {}, "Solo"), ...solos, reset);
  }

  set(weight) {
    app.canvas.emitBeforeChange(); // one step of undo
    this.sliders.slice(0, this.facts.bases.length).forEach((slider, k) => {
      slider.value = weight(k);
      slider.callback?.(slider.value);
    });
    app.canvas.emitAfterChange();
    this.node.setDirtyCanvas(true, true);
  }

  summary() {
    const { rank, bases, targets, model, trigger, remainders, merged } = this.facts;
    const line = (...parts) => element("p", {}, ...parts);
    const layers = Object.keys(targets).join(", ").replaceAll("_", "-");
    const copy = element("button", { title: "Copy", className: "sba-copy" }, trigger);
    copy.onclick = () => {
      getSelection().selectAllChildren(copy); // The clipboard is closed to pages on plain HTTP.
      navigator.clipboard?.writeText(trigger);
    };
    return [
      line(`Rank ${rank} · ${bases.length} ${bases.length > 1 ? "bases" : "basis"} · ${layers}`),
      model && line(`Trained on ${model}`),
      trigger && line("Trigger words ", copy),
      remainders.length && line(`Also load as LoRA: ${remainders.join(", ")}`),
      merged?.length && line(`Parts of ${merged.join(", ")} are merged, and follow no slider.`),
    ].filter(Boolean);
  }

  plot() {
    if (!this.facts) return;
    const { bases, rule, last_run, curve } = this.facts;
    const data = last_run ?? curve;
    if (!data) {
      return this.figure.replaceChildren(element("p", { className: "sba-quiet" }, "Run once to see the gate."));
    }
    const w = bases.map((_, k) => this.sliders[k].value);
    const rows = data.logits.map((logits) => shares(logits, rule, w, this.value("gate_override", 0)));
    const curves = bases.map((_, k) => rows.map((row, i) => [1 - data.timesteps[i] / 999, row[k]]));
    const acting = [this.value("start_percent", 0), this.value("end_percent", 1)];
    const caption = `Shares ${last_run ? "in the last run" : "from the file's summary"}`;
    this.figure.replaceChildren(
      linePlot(curves, Math.ceil(Math.max(1, ...rows.flat()) - 1e-6), ["noise", "picture"], acting),
      element("figcaption", {}, caption),
    );
  }
}
