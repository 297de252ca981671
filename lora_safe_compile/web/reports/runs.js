// Which reports belong on which node. A node's id means nothing outside its workflow, so each prompt is remembered
// with the tab that queued it, and with the inputs that its nodes had.
import { api } from "../../../scripts/api.js";
import { app } from "../../../scripts/app.js";
import { redirectErrors, wrapQueueing } from "../common/internals.js";
import { everyNode } from "../common/nodes.js";
import { describeInputs, haveChanged } from "./inputs.js";
import { STOPPED } from "./view.js";

const KEPT = 64;

/** By prompt id: `{ tab, inputs, order, messages }`. Events can arrive before the answer that names the prompt. */
const runs = new Map();
let started = 0;

export const isOurs = (node) => node.comfyClass?.endsWith("_LoRASafe");
const activeTab = () => app.extensionManager.workflow.activeWorkflow;

function runOf(promptId) {
  if (!runs.has(promptId)) runs.set(promptId, { messages: new Map() });
  return runs.get(promptId);
}

/** The newest messages for a node of the active tab, and why they are old if they are. `now()` describes the inputs. */
export function reportFor({ id, isActive }, now) {
  const tab = activeTab();
  const newestFirst = [...runs.values()].filter((run) => run.tab === tab && run.order).sort((a, b) => b.order - a.order);
  for (const run of newestFirst) {
    const messages = [...run.messages.values()].filter((message) => message.node === id);
    if (!messages.length) continue;
    if (!isActive) return { messages, old: "this node is off now" };
    if (run !== newestFirst[0]) return { messages, old: "from an earlier run" };
    const reporters = [id, ...messages.map((message) => message.source)];
    return { messages, old: haveChanged(reporters, run.inputs, now()) && "inputs have changed since" };
  }
  return { messages: [] };
}

function start(run) {
  run.order = ++started;
  for (const [promptId, { order }] of runs) if (order <= started - KEPT) runs.delete(promptId);
}

const keyOf = ({ node, source }) => `${node} ${source}`;
const isStop = ({ text }) => text.startsWith(STOPPED);

/** Calls `changed` whenever a report may have come, gone or aged. */
export function follow(changed) {
  const on = (event, action) => api.addEventListener(event, async ({ detail }) => (await action(detail), changed()));

  /** ComfyUI does not run a cached node, but the server knows what it said. */
  async function recall(promptId, isWanted) {
    const { messages, hasOurs } = runOf(promptId);
    if (hasOurs === false) return;
    const response = await api.fetchApi(`/lorasafe/reports/${encodeURIComponent(promptId)}`);
    for (const message of response.ok ? await response.json() : []) {
      const cached = message.prompt_id !== promptId;
      if (isWanted(message) && !messages.has(keyOf(message))) messages.set(keyOf(message), { ...message, cached });
    }
  }

  on("execution_start", ({ prompt_id }) => start(runOf(prompt_id)));
  on("lorasafe.report", (message) => runOf(message.prompt_id).messages.set(keyOf(message), message));
  on("execution_cached", ({ prompt_id, nodes }) => nodes.length && recall(prompt_id, (it) => nodes.includes(it.source)));
  on("execution_success", ({ prompt_id }) => recall(prompt_id, () => true));
  on("execution_error", ({ prompt_id, node_id, exception_message: reason }) => {
    const [node, { messages }] = [String(node_id), runOf(prompt_id)];
    const message = { node, source: node, text: STOPPED + reason.trim() };
    if (![...messages.values()].some((it) => it.node === node && isStop(it))) messages.set(keyOf(message), message);
  });
  // A budget is found too small while a sampler runs, but it is on the placement node that the user can mend it.
  redirectErrors(({ prompt_id, exception_type }) => {
    const stop = exception_type?.endsWith("PlacementInputError") && [...runOf(prompt_id).messages.values()].find(isStop);
    return stop && { node_id: stop.node, node_type: "Placement_LoRASafe" };
  });

  wrapQueueing(async (queue, ...parameters) => {
    const hasOurs = [...everyNode()].some(({ node }) => isOurs(node));
    const origin = { tab: activeTab(), hasOurs, inputs: hasOurs ? describeInputs() : new Map() };
    try {
      const answer = await queue(...parameters);
      Object.assign(runOf(answer.prompt_id), origin);
      return answer;
    } catch (error) {
      const refused = Object.assign(runOf(Symbol()), origin);
      start(refused);
      for (const [node, { errors }] of Object.entries(error.response?.node_errors ?? {})) {
        const reasons = errors.map(({ details, message }) => (details || message).replace(/^(\w+) - (?=\1:)/, ""));
        refused.messages.set(node, { node, source: node, text: STOPPED + reasons.join(" ") });
      }
      throw error;
    } finally {
      changed();
    }
  });
}
