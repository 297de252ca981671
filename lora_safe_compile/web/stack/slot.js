// One slot of the stack. Each control is an ordinary widget with a socket, named as the server's input, so that
// prompts, wires, subgraphs and the Parameters panel need nothing from us. The row only shows and sets them.
import { app } from "../../../scripts/app.js";
import { adopt, defineSocket, setChoices } from "../common/internals.js";
import { linkInto, show } from "../common/nodes.js";
import { EMPTY } from "./files.js";

export const STRENGTH_LIMIT = 100;
const STRENGTH = { min: -STRENGTH_LIMIT, max: STRENGTH_LIMIT, step: 0.1, step2: 0.01, precision: 2 };
const PART = { min: 0, max: 1, step: 0.1, step2: 0.01, precision: 3 };
const WIDGET_TYPES = { COMBO: "combo", FLOAT: "number", BOOLEAN: "toggle", STRING: "text" };

/** Each control's socket type, default, widget options and tooltip. With no CLIP strength, the strength is used. */
const CONTROLS = {
  lora: ["COMBO", EMPTY, {}, "A file in models/loras."],
  strength: ["FLOAT", 1, STRENGTH, "1 is as trained; 0 skips the file."],
  enabled: ["BOOLEAN", true, {}, "Off: the file is not read, and need not exist."],
  clip_strength: ["FLOAT", null, STRENGTH, "The strength for the text encoders."],
  start: ["FLOAT", 0, PART, "The part of sampling, from 0 to 1, at which the LoRA starts to act."],
  end: ["FLOAT", 1, PART, "The part of sampling, from 0 to 1, at which the LoRA stops acting."],
  blocks: ["STRING", "", {}, "Multipliers by block, such as double_blocks.0-7=0.5, single_blocks=0."],
};
export const KINDS = Object.keys(CONTROLS);
export const FOLDED = ["clip_strength", "start", "end", "blocks"];
export const DEFAULTS = { open: false, sockets: false };
for (const kind of KINDS) DEFAULTS[kind] = CONTROLS[kind][1];

/** What a control's widget holds while the control is at its default. */
const resting = (kind) => DEFAULTS[kind] ?? 1;

/** The control and the slot's number in an input's name, or nothing. */
export function parseName(name) {
  const [, kind, number] = /^(.+)_([1-9]\d*)$/.exec(name) ?? [];
  return KINDS.includes(kind) ? [kind, Number(number)] : [];
}

/** Steps of 0.01 add up to numbers such as 0.30000000000000004. Digits that someone has typed stay. */
export const tidy = (value) => (typeof value === "number" ? Number(value.toFixed(10)) : value);

export class Slot {
  widgets = {};
  /** Whether the row shows its further controls, and whether also the sockets of its file and its switch. */
  open = false;
  sockets = false;
  #hasClipStrength = false;
  #indices = {};
  #offered = [];

  /** `existing` are the node's widgets, among which the server has declared some of this slot's. */
  constructor(stack, number, existing) {
    Object.assign(this, { stack, number, node: stack.node });
    for (const kind of KINDS) {
      const declared = existing.find((widget) => widget.name === this.name(kind));
      this.#adopt(kind, declared ?? this.#create(kind));
    }
    this.defineSockets();
  }

  name = (kind) => `${kind}_${this.number}`;
  link = (kind) => linkInto(this.node, this.index(kind));
  isWired = (kind) => Boolean(this.link(kind));
  isSet = (kind) => this.get(kind) !== DEFAULTS[kind] || this.isWired(kind);

  /** The position of a control's socket among the node's inputs. */
  index(kind) {
    const name = this.name(kind);
    if (this.node.inputs[this.#indices[kind]]?.name !== name) this.#indices[kind] = this.node.findInputSlot(name);
    return this.#indices[kind];
  }

  get isUsed() {
    return this.get("lora") !== EMPTY || KINDS.some(this.isWired);
  }

  /** API prompts may spell the switch as text or as a number. */
  get isOn() {
    return this.isWired("enabled") || !/^(false|0)$/i.test(this.get("enabled"));
  }

  get(kind) {
    const { value } = this.widgets[kind];
    return kind === "clip_strength" && !this.#hasClipStrength && value === resting(kind) ? null : value;
  }

  /** As if the user had set the widget, which also clears the editor's error on it. */
  set(kind, value) {
    this.widgets[kind].setValue(value, { node: this.node, canvas: app.canvas });
  }

  get values() {
    const controls = Object.fromEntries(KINDS.map((kind) => [kind, this.get(kind)]));
    return { ...controls, open: this.open, sockets: this.sockets };
  }

  set values(given) {
    const values = { ...DEFAULTS, ...given };
    for (const kind of KINDS) this.widgets[kind].value = values[kind] ?? resting(kind);
    this.#hasClipStrength = values.clip_strength != null;
    [this.open, this.sockets] = [values.open, values.sockets];
  }

  /** Takes away the editor's complaint about this slot's file. */
  clearError() {
    const { lora } = this.widgets;
    this.node.onWidgetChanged?.(lora.name, lora.value, lora.value, lora);
  }

  /** Shows each control where it belongs, and returns how many are on the node, under the row. */
  arrange(isShown, isSpare) {
    const isRow = isShown && !isSpare;
    const isAsked = (kind) =>
      kind === "clip_strength" ? this.isSet(kind) : this.sockets || (kind !== "lora" && kind !== "enabled");
    let count = 0;
    for (const kind of KINDS) {
      const onNode = isRow && (this.isWired(kind) || (this.open && isAsked(kind)));
      const inPanel = isRow ? onNode || !FOLDED.includes(kind) || this.isSet(kind) : isShown && kind === "lora";
      show(this.node, this.widgets[kind], onNode, inPanel);
      count += onNode;
    }
    this.#offerFiles();
    return count;
  }

  defineSockets() {
    for (const [kind, [type, , { min, max, precision }]] of Object.entries(CONTROLS)) {
      const step = precision && 1 / 10 ** precision;
      const definition = [type === "COMBO" ? this.stack.files : type, { default: resting(kind), min, max, step }];
      defineSocket(this.node.inputs[this.index(kind)], definition);
    }
  }

  /** The editor asks for any file that is not among a widget's choices. A row that is off needs none. */
  #offerFiles() {
    const [{ files }, file] = [this.stack, this.get("lora")];
    const isSkipped = !this.isOn || (this.get("strength") === 0 && !this.get("clip_strength") && !this.isWired("strength"));
    const excused = isSkipped && !files.includes(file) ? file : undefined;
    if (this.#offered[0] === files && this.#offered[1] === excused) return;
    this.#offered = [files, excused];
    setChoices(this.widgets.lora, excused ? [...files, excused] : files);
    if (excused) this.clearError();
  }

  #create(kind) {
    const [type, , options] = CONTROLS[kind];
    const [name, { node, stack }] = [this.name(kind), this];
    const own = type === "COMBO" ? { values: stack.files } : { ...options };
    const widget = node.addCustomWidget({ type: WIDGET_TYPES[type], name, value: resting(kind), options: own, y: 0 });
    node.addInput(name, type, { shape: node.inputs[node.findInputSlot("lora_1")].shape, widget: { name } });
    return widget;
  }

  #adopt(kind, widget) {
    this.widgets[kind] = widget;
    adopt(widget, resting(kind));
    show(this.node, widget, false);
    widget.tooltip = CONTROLS[kind][3];
    // This replaces the editor's own callback, which would round an API prompt's 0.125 to 0.13.
    widget.callback = () => {
      widget.value = tidy(widget.value);
      if (kind === "clip_strength") this.#hasClipStrength = true;
      this.stack.changed();
    };
    if (kind !== "lora" && kind !== "strength") {
      widget.serializeValue = () => (this.isSet(kind) ? widget.value : undefined);
    }
  }
}
