// Reads the graph as it would run: through reroutes, bypassed nodes and the walls of subgraphs.
// The host's `graphToPrompt` does too, but it has side effects, such as uploading a webcam's picture.
//
// A "place" is `{ node, path }`, where `path` lists the subgraph nodes around the node, outermost
// first. One node has several places if its subgraph is used more than once.

const [MUTED, BYPASSED] = [2, 4];

/** The id that the server knows a place by: "4:7" is node 7 inside subgraph node 4. */
export function idOf({ node, path }) {
  return [...path, node].map((each) => each.id).join(":");
}

export function placesIn(graph, path = []) {
  return graph.nodes.flatMap((node) => {
    if (node.subgraph) return placesIn(node.subgraph, [...path, node]);
    return node.isVirtualNode ? [] : [{ node, path }];
  });
}

export function isOff({ node, path }) {
  return [...path, node].some((each) => each.mode === MUTED || each.mode === BYPASSED);
}

/** What gives an input its value: `{ node, widget }`, or another node's `{ link }`, or nothing. */
export function sourceOf(place, name) {
  return behindInput(place, place.node.findInputSlot(name));
}

/** A node's inputs in the API's form. Widgets' values are left out unless asked for. */
export function inputsOf(place, withValues) {
  const inputs = {};
  place.node.inputs.forEach((input, slot) => {
    const source = behindInput(place, slot);
    if (source?.link) inputs[input.name] = source.link;
    else if (source && withValues) inputs[input.name] = source.widget.value;
  });
  return inputs;
}

function behindInput({ node, path }, slot) {
  const input = node.inputs[slot];
  if (!input) return undefined;
  const link = node.graph.getLink(input.link);
  let source;
  if (link?.originIsIoNode) {
    source = behindInput({ node: path.at(-1), path: path.slice(0, -1) }, link.origin_slot);
  } else if (link) {
    source = behindOutput({ node: node.graph.getNodeById(link.origin_id), path }, link.origin_slot);
  }
  const widget = input.widget && node.getWidgetFromSlot(input);
  return source ?? (widget ? { node, widget } : undefined);
}

function behindOutput(place, slot) {
  const { node, path } = place;
  if (!node || node.mode === MUTED) return undefined;
  if (node.mode === BYPASSED) {
    const fits = (input) => input?.type === node.outputs[slot].type;
    return behindInput(place, fits(node.inputs[slot]) ? slot : node.inputs.findIndex(fits));
  }
  if (node.subgraph) {
    const link = node.subgraph.outputNode.slots[slot]?.getLinks()[0];
    if (link?.originIsIoNode) return behindInput(place, link.origin_slot);
    const inner = link && node.subgraph.getNodeById(link.origin_id);
    return behindOutput({ node: inner, path: [...path, node] }, link?.origin_slot);
  }
  if (node.type.startsWith("Primitive") && node.widgets?.length) {
    return behindInput(place, 0) ?? { node, widget: node.widgets[0] };
  }
  if (node.isVirtualNode) {
    const link = node.getInputLink(slot); // A reroute's own, or that of a Get node's Set node.
    const origin = link && node.graph.getNodeById(link.target_id);
    return origin ? behindInput({ node: origin, path }, link.target_slot) : undefined;
  }
  return { link: [idOf(place), slot] };
}
