// For each task that a model can have: the fields of the "Try it" box, and the call that it makes.
// `run` writes its answer as it comes, and returns a note to go under it, if it has one.
import { $, count, div, element, span } from "./dom.js";
import { chatPart, dataUrl } from "./files.js";
import { events, post } from "./gateway.js";

const scored = (text, score) => div("result spread", span("", text), element("strong", "", score.toFixed(3)));
const dot = (a, b) => a.reduce((sum, value, i) => sum + value * b[i], 0);
const cosine = (a, b) => dot(a, b) / Math.sqrt(dot(a, a) * dot(b, b));
// For a model with a vector for each token: the sum of each query vector's best match.
const maxSim = (query, rows) => query.reduce((sum, a) => sum + Math.max(...rows.map((b) => cosine(a, b))), 0);

// A long answer scrolls in its own box, and follows its end unless the reader has scrolled up.
function write(id, text = "") {
  const node = $(id);
  const atEnd = node.scrollTop + node.clientHeight >= node.scrollHeight - 4;
  const piece = node.hasChildNodes() ? text : text?.trimStart();
  if (piece) node.append(piece);
  if (atEnd) node.scrollTop = node.scrollHeight;
}

async function startChat(body, signal) {
  try {
    return await post("v1/chat/completions", body, signal);
  } catch (error) {
    if (error.code !== "context_length_exceeded" || !body.max_tokens) throw error;
    // The context has no room for so many tokens, so its end is the tighter limit.
    return post("v1/chat/completions", { ...body, max_tokens: undefined }, signal);
  }
}

async function chat({ model, file, kind, question, low, maxTokens }, signal) {
  const content = [{ type: "text", text: question }];
  if (file) content.unshift(await chatPart(file, kind, low ? "low" : "auto"));
  const streamed = { stream: true, stream_options: { include_usage: true } };
  const body = { model, messages: [{ role: "user", content }], temperature: 0, max_tokens: maxTokens, ...streamed };
  let cut, tokens;
  for await (const { choices, usage } of events(await startChat(body, signal))) {
    write("reasoning", choices[0]?.delta.reasoning);
    write("answer", choices[0]?.delta.content);
    cut ||= choices[0]?.finish_reason === "length";
    tokens = usage?.completion_tokens ?? tokens;
  }
  if (cut && tokens === maxTokens) return `Cut off at ${count(tokens, "token")}. For more, raise or clear “Max tokens”.`;
  if (cut) return `Cut off at ${count(tokens, "token")}, by the model's context length or its own limit.`;
  if (!$("answer").hasChildNodes()) return "The model gave an empty answer.";
}

async function transcribe({ model, file }, signal) {
  const form = new FormData();
  form.append("model", model);
  form.append("file", file);
  form.append("stream", "true");
  for await (const { delta } of events(await post("v1/audio/transcriptions", form, signal))) write("answer", delta);
  if (!$("answer").hasChildNodes()) return "No speech was found.";
}

async function fileAndTexts(file, texts) {
  return file ? [{ image: await dataUrl(file) }, ...texts] : texts;
}

// Compares each text with the file, or else with the first text.
async function embed({ model, file, texts }, signal) {
  const input = await fileAndTexts(file, texts);
  const { data } = await (await post("v1/embeddings", { model, input }, signal)).json();
  const vectors = data.map(({ embedding }) => embedding);
  const [first] = vectors;
  const pages = vectors.length - texts.length; // A file has a vector for each page.
  const subject = ["first text", "picture"][pages] ?? "first page";
  const perToken = Array.isArray(first[0]);
  const start = first.flat().slice(0, 3).map((value) => value.toFixed(3));
  const shape = perToken
    ? `The ${subject} has ${count(first.length, "vector")} of ${count(first[0].length, "dimension")}.`
    : `${count(first.length, "dimension")}. The ${subject}'s vector starts ${start.join(", ")}.`;
  const similarity = perToken ? maxSim : cosine;
  $("answer").append(
    div("faint", shape),
    div("faint", perToken ? "Each text's MaxSim score for it:" : "Cosine similarity to it:"),
    ...texts.map((text, index) => scored(text, similarity(vectors[pages + index], first))),
  );
}

// A file is one more document.
async function rerank({ model, file, question, texts }, signal) {
  const documents = await fileAndTexts(file, texts);
  const { results } = await (await post("v1/rerank", { model, query: question, documents }, signal)).json();
  const names = file ? [file.name, ...texts] : texts;
  const rows = results.map((result) => scored(names[result.index], result.relevance_score));
  $("answer").append(div("faint", "Scores, best first:"), ...rows);
}

// These ask for short answers, since a small model may repeat a long one until it is cut off.
const SAMPLE_QUESTIONS = {
  image: "Describe this picture in one sentence.",
  video: "Describe this video in one sentence.",
  audio: "What is in this recording?",
};
const QUESTION = "What is the capital of France?";
const QUERY = "How do rockets reach orbit?";
const DOCUMENTS = "Bread needs flour, water and time.\nA rocket burns fuel until it is fast enough to circle the Earth.";
const CAPTIONS = "a photo of a rocket\na photo of a cat\na page of text";

const quoted = (text) => `“${text.length > 30 ? `${text.slice(0, 30)}…` : text}”`;

// Names the file or the text that a field such as "input[2]" points at.
function nameOfItem(field, { file, texts }) {
  const names = [...(file ? [file.name] : []), ...texts.map(quoted)];
  return names[/\[(\d+)\]/.exec(field)?.[1]];
}

// `kinds` are the files that the box can send for a task, if the model takes them.
// `fields` gives each field's label and sample value, for the chosen file and its kind.
// `subject` gives the user's own name for the field of a request that an error is about, if any.
export const TASKS = {
  generate: {
    noun: "chat model",
    button: "Ask",
    kinds: ["image", "video", "audio"],
    fields: (kind, file) => ({ question: ["Question", file ? SAMPLE_QUESTIONS[kind] : QUESTION] }),
    subject: (field, { file }) => field.startsWith("messages[0].content[0]") && file?.name,
    run: chat,
  },
  transcription: {
    noun: "speech model",
    button: "Transcribe",
    kinds: ["audio"],
    needsFile: true,
    fields: () => ({}),
    subject: (field, { file }) => /^(file|audio)/.test(field) && file.name,
    run: transcribe,
  },
  embed: {
    noun: "embedding model",
    button: "Embed",
    kinds: ["image"],
    fields: (kind, file) => ({ texts: ["Texts, one a line", file ? CAPTIONS : `${QUERY}\n${DOCUMENTS}`] }),
    subject: nameOfItem,
    run: embed,
  },
  rerank: {
    noun: "reranker",
    button: "Rank",
    kinds: ["image"],
    fields: () => ({ question: ["Query", QUERY], texts: ["Documents, one a line", DOCUMENTS] }),
    subject: (field, input) => (field.startsWith("query") ? "The query" : nameOfItem(field, input)),
    run: rerank,
  },
};
