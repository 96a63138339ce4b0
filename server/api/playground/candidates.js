// The next token's probabilities as the model gives them, and what the sampling controls make of them.

import { byId, element } from "./dom.js";
import { controls, sampling } from "./sampling.js";

const list = byId("candidates");
const sum = (values) => values.reduce((total, value) => total + value, 0);
const normalized = (values) => values.map((value) => value / sum(values));
const percent = (share) => (share > 0 && share < 0.001 ? "<0.1%" : `${(100 * share).toFixed(1)}%`);
let logprobs = [];

/** What the sampler makes of logprobs that come likeliest first. */
function shares({ temperature, top_k: topK, top_p: topP }) {
  const kept = temperature === 0 ? 1 : topK || Infinity;
  const weight = (logprob, rank) => (rank < kept ? Math.exp((logprob - logprobs[0]) / (temperature || 1)) : 0);
  const tempered = normalized(logprobs.map(weight));
  return normalized(tempered.map((share, rank) => (sum(tempered.slice(0, rank)) < topP ? share : 0)));
}

function reshape() {
  shares(sampling()).forEach((share, rank) => {
    const row = list.children[rank];
    row.classList.toggle("excluded", share === 0);
    row.lastChild.textContent = percent(share);
  });
}

/** Takes an object from each token's text to its logprob. */
export function showCandidates(top, onChoose) {
  const ranked = Object.entries(top).sort((a, b) => b[1] - a[1]);
  logprobs = ranked.map(([, logprob]) => logprob);
  const rows = ranked.map(([token, logprob]) => {
    const row = element("button", "candidate");
    const visible = token.replaceAll(" ", "·").replaceAll("\n", "↵").replaceAll("\t", "⇥");
    const probability = element("span", "probability", percent(Math.exp(logprob)));
    row.append(element("span", "token", visible), element("span", "bar"), probability, element("span", "share"));
    row.style.setProperty("--probability", Math.exp(logprob));
    row.title = visible;
    row.disabled = token.startsWith("bytes:"); // part of a character cannot be typed
    row.addEventListener("click", () => onChoose(token));
    return row;
  });
  list.replaceChildren(...rows);
  list.inert = false;
  const held = percent(sum(logprobs.map(Math.exp)));
  byId("coverage").textContent = rows.length
    ? `These ${rows.length} tokens hold ${held} of the model's probability. “After sliders” is a share among them alone.`
    : "";
  reshape();
}

/** The text has changed, so these no longer follow it. */
export function expireCandidates() {
  list.inert = true;
}

controls.addEventListener("input", reshape);
