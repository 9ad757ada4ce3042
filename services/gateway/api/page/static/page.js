// Everything from the server or the user enters the page as text, never as markup.
const STAGES = ["prepare", "encode", "prefill", "transfer", "decode"];
const $ = (id) => document.getElementById(id);

function element(tag, className, ...children) {
  const node = Object.assign(document.createElement(tag), { className });
  node.append(...children);
  return node;
}

const div = (className, ...children) => element("div", className, ...children);
const span = (className, ...children) => element("span", className, ...children);
const share = (part, whole) => (whole ? `${Math.round((100 * part) / whole)}%` : "–");
const bearer = (id) => ($(id).value ? { authorization: `Bearer ${$(id).value}` } : {});

function figures({ replicas, totals }) {
  const sum = (gauge, role) =>
    replicas.filter((r) => !role || r.role === role).reduce((n, r) => n + (r.gauges[gauge] ?? 0), 0);
  return [
    ["Requests running", sum("requests_running", "gateway")],
    ["Units to encode", sum("units_queued")],
    ["Tokens to prefill", sum("prefill_tokens_queued")],
    ["KV in use", share(sum("kv_blocks_used"), sum("kv_blocks"))],
    ["Units reused", share(totals.reused_units, totals.reused_units + totals.encoded_units)],
    ["Prompt tokens cached", share(totals.cached_tokens, totals.prompt_tokens)],
  ].map(([name, value]) => div("card", div("faint", name), div("figure", value)));
}

function load({ role, gauges: g }) {
  const parts = [];
  if ("unit_seconds" in g) parts.push(`${g.units_pending} units, ${g.unit_seconds.toFixed(2)} s each`);
  if ("kv_blocks" in g)
    parts.push(`${g.requests_running} running, ${g.requests_waiting} waiting, KV ${share(g.kv_blocks_used, g.kv_blocks)}`);
  if ("entries" in g) parts.push(`${g.entries} entries, ${(g.bytes / 2 ** 20).toFixed(1)} MB`);
  if (role === "gateway" && "requests_running" in g) parts.push(`${g.requests_running} requests`);
  return parts.join("; ");
}

function replicaRow(replica) {
  const tone = { ready: "good", failed: "bad", unreachable: "bad" }[replica.state] ?? "wait";
  const row = div(
    "replica",
    div("spread", span("", replica.id || replica.address), span(tone, replica.state)),
    div("faint", load(replica)),
  );
  row.title = `${replica.node} ${replica.address} ${replica.device} ${replica.kernels}`;
  return row;
}

function poolCards({ pools, replicas }) {
  return [...new Set([...pools.map((p) => p.name), ...replicas.map((r) => r.pool)])].map((name) => {
    const pool = pools.find((p) => p.name === name);
    const members = replicas.filter((r) => r.pool === name);
    const ready = members.filter((r) => r.state === "ready").length;
    const size = pool ? `${ready} of ${pool.target}${pool.autoscaling ? ", auto" : ""}` : `${ready}`;
    return div(
      "card pool",
      div("spread", element("strong", "", name || "unknown"), span("faint", size)),
      div("bad", pool?.message ?? ""),
      ...members.map(replicaRow),
    );
  });
}

function requestRow(request) {
  const bars = request.stages.map(([name, replica, start, seconds]) => {
    const bar = div(`bar ${name}`);
    bar.style.marginLeft = `${(100 * start) / request.seconds}%`;
    bar.style.width = `${(100 * seconds) / request.seconds}%`;
    bar.title = `${name} on ${replica}: ${seconds.toFixed(3)} s`;
    return bar;
  });
  const units = request.media_units ? `, ${request.encoded_units}/${request.media_units} encoded` : "";
  const summary = `${request.prompt_tokens} in, ${request.completion_tokens} out${units}`;
  const outcome = span(request.outcome === "ok" ? "good" : "bad", request.outcome);
  return div(
    "request",
    div("", div("", `${request.request_id.slice(0, 8)} `, outcome), div("faint", summary)),
    div("", ...bars),
    div("", `${request.seconds.toFixed(2)} s`),
  );
}

function showState(text, tone) {
  Object.assign($("state"), { textContent: text, className: `badge ${tone}` });
}

async function refresh() {
  const response = await fetch("admin/status", { headers: bearer("admin-key") });
  const status = await response.json();
  if (!response.ok) {
    $("admin-key-box").hidden = $("api-key-box").hidden = false;
    return showState(status.error.message, "wait");
  }
  showState(...(status.ready ? ["ready", "good"] : ["not ready", "wait"]));
  $("model").textContent = status.model;
  $("picture-box").hidden = $("low").parentElement.hidden = !status.has_media;
  $("figures").replaceChildren(...figures(status));
  $("pools").replaceChildren(...poolCards(status));
  const rows = status.recent.map(requestRow);
  $("recent").replaceChildren(...(rows.length ? rows : [div("faint", "None yet.")]));
}

async function keepRefreshing() {
  if (!document.hidden) await refresh().catch(() => showState("no answer from the gateway", "bad"));
  setTimeout(keepRefreshing, 1000);
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", read; !(read = await reader.read()).done; ) {
    const lines = (rest + read.value).split("\n");
    rest = lines.pop();
    yield* lines.filter((line) => line.startsWith("data: {")).map((line) => JSON.parse(line.slice(6)));
  }
}

let picture = null; // A promise of its data URL.

async function ask() {
  const content = [{ type: "text", text: $("question").value }];
  const detail = $("low").checked ? "low" : "auto";
  if (picture) content.unshift({ type: "image_url", image_url: { url: await picture, detail } });
  const body = { messages: [{ role: "user", content }], max_tokens: 128, temperature: 0, stream: true };
  const response = await fetch("v1/chat/completions", {
    method: "POST",
    headers: { "content-type": "application/json", ...bearer("api-key") },
    body: JSON.stringify(body),
  });
  if (response.status === 401) $("api-key-box").hidden = false;
  let text = "";
  for await (const event of response.ok ? events(response) : [await response.json()]) {
    if (event.error) throw new Error(event.error.message);
    text += event.choices[0]?.delta.content ?? "";
    Object.assign($("answer"), { textContent: text.trimStart(), className: "" });
  }
}

$("picture").onchange = () => {
  const [file] = $("picture").files;
  picture = file && new Promise((resolve) => {
    const reader = new FileReader();
    reader.onload = () => resolve(($("preview").src = reader.result));
    reader.readAsDataURL(file);
  });
  $("preview").hidden = !file;
};

$("try").onsubmit = async (event) => {
  event.preventDefault();
  $("ask").disabled = true;
  Object.assign($("answer"), { textContent: "Working…", className: "faint" });
  await ask().catch((error) => Object.assign($("answer"), { textContent: error.message, className: "bad" }));
  $("ask").disabled = false;
};

$("legend").append(...STAGES.map((name) => span("", element("i", name), name)));
keepRefreshing();
