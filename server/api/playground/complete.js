// A text that the model continues. Behind the editor lies a copy whose tokens are coloured by surprise.

import { expireCandidates, showCandidates } from "./candidates.js";
import { post } from "./client.js";
import { byId, element, reporting } from "./dom.js";
import { busy, generate } from "./generate.js";

const CANDIDATES = 20;
const FULL_SURPRISE = 10; // nats
const TYPING_PAUSE = 300; // ms

const editor = byId("text");
let scored = []; // {text, logprob} for each token of the last text that was scored
let scoring = new AbortController();
let pause;

/** Colours the tokens that an edit has left in place. */
function paint() {
  const spans = [];
  let position = 0;
  for (const { text, logprob } of scored) {
    if (!editor.value.startsWith(text, position)) break;
    spans.push(element("span", "", text));
    spans.at(-1).style.setProperty("--surprise", Math.min(-logprob / FULL_SURPRISE, 1));
    position += text.length;
  }
  byId("surprise").replaceChildren(...spans, `${editor.value.slice(position)}\n`);
}

/** One request scores the whole text and, by generating a token, lists what could come next. */
async function score() {
  const prompt = editor.value;
  if (!prompt) {
    byId("perplexity").textContent = "–";
    return showCandidates({});
  }
  const fields = { prompt, echo: true, logprobs: CANDIDATES, max_tokens: 1, temperature: 0 };
  const { logprobs } = (await (await post("completions", fields, scoring.signal)).json()).choices[0];
  const characters = [...prompt]; // offsets count code points
  const offsets = logprobs.text_offset;
  scored = logprobs.token_logprobs.slice(0, -1).map((logprob, index) => {
    return { text: characters.slice(offsets[index], offsets[index + 1]).join(""), logprob };
  });
  const predicted = scored.slice(1); // nothing predicts the first token
  const loss = predicted.reduce((total, { logprob }) => total - logprob, 0) / predicted.length;
  byId("perplexity").textContent = predicted.length ? Math.exp(loss).toFixed(1) : "–";
  paint();
  showCandidates(logprobs.top_logprobs.at(-1), append);
}

/** Drops what was known of the old text, and scores the new one once it is at rest. */
export function refresh(delay = 0) {
  scoring.abort();
  scoring = new AbortController();
  clearTimeout(pause);
  expireCandidates();
  paint();
  if (!editor.readOnly) pause = setTimeout(reporting(score), delay);
}

function append(text) {
  editor.value += text;
  refresh();
  byId("sheet").scrollTop = byId("sheet").scrollHeight;
}

async function continueText() {
  if (busy()) return;
  editor.readOnly = true;
  try {
    await generate("completions", { prompt: editor.value }, (choice) => append(choice.text));
  } finally {
    editor.readOnly = false;
  }
  refresh();
}

editor.addEventListener("input", () => refresh(TYPING_PAUSE));
editor.addEventListener("keydown", (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) byId("continue").click();
});
byId("continue").addEventListener("click", reporting(continueText));
