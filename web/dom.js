// Builds elements. Strings become text nodes, so markup in a stranger's file stays text.
import { app } from "../../scripts/app.js";
import { forgetResize } from "./undo.js";

const MARGIN = 6;
let boxesMade = 0;

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.filter(Boolean));
  return made;
}

export function svg(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

/** Adds a box at the foot of the node, which grows to fit whatever is put in it. */
export function addBox(node) {
  const box = element("div", { className: "sba-panel" });
  let height = 0;
  const getHeight = () => height && height + 2 * MARGIN;
  // Undo makes a new node, and Nodes 2.0 keeps showing the old one's element if the name is the same.
  const widget = node.addDOMWidget(`sba_panel_${boxesMade++}`, "sba", element("div", {}, box), {
    serialize: false,
    hideInPanel: true, // The side panel would give the box its own width.
    margin: MARGIN,
    getMinHeight: getHeight,
    getMaxHeight: getHeight,
  });
  widget.serialize = false;
  new ResizeObserver(() => {
    if (!box.offsetWidth || box.offsetHeight === height) return; // off screen, or no change
    const freed = Math.max(0, height - box.offsetHeight);
    height = box.offsetHeight;
    fit(node, freed);
  }).observe(box);
  return box;
}

/** Fits the node to its contents. One with a text box or a picture shrinks only by what was `freed`. */
export function fit(node, freed = 0) {
  const needed = node.computeSize()[1];
  const stretches = node.imgs || node.widgets.some((widget) => widget.type === "customtext");
  node.setSize([node.size[0], stretches ? Math.max(needed, node.size[1] - freed) : needed]);
  node.setDirtyCanvas(true, true);
  forgetResize(node);
  // Nodes 2.0 measures the node again once it is drawn.
  requestAnimationFrame(() => requestAnimationFrame(() => forgetResize(node)));
}

/** Cuts the middle out of a label that is wider than `width`, as the canvas cuts none. */
export function shortened(label, width) {
  const { ctx } = app.canvas;
  ctx.save();
  ctx.font = app.canvas.inner_text_font;
  const letters = [...label];
  let short = label;
  for (let half = Math.min(30, letters.length >> 1); ctx.measureText(short).width > width; half--) {
    short = `${letters.slice(0, half).join("")}…${letters.slice(letters.length - half).join("")}`;
  }
  ctx.restore();
  return short;
}
