// Polls the gateway, and says whether the figures on the page are current.
import { offerModels } from "./box.js";
import { showCluster } from "./cluster.js";
import { $, fill } from "./dom.js";
import { get } from "./gateway.js";
import { keyIn, showVerdict } from "./keys.js";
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

async function refreshBox(signal) {
  const key = keyIn("api-key");
  const offer = await get("page/model", key, signal);
  $("api-key-box").hidden = !offer.needs_key;
  showVerdict("api-key", key, offer.authorized);
  offerModels(offer);
}

function showRefusal(error, adminKey) {
  showFigures(false);
  // The other refusals are those of a server on which no key would help.
  const wantsKey = error.message.startsWith("the key is missing or wrong");
  $("admin-key-box").hidden = !wantsKey;
  showVerdict("admin-key", adminKey, false);
  showState(wantsKey ? "the figures need the server's TRIPTYCH_ADMIN_KEY" : error.message, "wait");
}

async function refresh() {
  const signal = AbortSignal.timeout(GIVE_UP_MS);
  const adminKey = keyIn("admin-key");
  try {
    const [status] = await Promise.all([get("admin/status", adminKey, signal), refreshBox(signal)]);
    showVerdict("admin-key", adminKey, true);
    showCluster(status);
    showUsage(status);
    showFigures(true);
    showState(...(status.ready ? ["ready", "good"] : ["not ready", "wait"]));
  } catch (error) {
    if (error.status !== 401 && error.status !== 403) return showStale();
    showRefusal(error, adminKey);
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
