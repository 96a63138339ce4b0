// Text reaches the page through textContent only, so it is never read as HTML.

export const byId = (id) => document.getElementById(id);

export function element(tag, className, text = "") {
  return Object.assign(document.createElement(tag), { className, textContent: text });
}

/** Wraps an async action so that its failure shows on the page. */
export function reporting(action) {
  return async (...args) => {
    byId("error").hidden = true;
    try {
      await action(...args);
    } catch (error) {
      if (error.name !== "AbortError") Object.assign(byId("error"), { textContent: error.message, hidden: false });
    }
  };
}
