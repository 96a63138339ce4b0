// The server's OpenAI-compatible API.

import { byId } from "./dom.js";

async function request(route, body, signal) {
  for (;;) {
    const key = sessionStorage.getItem("key");
    const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
    const response = await fetch(`v1/${route}`, { method: body ? "POST" : "GET", headers, body, signal });
    if (response.ok) return response;
    if (response.status !== 401) throw new Error((await response.json()).error.message);
    if (key) byId("key-note").textContent = "The server refused that key.";
    await askForKey();
  }
}

async function askForKey() {
  const dialog = byId("key-dialog");
  dialog.showModal();
  await new Promise((resolve) => dialog.addEventListener("close", resolve, { once: true }));
  sessionStorage.setItem("key", byId("key").value.trim());
}

export const model = request("models").then(async (response) => (await response.json()).data[0]);

export async function post(route, fields, signal) {
  return request(route, JSON.stringify({ model: (await model).id, ...fields }), signal);
}

/** Yields the JSON of each server-sent event. */
export async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let partial = "";
  for (let read; !(read = await reader.read()).done; ) {
    const lines = (partial + read.value).split("\n");
    partial = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: {"))) {
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
}
