// What feeds each node, through any subgraphs, so that a report can tell when it is out of date.
import { everyNode, linkInto } from "../common/nodes.js";

/** A seed usually changes by itself as soon as a prompt is queued, and no report depends on it. */
const matters = ({ name }) => !/seed$/.test(name);

/** `{ id, output }` of the node that `link` comes from, or the `{ value }` that a subgraph's control gives it. */
function origin(link, graph, parent) {
  if (link.originIsIoNode) {
    const outer = linkInto(parent.node, link.origin_slot);
    if (outer) return origin(outer, parent.node.graph, parent.parent);
    return { value: parent.node.getWidgetFromSlot(parent.node.inputs[link.origin_slot])?.value };
  }
  const node = graph.getNodeById(link.origin_id);
  const id = parent ? `${parent.id}:${link.origin_id}` : String(link.origin_id);
  const inner = node?.isSubgraphNode() && node.subgraph.outputs[link.origin_slot]?.getLinks()[0];
  return inner ? origin(inner, node.subgraph, { node, id, parent }) : { id, output: link.origin_slot };
}

/** By the id that a node has in a prompt: its values and wires as `text`, and the ids of its `sources`. */
export function describeInputs() {
  const described = new Map();
  for (const { node, id, parent, isActive } of everyNode()) {
    const inputs = {};
    for (const { name, value, options } of (node.widgets ?? []).filter(matters)) {
      if (options?.serialize !== false && typeof value !== "object") inputs[name] = { value };
    }
    for (const [index, input] of node.inputs.entries()) {
      const link = matters(input) && linkInto(node, index);
      if (link) inputs[input.name] = origin(link, node.graph, parent);
    }
    const sources = Object.values(inputs).flatMap((input) => input.id ?? []);
    described.set(id, { text: JSON.stringify([node.type, node.mode, isActive, inputs]), sources });
  }
  return described;
}

/** Whether anything differs between two descriptions, on the nodes `ids` or before them. */
export function haveChanged(ids, then, now) {
  const seen = new Set(ids);
  for (const id of seen) {
    if (then.get(id)?.text !== now.get(id)?.text) return true;
    for (const source of then.get(id)?.sources ?? []) seen.add(source);
  }
  return false;
}
