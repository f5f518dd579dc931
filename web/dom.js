// Builds elements. Strings become text nodes, so markup in a stranger's file stays text.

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
export function addPanel(node, name) {
  const box = element("div", { className: "sba-panel" });
  const MARGIN = 6;
  let height = 0;
  const getHeight = () => height && height + 2 * MARGIN;
  const options = { serialize: false, margin: MARGIN, getMinHeight: getHeight, getMaxHeight: getHeight };
  node.addDOMWidget(name, "sba", element("div", {}, box), options).serialize = false;
  new ResizeObserver(() => {
    if (!box.offsetWidth || box.offsetHeight === height) return; // off screen, or no change
    height = box.offsetHeight;
    fit(node);
  }).observe(box);
  return box;
}

/** Grows the node to its contents. It shrinks too, unless the user's own text box would. */
export function fit(node) {
  const needed = node.computeSize()[1];
  const stretches = node.imgs || node.widgets.some((widget) => widget.type === "customtext");
  node.setSize([node.size[0], stretches ? Math.max(needed, node.size[1]) : needed]);
  node.setDirtyCanvas(true, true);
}
