// Draws a node's view, as nodes/panels/views.py gives it, and sets widgets for its buttons.
import { addBox, element, fit, shortened } from "./dom.js";
import { idOf, sourceOf } from "./graph.js";
import { linePlot } from "./plot.js";
import { asOneStep, withLastStep } from "./undo.js";

const LABEL_WIDTH = 150;
const ROW_GAP = 4;

export class Panel {
  constructor(node) {
    this.node = node;
    this.box = addBox(node);
    this.sliders = node.widgets.filter((widget) => /^basis_\d+$/.test(widget.name));
    for (const slider of this.sliders) hide(slider, true);
  }

  show(place, view) {
    this.place = place;
    this.showWidgets(view.widgets ?? {});
    // Each part is replaced only if it differs, so that a click or a selection on it survives.
    const parts = [
      this.buttons(view.buttons ?? []),
      ...(view.looks ?? []).map((look) => this.look(look)),
      view.plot && linePlot(view.plot),
      ...view.lines.map((line) => this.line(line)),
    ].filter(Boolean);
    parts.forEach((part, i) => {
      const old = this.box.children[i];
      if (!old) this.box.append(part);
      else if (!old.isEqualNode(part)) old.replaceWith(part);
    });
    while (this.box.children.length > parts.length) this.box.lastChild.remove();
  }

  /** Sets each value where it is held, which may be on a subgraph node or a Primitive. */
  set(values) {
    for (const [name, value] of Object.entries(values)) {
      const { node, widget } = sourceOf(this.place, name) ?? {};
      if (!widget) continue;
      widget.value = value;
      widget.callback?.(value);
      node.setDirtyCanvas(true, true);
    }
    this.settled = this.sliderValues(this.place);
  }

  /** Moves values to where their looks now are, and switches on a look whose slider was dragged. */
  edit(edits) {
    if (edits) {
      withLastStep(() => {
        this.node.properties.sba_looks = edits.memory;
        this.set(edits.values);
      });
    }
    this.settled = this.sliderValues(this.place);
    this.sliders.forEach((slider, k) => {
      // A slider whose value is held elsewhere would go on showing its own.
      const held = this.settled[k] ?? slider.value;
      if (held !== slider.value) withLastStep(() => (slider.value = held));
    });
  }

  sliderValues(place) {
    return this.sliders.map((slider) => sourceOf(place, slider.name)?.widget?.value);
  }

  /** The numbers, from 0, of the sliders that the user has moved since the last `set`. */
  moved(place) {
    if (!this.settled || idOf(place) !== idOf(this.place)) return [];
    return this.sliderValues(place).flatMap((value, k) => (value === this.settled[k] ? [] : [k]));
  }

  showWidgets(widgets) {
    let changed = false;
    for (const widget of this.node.widgets) {
      if (!widgets[widget.name]) continue;
      const { label = widget.name, colour, hidden = false } = widgets[widget.name];
      const source = sourceOf(this.place, widget.name);
      const linked = source?.widget !== widget; // A hidden widget would leave its link hanging.
      changed ||= Boolean(widget.hidden) !== (hidden && !linked);
      hide(widget, hidden && !linked);
      dress(widget, label, colour);
      if (!source?.node?.subgraph) continue;
      const given = source.node.getSlotFromWidget(source.widget)?.label; // to a promoted widget
      dress(source.widget, given ?? label, colour);
    }
    this.node.setDirtyCanvas(true, true);
    if (!changed) return;
    // Nodes 2.0 looks at widgets again only when the list changes.
    this.node.widgets.push(...this.node.widgets.splice(0));
    fit(this.node);
  }

  buttons(buttons) {
    if (!buttons.length) return undefined;
    const made = buttons.map((button) => this.button(button));
    return element("div", { className: "sba-buttons" }, buttons.length > 1 && "Solo", ...made);
  }

  button({ words, title, colour, values }) {
    const button = element("button", { title, value: JSON.stringify(values) }, words);
    button.onclick = () => asOneStep(() => this.set(values));
    if (colour) button.style.borderColor = colour;
    return button;
  }

  look({ number, name, colour, words, switchable, on, notes }) {
    const copy = element("button", { title: "Copy these trigger words", className: "sba-copy" }, words);
    copy.onclick = () => {
      getSelection().selectAllChildren(copy); // The clipboard is closed to pages on plain HTTP.
      navigator.clipboard?.writeText(words);
    };
    const toggle = element("button", { title: `${name} always on`, className: "sba-switch" }, "always on");
    toggle.setAttribute("role", "switch");
    toggle.setAttribute("aria-checked", on);
    toggle.value = number;
    toggle.onclick = () => asOneStep(() => this.switchLook(number, !on));
    const title = element("b", { title: name }, name !== words && name);
    title.style.borderColor = colour;
    const head = element("div", {}, title, words && copy, switchable && toggle);
    return element("div", { className: "sba-look" }, head, ...notes.map((note) => this.line(note)));
  }

  switchLook(number, on) {
    const text = String(sourceOf(this.place, "always_on").widget.value);
    const others = (text.match(/\d+/g) ?? []).map(Number).filter((other) => other !== number);
    const numbers = on ? [...others, number] : others;
    this.set({ always_on: numbers.sort((a, b) => a - b).join(", ") });
  }

  line({ text, kind, button }) {
    return element("p", { className: `sba-${kind}` }, text, button && this.button(button));
  }
}

function dress(widget, label, colour) {
  widget.label = shortened(label, LABEL_WIDTH);
  if (colour) widget.options.slider_color = `${colour}80`;
}

function hide(widget, hidden) {
  widget.hidden = hidden; // for the canvas
  widget.computeSize = hidden ? () => [0, -ROW_GAP] : undefined; // An older one leaves room for it.
  // For Nodes 2.0. It is not enumerable, or the copies that subgraphs make of the options would keep it.
  Object.defineProperty(widget.options, "hidden", { value: hidden, enumerable: false, configurable: true });
}
