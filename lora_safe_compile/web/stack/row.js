// What a slot looks like: one line, then its open or wired controls, then a panel about its file. A frame joins them.
import { app } from "../../../scripts/app.js";
import { el, iconButton } from "../common/dom.js";
import { addPanel, show, undoable } from "../common/nodes.js";
import { addRow, moveRow, removeRow } from "./edits.js";
import { EMPTY, describe, factsOf, split } from "./files.js";
import { openPicker } from "./picker.js";
import { DEFAULTS, FOLDED, KINDS, tidy } from "./slot.js";
import { StrengthField, formatted } from "./strength.js";
import { dropTargets } from "./wires.js";

/** As `--ls-row` in style.css. */
const ROW_HEIGHT = 36;
const KEPT_LETTERS = 12;

const percent = (part) => tidy(100 * part);

/** A few words, and a tooltip, for each further control that is set. */
function chipsOf(slot) {
  const shown = (kind, format) => (slot.isWired(kind) ? "wired" : format(slot.get(kind)));
  const isRangeWired = slot.isWired("start") || slot.isWired("end");
  const range = isRangeWired ? "range wired" : `${percent(slot.get("start"))}–${percent(slot.get("end"))}%`;
  return [
    slot.isSet("clip_strength") && [`CLIP ${shown("clip_strength", formatted)}`, "The strength for the text encoders"],
    (slot.isSet("start") || slot.isSet("end")) && [range, "The part of sampling in which it acts"],
    slot.isSet("blocks") && ["blocks", shown("blocks", String)],
  ].filter(Boolean);
}

async function copy(text) {
  const { toast } = app.extensionManager;
  try {
    await navigator.clipboard.writeText(text);
    toast.add({ severity: "success", summary: "Copied", life: 1200 });
  } catch {
    // Browsers keep the clipboard from a page that another computer serves without https.
    window.prompt("Copy the trigger words:", text);
  }
}

export class Row {
  #description = {};
  #described;
  #drawn;

  constructor(slot) {
    const { stack, node, number } = slot;
    const index = number - 1;
    const edit = (action) => () => undoable(() => (action(), stack.refresh()));
    Object.assign(this, { slot, stack, index, edit, strength: new StrengthField(slot) });

    this.grip = el("button.ls-grip", { title: "Drag to reorder, or use the arrow keys" }, String(number));
    this.grip.onpointerdown = (event) => event.button || this.#drag(event);
    this.grip.onkeydown = (event) => {
      const step = { ArrowUp: -1, ArrowDown: 1 }[event.key];
      if (step && this.#moveTo(index + step)) stack.rows[index + step].grip.focus();
    };
    this.switch = el("button.ls-switch", { role: "switch", onclick: edit(() => this.#flip()) });
    this.name = el("span.ls-name");
    this.facts = el("span.ls-facts");
    this.file = el("button.ls-file", { onclick: () => this.#pick() }, this.name, this.facts);
    this.fold = iconButton("chevron-down", "More controls", edit(() => (slot.open = !slot.open)));
    // The second click of a double click would hit the row that has moved up.
    const remove = iconButton("times", "Remove", (event) => event.detail > 1 || removeRow(stack, index));
    this.element = el("div.ls-row", {}, this.grip, this.switch, this.file, this.strength.element, this.fold, remove);
    this.element.dataset.slot = number;
    dropTargets.set(this.element, slot);
    this.panel = el("div.ls-more");
    this.line = addPanel(node, `row_${number}`, this.element, ROW_HEIGHT);
    this.more = addPanel(node, `more_${number}`, this.panel);
  }

  update(isShown, isSpare) {
    const { slot, element, panel } = this;
    const lines = slot.arrange(isShown, isSpare);
    show(slot.node, this.line, isShown);
    show(slot.node, this.more, lines > 0);
    this.isSpare = isSpare;
    if (!isShown) return;
    element.classList.toggle("ls-spare", isSpare);
    element.classList.toggle("ls-framed", lines > 0);
    for (const end of [element, panel]) end.style.setProperty("--ls-lines", lines);
    if (isSpare) return this.#drawSpare();
    const file = slot.isWired("lora") ? EMPTY : String(slot.get("lora") || EMPTY);
    this.#describe(file);
    // Drawing again would replace a button in the middle of a click, or lose a selection.
    const state = JSON.stringify([slot.values, KINDS.map(slot.isWired), this.#description]);
    if (state === this.#drawn) return;
    this.#drawn = state;
    this.#draw(file);
    if (slot.open) this.#drawPanel();
    else panel.replaceChildren();
  }

  forgetDescription() {
    this.#described = undefined;
  }

  #drawSpare() {
    const filled = this.stack.listed.filter((slot) => slot.isUsed);
    const on = filled.filter((slot) => slot.isOn).length;
    this.#drawn = undefined;
    this.element.classList.remove("ls-off");
    this.name.textContent = "+ Add LoRA";
    this.facts.textContent = filled.length > 1 ? `${on} of ${filled.length} on` : "";
    Object.assign(this.file, { title: "", disabled: false });
    this.#drawSwitch(on === filled.length || (on ? "mixed" : false), "Turn all on or off", filled.length < 2);
  }

  #drawSwitch(state, label, disabled) {
    Object.assign(this.switch, { ariaChecked: state, ariaLabel: label, title: label, disabled });
  }

  #draw(file) {
    const { slot } = this;
    const [folder, name] = split(file);
    const { problem } = this.#description;
    const facts = problem ?? [factsOf(this.#description), folder].filter(Boolean).join(" · ");
    const chips = chipsOf(slot).map(([text, title]) => el("span.ls-chip", { title }, text));
    const title = slot.isWired("lora") ? "The file comes by wire" : file === EMPTY ? "Choose a LoRA…" : name;
    // Long names often differ only at the end, as in high_noise and low_noise, so it is the middle that gives way.
    const letters = [...title];
    const end = letters.splice(-KEPT_LETTERS).join("");
    this.name.replaceChildren(el("span", {}, letters.join("")), end);
    this.facts.replaceChildren(...chips, el(problem && slot.isOn ? "span.ls-problem" : "span", {}, facts));
    this.file.title = file === EMPTY ? "" : `${file}\n${facts}`;
    this.file.disabled = slot.isWired("lora");
    this.fold.ariaExpanded = slot.open;
    this.element.classList.toggle("ls-off", !slot.isOn || !slot.isUsed);
    this.#drawSwitch(slot.isWired("enabled") ? "mixed" : slot.isOn, "On or off", slot.isWired("enabled"));
    this.strength.update();
  }

  #drawPanel() {
    const { slot, edit } = this;
    const { problem, made_for, rank, trigger_words: words = [] } = this.#description;
    const follows = !slot.isSet("clip_strength");
    const separate = () => (slot.values = { ...slot.values, clip_strength: Number(slot.get("strength")) });
    const fact = (label, ...value) => value[0] && [el("dt", {}, label), el("dd", {}, ...value)];
    const word = (text) => el("button.ls-word", { title: "Copy", onclick: () => copy(text) }, text);
    const copyAll = words.length > 1 && iconButton("copy", "Copy all trigger words", () => copy(words.join(", ")));
    const reset = () => (slot.values = { ...slot.values, ...Object.fromEntries(FOLDED.map((it) => [it, DEFAULTS[it]])) });
    const action = (label, title, run, disabled) => el("button.ls-action", { title, disabled, onclick: edit(run) }, label);
    this.panel.replaceChildren(
      el(
        "dl.ls-scrolls",
        {},
        fact("CLIP", follows && "Follows the strength"),
        fact("File", this.#described !== EMPTY && this.#described),
        fact("Problem", problem),
        fact("Made for", made_for),
        fact("Rank", rank && String(rank)),
        fact("Triggers", ...words.map(word), copyAll),
      ),
      el(
        "div.ls-actions",
        {},
        follows && action("Set CLIP strength", "Give the text encoders a strength of their own", separate),
        action("Reset", "Clear the CLIP strength, the range and the block weights", reset, !FOLDED.some(slot.isSet)),
        action(slot.sockets ? "Fewer sockets" : "All sockets", "To wire the file or the switch", () => {
          slot.sockets = !slot.sockets;
        }),
      ),
    );
  }

  async #describe(file) {
    if (file === this.#described) return;
    [this.#described, this.#description] = [file, {}];
    if (file === EMPTY) return;
    const description = await describe(file);
    if (file !== this.#described) return;
    this.#description = description;
    this.stack.changed();
  }

  #flip() {
    const slots = this.isSpare ? this.stack.listed.filter((slot) => slot.isUsed) : [this.slot];
    const turnOn = !slots.every((slot) => slot.isOn);
    for (const slot of slots) slot.set("enabled", turnOn);
  }

  #pick() {
    const { slot, stack, isSpare } = this;
    openPicker(this.file, {
      files: stack.files.filter((file) => file !== EMPTY),
      inUse: () => stack.slots.map((each) => each.get("lora")),
      several: isSpare,
      pick: (file) => (isSpare ? addRow(stack, file) : this.edit(() => slot.set("lora", file))()),
    });
  }

  #moveTo(index) {
    const canMove = index !== this.index && index >= 0 && index < this.stack.listed.length;
    if (canMove) moveRow(this.stack, this.index, index);
    return canMove;
  }

  #drag(down) {
    const { grip, element } = this;
    const rows = this.stack.rows.slice(0, this.stack.listed.length).map((row) => row.element);
    const tops = rows.map((row) => row.getBoundingClientRect().top);
    let target = this.index;
    const mark = (place) => rows.forEach((row, index) => (row.dataset.drop = index === target ? place : ""));
    grip.setPointerCapture(down.pointerId);
    element.classList.add("ls-dragged");
    grip.onpointermove = ({ clientY }) => {
      target = Math.max(0, tops.findLastIndex((top) => top <= clientY));
      mark(target < this.index ? "above" : target > this.index ? "below" : "");
    };
    grip.onpointerup = () => this.#moveTo(target);
    grip.onlostpointercapture = () => {
      grip.onpointermove = grip.onpointerup = null;
      element.classList.remove("ls-dragged");
      mark("");
    };
  }
}
