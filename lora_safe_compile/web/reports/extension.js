// Puts a report at the foot of each of our nodes.
import { app } from "../../../scripts/app.js";
import { el } from "../common/dom.js";
import { addPanel, after, fit, savedHeight, widgetsChanged } from "../common/nodes.js";
import { everyNode, follow, isOurs, reportFor } from "./runs.js";
import { draw } from "./view.js";

const panels = new WeakMap();
let isPending = false;

function redraw() {
  isPending = false;
  const entries = [...everyNode()];
  const titles = new Map(entries.map(({ node, id }) => [id, `${node.title} #${id}`]));
  // A subgraph that is used twice has one node for both uses.
  for (const [node, uses] of Map.groupBy(entries, ({ node }) => node)) {
    const panel = panels.get(node);
    if (!panel) continue;
    const reports = uses.map(reportFor).filter((report) => report.messages.length);
    const current = reports.filter((report) => !report.old);
    const messages = (current.length ? current : reports)
      .flatMap((report) => report.messages)
      .map((it) => ({ ...it, title: it.source === it.node ? null : (titles.get(it.source) ?? `#${it.source}`) }));
    const old = !current.length && reports[0]?.old;
    const drawn = JSON.stringify([messages, old]);
    if (drawn === panel.drawn) continue;
    panel.drawn = drawn;
    draw(panel.element, messages, old);
    panel.widget.setShown(messages.length > 0);
    widgetsChanged(node);
    fit(node);
  }
}

function redrawSoon() {
  if (!isPending) setTimeout(redraw);
  isPending = true;
}

app.registerExtension({
  name: "lorasafe.reports",
  setup() {
    follow(redrawSoon);
    // A change of tab makes new nodes, and the editor names the active tab only when they are in place.
    const { loadGraphData } = app;
    app.loadGraphData = function (...parameters) {
      return loadGraphData.apply(this, parameters).finally(redrawSoon);
    };
  },
  nodeCreated(node) {
    if (!isOurs(node)) return;
    const element = el("div.ls-report");
    const widget = addPanel(node, "report", element);
    widget.setShown(false);
    panels.set(node, { element, widget, drawn: JSON.stringify([[], undefined]) });
    after(node, "onSerialize", (saved) => node.collapsed || (saved.size[1] = savedHeight(node)));
    // Other packs bypass nodes with no event of the editor's.
    let { mode } = node;
    after(node, "onDrawBackground", () => mode === (mode = node.mode) || redrawSoon());
    after(node, "onWidgetChanged", redrawSoon);
  },
});
