// Keeps the panels' changes to the graph in the right step of the host's undo.
// A change that a panel makes in answer to an undo must not become a step, or undo never gets past it.
import { app } from "../../scripts/app.js";

const tracker = () => app.extensionManager.workflow.activeWorkflow?.changeTracker;
const snapshot = () => JSON.parse(JSON.stringify(app.rootGraph.serialize()));

/** For what the user asked for. */
export function asOneStep(change) {
  app.canvas.emitBeforeChange();
  change();
  app.canvas.emitAfterChange();
}

/** For what follows from the user's last change, and is undone with it. */
export function withLastStep(change) {
  const steps = tracker();
  const recorded = steps?.constructor.graphEqual(steps.activeState, snapshot());
  change();
  if (recorded) steps.activeState = snapshot(); // Otherwise the host is about to record both.
}

/** Nodes 2.0 records no step when a slider is let go, and so tells nobody of the change. */
export function recordDrags() {
  const letGo = ({ target }) => target.closest?.('[aria-label^="basis_"]') && asOneStep(() => {});
  document.addEventListener("pointerup", letGo, true);
}

/** For a node that has grown or shrunk with its panel. */
export function forgetResize(node) {
  const state = tracker()?.activeState;
  const graphs = [state, ...(state?.definitions?.subgraphs ?? [])];
  const graph = graphs.find((each) => each && each.id === node.graph?.id);
  const recorded = graph?.nodes.find((each) => String(each.id) === String(node.id));
  if (recorded) recorded.size = [recorded.size[0], node.size[1]];
}
