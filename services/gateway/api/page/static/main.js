// Polls the gateway, and says whether the figures on the page are current.
import { offerModels } from "./box.js";
import { showCluster } from "./cluster.js";
import { $, fill } from "./dom.js";
import { get } from "./gateway.js";
import { showUsage } from "./usage.js";

const POLL_MS = 1000;
// A poll that has waited this long marks the figures as stale. A frozen gateway refuses no
// connection, so only a timer can tell. The poll goes on, since a slow answer is still of use.
const STALE_MS = 2500;
const GIVE_UP_MS = 10_000;

let answered = null; // When the gateway last answered.

function showState(text, tone) {
  fill($("state"), text);
  $("state").className = `badge ${tone}`;
  document.body.classList.toggle("stale", tone === "bad");
  document.title = tone === "bad" ? "Triptych (stale)" : "Triptych";
}

function showStale() {
  const today = answered?.toDateString() === new Date().toDateString();
  const time = today ? answered.toLocaleTimeString() : answered?.toLocaleString();
  showState(time ? `stale: no answer from the gateway since ${time}` : "no answer from the gateway", "bad");
}

function showFigures(shown) {
  for (const section of document.querySelectorAll(".live")) section.hidden = !shown;
}

async function refresh() {
  const signal = AbortSignal.timeout(GIVE_UP_MS);
  const fitted = get("page/model", signal).then(offerModels);
  try {
    const [status] = await Promise.all([get("admin/status", signal), fitted]);
    showCluster(status);
    showUsage(status);
    showFigures(true);
    showState(...(status.ready ? ["ready", "good"] : ["not ready", "wait"]));
  } catch (error) {
    if (error.status !== 401 && error.status !== 403) return showStale();
    if (error.status === 401) $("admin-key-box").hidden = $("api-key-box").hidden = false;
    showFigures(false);
    showState(error.message, "wait");
  }
  answered = new Date();
}

async function keepRefreshing() {
  if (!document.hidden) {
    const timer = setTimeout(showStale, STALE_MS);
    await refresh();
    clearTimeout(timer);
  }
  setTimeout(keepRefreshing, POLL_MS);
}

keepRefreshing();
