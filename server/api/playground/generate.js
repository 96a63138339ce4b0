// One generation at a time: how it is stopped, how it ended, and its speed.

import { stream } from "./client.js";
import { byId, focusField } from "./dom.js";
import { sampling } from "./sampling.js";

const USAGE = { stream_options: { include_usage: true, continuous_usage_stats: true } };
let running = null;

export const busy = () => running !== null;

/** Streams a reply into `onChoice`, and returns a note if it is unfinished. Throws if none of it came. */
export async function generate(route, fields, onChoice) {
  running = new AbortController();
  document.body.classList.add("busy");
  const meter = speedMeter();
  let last;
  try {
    for await (const event of stream(route, { ...sampling(), ...USAGE, ...fields }, running.signal)) {
      for (last of event.choices) onChoice(last);
      if (event.usage) meter(event.usage);
    }
    return last?.finish_reason === "length" ? "Cut off at Max tokens." : "";
  } catch (error) {
    if (running.signal.aborted) return "Stopped.";
    if (last) return error.message;
    throw error;
  } finally {
    running = null;
    if (document.activeElement.matches(".stop")) focusField();
    document.body.classList.remove("busy");
  }
}

function speedMeter() {
  const sent = performance.now();
  let first;
  return ({ completion_tokens: tokens, prompt_tokens: prompt, prompt_tokens_details: details }) => {
    const now = performance.now();
    first ??= { time: now, tokens };
    const rate = (1000 * (tokens - first.tokens)) / (now - first.time);
    byId("rate").textContent = rate > 0 && Number.isFinite(rate) ? rate.toFixed(1) : "–";
    byId("first-token").textContent = `${Math.round(first.time - sent)} ms`;
    byId("generated").textContent = `${tokens} tokens`;
    byId("prompt-size").textContent = details?.cached_tokens ? `${prompt}, ${details.cached_tokens} cached` : `${prompt} tokens`;
  };
}

for (const button of document.querySelectorAll(".stop")) button.addEventListener("click", () => running.abort());
addEventListener("keydown", (event) => {
  if (event.key === "Escape" && !event.isComposing) running?.abort();
});
