// Adding, moving and removing rows. Each is checked afterwards, because a front end that we have not seen may
// treat wires in a new way, and a strength on the wrong file gives a wrong image with no error.
import { app } from "../../../scripts/app.js";
import { undoable } from "../common/nodes.js";
import { DEFAULTS, KINDS } from "./slot.js";
import { copyWires, cutWires, sourceOf } from "./wires.js";

const UNDONE =
  "This version of ComfyUI's front end did not keep every value and wire with its LoRA, so the change was undone. " +
  "Update lora_safe_compile. Until then, disconnect the rows' wires before you move or remove a row.";

const contentOf = (slot) => ({ ...slot.values, sources: KINDS.map((kind) => sourceOf(slot.node, slot.index(kind))) });
const VACANT = { ...DEFAULTS, sources: KINDS.map(() => null) };

/** Whether the slots hold `rows`, and nothing after them. */
function holds({ slots }, rows) {
  const text = (content) => JSON.stringify(content, Object.keys(VACANT));
  return slots.length >= rows.length && slots.every((slot, index) => text(contentOf(slot)) === text(rows[index] ?? VACANT));
}

/** Runs `action` as one step of undo, and takes it back unless it does to the slots what `predict` does to a list. */
async function checked(stack, predict, action) {
  undoable(() => {}); // Whatever came before is a step of its own.
  let before, isRight;
  app.canvas.emitBeforeChange();
  try {
    before = stack.slots.map(contentOf);
    const expected = [...before];
    predict(expected);
    action();
    stack.refresh();
    await undefined; // The editor drops a subgraph's control a moment after its wire has gone.
    isRight = holds(stack, expected);
  } catch (error) {
    console.warn(error);
  }
  app.canvas.emitAfterChange();
  if (isRight) return;
  const { command, toast } = app.extensionManager;
  toast.add({ severity: "error", summary: "The LoRA Stack is as it was", detail: UNDONE });
  if (before && !holds(stack, before)) await command.execute("Comfy.Undo");
}

/**
 * Gives each slot of `chain` but the last the wires of the next one, and the last none. A wire is connected in its new
 * place before it leaves the old one, since a subgraph's input or a Primitive node forgets its value with its last wire.
 */
const passWires = (chain) => chain.forEach((slot, index) => copyWires(chain[index + 1], slot));

function fill(stack, values) {
  for (const [index, slot] of stack.slots.entries()) {
    const file = slot.get("lora");
    slot.values = values[index];
    if (slot.get("lora") !== file) slot.clearError();
  }
}

export function addRow(stack, lora) {
  const index = stack.listed.length;
  const predict = (rows) => rows.splice(index, 1, { ...VACANT, lora });
  return checked(stack, predict, () => (stack.slots[index].values = { lora }));
}

export function moveRow(stack, from, to) {
  const move = (list) => list.splice(to, 0, ...list.splice(from, 1));
  return checked(stack, move, () => {
    const values = stack.slots.map((slot) => slot.values);
    const spare = stack.slots[stack.listed.length];
    const passed = stack.slots.slice(Math.min(from, to), Math.max(from, to) + 1);
    passWires([spare, ...(from < to ? passed : passed.reverse()), spare]);
    move(values);
    fill(stack, values);
  });
}

export function removeRow(stack, index) {
  const remove = (list) => list.splice(index, 1);
  return checked(stack, remove, () => {
    const [values, later] = [stack.slots.map((slot) => slot.values), stack.listed.slice(index)];
    cutWires(later[0]);
    passWires(later);
    remove(values);
    fill(stack, values);
  });
}
