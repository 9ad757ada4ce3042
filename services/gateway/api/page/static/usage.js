// Draws what each tenant has used of each model.
import { $, div, element, fill } from "./dom.js";

const COUNTS = {
  "Prompt tokens": "prompt_tokens",
  Cached: "cached_tokens",
  Generated: "generated_tokens",
  Units: "media_units",
};

// The status gives 64-bit counts as strings.
const figure = (number) => Number(number).toLocaleString("en");
const row = (tag, cells) => element("tr", "", ...cells.map((cell) => element(tag, "", cell)));

function requests(byOutcome) {
  const outcomes = Object.entries(byOutcome).sort();
  const total = outcomes.reduce((sum, [, count]) => sum + Number(count), 0);
  const others = outcomes.filter(([outcome]) => outcome !== "ok");
  return div("", figure(total), ...others.map(([outcome, count]) => div("faint", `${figure(count)} ${outcome}`)));
}

function poolSeconds(byPool) {
  const pools = Object.entries(byPool).sort();
  return div("", ...pools.map(([pool, seconds]) => div("", `${pool} ${seconds.toFixed(2)}`)));
}

function usageRow(model, usage) {
  const counts = Object.values(COUNTS).map((name) => figure(usage[name]));
  return row("td", [usage.tenant || "–", model.name, requests(usage.requests), ...counts, poolSeconds(usage.pool_seconds)]);
}

export function showUsage({ models }) {
  const rows = models.flatMap((model) => model.usage.map((usage) => usageRow(model, usage)));
  const headings = row("th", ["Tenant", "Model", "Requests", ...Object.keys(COUNTS), "Pool seconds"]);
  $("tenants").hidden = !rows.length;
  fill($("usage"), headings, ...rows);
}
