// The fields for the admin key and the API key, and what the gateway made of each key.
import { $, fill } from "./dom.js";

export const keyIn = (id) => $(id).value.trim();

function say(id, text, className) {
  fill($(`${id}-verdict`), keyIn(id) ? text : "");
  $(`${id}-verdict`).className = className;
}

// Says whether the gateway accepted the key `tried`, unless the field holds another by now.
export function showVerdict(id, tried, accepted) {
  if (keyIn(id) !== tried) return;
  if (accepted) say(id, "Accepted.", "good");
  else say(id, "This key was refused.", "bad");
}

// The next poll tries the key.
for (const id of ["admin-key", "api-key"]) $(id).oninput = () => say(id, "Checking…", "faint");
