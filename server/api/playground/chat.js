import { byId, element, reporting } from "./dom.js";
import { busy, generate } from "./generate.js";

const transcript = byId("transcript");
const input = byId("message");
let history = [];

async function send() {
  const question = { role: "user", content: input.value };
  const system = byId("system").value ? [{ role: "system", content: byId("system").value }] : [];
  const asked = element("div", "turn user", question.content);
  const answered = element("div", "turn assistant");
  const [reasoning, content] = [element("div", "reasoning"), element("span", "content")];
  answered.append(reasoning, content);
  transcript.append(asked, answered);
  answered.scrollIntoView();
  input.value = "";
  try {
    await generate("chat/completions", { messages: [...system, ...history, question] }, ({ delta }) => {
      const following = transcript.scrollHeight - transcript.scrollTop - transcript.clientHeight < 60;
      reasoning.textContent += delta.reasoning_content ?? "";
      content.textContent += delta.content ?? "";
      if (following) transcript.scrollTop = transcript.scrollHeight;
    });
  } catch (error) {
    // The turn did not happen, and the user can send it again.
    asked.remove();
    answered.remove();
    input.value ||= question.content;
    throw error;
  }
  history.push(question, { role: "assistant", content: content.textContent });
}

byId("composer").addEventListener("submit", (event) => {
  event.preventDefault();
  if (!busy()) reporting(send)();
});

input.addEventListener("keydown", (event) => {
  if (event.key === "Enter" && !event.shiftKey && !event.isComposing) {
    event.preventDefault();
    input.form.requestSubmit();
  }
});

byId("new-chat").addEventListener("click", () => {
  history = [];
  transcript.replaceChildren();
});
