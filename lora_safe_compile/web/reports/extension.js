// Puts a report at the foot of each of our nodes.
import { app } from "../../../scripts/app.js";
import { el } from "../common/dom.js";
import { afterOpening } from "../common/internals.js";
import { addPanel, after, everyNode, layOut, onEdit, savedHeight, show, soon } from "../common/nodes.js";
import { describeInputs } from "./inputs.js";
import { follow, isOurs, reportFor } from "./runs.js";
import { draw } from "./view.js";

const panels = new WeakMap();
const redrawSoon = soon(redraw);

function redraw() {
  let inputs;
  const now = () => (inputs ??= describeInputs());
  const entries = [...everyNode()];
  const titles = new Map(entries.map(({ node, id }) => [id, `${node.title} #${id}`]));
  // A subgraph that is used twice has one node for both uses.
  for (const [node, uses] of Map.groupBy(entries, ({ node }) => node)) {
    const panel = panels.get(node);
    if (!panel) continue;
    const reports = uses.map((use) => reportFor(use, now)).filter((report) => report.messages.length);
    const current = reports.filter((report) => !report.old);
    const messages = (current.length ? current : reports)
      .flatMap((report) => report.messages)
      .map((it) => ({ ...it, title: it.source === it.node ? null : (titles.get(it.source) ?? `#${it.source}`) }));
    const old = !current.length && reports[0]?.old;
    const drawn = JSON.stringify([messages, old]);
    if (drawn === panel.drawn) continue;
    panel.drawn = drawn;
    draw(panel.element, messages, old);
    show(node, panel.widget, messages.length > 0);
    layOut(node);
  }
}

app.registerExtension({
  name: "lorasafe.reports",
  setup() {
    follow(redrawSoon);
    onEdit(redrawSoon);
    afterOpening(redrawSoon);
  },
  nodeCreated(node) {
    if (!isOurs(node)) return;
    const element = el("div.ls-report");
    const widget = addPanel(node, "report", element);
    panels.set(node, { element, widget, drawn: JSON.stringify([[], undefined]) });
    after(node, "onSerialize", (saved) => node.collapsed || (saved.size[1] = savedHeight(node)));
    // Other packs bypass nodes with no event of the editor's.
    let { mode } = node;
    after(node, "onDrawBackground", () => mode === (mode = node.mode) || redrawSoon());
    after(node, "onWidgetChanged", redrawSoon);
  },
});
