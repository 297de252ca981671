// A row's strength: type it, drag it sideways, or step it with the arrows or the arrow keys.
import { app } from "../../../scripts/app.js";
import { el, iconButton } from "../common/dom.js";
import { undoable } from "../common/nodes.js";
import { STRENGTH_LIMIT, tidy } from "./slot.js";

const [STEP, FINE_STEP, PIXELS_PER_FINE_STEP] = [0.05, 0.01, 2];

/** Two decimals, or all that there are: the row never shows another number than the run uses. */
export function formatted(value) {
  const short = Number(value).toFixed(2);
  return Number(short) === Number(value) ? short : String(value);
}

export class StrengthField {
  constructor(slot) {
    const now = () => Number(slot.get("strength")) || 0;
    const set = (value) => slot.set("strength", Math.max(-STRENGTH_LIMIT, Math.min(STRENGTH_LIMIT, tidy(value))));
    const step = (sign) => (event) => undoable(() => set(now() + sign * (event.shiftKey ? FINE_STEP : STEP)));
    const input = el("input", { inputMode: "decimal", ariaLabel: "Strength", title: "Strength: type, or drag sideways" });
    const [down, up] = [iconButton("angle-left", "Weaker", step(-1)), iconButton("angle-right", "Stronger", step(1))];
    Object.assign(this, { slot, input, element: el("div.ls-strength", {}, down, input, up) });

    let before;
    // Each key counts at once, since Ctrl+Enter queues a prompt without leaving the field.
    input.oninput = () => {
      const typed = Number(input.value.replace(",", ".").trim() || NaN);
      input.ariaInvalid = !(Math.abs(typed) <= STRENGTH_LIMIT);
      this.isTyping = true;
      if (Number.isFinite(typed)) set(typed);
    };
    input.onfocus = () => (before = slot.get("strength"));
    input.onblur = () => undoable(() => this.#settle());
    input.onkeydown = (event) => {
      const sign = { ArrowUp: 1, ArrowDown: -1 }[event.key];
      if (event.key === "Escape") {
        event.stopPropagation(); // The editor would leave the subgraph.
        slot.set("strength", before);
      }
      if (event.key === "Enter" || event.key === "Escape") input.blur();
      if (!sign) return;
      event.preventDefault();
      this.#settle();
      step(sign)(event);
    };
    input.onpointerdown = (down) => {
      if (down.button || document.activeElement === input) return;
      down.preventDefault();
      const start = now();
      let hasMoved = false;
      input.setPointerCapture(down.pointerId);
      app.canvas.emitBeforeChange();
      input.onpointermove = ({ clientX }) => {
        const steps = Math.trunc((clientX - down.clientX) / PIXELS_PER_FINE_STEP);
        if ((hasMoved ||= Math.abs(steps) > 1)) set(start + steps * FINE_STEP);
      };
      input.onlostpointercapture = () => {
        input.onpointermove = input.onlostpointercapture = null;
        app.canvas.emitAfterChange();
        if (hasMoved) return;
        input.focus();
        input.select();
      };
    };
  }

  update() {
    const isWired = this.slot.isWired("strength");
    for (const control of this.element.children) control.disabled = isWired;
    if (!this.isTyping) this.input.value = isWired ? "wired" : formatted(this.slot.get("strength"));
    this.input.style.width = `${Math.max(5, this.input.value.length)}ch`;
  }

  #settle() {
    [this.isTyping, this.input.ariaInvalid] = [false, false];
    this.update();
  }
}
