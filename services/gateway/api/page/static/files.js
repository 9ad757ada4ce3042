// The kinds of file that a model can take: how each is chosen, previewed and sent in a chat.
import { count, div, element } from "./dom.js";
import { GatewayError, post } from "./gateway.js";

// By modality. `accept` names the endings for which some systems know no media type.
export const FILE_KINDS = {
  image: { nouns: ["picture", "PDF"], accept: "image/*,.heic,.heif,.avif,.tif,.tiff,.pdf" },
  video: { nouns: ["video"], accept: "video/*,.mkv,.flv,.dv" },
  audio: { nouns: ["recording"], accept: "audio/*,.amr,.wma,.ac3" },
};

// Which of the model's `kinds` a file is sent as. The gateway says so if its bytes are not that.
export function kindOf(file, kinds) {
  const ending = `.${file.name.split(".").pop().toLowerCase()}`;
  const fits = (kind) => file.type.startsWith(`${kind}/`) || FILE_KINDS[kind].accept.split(",").includes(ending);
  return kinds.find(fits) ?? kinds[0];
}

export function dataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(file);
  });
}

export async function chatPart(file, kind, detail) {
  const url = await dataUrl(file);
  return { type: `${kind}_url`, [`${kind}_url`]: kind === "image" ? { url, detail } : { url } };
}

// Resolves to an element that shows `src`, or to null if this browser cannot.
function loaded(kind, src) {
  const node = element(kind === "image" ? "img" : kind, "");
  return new Promise((resolve) => {
    node.onload = node.onloadedmetadata = () => resolve(node.videoWidth === 0 ? null : node);
    node.onerror = () => resolve(null);
    Object.assign(node, kind === "image" ? { alt: "The chosen picture" } : { controls: true }, { src });
  });
}

// Returns elements that show a file, for as long as `signal` is not aborted. A file is not
// uploaded for a preview unless the caller is `authorized`, since the gateway would refuse it.
export async function preview(file, kind, authorized, signal) {
  const url = URL.createObjectURL(file);
  signal.addEventListener("abort", () => URL.revokeObjectURL(url));
  const shown = await loaded(kind, url);
  if (shown) return [shown];
  if (kind !== "image") return [div("faint", "This browser cannot play the file, but you can still send it.")];
  if (!authorized) return [div("faint", "A preview of this file needs the API key.")];
  try {
    const { url, pages } = await (await post("preview", file, signal)).json();
    return [await loaded(kind, url), div("faint", pages > 1 ? `The first of ${count(pages, "page")}.` : "")];
  } catch (error) {
    const cause = error instanceof GatewayError ? error.message : "no answer from the gateway";
    return [div("wait", `No preview: ${cause}`)];
  }
}
