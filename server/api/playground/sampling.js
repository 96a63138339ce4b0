// The sampling controls.

import { byId } from "./dom.js";
import { keepFields } from "./storage.js";

export const controls = byId("sampling");
const maxTokens = controls.elements.max_tokens;
const LONGEST_REPLY = maxTokens.max;

export function sampling() {
  const filled = [...new FormData(controls)].filter(([, value]) => value !== "");
  return Object.fromEntries(filled.map(([name, value]) => [name, Number(value)]));
}

export function fitContext(context) {
  maxTokens.max = Math.min(LONGEST_REPLY, context / 2); // leaves room for a prompt
  showSliders();
}

function showSliders() {
  for (const slider of controls.querySelectorAll("[type=range]")) {
    slider.previousElementSibling.value = slider.value === slider.dataset.off ? "off" : slider.value;
    slider.style.setProperty("--filled", (slider.value - slider.min) / (slider.max - slider.min));
  }
}

keepFields(...controls.querySelectorAll("input"));
showSliders();
controls.addEventListener("input", showSliders);
controls.addEventListener("submit", (event) => event.preventDefault());
