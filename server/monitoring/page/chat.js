import { call, events } from "./api.js";
import { byId, duration, element } from "./show.js";

export function setUpChat(model) {
  const transcript = byId("transcript");
  let messages = [];
  let answering = null;

  async function answer(question, shown) {
    const asked = [...messages, { role: "user", content: question }];
    const stream_options = { include_usage: true, include_drafts: true };
    const reply = await call("v1/chat/completions", {
      method: "POST",
      headers: { "Content-Type": "application/json", "X-Twinpool-Path": byId("path").value },
      body: JSON.stringify({ model: model(), messages: asked, temperature: 0.6, stream: true, stream_options }),
      signal: answering.signal,
    });
    let content = "";
    for await (const { choices: [choice], usage, timings } of events(reply)) {
      const follows = transcript.scrollHeight - transcript.scrollTop < transcript.clientHeight + 40;
      const text = choice?.delta.content || choice?.delta.reasoning_content;
      const style = choice?.delta.content ? "" : "thought";
      if (text) shown.append(element(choice.accepted_draft ? "mark" : "span", style, text));
      if (usage) shown.append(element("small", "", figures(usage, timings)));
      if (follows) transcript.scrollTop = transcript.scrollHeight;
      content += choice?.delta.content ?? "";
    }
    messages = [...asked, { role: "assistant", content }];
  }

  byId("ask").addEventListener("submit", async (event) => {
    event.preventDefault();
    const question = byId("question").value.trim();
    if (answering || !question) return;
    const shown = element("p", "answer");
    transcript.append(element("p", "user", question), shown);
    transcript.scrollTop = transcript.scrollHeight;
    byId("question").value = "";
    setBusy(new AbortController());
    try {
      await answer(question, shown);
    } catch (error) {
      const stopped = answering.signal.aborted;
      shown.append(element("small", stopped ? "" : "bad", stopped ? "Stopped." : error.message));
    }
    setBusy(null);
  });

  byId("stop").addEventListener("click", () => {
    answering?.abort();
    byId("question").focus();
  });

  byId("clear").addEventListener("click", () => {
    answering?.abort();
    messages = [];
    transcript.replaceChildren();
  });

  function setBusy(controller) {
    answering = controller;
    byId("stop").hidden = !controller;
    transcript.ariaBusy = String(Boolean(controller)); // A screen reader then waits for the whole.
  }
}

function figures(usage, timings) {
  const writing = (timings.transfer_ms + timings.decode_ms) / 1000;
  return [
    `first token after ${duration((timings.queue_ms + timings.prefill_ms) / 1000)}`,
    writing > 0 && `${((usage.completion_tokens - 1) / writing).toFixed(1)} tokens/s`,
    `${timings.draft_tokens_accepted} of ${timings.draft_tokens} drafts accepted`,
    `${timings.path}: ${timings.reason}`,
  ].filter(Boolean).join(" · ");
}
