// Wires the panels to the nodes and to the server's events. The nodes work without any of this.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { AdapterPanel } from "./adapter_panel.js";
import { element } from "./dom.js";
import { ReportPanel } from "./report_panel.js";

const WITH_SLIDERS = ["LoadSBAAdapter", "ApplySBAAdapter", "CreateSBAHook", "ExportSBAAsLoRA"];
const WITH_REPORT = [
  "InspectSBAGates", "SaveSBAAdapter", "SBADataset", "TrainSBAAdapter", "MixLoRAsAsSBA", "ExportSBAAsLoRA",
];
const WIDTH = 340; // The default node is too narrow for the labels.

const adapterPanels = new WeakMap();
const reportPanels = new WeakMap();

/** Runs `action` after the object's own handler, if it has one. */
function after(object, name, action) {
  const own = object[name];
  object[name] = function (...args) {
    const result = own?.apply(this, args);
    action(...args);
    return result;
  };
}

/** An id such as "4:7" is node 7 inside the subgraph that node 4 stands for. */
function nodeById(id) {
  let node = { subgraph: app.rootGraph ?? app.graph };
  for (const part of String(id).split(":")) node = node?.subgraph?.getNodeById(part);
  return node;
}

/** The name of the node's own file, or that of the Load node that feeds it. */
function fileOf(node) {
  const slot = node.findInputSlot("adapter");
  const source = slot >= 0 && node.graph ? node.getInputNode(slot) : node;
  return source?.widgets?.find((widget) => widget.name === "adapter_name")?.value;
}

async function refresh(node) {
  const name = fileOf(node);
  const panel = adapterPanels.get(node);
  if (!name) return panel.show(panel.fromRun);
  const response = await api.fetchApi(`/sba/adapter?${new URLSearchParams({ name })}`);
  const facts = await response.json();
  if (name !== fileOf(node)) return; // Another file was chosen meanwhile.
  panel.show(facts);
  for (const next of node.getOutputNodes(1) ?? []) if (adapterPanels.has(next)) refresh(next);
}

function addAdapterPanel(node) {
  const panel = new AdapterPanel(node);
  adapterPanels.set(node, panel);
  // A node is added, configured and linked in one go. One request after all that is enough.
  let timer;
  const soon = () => {
    clearTimeout(timer);
    timer = setTimeout(() => refresh(node));
  };
  for (const event of ["onAdded", "onConfigure", "onConnectionsChange", "refreshComboInNode"]) {
    after(node, event, soon);
  }
  for (const widget of node.widgets) {
    after(widget, "callback", widget.name === "adapter_name" ? soon : () => panel.plot());
  }
  after(node, "onExecuted", (output) => {
    panel.fromRun = output?.sba_adapter?.[0];
    if (panel.fromRun) panel.show(panel.fromRun);
  });
}

function addReportPanel(node) {
  const panel = new ReportPanel(node);
  reportPanels.set(node, panel);
  after(node, "onExecuted", (output) => {
    if (output?.sba_text) panel.showText(output.sba_text);
    if (output?.sba_training) panel.showTraining(output.sba_training[0]);
  });
}

app.registerExtension({
  name: "sba",

  setup() {
    const href = new URL("sba.css", import.meta.url).href;
    document.head.append(element("link", { rel: "stylesheet", href }));
    api.addEventListener("sba.gates", ({ detail }) => {
      const panel = adapterPanels.get(nodeById(detail.node));
      if (!panel) return;
      panel.fromRun = detail.facts;
      panel.show(detail.facts);
    });
    api.addEventListener("sba.training", ({ detail }) => {
      reportPanels.get(nodeById(detail.node))?.showTraining(detail);
    });
  },

  nodeCreated(node) {
    if (WITH_SLIDERS.includes(node.comfyClass)) addAdapterPanel(node);
    if (WITH_REPORT.includes(node.comfyClass)) addReportPanel(node);
    if (adapterPanels.has(node) || reportPanels.has(node)) {
      node.setSize([Math.max(WIDTH, node.size[0]), node.computeSize()[1]]);
    }
  },
});
