// One generation at a time: its controls, its stop buttons and its speed.

import { events, post } from "./client.js";
import { byId } from "./dom.js";

export const controls = byId("sampling");
let running = null;

export const busy = () => running !== null;

export function sampling() {
  const filled = [...new FormData(controls)].filter(([, value]) => value !== "");
  return Object.fromEntries(filled.map(([name, value]) => [name, Number(value)]));
}

/** Streams a reply into `onChoice`, until it ends or the user stops it. */
export async function generate(route, fields, onChoice) {
  running = new AbortController();
  document.body.classList.add("busy");
  const options = { stream: true, stream_options: { include_usage: true, continuous_usage_stats: true } };
  const meter = speedMeter();
  try {
    for await (const event of events(await post(route, { ...sampling(), ...options, ...fields }, running.signal))) {
      event.choices.forEach(onChoice);
      if (event.usage) meter(event.usage);
    }
  } catch (error) {
    if (!running.signal.aborted) throw error;
  } finally {
    running = null;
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
    byId("rate").textContent = Number.isFinite(rate) ? rate.toFixed(1) : "–";
    byId("first-token").textContent = `${Math.round(first.time - sent)} ms`;
    byId("generated").textContent = `${tokens} tokens`;
    byId("prompt-size").textContent = details?.cached_tokens ? `${prompt}, ${details.cached_tokens} cached` : `${prompt} tokens`;
  };
}

export function showControls() {
  for (const slider of controls.querySelectorAll("[type=range]")) {
    slider.previousElementSibling.value = slider.value === slider.dataset.off ? "off" : slider.value;
    slider.style.setProperty("--filled", (slider.value - slider.min) / (slider.max - slider.min));
  }
}

controls.addEventListener("input", showControls);
controls.addEventListener("submit", (event) => event.preventDefault());
for (const button of document.querySelectorAll(".stop")) button.addEventListener("click", () => running.abort());
