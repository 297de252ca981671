// The slots of one LoRAStack_LoRASafe: growing, showing, saving and restoring them.
// Slots are added and hidden but never taken away, so a socket's index, which wires go by, is the same in every copy.
import { adopt, wrapRestoring } from "../common/internals.js";
import { after, fit, keepFresh, layOut, show } from "../common/nodes.js";
import { Row } from "./row.js";
import { DEFAULTS, Slot, parseName } from "./slot.js";

/** The node property with each slot's further controls. Among the widgets' values they would be read as slots. */
const CONTROLS = "slot_controls";
const DECLARED = 8;

export class Stack {
  slots = [];
  rows = [];
  #isPending = false;
  /** The widgets that belong to no slot, such as `on_mismatch`, each with its default. */
  #settings;

  constructor(node) {
    this.node = node;
    /** What a slot's file may be, which includes none. */
    this.files = node.widgets.find((widget) => widget.name === "lora_1").options.values;
    const settings = node.widgets.filter((widget) => widget.serialize !== false && !parseName(widget.name).length);
    this.#settings = new Map(settings.map((widget) => [widget, widget.value]));
    for (const widget of settings) adopt(widget);
    this.grow(DECLARED);
    after(node, "onConnectInput", (index) => this.#reveal(node.inputs[index]?.name));
    after(node, "onConnectionsChange", () => this.changed());
    after(node, "onSerialize", (saved) => this.#save(saved));
    wrapRestoring(node, (configure, saved) => this.#restore(saved, configure));
    keepFresh(node, () => this.refresh());
    this.refresh();
  }

  /** The slots up to the last one in use. The one after them is the spare, which the row "Add LoRA" fills. */
  get listed() {
    return this.slots.slice(0, this.slots.findLastIndex((slot) => slot.isUsed) + 1);
  }

  grow(count) {
    const { node } = this;
    if (this.slots.length >= count) return;
    // The editor goes through all of a node's widgets, twice over, for each new one. So they are set aside meanwhile.
    const widgets = node.widgets.splice(0);
    while (this.slots.length < count) {
      const slot = new Slot(this, this.slots.length + 1, widgets);
      this.slots.push(slot);
      this.rows.push(new Row(slot));
      node.widgets.splice(0);
    }
    const rows = this.rows.flatMap(({ slot, line, more }) => [line, ...Object.values(slot.widgets), more]);
    node.widgets.push(...new Set([...this.#settings.keys(), ...rows, ...widgets]));
  }

  changed() {
    if (this.#isPending) return;
    this.#isPending = true;
    queueMicrotask(() => {
      this.#isPending = false;
      this.refresh();
    });
  }

  refresh() {
    const count = this.listed.length;
    this.grow(count + 1);
    for (const [index, row] of this.rows.entries()) row.update(index <= count, index === count);
    layOut(this.node);
  }

  /** Shows a control that is about to be wired. A subgraph copies how a widget shows at the moment when it exposes it. */
  #reveal(name) {
    const [kind, number] = parseName(name);
    if (kind) show(this.node, this.slots[number - 1].widgets[kind], true, true);
    this.changed();
  }

  /**
   * The values are `on_mismatch`, then a file and a strength for each slot, as every release has saved them. All else
   * is a property, where it is not at its default.
   */
  #save(saved) {
    const [[first], ...later] = this.#settings;
    const [controls, properties] = [{}, { ...saved.properties }];
    saved.widgets_values = [first.value];
    delete saved.widgets_values_named;
    for (const slot of this.slots) {
      const { lora, strength, ...rest } = slot.values;
      saved.widgets_values.push(lora, strength);
      const set = Object.entries(rest).filter(([name, value]) => value !== DEFAULTS[name]);
      if (set.length) controls[slot.number] = Object.fromEntries(set);
    }
    if (Object.keys(controls).length) properties[CONTROLS] = controls;
    for (const [{ name, value }, usual] of later) if (value !== usual) properties[name] = value;
    saved.properties = properties;
  }

  #restore({ widgets_values: values, widgets_values_named: _, ...saved }, configure) {
    const [first, ...pairs] = values ?? [];
    const { [CONTROLS]: controls, ...properties } = saved.properties ?? {};
    const inputs = saved.inputs ?? [];
    this.grow(Math.max(Math.floor(pairs.length / 2), ...inputs.map((input) => parseName(input.name)[1] ?? 0)));
    for (const [index, [widget, usual]] of [...this.#settings].entries()) {
      widget.value = (index ? properties[widget.name] : first) ?? usual;
      delete properties[widget.name];
    }
    configure({ ...saved, properties, widgets_values: [] });
    for (const [index, slot] of this.slots.entries()) {
      slot.values = { ...controls?.[slot.number], lora: pairs[2 * index], strength: pairs[2 * index + 1] };
      slot.defineSockets();
    }
    this.refresh();
    fit(this.node);
    // The graph's wires are not in place yet.
    for (const input of inputs) if (input.link != null) this.#reveal(input.name);
  }
}
