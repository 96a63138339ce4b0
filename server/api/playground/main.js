// The frame: its tabs, clicks in its panels, and the state of the server.

import "./chat.js";
import { checkServer, choose, learnTemplate, model } from "./client.js";
import { refresh } from "./complete.js";
import { byId, focusField, reporting } from "./dom.js";
import { picker, showModels } from "./picker.js";
import { fitContext } from "./sampling.js";

const CHECK_INTERVAL = 2000; // ms

const tabs = [...document.querySelectorAll("[role=tab]")];
const panelOf = (tab) => byId(tab.getAttribute("aria-controls"));

function showTab() {
  const wanted = location.hash || (model?.chats === false ? "#complete" : "#chat");
  const chosen = tabs.find((tab) => `#${panelOf(tab).id}` === wanted) ?? tabs[0];
  for (const tab of tabs) {
    tab.ariaSelected = tab === chosen;
    panelOf(tab).hidden = tab !== chosen;
  }
  if (!byId("complete").hidden) refresh();
}

async function openModel() {
  fitContext(model.max_model_len);
  await reporting(byId("chat-error"), () => learnTemplate(model));
  showTab();
}

async function watchServer() {
  const known = model;
  try {
    await checkServer();
    byId("connection").textContent = "";
    if (model && model !== known) openModel();
  } catch (error) {
    byId("connection").textContent = `${error.message} Trying again…`;
  }
  showModels();
  setTimeout(watchServer, CHECK_INTERVAL);
}

/** A button in a panel gives way to another when clicked. That one must get neither a second click nor the focus. */
function onPanelClick(event) {
  if (!event.target.matches("main button, main button *, #next")) return; // an expired candidate passes clicks to #next
  focusField();
  if (event.detail > 1) {
    event.preventDefault();
    event.stopPropagation();
  }
}

for (const tab of tabs) tab.addEventListener("click", () => (location.hash = panelOf(tab).id));
picker.addEventListener("change", () => {
  choose(picker.value);
  openModel();
});
addEventListener("hashchange", showTab);
addEventListener("click", onPanelClick, { capture: true });
showTab();
watchServer();
