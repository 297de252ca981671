// All that we need of the front end beyond its hooks and public calls. When a new version breaks a node, start here.
// Nothing else may replace one of its methods or touch a field that starts with an underscore.
import { api } from "../../../scripts/api.js";
import { app } from "../../../scripts/app.js";

/** Has `wrapper(original, ...parameters)` run in place of `owner[method]`. */
function wrap(owner, method, wrapper) {
  const original = owner[method].bind(owner);
  owner[method] = (...parameters) => wrapper(original, ...parameters);
}

/** No hook comes before a node's saved values are handed out by position. */
export const wrapRestoring = (node, wrapper) => wrap(node, "configure", wrapper);

/** No hook sees an API prompt before it is opened. */
export const wrapOpeningPrompt = (wrapper) => wrap(app, "loadApiJson", wrapper);

/** No event says which tab queued a prompt, or why the server refused it. */
export const wrapQueueing = (wrapper) => wrap(api, "queuePrompt", wrapper);

/** The hooks of a change of tab all run before the editor has made the new tab the active one. */
export const afterOpening = (action) => wrap(app, "loadGraphData", (open, ...rest) => open(...rest).finally(action));

/** Has the editor mark another node for a failed run, if `culprit(error)` gives its `{ node_id, node_type }`. */
export function redirectErrors(culprit) {
  api.addEventListener("execution_error", ({ detail }) => Object.assign(detail, culprit(detail)), { capture: true });
}

/** Tells Primitive nodes what a socket takes, where the server has not declared it. */
export function defineSocket(input, definition) {
  // Given the socket itself, the editor would also rebuild a Primitive node that is still being restored.
  window.comfyAPI.widgetInputs?.setWidgetConfig?.({ widget: input.widget }, definition);
}

// The rest is for front ends such as 1.48, whose widgets have no `visibility`.

/** There, Nodes 2.0 goes by the options that a widget was made with, and the Parameters panel by those that it has. */
const nodeOptions = new WeakMap();

/**
 * Readies a widget for `setSurfaces` and `setChoices`. These front ends also give a new widget any state that they have under
 * its id, and forget none between two API prompts, so that one would inherit the other's values.
 */
export function adopt(widget, value = widget.value) {
  if (widget.visibility) return;
  const { options, setNodeId } = widget;
  nodeOptions.set(widget, options);
  widget.options = { ...options };
  const keep = (value) => Object.assign(widget._state ?? {}, { value, options });
  keep(value);
  if (!setNodeId) return;
  widget.setNodeId = (id) => {
    const { value } = widget;
    setNodeId.call(widget, id);
    keep(value);
  };
}

export function setChoices(widget, values) {
  widget.options.values = values;
  if (nodeOptions.has(widget)) nodeOptions.get(widget).values = values;
}

/** Sets the option `surfaces`, or does what comes nearest to it. */
export function setSurfaces(widget, surfaces) {
  if (widget.visibility) {
    widget.options = Object.assign(widget.options, { surfaces });
    widget.hidden = Object.values(surfaces).every((surface) => surface === "never");
  } else {
    widget.hidden = surfaces.canvas === "never";
    nodeOptions.get(widget).hidden = surfaces.vueNode === "never";
    widget.options.hideInPanel = surfaces.panel === "never";
  }
}

/** Has Nodes 2.0 and the Parameters panel read the node's widgets again. Neither watches their options. */
export function rereadWidgets(node) {
  if (node.widgets[0].visibility) return;
  node.widgets.push(node.widgets.pop());
  if (node.selected) app.canvas.onSelectionChange?.(app.canvas.selected_nodes);
}
