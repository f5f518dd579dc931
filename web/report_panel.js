// What a node has to say after, or during, its run.
import { addPanel, element } from "./dom.js";
import { COLOURS, linePlot } from "./plot.js";

export class ReportPanel {
  constructor(node) {
    this.box = addPanel(node, "sba_report");
  }

  showText(lines) {
    this.box.replaceChildren(...lines.map((line) => element("p", { className: "sba-text" }, line)));
  }

  showTraining({ status, total, loss, held_out, gate }) {
    this.showText([status, gate].filter(Boolean));
    const curves = [loss, held_out].map((curve) => curve.map(([step, value]) => [step / total, value]));
    const top = Math.max(0, ...curves.flat().map(([, value]) => value));
    if (!top) return;
    const key = (words, k) => element("span", { style: `color: ${COLOURS[k]}` }, words);
    const caption = element("figcaption", {}, key("loss", 0), held_out.length && key(" held out", 1));
    this.box.prepend(element("figure", {}, linePlot(curves, top, ["0", String(total)]), caption));
  }
}
