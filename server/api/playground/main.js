import "./chat.js";
import { model } from "./client.js";
import { refresh } from "./complete.js";
import { byId, reporting } from "./dom.js";
import { controls, showControls } from "./generate.js";

const tabs = [...document.querySelectorAll("[role=tab]")];
const panelOf = (tab) => byId(tab.getAttribute("aria-controls"));

function showTab() {
  const chosen = tabs.find((tab) => `#${panelOf(tab).id}` === location.hash) ?? tabs[0];
  for (const tab of tabs) {
    tab.ariaSelected = tab === chosen;
    panelOf(tab).hidden = tab !== chosen;
  }
  if (!byId("complete").hidden) refresh();
}

for (const tab of tabs) tab.addEventListener("click", () => (location.hash = panelOf(tab).id));
addEventListener("hashchange", showTab);
showTab();
showControls();

reporting(async () => {
  const { id, max_model_len: context } = await model;
  byId("model").textContent = id;
  byId("model").classList.add("connected");
  const slider = controls.elements.max_tokens;
  slider.max = Math.min(slider.max, context / 2); // leaves room for a prompt
  showControls();
})();
