// What outlives a reload. It belongs to the tab, and ends with it.

/** Returns what the last page kept under `name`, and keeps what `read` gives for the next. */
export function keep(name, read) {
  document.addEventListener("visibilitychange", () => sessionStorage.setItem(name, JSON.stringify(read())));
  return JSON.parse(sessionStorage.getItem(name));
}

export function keepFields(...fields) {
  for (const field of fields) field.value = keep(field.id || field.name, () => field.value) ?? field.value;
}
