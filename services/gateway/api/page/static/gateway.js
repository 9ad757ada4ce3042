// Calls the gateway that served the page.
import { keyIn } from "./keys.js";

// An error that the gateway itself answered with. Its `field` is the part of the request at fault,
// such as "messages[0].content[0]", and its message is the cause alone.
export class GatewayError extends Error {
  constructor({ message, param, code }, status) {
    const prefix = `${param}: `;
    super(message.startsWith(prefix) ? message.slice(prefix.length) : message);
    this.field = param ?? "";
    this.code = code;
    this.status = status;
  }
}

// Throws a GatewayError, or another error if no gateway answers.
async function call(path, key, options) {
  // fetch throws on a header with other characters, which would look like a lost gateway.
  const headers = /^[ -\xff]+$/.test(key) ? { authorization: `Bearer ${key}` } : {};
  const response = await fetch(path, { ...options, headers: { ...headers, ...options.headers } });
  if (response.ok) return response;
  const { error } = await response.json().catch(() => ({}));
  if (!error?.message) throw new Error(`HTTP ${response.status}`); // Such as a proxy's own page.
  throw new GatewayError(error, response.status);
}

export async function get(path, key, signal) {
  return (await call(path, key, { signal, cache: "no-store" })).json();
}

// The body is a file, a form, or else an object to send as JSON.
export async function post(path, body, signal) {
  const isRaw = body instanceof Blob || body instanceof FormData;
  const json = isRaw ? {} : { body: JSON.stringify(body), headers: { "content-type": "application/json" } };
  return call(path, keyIn("api-key"), { method: "POST", body, signal, ...json });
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
      if (event.error) throw new GatewayError(event.error);
      yield event;
    }
  }
  throw new Error("the stream ended early");
}
