// Draws the cluster's figures, its pools, and the waterfall of recent requests.
import { $, count, div, element, fill, span } from "./dom.js";

const STAGES = ["prepare", "read", "encode", "prefill", "transfer", "decode"];
const TIERS = { host: "host memory", peer: "a peer", folder: "the folder" };
const MIN_OUTAGE_SECONDS = 0.05; // Every request spends a moment in finding its replicas.
const share = (part, whole) => (whole ? `${Math.round((100 * part) / whole)}%` : "–");
const duration = (seconds) => (seconds < 1 ? `${Math.round(1000 * seconds)} ms` : `${seconds.toFixed(2)} s`);

function figures({ replicas, pools, models, totals, tiers, has_media: hasEncoder }) {
  const sum = (gauge, role) =>
    replicas.filter((r) => !role || r.role === role).reduce((n, r) => n + (r.gauges[gauge] ?? 0), 0);
  const hasLm = [...replicas, ...pools].some((r) => ["lm", "prefill", "decode"].includes(r.role));
  return [
    ["Requests running", sum("requests_running", "gateway")],
    hasEncoder && ["Units to encode", sum("units_queued")],
    hasLm && ["Tokens to prefill", sum("prefill_tokens_queued")],
    hasLm && ["KV in use", share(sum("kv_blocks_used"), sum("kv_blocks"))],
    hasLm && hasEncoder && ["Units reused", share(totals.reused_units, totals.reused_units + totals.encoded_units)],
    hasLm && ["Prompt tokens cached", share(totals.cached_tokens, totals.prompt_tokens)],
    ...Object.entries(TIERS).map(([tier, name]) => tiers[tier] > 0 && [`Read from ${name}`, share(tiers[tier], totals.prompt_tokens)]),
    ...models.map(({ name, slo }) => slo && [`${models.length > 1 ? `${name} within` : "Within"} the SLO`, share(slo.met, slo.requests)]),
  ]
    .filter(Boolean)
    .map(([name, value]) => div("card", div("faint", name), div("figure", value)));
}

function load({ role, gauges: g }) {
  const parts = [];
  if ("unit_seconds" in g) parts.push(`${count(g.units_pending, "unit")}, ${duration(g.unit_seconds)} each`);
  if ("kv_blocks" in g)
    parts.push(`${g.requests_running} running, ${g.requests_waiting} waiting, KV ${share(g.kv_blocks_used, g.kv_blocks)}`);
  if (g.kv_host_blocks) parts.push(`${count(g.kv_host_blocks, "block")} in host memory`);
  if (g.kv_folder_blocks) parts.push(`${count(g.kv_folder_blocks, "block")} in the folder`);
  if ("entries" in g) parts.push(`${g.entries} stored, ${(g.bytes / 2 ** 20).toFixed(1)} MB`);
  if (role === "gateway" && "requests_running" in g) parts.push(count(g.requests_running, "request"));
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

// Each stage's working time and its waits, since a touch screen shows no tooltip.
function stageTimes({ stage_seconds: whole, working_seconds: working }) {
  return STAGES.filter((name) => name in whole).map((name) => {
    const waited = whole[name] - working[name];
    const waits = waited >= 0.001 ? `, waited ${duration(waited)}` : "";
    return span("", element("i", name), `${name} ${duration(working[name])}${waits}`);
  });
}

function cachedTokens(request) {
  const read = Object.entries(TIERS).flatMap(([tier, name]) => {
    const tokens = request[`${tier}_cached_tokens`];
    return tokens ? [`, ${tokens} from ${name}`] : [];
  });
  return request.cached_tokens ? ` (${request.cached_tokens} cached${read.join("")})` : "";
}

// With several models, returns the key of a request's, or else its name without the publisher.
// The top-level model has no key, and neither has a request that was refused before it had a model.
function modelOf({ model = "", stages }, models) {
  if (model || models.length < 2 || !stages.length) return model;
  return models.find(({ key }) => !key)?.name.split("/").pop();
}

function requestRow(request, models) {
  // The request's own time is rounded, so a stage may end after it.
  const whole = Math.max(request.seconds, ...request.stages.map(([, , start, seconds]) => start + seconds));
  const bars = request.stages.map(([name, replica, start, seconds, working]) => {
    const bar = div(`bar ${name}`);
    bar.style.setProperty("--waited", `${seconds ? 100 * (1 - working / seconds) : 0}%`);
    bar.style.marginLeft = `${(100 * start) / whole}%`;
    bar.style.width = `${(100 * seconds) / whole}%`;
    bar.title = `${name} on ${replica}: worked ${duration(working)} of ${duration(seconds)}`;
    return bar;
  });
  const units = request.media_units ? `, ${request.encoded_units}/${request.media_units} encoded` : "";
  const owner = [request.tenant, modelOf(request, models)].filter(Boolean).join(", ");
  const summary = `${owner ? `${owner}: ` : ""}${request.prompt_tokens} in${cachedTokens(request)}, ${request.completion_tokens} out${units}`;
  const outcome = span({ ok: "good", cancelled: "wait" }[request.outcome] ?? "bad", request.outcome);
  const name = div("", `${request.request_id.slice(0, 8)} `, outcome);
  name.title = [request.request_id, request.client_request_id].filter(Boolean).join(" ");
  const refusal = [request.field, request.cause].filter(Boolean).join(": ");
  const outage = request.queue_seconds.replica;
  return div(
    "request",
    div("", name, div("faint", summary)),
    div("bars", ...bars),
    div("total", duration(request.seconds)),
    div("times faint", ...stageTimes(request)),
    ...(outage >= MIN_OUTAGE_SECONDS ? [div("remark wait", `Waited ${duration(outage)} for a replica.`)] : []),
    ...(refusal ? [div("remark refusal faint", refusal)] : []),
  );
}

function changeRow({ time, pool, before, after, reason }) {
  const when = new Date(1000 * time).toLocaleTimeString();
  return div("", span("faint", `${when} `), element("strong", "", `${pool} ${before} → ${after}`), `: ${reason}`);
}

export function showCluster(status) {
  const several = status.models.length > 1;
  fill($("model"), status.models.map(({ name, ready }) => name + (several && !ready ? " (not ready)" : "")).join(", "));
  $("history").hidden = !status.changes.length;
  fill($("changes"), ...status.changes.slice(0, 8).map(changeRow));
  fill($("figures"), ...figures(status));
  fill($("pools"), ...poolCards(status));
  const seen = new Set(status.recent.flatMap((request) => request.stages.map(([name]) => name)));
  fill($("legend"), ...STAGES.filter((name) => seen.has(name)).map((name) => span("", element("i", name), name)));
  const rows = status.recent.map((request) => requestRow(request, status.models));
  fill($("recent"), ...(rows.length ? rows : [div("faint", "None yet.")]));
}
