// The server's models and their states.

import { model, models } from "./client.js";
import { byId } from "./dom.js";

export const picker = byId("picker");
const TASKS = { embed: "embedder", classify: "classifier" };
const STATES = { unloaded: "not loaded", loading: "loading…", failed: "failed" };
let listed;

/** Options are changed in place, and only where they differ, since a list that is open would otherwise close. */
export function showModels() {
  byId("model").classList.toggle("connected", model !== null);
  if (!model) return;
  if (listed !== models) picker.replaceChildren(...models.map(({ id }) => new Option("", id, false, id === model.id)));
  listed = models;
  for (const [index, { id, task, state }] of models.entries()) {
    const text = [id, TASKS[task], STATES[state]].filter(Boolean).join(" · ");
    const option = picker.options[index];
    if (option.text !== text) option.text = text;
    option.disabled = task !== "generate";
  }
  picker.disabled = models.length === 1;
  picker.title = model.id;
}
