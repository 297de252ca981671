// What our nodes need of the editor, in both of its renderers: the canvas, and Nodes 2.0.
import { api } from "../../../scripts/api.js";
import { app } from "../../../scripts/app.js";
import { el } from "./dom.js";
import { adopt, rereadWidgets, setSurfaces } from "./internals.js";

const ALWAYS = 0;
const WIDGET_GAP = 4;
const OUT_OF_REACH = -1e6;

/** Has `action` run after `owner[hook]`, with the same arguments. */
export function after(owner, hook, action) {
  const original = owner[hook];
  owner[hook] = function (...parameters) {
    const result = original?.apply(this, parameters);
    action(...parameters);
    return result;
  };
}

/** Every node with the id that it has in a prompt, such as `12:5` inside subgraph 12, and whether it would run. */
export function* everyNode(graph = app.rootGraph ?? app.graph, parent = undefined) {
  for (const node of graph.nodes) {
    const id = parent ? `${parent.id}:${node.id}` : String(node.id);
    const entry = { node, id, parent, isActive: parent?.isActive !== false && node.mode === ALWAYS };
    yield entry;
    if (node.isSubgraphNode()) yield* everyNode(node.subgraph, entry);
  }
}

/** The link into the input at `index`, if there is one. A subgraph's node gives `getInputLink` another meaning. */
export const linkInto = (node, index) =>
  (node.graph && index >= 0 && LGraphNode.prototype.getInputLink.call(node, index)) || undefined;

/** Returns a function that has `action` run once, when the editor has dealt with the present event. */
export function soon(action) {
  let timer;
  return () => (timer ??= setTimeout(() => ((timer = undefined), action())));
}

/** Calls `action` whenever the workflow may have changed. The editor's event is late for clicks and typing. */
export function onEdit(action) {
  api.addEventListener("graphChanged", action);
  for (const event of ["click", "input", "change", "keyup"]) document.addEventListener(event, action, true);
}

const refreshers = new WeakMap();
onEdit(soon(() => app.canvas?.graph?.nodes.forEach((node) => refreshers.get(node)?.())));

/** Calls `refresh` after any edit while the node is on show. Other packs set values without telling the node. */
export const keepFresh = (node, refresh) => refreshers.set(node, refresh);

/** Makes what `action` does one step of undo. The editor looks for changes before a click's handler runs. */
export function undoable(action) {
  app.canvas.emitBeforeChange();
  try {
    action();
  } finally {
    app.canvas.emitAfterChange();
  }
}

const shownAs = new WeakMap();
const outOfDate = new WeakSet();

/** Says where a widget shows: `canvas`, `vueNode` (Nodes 2.0) and `panel` are each "shown", "advanced" or "never". */
export function showOn(node, widget, surfaces) {
  const key = JSON.stringify(surfaces);
  if (shownAs.get(widget) === key) return;
  shownAs.set(widget, key);
  outOfDate.add(node);
  setSurfaces(widget, surfaces);
  // The canvas draws a socket beside its widget and takes wires there, even when the widget is not shown.
  if (surfaces.canvas === "never") widget.y = OUT_OF_REACH;
}

/** Shows or hides a widget on the node, and in the Parameters panel. */
export function show(node, widget, onNode, inPanel = false) {
  const surface = (isShown) => (isShown ? "shown" : "never");
  showOn(node, widget, { canvas: surface(onNode), vueNode: surface(onNode), panel: surface(inPanel) });
}

/** Gives the node the height of its content. Nothing in our nodes can use more. */
export function fit(node) {
  if (!node.collapsed) node.setSize([node.size[0], node.computeSize()[1]]);
  if (node.graph) node.arrange();
  node.setDirtyCanvas(true, true);
}

/** Lays the node out again, if a widget has been shown or hidden since the last time. */
export function layOut(node) {
  if (!outOfDate.delete(node)) return;
  rereadWidgets(node);
  fit(node);
}

let panels = 0;
const measuredHeights = new WeakMap();

/**
 * Adds a hidden widget for `content`, which is neither saved nor sent. It is `height` tall, or as tall as its content.
 */
export function addPanel(node, name, content, height) {
  const frame = el("div.lorasafe.ls-panel", { onwheel: zoom }, content);
  // Nodes 2.0 keeps a widget's element while its node's id, its name and its type are the same, as after an undo.
  const type = `lorasafe_${++panels}`;
  const options = { serialize: false, hideInPanel: true, hideOnZoom: false, margin: 0, selectOn: [] };
  const widget = node.addDOMWidget(name, type, frame, options);
  const computeSize = () => [0, height ?? measuredHeights.get(widget) ?? 0];
  Object.assign(widget, { serialize: false, computeLayoutSize: undefined, computeSize });
  adopt(widget);
  show(node, widget, false);
  if (height !== undefined) return widget;

  measuredHeights.set(widget, 0);
  const observer = new ResizeObserver(() => {
    if (!content.offsetHeight || content.offsetHeight === measuredHeights.get(widget)) return;
    measuredHeights.set(widget, content.offsetHeight);
    fit(node);
  });
  after(node, "onAdded", () => observer.observe(content));
  after(node, "onRemoved", () => observer.disconnect());
  if (node.graph) observer.observe(content);
  return widget;
}

/** The height to save. A report that comes or goes must not count as an edit, which would empty the redo list. */
export function savedHeight(node) {
  const measured = node.widgets.filter((widget) => measuredHeights.has(widget) && !widget.hidden);
  return measured.reduce((rest, widget) => rest - measuredHeights.get(widget) - WIDGET_GAP, node.computeSize()[1]);
}

function zoom(event) {
  const list = event.target.closest(".ls-scrolls");
  if (list && list.scrollHeight > list.clientHeight) event.stopPropagation();
  else if (!LiteGraph.vueNodesMode) app.canvas.processMouseWheel(event);
}
