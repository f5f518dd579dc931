// Keeps the panels true. Whenever anything may have changed, the graph goes to the server, which
// answers with what each node should show. The nodes work without any of this.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { element } from "./dom.js";
import { idOf, inputsOf, isOff, placesIn } from "./graph.js";
import { Panel } from "./panel.js";
import { recordDrags } from "./undo.js";

const WIDTH = 340; // The default node is too narrow for the labels.

const panels = new WeakMap();
const entered = new WeakMap(); // for each subgraph, the node through which it was last opened
const attempts = new Map(); // for each workflow id, the tab that last queued it, and any refusal
let knownFiles; // a digest of the lists of files that the page has

const activeTab = () => app.extensionManager.workflow.activeWorkflow;
const isEntered = ({ path }) => path.every((host) => entered.get(host.subgraph) === host);
const isOurs = (node) => /^SBA($|\/)/.test(node.constructor.nodeData?.category);

/** Runs `action` after the object's own method, if it has one, and gives it the result. */
function after(object, name, action) {
  const own = object[name];
  object[name] = function (...args) {
    const result = own?.apply(this, args);
    action(result);
    return result;
  };
}

function question(places) {
  const graph = {};
  for (const place of places) {
    const { node } = place;
    const withValues = isOurs(node) || node.inputs.some((input) => input.type === "CLIP");
    graph[idOf(place)] = {
      class_type: node.comfyClass ?? node.type,
      inputs: inputsOf(place, withValues),
      off: isOff(place),
      memory: node.properties.sba_looks,
      moved: panels.get(node)?.moved(place),
    };
  }
  // Two tabs can have one id, as when two pictures from one workflow are opened.
  const { tab = activeTab(), refusal } = attempts.get(app.rootGraph.id) ?? {};
  const last = tab === activeTab() ? { workflow: app.rootGraph.id, refusal } : {};
  return JSON.stringify({ graph, ...last });
}

/** Reloads the lists of files when they have changed. That is slow, so it waits for a run to end. */
function followFiles(files, busy) {
  knownFiles ??= files;
  if (busy || files === knownFiles) return;
  knownFiles = files;
  if (app.reloadNodeDefs) app.reloadNodeDefs();
  else app.refreshComboInNodes(); // Older editors have only this, which shows a message.
}

async function update() {
  const places = placesIn(app.rootGraph);
  if (knownFiles && !places.some(({ node }) => panels.has(node))) return;
  const body = question(places);
  const response = await api.fetchApi("/sba/panels", { method: "POST", body });
  const { views, files, busy } = await response.json();
  followFiles(files, busy);

  const now = placesIn(app.rootGraph);
  const current = question(now) === body;
  const known = current ? now : places;
  for (const node of new Set(known.map((place) => place.node))) {
    const panel = panels.get(node);
    if (!panel || !node.graph) continue;
    const itsPlaces = known.filter((place) => place.node === node);
    const place = itsPlaces.find(isEntered) ?? itsPlaces[0];
    const view = views[idOf(place)];
    panel.show(place, view);
    // The places of one node share its widgets, so what suits one may not suit another.
    if (current) panel.edit(itsPlaces.length === 1 ? view.edits : undefined);
  }
  if (!current) await update();
}

let latest = Promise.resolve();
let waiting = false;

/** Resolves once the panels show the graph as it is now. One request is under way at a time. */
function refresh() {
  if (waiting) return latest;
  waiting = true;
  const next = () => {
    waiting = false;
    return update();
  };
  latest = latest.then(next).catch((error) => console.warn("SBA: the panels were not updated.", error));
  return latest;
}

function noteAttempt(answer) {
  const attempt = { tab: activeTab() };
  attempts.set(app.rootGraph.id, attempt);
  answer.catch((error) => (attempt.refusal = error.response?.node_errors)).then(refresh);
}

app.registerExtension({
  name: "sba",

  setup() {
    const href = new URL("sba.css", import.meta.url).href;
    document.head.append(element("link", { rel: "stylesheet", href }));
    for (const event of ["graphChanged", "status", "sba.changed"]) api.addEventListener(event, refresh);
    document.addEventListener("input", refresh); // a prompt, while it is typed
    app.canvas.canvas.addEventListener("subgraph-opened", ({ detail }) => {
      entered.set(detail.subgraph, detail.fromNode);
      refresh();
    });
    recordDrags();
    after(api, "queuePrompt", noteAttempt);
    refresh();
  },

  afterConfigureGraph() {
    setTimeout(refresh); // by when its tab is the active one
  },

  refreshComboInNodes() {
    refresh();
  },

  nodeCreated(node) {
    if (!isOurs(node)) return;
    const panel = new Panel(node);
    panels.set(node, panel);
    for (const event of ["onAdded", "onConnectionsChange"]) after(node, event, refresh);
    for (const widget of node.widgets) after(widget, "callback", refresh);
    const [first] = panel.sliders;
    if (first) {
      // The host waits for this before it reads the sliders, so a run never gets them half moved.
      first.serializeValue = () => refresh().then(() => first.value);
    }
    node.setSize([Math.max(WIDTH, node.size[0]), node.computeSize()[1]]);
  },
});
