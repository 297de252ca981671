// Gives every LoRAStack_LoRASafe its rows.
import { app } from "../../../scripts/app.js";
import { wrapOpeningPrompt } from "../common/internals.js";
import { after } from "../common/nodes.js";
import { forgetDescriptions } from "./files.js";
import { parseName } from "./slot.js";
import { Stack } from "./stack.js";

const NODE = "LoRAStack_LoRASafe";
const MOST_EMPTY_ROWS = 32;

/** While an API prompt is being opened: how many slots each stack needs, by node id. */
let needed = new Map();

/** An API prompt may number its slots 10, 200, 3000. Only their order matters, so wide gaps are closed. */
function withoutWideGaps(inputs) {
  const numbers = [...new Set(Object.keys(inputs).flatMap((name) => parseName(name)[1] ?? []))].sort((a, b) => a - b);
  const last = numbers.at(-1) ?? 0;
  if (last - numbers.length <= MOST_EMPTY_ROWS) return [inputs, last];
  const renamed = Object.entries(inputs).map(([name, value]) => {
    const [kind, number] = parseName(name);
    return [kind ? `${kind}_${numbers.indexOf(number) + 1}` : name, value];
  });
  return [Object.fromEntries(renamed), numbers.length];
}

app.registerExtension({
  name: "lorasafe.stack",
  setup() {
    // The editor drops an API prompt's value if the node has no widget of that name yet.
    wrapOpeningPrompt((open, given, ...rest) => {
      const prompt = { ...given };
      needed = new Map();
      for (const [id, node] of Object.entries(given).filter(([, node]) => node?.class_type === NODE)) {
        const [inputs, count] = withoutWideGaps(node.inputs ?? {});
        prompt[id] = { ...node, inputs };
        needed.set(id, count).set(id.replaceAll(":", "_"), count); // Newer editors rename a subgraph's nodes so.
      }
      return open(prompt, ...rest);
    });
  },
  nodeCreated(node) {
    if (node.comfyClass !== NODE) return;
    const stack = new Stack(node);
    node.setSize([420, node.size[1]]);
    after(node, "onAdded", () => {
      stack.grow(needed.get(String(node.id)) ?? 0);
      needed.delete(String(node.id));
      stack.changed();
    });
    after(node, "refreshComboInNode", (definitions) => {
      forgetDescriptions();
      stack.files = definitions[NODE].input.optional.lora_1[0];
      for (const row of stack.rows) row.forgetDescription();
      for (const slot of stack.slots) slot.defineSockets();
      stack.changed();
    });
  },
});
