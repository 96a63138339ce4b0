// The server's API. Whatever goes wrong on the way becomes an error that a user can read.

import { withKey } from "./key.js";
import { keep } from "./storage.js";

export const CUT_SHORT = "The connection broke before the reply was complete.";
const HEALTH_TIMEOUT = 10_000; // ms

/** The cards from /v1/models, and the chosen one, which is null while they are unknown. */
export let models = [];
export let model = null;
let wanted = keep("model", () => wanted);

/** For a promise's `catch`: words its failure, unless the page itself gave it up. */
const failWith = (message) => (error) => {
  throw error.name === "AbortError" ? error : new Error(message);
};
const reach = (path, options) => fetch(path, options).catch(failWith("The server cannot be reached."));
const json = (response) => response.json().catch(failWith("The server's answer cannot be read."));

async function accepted(response) {
  if (response.ok) return response;
  const body = await response.json().catch(() => null); // a proxy answers in HTML
  if (body?.error?.code === "model_not_found") model = null;
  throw new Error(body?.error?.message ?? `The server answered ${`${response.status} ${response.statusText}`.trim()}.`);
}

function request(path, options) {
  return withKey((key) => reach(path, { ...options, headers: { "Content-Type": "application/json", ...key } })).then(accepted);
}

function post(route, fields, signal) {
  return request(`v1/${route}`, { method: "POST", body: JSON.stringify({ model: model?.id, ...fields }), signal });
}

/** Throws unless the server is well. After any failure its models are read anew, since they may be others. */
export async function checkServer() {
  try {
    if (model) {
      const health = await reach("health", { signal: AbortSignal.timeout(HEALTH_TIMEOUT) }).then(accepted).then(json);
      for (const card of models) card.state = health.models[card.id];
    } else {
      models = (await request("v1/models").then(json)).data;
      choose(wanted);
    }
  } catch (error) {
    model = null;
    throw error;
  }
}

/** Falls back on the first model that writes text. */
export function choose(id) {
  const writers = models.filter(({ task }) => task === "generate");
  model = writers.find((card) => card.id === id) ?? writers[0] ?? models[0];
  wanted = model.id;
}

/** Sets the card's `chats`. Asking makes the server load the model. */
export async function learnTemplate(card) {
  const info = `tokenizer_info?${new URLSearchParams({ model: card.id })}`;
  card.chats ??= card.task === "generate" && (await request(info).then(json)).chat_template !== null;
}

export async function complete(fields, signal) {
  return (await post("completions", fields, signal).then(json)).choices[0];
}

/** Yields the JSON of each server-sent event. */
export async function* stream(route, fields, signal) {
  const response = await post(route, { ...fields, stream: true }, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let partial = "";
  for (let read; !(read = await reader.read().catch(failWith(CUT_SHORT))).done; ) {
    const lines = (partial + read.value).split(/\r?\n/);
    partial = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
  throw new Error(CUT_SHORT);
}
