// The "Try it" box: lays out the fields of the model's task, and runs that task.
import { $, div, element } from "./dom.js";
import { FILE_KINDS, kindOf, preview } from "./files.js";
import { GatewayError } from "./gateway.js";
import { TASKS } from "./tasks.js";

const either = new Intl.ListFormat("en-GB", { type: "disjunction" });
let fittedTo, task, kinds; // `kinds` are the modalities of the files that the model takes.
let offered; // The models that the gateway serves.
let running, previewing; // Their AbortControllers.

function chosen() {
  const [file] = $("file").files;
  return { file, kind: file ? kindOf(file, kinds) : kinds[0] };
}

function showField(id, label, required) {
  $(id).parentElement.hidden = !label;
  $(id).previousElementSibling.textContent = label ?? "";
  $(id).required = required;
}

// A field shows its `defaultValue` only until the user edits it, so no sample replaces their text.
function showFields() {
  const { kind } = chosen();
  for (const id of ["question", "texts"]) {
    const [label, sample = ""] = task.fields(kind)[id] ?? [];
    showField(id, label, Boolean(label));
    $(id).defaultValue = sample;
  }
  $("low").parentElement.hidden = kind !== "image";
}

async function showPreview() {
  previewing?.abort();
  const { signal } = (previewing = new AbortController());
  const { file, kind } = chosen();
  $("preview").hidden = !file;
  $("preview").replaceChildren(div("faint", "Reading…"));
  const shown = file ? await preview(file, kind, signal) : [];
  if (!signal.aborted) $("preview").replaceChildren(...shown);
}

// Called at every poll, since an upgrade may bring other models, or one with another task.
export function offerModels({ models }) {
  if (JSON.stringify(offered) === JSON.stringify(models)) return;
  offered = models;
  const select = $("chosen-model");
  const before = select.value;
  select.replaceChildren(...models.map(({ key }) => Object.assign(element("option", "", key || "default"), { value: key })));
  if (models.some(({ key }) => key === before)) select.value = before;
  select.parentElement.hidden = models.length < 2;
  fitBox();
}

function fitBox() {
  const model = offered[$("chosen-model").selectedIndex] ?? { tasks: [], modalities: [] };
  if (fittedTo === JSON.stringify(model)) return;
  fittedTo = JSON.stringify(model);
  task = TASKS[model.tasks.find((name) => name in TASKS)];
  kinds = Object.keys(FILE_KINDS).filter((kind) => model.modalities.includes(kind));
  $("box").hidden = !task;
  if (!task) return;
  const nouns = either.format(kinds.flatMap((kind) => FILE_KINDS[kind].nouns));
  showField("file", nouns && nouns[0].toUpperCase() + nouns.slice(1), Boolean(task.needsFile));
  // A model that only listens takes the sound of a video too.
  const accepted = kinds[0] === "audio" ? ["audio", "video"] : kinds;
  Object.assign($("file"), { value: "", accept: accepted.map((kind) => FILE_KINDS[kind].accept).join() });
  $("ask").textContent = task.button;
  showFields();
  showPreview();
}

function showNote(text, className) {
  Object.assign($("note"), { textContent: text ?? "", className });
}

function causeOf(error) {
  if (error instanceof GatewayError) return error.message;
  if (error instanceof DOMException) return `The file cannot be read; choose it again. (${error.message})`;
  return `The connection to the gateway failed (${error.message}).`;
}

async function run() {
  const { signal } = (running = new AbortController());
  const texts = $("texts").value.split("\n").filter((line) => line.trim());
  const model = $("chosen-model").value;
  const input = { ...chosen(), model, question: $("question").value, texts, low: $("low").checked };
  for (const id of ["reasoning", "answer"]) $(id).replaceChildren();
  showNote("Working…", "faint");
  try {
    showNote(await task.run(input, signal), "wait");
  } catch (error) {
    showNote(...(signal.aborted ? ["Stopped.", "wait"] : [causeOf(error), "bad"]));
  }
}

$("try").onsubmit = async (event) => {
  event.preventDefault();
  [$("ask").disabled, $("stop").hidden] = [true, false];
  await run();
  [$("ask").disabled, $("stop").hidden] = [false, true];
};
$("chosen-model").onchange = fitBox;
$("stop").onclick = () => running.abort();
$("file").onchange = () => {
  showFields();
  showPreview();
};
// The gateway may have refused a preview for want of the key.
$("api-key").oninput = () => {
  if (!$("preview").querySelector("img, audio, video")) showPreview();
};
