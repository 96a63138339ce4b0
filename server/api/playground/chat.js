// A conversation. Its transcript is also the history that the model is sent.

import { CUT_SHORT } from "./client.js";
import { byId, following, reporting } from "./dom.js";
import { busy, generate } from "./generate.js";
import { keep, keepFields } from "./storage.js";

const transcript = byId("transcript");
const input = byId("message");
const PARTS = ["question", "reasoning", "content", "note"];

const part = (exchange, name) => exchange.querySelector(`.${name}`);

function addExchange(texts) {
  const exchange = byId("exchange").content.firstElementChild.cloneNode(true);
  for (const name of PARTS) part(exchange, name).textContent = texts[name] ?? "";
  return transcript.appendChild(exchange);
}

function exchanges() {
  return [...transcript.children].map((exchange) => {
    return Object.fromEntries(PARTS.map((name) => [name, part(exchange, name).textContent]));
  });
}

async function send() {
  const question = input.value;
  const system = byId("system").value ? [{ role: "system", content: byId("system").value }] : [];
  const history = exchanges().flatMap(({ question, content }) => [
    { role: "user", content: question },
    { role: "assistant", content },
  ]);
  const messages = [...system, ...history, { role: "user", content: question }];
  // The note is hidden while the reply streams, so only a reload shows this one.
  const exchange = addExchange({ question, note: CUT_SHORT });
  exchange.ariaBusy = true;
  input.value = "";
  transcript.scrollTop = transcript.scrollHeight;
  scrollTo(0, 0); // on a phone, the page may be down at the settings
  try {
    const note = await generate("chat/completions", { messages }, ({ delta }) => {
      following(transcript, () => {
        if (delta.reasoning_content) part(exchange, "reasoning").append(delta.reasoning_content);
        if (delta.content) part(exchange, "content").append(delta.content);
      });
    });
    following(transcript, () => {
      part(exchange, "note").textContent = note;
      exchange.ariaBusy = false;
    });
  } catch (error) {
    // Nothing was answered, and the user can send it again.
    exchange.remove();
    input.value = input.value ? `${question}\n${input.value}` : question;
    throw error;
  }
}

keepFields(input, byId("system"));
keep("chat", exchanges)?.forEach(addExchange);

// The transcript opens at its end, and what is last in view stays so when a keyboard or a long message takes room.
let height = 0;
new ResizeObserver(() => {
  transcript.scrollTop += height ? Math.max(height - transcript.clientHeight, 0) : transcript.scrollHeight;
  height = transcript.clientHeight;
}).observe(transcript);

byId("composer").addEventListener("submit", (event) => {
  event.preventDefault();
  if (!busy() && input.value.trim()) reporting(byId("chat-error"), send);
});

input.addEventListener("keydown", (event) => {
  if (event.key === "Enter" && !event.shiftKey && !event.isComposing) {
    event.preventDefault();
    input.form.requestSubmit();
  }
});

byId("new-chat").addEventListener("click", () => {
  transcript.replaceChildren();
  byId("chat-error").textContent = "";
});
