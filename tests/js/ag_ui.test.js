import assert from "node:assert/strict";
import { test } from "node:test";
import { HttpAgent } from "@ag-ui/client";
import { go, newId, until, url } from "./support.js";

const open = (threadId = newId()) => new HttpAgent({ url: `${url}/v1/ag-ui/bot`, threadId });
const contents = (agent) => agent.messages.map((message) => message.content ?? "");

function say(agent, content, ...rest) {
  agent.addMessage({ id: newId(), role: "user", content });
  return agent.runAgent(...rest);
}

test("a turn streams its messages, tool call and state, and a new client gets the history", async () => {
  const agent = open();
  await say(agent, "add");
  assert.deepEqual([contents(agent), agent.state], [["add", "Adding. ", "3", "ok: 3"], { sum: 3 }]);
  const fresh = open(agent.threadId);
  await fresh.runAgent();
  assert.deepEqual([fresh.messages, fresh.state], [agent.messages, agent.state]);
});

test("the client's state is saved only with the version that it came from", async () => {
  const agent = open();
  let stateVersion;
  agent.subscribe({ onCustomEvent: ({ event }) => void (stateVersion = event.value) });
  agent.setState({ blind: true });
  await say(agent, "hi");
  assert.deepEqual(agent.state, {});
  agent.setState({ theme: "dark" });
  await say(agent, "add", { forwardedProps: { stateVersion } });
  assert.deepEqual(agent.state, { theme: "dark", sum: 3 });
  await assert.rejects(say(agent, "hi", { forwardedProps: { stateVersion: 1 } }), /409/);
});

for (const [text, entry, reply] of [
  ["pay", { status: "resolved", payload: { approved: true } }, "ok: paid 5"],
  ["pay", { status: "cancelled" }, "denied: The call was denied."],
  ["delegate", { status: "resolved", payload: true }, "ok: ok: paid 5"],
]) {
  test(`an interrupt for ${text} is ${entry.status}`, async () => {
    const agent = open();
    await say(agent, text);
    const [interrupt] = agent.pendingInterrupts;
    await agent.runAgent({ resume: [{ interruptId: interrupt.id, ...entry }] });
    assert.deepEqual([contents(agent).at(-1), agent.pendingInterrupts], [reply, []]);
  });
}

test("a client tool is answered with a tool message", async () => {
  const agent = open();
  await say(agent, "locate");
  const toolCallId = agent.messages.at(-1).toolCalls[0].id;
  agent.addMessage({ id: newId(), role: "tool", toolCallId, content: "Oslo" });
  await agent.runAgent();
  assert.deepEqual(contents(agent), ["locate", "", "Oslo", "ok: Oslo"]);
});

test("a retried reply does not show twice", async () => {
  const agent = open();
  const running = say(agent, "flaky");
  await until(() => contents(agent).at(-1) === "first try ");
  go(agent.threadId);
  await running;
  assert.deepEqual(contents(agent), ["flaky", "flaky 1"]);
});

test("an image reaches the model, and a failure is a run error", async () => {
  const agent = open();
  const image = { type: "image", source: { type: "data", value: "cG5n", mimeType: "image/png" } };
  await say(agent, [{ type: "text", text: "see" }, image]);
  assert.equal(contents(agent).at(-1), "see 1 file");
  let failure;
  await say(agent, "fail", {}, { onRunErrorEvent: ({ event }) => void (failure = event.message) });
  assert.equal(failure, "No credit.");
});
