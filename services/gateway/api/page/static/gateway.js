// Calls the gateway that served the page.
import { $ } from "./dom.js";

// An error that the gateway itself answered with.
export class GatewayError extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

// Sends the key in the input `keyId`. Throws a GatewayError, or another error if no gateway answers.
async function call(path, keyId, options) {
  const key = $(keyId).value.trim();
  // fetch throws on a header with other characters, which would look like a lost gateway.
  const headers = /^[ -\xff]+$/.test(key) ? { authorization: `Bearer ${key}` } : {};
  const response = await fetch(path, { ...options, headers: { ...headers, ...options.headers } });
  if (response.ok) return response;
  const { error } = await response.json().catch(() => ({}));
  if (!error?.message) throw new Error(`HTTP ${response.status}`); // Such as a proxy's own page.
  throw new GatewayError(error.message, response.status);
}

export async function get(path, signal) {
  return (await call(path, "admin-key", { signal, cache: "no-store" })).json();
}

// The body is a file, a form, or else an object to send as JSON.
export async function post(path, body, signal) {
  const isRaw = body instanceof Blob || body instanceof FormData;
  const json = isRaw ? {} : { body: JSON.stringify(body), headers: { "content-type": "application/json" } };
  try {
    return await call(path, "api-key", { method: "POST", body, signal, ...json });
  } catch (error) {
    if (error.status === 401) $("api-key-box").hidden = false;
    throw error;
  }
}

// Yields a response's server-sent events. Throws if they end with an error, or before their end.
export async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", read; !(read = await reader.read()).done; ) {
    const lines = (rest + read.value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const event = JSON.parse(line.slice(6));
      if (event.error) throw new GatewayError(event.error.message);
      yield event;
    }
  }
  throw new Error("the stream ended early");
}
