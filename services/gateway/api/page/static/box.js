// The "Try it" box: lays out the fields of the model's task, and runs that task.
import { $, div, element } from "./dom.js";
import { FILE_KINDS, kindOf, preview } from "./files.js";
import { GatewayError } from "./gateway.js";
import { TASKS } from "./tasks.js";

const either = new Intl.ListFormat("en-GB", { type: "disjunction" });
let fittedTo, task, kinds; // `kinds` are the modalities of the files that the box takes.
let offered; // The models that the box can try.
let authorized; // Whether the gateway accepts the API key, or needs none.
let running, previewing; // Their AbortControllers.

// A reranker that is a language model can also generate, but was not trained to chat.
function taskOf({ tasks }) {
  return tasks.includes("rerank") ? TASKS.rerank : TASKS[tasks.find((name) => name in TASKS)];
}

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
  const { file, kind } = chosen();
  for (const id of ["question", "texts"]) {
    const [label, sample = ""] = task.fields(kind, file)[id] ?? [];
    showField(id, label, Boolean(label));
    $(id).defaultValue = sample;
  }
  $("remove").hidden = !file;
  $("chat-options").hidden = $("max-tokens").disabled = task !== TASKS.generate;
  $("low").parentElement.hidden = !file || kind !== "image";
}

async function showPreview() {
  previewing?.abort();
  const { signal } = (previewing = new AbortController());
  const { file, kind } = chosen();
  $("preview").hidden = !file;
  $("preview").replaceChildren(div("faint", "Reading…"));
  const shown = file ? await preview(file, kind, authorized, signal) : [];
  if (!signal.aborted) $("preview").replaceChildren(...shown);
}

// Called at every poll, since an upgrade may bring other models, and so may another key.
export function offerModels(offer) {
  const gainedKey = offer.authorized && authorized === false;
  authorized = offer.authorized;
  listModels(offer.models.filter(taskOf));
  $("box").hidden = !task && !offer.needs_key; // The box also holds the key's field.
  if (task && gainedKey && !$("preview").querySelector("img, audio, video")) showPreview();
}

// Without the API key, the gateway tells no names. A config's top-level model has no key either.
function optionFor(model) {
  const label = model.name ?? (model.key || taskOf(model).noun);
  return Object.assign(element("option", "", label), { value: model.key });
}

function listModels(models) {
  if (JSON.stringify(offered) === JSON.stringify(models)) return;
  offered = models;
  const select = $("chosen-model");
  const before = select.value;
  select.replaceChildren(...models.map(optionFor));
  if (models.some(({ key }) => key === before)) select.value = before;
  select.parentElement.hidden = models.length < 2;
  fitBox();
}

function fitBox() {
  const model = offered[$("chosen-model").selectedIndex] ?? { tasks: [], modalities: [] };
  const fit = JSON.stringify([model.key, model.tasks, model.modalities]);
  if (fittedTo === fit) return;
  fittedTo = fit;
  task = taskOf(model);
  $("try").hidden = !task;
  $("no-model").hidden = Boolean(task);
  if (!task) return clearRun();
  kinds = task.kinds.filter((kind) => model.modalities.includes(kind));
  const nouns = either.format(kinds.flatMap((kind) => FILE_KINDS[kind].nouns));
  showField("file", nouns && nouns[0].toUpperCase() + nouns.slice(1), Boolean(task.needsFile));
  $("file-row").hidden = !nouns;
  // A model that only listens takes the sound of a video too.
  const accepted = kinds[0] === "audio" ? ["audio", "video"] : kinds;
  $("file").accept = accepted.map((kind) => FILE_KINDS[kind].accept).join();
  $("ask").textContent = task.button;
  removeFile();
}

function removeFile() {
  $("file").value = "";
  takeFile();
}

function takeFile() {
  clearRun();
  showFields();
  showPreview();
}

function showNote(text, className) {
  Object.assign($("note"), { textContent: text ?? "", className });
}

function setRunning(controller) {
  running = controller;
  $("ask").disabled = Boolean(running);
  $("stop").hidden = !running;
}

// Stops any run, and removes what the last one showed.
function clearRun() {
  running?.abort();
  setRunning(null);
  for (const id of ["reasoning", "answer", "note"]) $(id).replaceChildren();
}

function causeOf(error, input) {
  if (error instanceof DOMException) return `The file cannot be read; choose it again. (${error.message})`;
  if (!(error instanceof GatewayError)) return `The connection to the gateway failed (${error.message}).`;
  if (error.status === 401) return "Enter a valid API key above.";
  const subject = task.subject(error.field, input);
  return subject ? `${subject}: ${error.message}` : error.message;
}

async function run() {
  clearRun();
  const own = new AbortController();
  setRunning(own);
  const input = {
    ...chosen(),
    model: $("chosen-model").value,
    question: $("question").value,
    texts: $("texts").value.split("\n").filter((line) => line.trim()),
    low: $("low").checked,
    maxTokens: $("max-tokens").valueAsNumber || undefined,
  };
  showNote("Working…", "faint");
  try {
    const note = await task.run(input, own.signal);
    if (running === own) showNote(note, "wait");
  } catch (error) {
    if (running === own) showNote(causeOf(error, input), "bad");
  }
  if (running === own) setRunning(null);
}

$("try").onsubmit = (event) => {
  event.preventDefault();
  run();
};
$("stop").onclick = () => {
  running.abort();
  setRunning(null);
  showNote("Stopped.", "wait");
};
$("chosen-model").onchange = fitBox;
$("file").onchange = takeFile;
$("remove").onclick = () => {
  removeFile();
  $("file").focus();
};
