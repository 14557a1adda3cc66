import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { test } from "node:test";
import { HttpAgent } from "@ag-ui/client";
import { go, newId, photo, until, url } from "./support.js";

const open = (threadId = newId()) => new HttpAgent({ url: `${url}/v1/ag-ui/bot`, threadId });
const contents = (agent) => agent.messages.map((message) => message.content ?? "");

function say(agent, content, ...rest) {
  agent.addMessage({ id: newId(), role: "user", content });
  return agent.runAgent(...rest);
}

test("a turn streams its messages, tool call and state, and a new client gets the history", async () => {
  const agent = open();
  await say(agent, "add");
  assert.deepEqual([contents(agent), agent.state], [["add", "Hmm.", "Adding. ", "3", "ok: 3"], { sum: 3 }]);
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

const post = (path, body = {}) => fetch(`${url}${path}`, { method: "POST", body: JSON.stringify(body) });

async function reloaded(agent) {
  const fresh = open(agent.threadId);
  await fresh.runAgent();
  return fresh;
}

test("dropping the last reply gets a new one under a new run id, and the old one under the same", async () => {
  const agent = open();
  await say(agent, "dice", { runId: "first" });
  const rolls = [contents(agent)[1]];
  for (const runId of ["first", "second", "second"]) {
    agent.setMessages(agent.messages.slice(0, 1));
    await agent.runAgent({ runId });
    assert.equal(agent.messages.length, 2);
    rolls.push(contents(agent)[1]);
  }
  assert.deepEqual([rolls[1], rolls[3]], [rolls[0], rolls[2]]);
  assert.notEqual(rolls[2], rolls[0]);
});

test("a second client that knows only the question follows a reply that is under way", async () => {
  const agent = open();
  const running = say(agent, "slow");
  await until(() => contents(agent).at(-1) === "one ");
  const other = open(agent.threadId);
  other.setMessages(agent.messages.slice(0, 1));
  const following = other.runAgent();
  await until(() => contents(other).at(-1) === "one ");
  go(agent.threadId);
  await Promise.all([running, following]);
  assert.deepEqual(other.messages, agent.messages);
});

test("an edit works, in a fork too, and two new messages both arrive", async () => {
  const agent = open();
  for (const text of ["a", "b"]) await say(agent, text);
  const fork = open();
  await post(`/v1/sessions/${agent.threadId}/fork`, { to: fork.threadId });
  fork.setMessages([...agent.messages.slice(0, 2), { ...agent.messages[2], content: "x" }]);
  await assert.rejects(fork.runAgent(), /rewind/);
  await fork.runAgent({ forwardedProps: { rewind: true } });
  fork.addMessage({ id: newId(), role: "user", content: "y" });
  await say(fork, "z");
  assert.deepEqual(contents(await reloaded(fork)), ["a", "a 1", "x", "x 3", "y", "z", "z 6"]);
});

test("the request's tools are client tools, where the agent allows them", async () => {
  const tools = ["paint", "forbidden"].map((name) => ({ name, description: "Do it.", parameters: { type: "object" } }));
  const agent = open();
  await say(agent, "paint", { tools });
  const [call] = agent.messages.at(-1).toolCalls;
  assert.deepEqual(JSON.parse(call.function.arguments).offered.slice(-2), ["helper", "paint"]);
  agent.addMessage({ id: newId(), role: "tool", toolCallId: call.id, content: "red" });
  await agent.runAgent({ tools });
  assert.equal(contents(agent).at(-1), "ok: red");
});

test("reasoning that is taken back does not stay or show twice", async () => {
  const agent = open();
  const running = say(agent, "ponder");
  await until(() => contents(agent).at(-1) === "first thought");
  go(agent.threadId);
  await running;
  assert.deepEqual(contents(agent), ["ponder", "second thought", "so"]);
  assert.deepEqual((await reloaded(agent)).messages, agent.messages);
});

test("all of a message comes back as it was sent", async () => {
  const agent = open();
  const source = { type: "data", value: "YSxi", mimeType: "text/csv" };
  const content = [
    { type: "document", id: "p1", source, metadata: { filename: "a.csv", pages: 1 } },
    { type: "text", text: "see", metadata: { bold: true } },
  ];
  const sent = { id: newId(), role: "user", name: "Ada", encryptedValue: "e", metadata: { n: 1 }, content };
  agent.addMessage(structuredClone(sent));
  await agent.runAgent();
  assert.deepEqual([agent.messages[0], (await reloaded(agent)).messages[0]], [sent, sent]);
});

test("many photos do not jam a chat, and the oldest come back as addresses", async () => {
  let agent = open();
  for (const text of "abcdefg") {
    const source = { type: "data", value: photo().url.split(",")[1], mimeType: "image/png" };
    await say(agent, [{ type: "text", text }, { type: "image", source }]);
  }
  await (agent = open(agent.threadId)).runAgent();
  await say(agent, "hi");
  assert.equal(contents(agent).at(-1), "hi 15");
  const { type, value } = agent.messages[0].content[1].source;
  assert.deepEqual([type, (await (await fetch(new URL(value, url))).arrayBuffer()).byteLength], ["url", 1_600_000]);
});

const events = async (agent) => (await (await fetch(`${url}/v1/sessions/${agent.threadId}/events`)).json()).events;
const toolRuns = async (agent) => (await events(agent)).filter((event) => event.name === "progress").length;

test("a new reply never runs the turn's tools again, however much of it the client dropped", async () => {
  const agent = open();
  await say(agent, "add");
  for (const kept of [-1, 1]) {
    const old = agent.messages.at(-1).id;
    agent.setMessages(agent.messages.slice(0, kept));
    await agent.runAgent();
    assert.deepEqual(contents(agent), ["add", "Hmm.", "Adding. ", "3", "ok: 3"]);
    assert.notEqual(agent.messages.at(-1).id, old);
  }
  assert.equal(await toolRuns(agent), 1);
});

test("a stale tab and a late resend get the history, and change nothing", async () => {
  const agent = open();
  await say(agent, "add", { runId: "first" });
  const [question] = structuredClone(agent.messages);
  await say(agent, "later");
  const stale = open(agent.threadId);
  stale.setMessages([question]);
  await stale.runAgent();
  assert.deepEqual(stale.messages, agent.messages);

  agent.setMessages([{ ...question, content: "edited" }]);
  await agent.runAgent({ forwardedProps: { rewind: true } });
  stale.setMessages([question]);
  await stale.runAgent({ runId: "first" });
  assert.deepEqual([contents(await reloaded(agent)), await toolRuns(agent)], [["edited", "edited 1"], 1]);
});

test("a client tool's answer and a new message in one request both land", async () => {
  const agent = open();
  await say(agent, "locate");
  agent.addMessage({ id: newId(), role: "tool", toolCallId: agent.messages.at(-1).toolCalls[0].id, content: "Oslo" });
  await say(agent, "thanks");
  assert.deepEqual(contents(agent), ["locate", "", "Oslo", "ok: Oslo", "thanks", "thanks 5"]);
});

test("with the manual's set-up, a thread may outgrow the request limit", async () => {
  const manual = readFileSync(new URL("../../docs/guides/front-ends.md", import.meta.url), "utf8");
  const agent = open();
  agent.use(new Function(`return ${manual.match(/^function sendOnlyTheEnd.*?^}/ms)[0]}`)());
  for (const letter of "abc") await say(agent, letter.repeat(1_000_000));
  await say(agent, "hi");
  await say(agent, "locate");
  agent.addMessage({ id: newId(), role: "tool", toolCallId: agent.messages.at(-1).toolCalls[0].id, content: "Oslo" });
  await agent.runAgent();
  assert.deepEqual([agent.messages.length, contents(agent).at(-1)], [12, "ok: Oslo"]);
});
