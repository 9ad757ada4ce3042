// For each task that a model can have: the fields of the "Try it" box, and the call that it makes.
// `run` writes its answer as it comes, and returns a note to go under it, if it has one.
import { $, count, div, element, span } from "./dom.js";
import { chatPart } from "./files.js";
import { events, post } from "./gateway.js";

const scored = (text, score) => div("result spread", span("", text), element("strong", "", score.toFixed(3)));
const dot = (a, b) => a.reduce((sum, value, i) => sum + value * b[i], 0);
const cosine = (a, b) => dot(a, b) / Math.sqrt(dot(a, a) * dot(b, b));

// A long answer scrolls in its own box, and follows its end unless the reader has scrolled up.
function write(id, text = "") {
  const node = $(id);
  const atEnd = node.scrollTop + node.clientHeight >= node.scrollHeight - 4;
  const piece = node.hasChildNodes() ? text : text?.trimStart();
  if (piece) node.append(piece);
  if (atEnd) node.scrollTop = node.scrollHeight;
}

async function chat({ model, file, kind, question, low }, signal) {
  const content = [{ type: "text", text: question }];
  if (file) content.unshift(await chatPart(file, kind, low ? "low" : "auto"));
  const streamed = { stream: true, stream_options: { include_usage: true } };
  const body = { model, messages: [{ role: "user", content }], temperature: 0, ...streamed };
  let cut, tokens;
  for await (const { choices, usage } of events(await post("v1/chat/completions", body, signal))) {
    write("reasoning", choices[0]?.delta.reasoning);
    write("answer", choices[0]?.delta.content);
    cut ||= choices[0]?.finish_reason === "length";
    tokens = usage?.completion_tokens ?? tokens;
  }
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

async function embed({ model, texts }, signal) {
  const { data } = await (await post("v1/embeddings", { model, input: texts }, signal)).json();
  const first = data[0].embedding;
  const start = first.slice(0, 3).map((value) => value.toFixed(3));
  $("answer").append(
    div("faint", `${count(first.length, "dimension")}. The first text's vector starts ${start.join(", ")}.`),
    div("faint", "Cosine similarity to it:"),
    ...data.map(({ embedding }, index) => scored(texts[index], cosine(first, embedding))),
  );
}

async function rerank({ model, question, texts }, signal) {
  const { results } = await (await post("v1/rerank", { model, query: question, documents: texts }, signal)).json();
  const rows = results.map((result) => scored(texts[result.index], result.relevance_score));
  $("answer").append(div("faint", "Scores, best first:"), ...rows);
}

const SAMPLE_QUESTIONS = {
  image: "Describe this picture.",
  video: "Describe this video.",
  audio: "What is in this recording?",
};
const QUERY = "How do rockets reach orbit?";
const DOCUMENTS = "Bread needs flour, water and time.\nA rocket burns fuel until it is fast enough to circle the Earth.";

// `fields` gives each field's label and sample value, for the kind of file that would be sent.
export const TASKS = {
  generate: {
    button: "Ask",
    fields: (kind) => ({ question: ["Question", SAMPLE_QUESTIONS[kind] ?? QUERY] }),
    run: chat,
  },
  transcription: { button: "Transcribe", needsFile: true, fields: () => ({}), run: transcribe },
  embed: {
    button: "Embed",
    fields: () => ({ texts: ["Texts, one a line", `${QUERY}\n${DOCUMENTS}`] }),
    run: embed,
  },
  rerank: {
    button: "Rank",
    fields: () => ({ question: ["Query", QUERY], texts: ["Documents, one a line", DOCUMENTS] }),
    run: rerank,
  },
};
