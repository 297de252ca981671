// Folds away the inputs of TorchCompileModel_LoRASafe that the server calls advanced. Nodes 2.0 does that by itself,
// and the canvas needs a button.
import { app } from "../../scripts/app.js";
import { adopt } from "./common/internals.js";
import { after, keepFresh, layOut, linkInto, showOn, undoable } from "./common/nodes.js";

app.registerExtension({
  name: "lorasafe.compile_node",
  nodeCreated(node) {
    if (node.comfyClass !== "TorchCompileModel_LoRASafe") return;
    for (const widget of node.widgets) adopt(widget);
    const folded = node.widgets.filter((widget) => widget.options.advanced);
    const defaults = new Map(folded.map((widget) => [widget, widget.value]));
    const changed = () => folded.filter((widget) => widget.value !== defaults.get(widget)).length;
    const toggle = () => undoable(() => ((node.showAdvanced = !node.showAdvanced), refresh()));
    const button = node.addWidget("button", "advanced", null, toggle, { serialize: false, canvasOnly: true });
    button.serialize = false;

    const place = (widget, isShown) =>
      showOn(node, widget, { canvas: isShown ? "shown" : "never", vueNode: "advanced", panel: "advanced" });

    function refresh() {
      for (const widget of folded) place(widget, node.showAdvanced || linkInto(node, node.findInputSlot(widget.name)));
      const count = changed() ? ` (${changed()} changed)` : "";
      button.label = `${node.showAdvanced ? "Hide" : "Show"} advanced inputs${count}`;
      layOut(node);
    }

    /** A subgraph copies how a widget shows at the moment when it exposes it. */
    function reveal(name) {
      for (const widget of folded) if (widget.name === name) place(widget, true);
      queueMicrotask(refresh);
    }

    after(node, "onConnectInput", (index) => reveal(node.inputs[index]?.name));
    after(node, "onConnectionsChange", () => queueMicrotask(refresh));
    after(node, "onConfigure", ({ inputs = [] }) => inputs.forEach((input) => input.link == null || reveal(input.name)));
    // A file from before there was a fold must not hide what its author changed. Old layouts are read by now.
    after(node, "onAfterGraphConfigured", () => {
      node.showAdvanced ??= changed() > 0 || undefined;
      refresh();
    });
    keepFresh(node, refresh);
    refresh();
  },
});
