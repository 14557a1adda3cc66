// The same turn as an AIChatAgent of Cloudflare's Agents SDK, which also stores its stream's chunks.
import { AIChatAgent } from "@cloudflare/ai-chat";
import { routeAgentRequest } from "agents";
import { convertToModelMessages, stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const usage = { inputTokens: { total: 0 }, outputTokens: { total: 0 } };

const model = {
  specificationVersion: "v3",
  provider: "scripted",
  modelId: "scripted",
  supportedUrls: {},
  async doStream({ prompt }) {
    const calls = prompt.at(-1).role === "user";
    const parts = [
      { type: "text-start", id: "t" },
      ...Array.from({ length: 20 }, () => ({ type: "text-delta", id: "t", delta: "d".repeat(10) })),
      { type: "text-end", id: "t" },
      ...(calls ? [{ type: "tool-call", toolCallId: crypto.randomUUID(), toolName: "lookup", input: "{}" }] : []),
      { type: "finish", finishReason: { unified: calls ? "tool-calls" : "stop" }, usage },
    ];
    return { stream: new ReadableStream({ start: (stream) => (parts.forEach((part) => stream.enqueue(part)), stream.close()) }) };
  },
};
const tools = { lookup: tool({ inputSchema: z.object({}), execute: async () => "r".repeat(200) }) };

export class Session extends AIChatAgent {
  async onChatMessage() {
    const messages = await convertToModelMessages(this.messages);
    return streamText({ model, messages, tools, stopWhen: stepCountIs(5) }).toUIMessageStreamResponse();
  }
}

export default { fetch: (request, env) => routeAgentRequest(request, env) };
