// The API key, which is stored only while the server accepts it, and only for this tab.

import { byId } from "./dom.js";

const dialog = byId("key-dialog");
let key = sessionStorage.getItem("key");

/** Calls `send` with the key's header, and asks for another key for as long as the server answers 401. */
export async function withKey(send) {
  for (;;) {
    const offered = key;
    const response = await send(offered ? { Authorization: `Bearer ${offered}` } : {});
    if (response.status !== 401) {
      if (offered && response.ok) sessionStorage.setItem("key", offered);
      return response;
    }
    if (offered === key) await askForKey(); // otherwise one was entered while this request was under way
  }
}

function askForKey() {
  sessionStorage.removeItem("key");
  byId("key-refused").textContent = key ? "The server refused that key." : "";
  dialog.showModal();
  return new Promise((resolve) => dialog.addEventListener("close", resolve, { once: true }));
}

dialog.addEventListener("close", () => {
  key = byId("key").value.trim();
  byId("key").value = "";
});
