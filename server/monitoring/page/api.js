// Calls to the router. The key lives only as long as the tab.

export const key = {
  get: () => sessionStorage.getItem("key"),
  set: (value) => sessionStorage.setItem("key", value),
};

export async function call(route, options = {}) {
  const headers = { ...options.headers };
  // A header takes bytes, so the key goes as UTF-8.
  if (key.get()) headers.Authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(key.get()))}`;
  const reply = await fetch(route, { ...options, headers });
  if (reply.ok) return reply;
  const body = await reply.json().catch(() => ({}));
  throw Object.assign(new Error(body.error?.message ?? reply.statusText), { status: reply.status });
}

export async function* events(reply) {
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  let unended = "";
  for (let piece = await reader.read(); !piece.done; piece = await reader.read()) {
    const lines = (unended + piece.value).split("\n");
    unended = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data: {"))) {
      const event = JSON.parse(line.slice(6));
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
}
