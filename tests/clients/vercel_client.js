// For Responses and chat: a turn with a call of a tool, and a second, streamed turn.
import { createOpenAI } from "@ai-sdk/openai";
import { generateText, stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const [apiKey, name] = process.argv.slice(2);

async function converse(protocol) {
  const asked = [];
  let sent;
  const provider = createOpenAI({
    baseURL: "http://localhost:8000/v1",
    apiKey,
    fetch: (url, options) => ((sent = JSON.parse(options.body)), fetch(url, options)),
  });
  const weather = tool({
    description: "Looks up the weather.",
    inputSchema: z.object({ city: z.enum(["Paris", "Oslo"]) }),
    execute: async ({ city }) => (asked.push(city), "Sunny."),
  });
  const settings = { model: provider[protocol](name), temperature: 0, maxOutputTokens: 40, maxRetries: 0 };
  const messages = [{ role: "user", content: "What is the weather in Paris?" }];
  const first = await generateText({
    ...settings,
    messages,
    tools: { weather },
    prepareStep: ({ stepNumber }) => ({ toolChoice: stepNumber ? "none" : { type: "tool", toolName: "weather" } }),
    stopWhen: stepCountIs(2),
  });
  messages.push(...first.response.messages, { role: "user", content: "What is the capital of France?" });
  const text = await streamText({ ...settings, messages }).text;
  return { asked, text, references: (sent.input ?? []).filter(({ type }) => type === "item_reference").length };
}

console.log(JSON.stringify({ responses: await converse("responses"), chat: await converse("chat") }));
