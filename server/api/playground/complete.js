// A text that the model continues. Behind the editor lies a copy whose tokens are coloured by surprise.

import { expireCandidates, showCandidates } from "./candidates.js";
import { complete } from "./client.js";
import { byId, element, focusField, following, reporting } from "./dom.js";
import { busy, generate } from "./generate.js";
import { keep } from "./storage.js";

const CANDIDATES = 20;
const FULL_SURPRISE = 10; // nats
const TYPING_PAUSE = 300; // ms

const editor = byId("text");
const sheet = byId("sheet");
const continuation = byId("continuation"); // in the copy while it streams, so that it enters the editor as one edit
let scored = []; // {text, logprob} for each token of the last text that was scored
let scoring = new AbortController();
let pause;

/** Colours the tokens that an edit has left in place. */
function paint() {
  const spans = [];
  const start = editor.value.length - editor.value.trimStart().length;
  let position = start;
  for (const { text, logprob } of scored) {
    if (!editor.value.startsWith(text, position)) break;
    spans.push(element("span", "", text));
    spans.at(-1).style.setProperty("--surprise", Math.min(-logprob / FULL_SURPRISE, 1));
    position += text.length;
  }
  byId("surprise").replaceChildren(editor.value.slice(0, start), ...spans, editor.value.slice(position));
}

async function score(prompt, signal) {
  const { logprobs } = await complete({ prompt, echo: true, logprobs: 0, max_tokens: 0 }, signal);
  const characters = [...prompt]; // offsets count code points
  const offsets = logprobs.text_offset;
  scored = logprobs.token_logprobs.map((logprob, index) => {
    return { text: characters.slice(offsets[index], offsets[index + 1]).join(""), logprob };
  });
  const predicted = scored.slice(1); // nothing predicts the first token
  const loss = predicted.reduce((total, { logprob }) => total - logprob, 0) / predicted.length;
  if (predicted.length) byId("perplexity").textContent = Math.exp(loss).toFixed(1);
  paint();
}

/** White space at either end is not scored, as in `tailrace perplexity`, but it does bear on the next token. */
async function examine(prompt, signal) {
  let top = {};
  try {
    if (!prompt.trim()) return;
    await score(prompt.trim(), signal);
    const { logprobs } = await complete({ prompt, logprobs: CANDIDATES, max_tokens: 1, temperature: 0 }, signal);
    top = logprobs.top_logprobs[0];
  } finally {
    if (!signal.aborted) showCandidates(top, choose);
  }
}

function expire() {
  scoring.abort();
  scoring = new AbortController();
  clearTimeout(pause);
  byId("perplexity").textContent = "–";
  expireCandidates();
}

/** Drops what was known of the old text, and examines the new one once it is at rest. */
export function refresh(delay = 0) {
  if (editor.readOnly) return;
  expire();
  paint();
  reporting(byId("text-error"), async () => {
    await new Promise((resolve) => (pause = setTimeout(resolve, delay)));
    await examine(editor.value, scoring.signal);
  });
}

/** Only execCommand makes an edit that the browser can undo, and it writes wherever the focus is. */
function append(text) {
  const focused = document.activeElement;
  focusField();
  editor.setSelectionRange(editor.value.length, editor.value.length);
  if (document.activeElement === editor) document.execCommand("insertText", false, text);
  else editor.value += text;
  if (focused.matches("input")) focused.focus(); // the user is at the settings
  refresh();
}

function choose(token) {
  append(token);
  sheet.scrollTop = sheet.scrollHeight;
}

async function continueText() {
  expire();
  editor.readOnly = true;
  byId("text-note").textContent = "";
  sheet.scrollTop = sheet.scrollHeight;
  let note = "";
  try {
    const show = ({ text }) => following(sheet, () => continuation.append(text));
    note = (await generate("completions", { prompt: editor.value }, show)) || "The model ended the text.";
  } finally {
    following(sheet, () => endContinuation(note));
  }
}

function endContinuation(note) {
  const text = continuation.textContent;
  continuation.replaceChildren();
  editor.readOnly = false;
  if (text) append(text);
  else refresh();
  byId("text-note").textContent = note;
}

editor.value = keep("text", () => editor.value + continuation.textContent) ?? editor.value;

editor.addEventListener("input", () => {
  byId("text-note").textContent = "";
  refresh(TYPING_PAUSE);
});
editor.addEventListener("keydown", (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) byId("continue").click();
});
byId("continue").addEventListener("click", () => {
  if (!busy()) reporting(byId("text-error"), continueText);
});
