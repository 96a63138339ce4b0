// Text reaches the page as text nodes only, so it is never read as HTML.

export const byId = (id) => document.getElementById(id);

export function element(tag, className, text = "") {
  return Object.assign(document.createElement(tag), { className, textContent: text });
}

/** Runs an async action, and shows its failure in `alert`. */
export async function reporting(alert, action) {
  alert.textContent = "";
  try {
    await action();
  } catch (error) {
    if (error.name !== "AbortError") alert.textContent = error.message;
  }
}

/** Changes what a box holds, and keeps its end in view unless the reader has scrolled away. */
export function following(box, change) {
  const atEnd = box.scrollHeight - box.scrollTop - box.clientHeight < 40;
  change();
  if (atEnd) box.scrollTop = box.scrollHeight;
}

/** Gives the focus to the open tab's text area. A phone's keyboard stays down until the user taps there. */
export function focusField() {
  const field = document.querySelector("main:not([hidden]) textarea");
  if (field === document.activeElement) return;
  field.inputMode = "none";
  field.addEventListener("pointerdown", () => (field.inputMode = ""), { once: true });
  field.focus({ preventScroll: true });
}
