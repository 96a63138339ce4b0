// The server's API. Whatever goes wrong on the way becomes an error that a user can read.

import { withKey } from "./key.js";

export const CUT_SHORT = "The connection broke before the reply was complete.";
const HEALTH_TIMEOUT = 10_000; // ms

/** The card from /v1/models, with `chats` added; null while it is unknown. */
export let model = null;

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

/** Throws unless the server is well. After any failure its model is read anew, since it may be another. */
export async function checkServer() {
  try {
    if (model) return await accepted(await reach("health", { signal: AbortSignal.timeout(HEALTH_TIMEOUT) }));
    const { data } = await request("v1/models").then(json);
    const tokenizer = await request("tokenizer_info").then(json);
    model = { ...data[0], chats: tokenizer.chat_template !== null };
  } catch (error) {
    model = null;
    throw error;
  }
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
