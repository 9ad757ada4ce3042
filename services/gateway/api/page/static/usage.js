// Draws what each tenant has used of each model.
import { $, div, element, fill } from "./dom.js";

const COUNTS = {
  "Prompt tokens": "prompt_tokens",
  Cached: "cached_tokens",
  Generated: "generated_tokens",
  Units: "media_units",
};
const HEADINGS = ["Tenant", "Model", "Requests", ...Object.keys(COUNTS), "Pool seconds"];

// The status gives 64-bit counts as strings.
const figure = (number) => Number(number).toLocaleString("en");

// On a narrow screen, each cell shows its own heading.
function row(tag, contents) {
  const cells = contents.map((content) => element(tag, "", content));
  cells.forEach((cell, column) => (cell.dataset.heading = HEADINGS[column]));
  return element("tr", "", ...cells);
}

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
  $("tenants").hidden = !rows.length;
  fill($("usage"), row("th", HEADINGS), ...rows);
}
