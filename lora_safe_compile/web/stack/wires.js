// The wires of the stack's rows: copying them, saying what they carry, and taking those that are dropped on a row.
import { app } from "../../../scripts/app.js";
import { everyNode, linkInto } from "../common/nodes.js";
import { KINDS } from "./slot.js";

/** Gives each socket of the slot `to` the source that it has in the slot `from`, or none. */
export function copyWires(from, to) {
  const { node } = to;
  for (const kind of KINDS) {
    const [link, index] = [from?.link(kind), to.index(kind)];
    if (link) {
      const { subgraphInput, outputNode } = link.resolve(node.graph);
      if (subgraphInput) subgraphInput.connect(node.inputs[index], node, link.parentId);
      else outputNode.connect(link.origin_slot, node, index, link.parentId);
    } else if (to.isWired(kind)) node.disconnectInput(index);
  }
}

/** Disconnects a slot. A subgraph's input that fed nothing else goes too, or it would look as if it still acted. */
export function cutWires(slot) {
  const { graph } = slot.node;
  const exposed = new Set(KINDS.flatMap((kind) => slot.link(kind)?.resolve(graph).subgraphInput ?? []));
  copyWires(undefined, slot);
  for (const input of exposed) if (!input.isConnected) graph.removeInput(input);
}

/** Where the input at `index` gets its value. For a subgraph's input, that is what each use of the subgraph gives it. */
export function sourceOf(node, index) {
  const link = linkInto(node, index);
  if (!link) return null;
  const { subgraphInput } = link.resolve(node.graph);
  if (!subgraphInput) return [String(link.origin_id), link.origin_slot];
  return [...everyNode()]
    .filter((use) => use.node.subgraph === node.graph)
    .map(({ node: outer }) => [
      subgraphInput.name,
      sourceOf(outer, link.origin_slot) ?? outer.getWidgetFromSlot(outer.inputs[link.origin_slot])?.value,
    ]);
}

/** The slot of each row's element. */
export const dropTargets = new WeakMap();

// A closed row shows no socket, so the editor would give the wire to the first free one of its type, on any row.
function takeDroppedWire({ clientX, clientY }) {
  const connector = app.canvas?.linkConnector;
  if (connector?.state.connectingTo !== "input") return;
  const slot = dropTargets.get(document.elementFromPoint(clientX, clientY)?.closest(".ls-row"));
  if (!slot) return;
  const { node } = slot;
  const inputs = ["strength", ...KINDS].map((kind) => node.inputs[slot.index(kind)]);
  const input = inputs.find((each) => connector.isInputValidDrop(node, each));
  if (!input) return;
  for (const wire of connector.renderLinks) wire.connectToInput(node, input, connector.events);
  connector.reset();
}

window.addEventListener("pointerup", takeDroppedWire, true);
