import { call, key } from "./api.js";
import { drawAcceptance, drawLatency, drawTimeline } from "./charts.js";
import { Chat } from "./chat.js";
import { byId, duration, element, rate, share } from "./show.js";

const POLL_MILLISECONDS = 1000;
const RATE_POLLS = 5;

// For each of the router's states, and "down": what the header says, and what the chat says.
const STATES = {
  serving: ["serving", ""],
  starting: ["starting", "The server is starting. Send your message once its workers have loaded the model."],
  no_worker: ["waiting for workers", "The server is waiting for a worker to join."],
  draining: ["shutting down", "The server is shutting down. It finishes open answers, and takes no new messages."],
  down: ["not answering", "The server is down or out of reach. This page reconnects when it is back."],
};

const chat = new Chat();
let timer;
const totals = []; // The bridge's byte counts at the last few polls.

function say(text, bad = false) {
  if (byId("summary").textContent !== text) byId("summary").textContent = text;
  byId("summary").className = bad ? "bad" : "";
}

// Without a `status`, the workers and charts on show are old, and are dimmed.
function showState(state, status) {
  const [name, advice] = STATES[state];
  say([chat.model, name, status && `context ${status.context}`].filter(Boolean).join(" · "), state !== "serving");
  chat.showServerState(advice);
  byId("monitor").classList.toggle("stale", !status);
}

// On a narrow screen the chat is below the workers, and must not move under a finger when they change.
function keepingChatStill(change) {
  const top = () => byId("chat").getBoundingClientRect().top;
  const before = top();
  const isInView = !document.querySelector("main").hidden && before < innerHeight / 2;
  change();
  if (isInView) scrollBy(0, top() - before);
}

function workerItem(worker) {
  const { kv_blocks_in_use: used, kv_blocks: blocks } = worker;
  const meter = Object.assign(element("meter", ""), { max: blocks, value: used, ariaLabel: "KV in use" });
  const kv = worker.kv_precision === "int8" && "int8 KV";
  const state = worker.state !== "ready" && worker.state;
  const held = [worker.device, worker.quantization ?? worker.precision, kv, state].filter(Boolean).join(", ");
  if (!blocks) {
    const work = worker.feed_forward ? `feed-forward ${worker.feed_forward}` : `${worker.prompt_tokens} tokens so far`;
    return element("li", "worker", element("strong", "", worker.id), ` ${held}`, element("small", "", `${worker.requests} open · ${work}`));
  }
  return element(
    "li",
    "worker",
    element("strong", "", worker.id),
    ` ${held}`,
    element("small", "", `${worker.requests} open · step ${duration(worker.step_seconds)} · KV ${share(used, blocks)} `, meter),
    element(
      "small",
      "",
      `cache hits ${share(worker.prompt_tokens_cached, worker.prompt_tokens)} · ` +
        `drafts accepted ${share(worker.draft_tokens_accepted, worker.draft_tokens)}`,
    ),
    ...(worker.role_reason ? [element("small", "", `put here because ${worker.role_reason}`)] : []),
  );
}

function bridgeItems(links, bytes) {
  totals.push({ at: performance.now(), ...bytes });
  totals.splice(0, totals.length - RATE_POLLS);
  const [first, last] = [totals[0], totals.at(-1)];
  const flow = (kind) => rate(Math.max(0, (1000 * (last[kind] - first[kind])) / (last.at - first.at) || 0));
  const measured = links.filter((link) => link.reachable && link.bytes_per_second);
  const slowest = measured.sort((a, b) => a.bytes_per_second - b.bytes_per_second)[0];
  const limit = slowest && `link ${rate(slowest.bytes_per_second)}, ${duration(slowest.round_trip_seconds)}`;
  return [
    element("li", "", `KV → ${flow("kv")}`),
    element("li", "", `drafts ↔ ${flow("draft")}`),
    element("li", "", `activations ↔ ${flow("activations")}`),
    element("li", "", element("small", "", limit ?? "")),
    ...links.filter((link) => !link.reachable).map((l) => element("li", "bad", `${l.prefill} cannot reach ${l.decode}`)),
  ];
}

// A server with one model lists none.
function showModels({ model, models = [] }) {
  const select = byId("model");
  select.hidden = !models.length;
  select.length = models.length;
  models.forEach((each, at) => {
    const text = each.healthy ? each.model : `${each.model} (${STATES[each.state][0]})`;
    if (select.options[at].text !== text) Object.assign(select.options[at], { text, value: each.model });
  });
  select.value = model;
}

function show(status, recent) {
  const generates = status.task === "generate";
  chat.model = status.model;
  showModels(status);
  for (const part of document.querySelectorAll(".generating")) part.hidden = !generates;
  document.querySelector("main").hidden = false;
  if (!byId("login").hidden) byId("question").focus({ preventScroll: true });
  byId("login").hidden = true;
  byId("key").value = "";
  showState(status.state, status);
  for (const pool of ["prefill", "decode"]) {
    const items = status.workers.filter((worker) => worker.pool === pool).map(workerItem);
    byId(pool).replaceChildren(...(items.length ? items : [element("li", "bad", "No worker")]));
  }
  byId("bridge").replaceChildren(...bridgeItems(status.links, recent.bridge_bytes));
  for (const name of ["ttft", "tbt"]) {
    const latest = recent[name].at(-1);
    byId(`${name}-now`).textContent = latest ? `lately ${duration(latest[1])}` : "no requests lately";
    drawLatency(byId(name), recent[name]);
  }
  const { learning } = status;
  byId("learning").textContent = learning ? `drafter version ${learning.drafter_version} · trainer ${learning.trainer}` : "";
  drawAcceptance(byId("acceptance"), recent.acceptance);
  drawTimeline(byId("timeline"), status.workers, recent.steps);
}

function askForKey(wasRefused) {
  document.querySelector("main").hidden = true;
  byId("login").hidden = false;
  byId("key-error").textContent = wasRefused ? "Wrong API key. Use the one that the server was given as --api-key." : "";
  byId("key").ariaInvalid = wasRefused;
  byId("key").focus();
  byId("key").select();
  say("This server needs its API key.");
}

async function poll() {
  const get = async (route) => (await call(route, { signal: AbortSignal.timeout(5000) })).json();
  const model = byId("model").value;
  const query = model && `?model=${encodeURIComponent(model)}`;
  let update;
  clearTimeout(timer);
  try {
    if (!document.hidden) {
      const [status, recent] = [await get(`status${query}`), await get(`status/recent${query}`)];
      if (model === byId("model").value) update = () => show(status, recent);
    }
  } catch (error) {
    if (error.code === "invalid_api_key") return askForKey(Boolean(key.get()));
    if (error.code === "model_not_found") byId("model").length = 0; // It has restarted with others.
    // A draining router takes no new connections, while an answer goes on over its old one.
    update = () => showState(error.code === "unreachable" && chat.isStreaming ? "draining" : "down");
  }
  clearTimeout(timer); // A second login may have begun another poll.
  timer = setTimeout(poll, POLL_MILLISECONDS);
  if (update) keepingChatStill(update); // Outside the `try`: a fault of the page is not an outage.
}

byId("login").addEventListener("submit", (event) => {
  event.preventDefault();
  key.set(byId("key").value.trim());
  byId("key-error").textContent = "";
  poll();
});

byId("model").addEventListener("change", () => {
  totals.length = 0;
  poll();
});

if (document.documentElement.dataset.needsKey === "true" && !key.get()) askForKey(false);
else poll();
