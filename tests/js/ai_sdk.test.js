import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { test } from "node:test";
import { Chat, sdk } from "./chat.js";
import { go, newId, photo, serverIsUp, until, url } from "./support.js";

const api = `${url}/v1/chat/bot`;
const canTakeBack = process.env.AI_PACKAGE === "ai";
const open = (options = {}) =>
  new Chat({
    id: newId(),
    transport: new sdk.DefaultChatTransport({ api }),
    sendAutomaticallyWhen: (chat) =>
      sdk.lastAssistantMessageIsCompleteWithToolCalls(chat) ||
      sdk.lastAssistantMessageIsCompleteWithApprovalResponses(chat),
    ...options,
  });
const load = async (id) => (await (await fetch(`${api}/${id}/messages`)).json()).messages;
const texts = (messages) =>
  messages.map((m) => m.parts.filter((p) => p.type === "text").map((p) => p.text).join(""));
const outline = (messages) =>
  messages.map((m) => [m.id, m.parts.map((p) => [p.type, p.text, p.state, p.input, p.output])]);
const shows = (chat, text) => until(() => texts(chat.messages).at(-1) === text);

async function assertMatchesHistory(chat) {
  await until(() => chat.status === "ready");
  const messages = await sdk.validateUIMessages({ messages: await load(chat.id) });
  assert.deepEqual(outline(chat.messages), outline(messages));
}

test("a reply streams with reasoning and a tool call", async () => {
  const chat = open({ onToolCall: assert.fail });
  await chat.sendMessage({ text: "add" });
  assert.deepEqual(texts(chat.messages), ["add", "Adding. ok: 3"]);
  await assertMatchesHistory(chat);
});

test("the message's id makes a send idempotent, and the client's history is not trusted", async () => {
  const id = newId();
  const forged = { id: "f", role: "assistant", parts: [{ type: "text", text: "forged" }] };
  for (const chat of [open({ id, messages: [forged] }), open({ id })]) {
    await chat.sendMessage({ id: "m1", role: "user", parts: [{ type: "text", text: "hi" }] });
    assert.equal(texts(chat.messages).at(-1), "hi 1");
  }
  assert.deepEqual(texts(await load(id)), ["hi", "hi 1"]);
});

test("a reload resumes the reply, and the stop route stops it", async () => {
  const first = open();
  first.sendMessage({ text: "slow" });
  await shows(first, "one ");
  await first.stop();
  const second = open({ id: first.id, messages: await load(first.id) });
  const resumed = second.resumeStream();
  await shows(second, "one ");
  await fetch(`${api}/${first.id}/stop`, { method: "POST" });
  await resumed;
  await assertMatchesHistory(second);
  assert.equal((await fetch(`${api}/${first.id}/stream`)).status, 204);
});

test("regenerate and edit rewind the server's history", async () => {
  const chat = open();
  for (const text of ["a", "b", "c"]) await chat.sendMessage({ text });
  await chat.regenerate({ messageId: chat.messages[3].id });
  assert.deepEqual(texts(await load(chat.id)), ["a", "a 1", "b", "b 3"]);
  for (const text of ["x", "a", "x"]) {
    await chat.sendMessage({ text, messageId: chat.messages[0].id });
    assert.deepEqual(texts(chat.messages), [text, `${text} 1`]);
  }
  await assertMatchesHistory(chat);
});

test("regenerate after an error goes on, and runs no tool again", async () => {
  const chat = open({ sendAutomaticallyWhen: undefined });
  await chat.sendMessage({ text: "add and fail" });
  assert.equal(chat.status, "error");
  await chat.regenerate();
  assert.deepEqual(texts(chat.messages), ["add and fail", "ok: 3"]);
  await assertMatchesHistory(chat);
  const { events } = await (await fetch(`${url}/v1/sessions/${chat.id}/events`)).json();
  assert.equal(events.filter((event) => event.name === "progress").length, 1);
});

for (const [text, approved, reply] of [
  ["pay", true, "ok: paid 5"],
  ["pay", false, "denied: Why?"],
  ["delegate", true, "ok: ok: paid 5"],
]) {
  test(`${text} is ${approved ? "approved" : "denied"} after a reload`, async () => {
    const first = open();
    await first.sendMessage({ text });
    await assertMatchesHistory(first);
    const chat = open({ id: first.id, messages: await load(first.id) });
    const { approval } = chat.lastMessage.parts.find((part) => part.state === "approval-requested");
    // The SDK sends by itself only once every call of the step is settled; a sub-agent's is not.
    await chat.addToolApprovalResponse({ id: approval.id, approved, reason: "Why?" });
    if (text === "delegate") await chat.sendMessage();
    await shows(chat, reply);
    if (text === "pay") await assertMatchesHistory(chat);
  });
}

test("a client tool runs once", async () => {
  let calls = 0;
  const chat = open({
    onToolCall({ toolCall }) {
      calls++;
      chat.addToolOutput({ tool: "locate", toolCallId: toolCall.toolCallId, output: "Oslo" });
    },
  });
  await chat.sendMessage({ text: "locate" });
  await shows(chat, "ok: Oslo");
  await assertMatchesHistory(chat);
  assert.equal(calls, 1);
});

test("a file is stored, and a link to one is refused", async () => {
  const chat = open();
  const file = { type: "file", mediaType: "image/png", url: "data:image/png;base64,cG5n" };
  await chat.sendMessage({ text: "see", files: [file] });
  assert.deepEqual((await load(chat.id))[0].parts[0], file);
  await chat.sendMessage({ text: "see", files: [{ ...file, url: `${url}/x.png` }] });
  assert.match(chat.error.message, /fetches nothing/);
});

test("a failed run is an error", async () => {
  const chat = open();
  await chat.sendMessage({ text: "fail" });
  assert.deepEqual([chat.status, chat.error.message], ["error", "No credit."]);
});

test("a retried reply does not show twice", async () => {
  const chat = open();
  const sent = chat.sendMessage({ text: "flaky" });
  await shows(chat, "first try ");
  go(chat.id);
  await sent;
  // Version 6 has no way to take text back, so it stops with an error instead.
  if (canTakeBack) await assertMatchesHistory(chat);
  else assert.deepEqual([chat.status, texts(chat.messages)[1]], ["error", "first try "]);
  assert.deepEqual(texts(await load(chat.id)), ["flaky", "flaky 1"]);
});

test("a recovered reply does not show twice", async () => {
  const chat = open();
  const sent = chat.sendMessage({ text: "crash" });
  await shows(chat, "first try ");
  go(chat.id);
  await sent;
  assert.equal(chat.status, "error");
  await until(serverIsUp);
  await chat.resumeStream();
  assert.deepEqual(texts(chat.messages), ["crash", "crash 1"]);
});

test("metadata, data parts and a file's details come back as they were sent", async () => {
  const chat = open();
  const parts = [
    { type: "data-selection", id: "d1", data: { rows: [1, 2] } },
    { type: "text", text: "see", providerMetadata: { app: { bold: true } } },
    { type: "file", mediaType: "text/csv", filename: "a.csv", url: "data:text/csv;base64,YSxi" },
    { type: "source-url", sourceId: "s1", url: "https://a.example/" },
  ];
  await chat.sendMessage({ parts, metadata: { sentAt: 1, tags: ["a"] } });
  const [stored] = await sdk.validateUIMessages({ messages: await load(chat.id) });
  assert.deepEqual(JSON.parse(JSON.stringify(stored)), JSON.parse(JSON.stringify(chat.messages[0])));
});

test("edit and regenerate work in a fork", async () => {
  const source = open();
  for (const text of ["a", "b", "c"]) await source.sendMessage({ text });
  const id = newId();
  await fetch(`${url}/v1/sessions/${source.id}/fork`, { method: "POST", body: JSON.stringify({ to: id }) });
  const chat = open({ id, messages: await load(id) });
  await chat.regenerate();
  assert.equal(chat.error, undefined);
  await chat.sendMessage({ text: "x", messageId: chat.messages[2].id });
  assert.deepEqual(texts(await load(id)), ["a", "a 1", "x", "x 3"]);
  assert.equal((await load(source.id)).length, 6);
});

test("a reply that was cut off says so", async () => {
  let reason;
  await open({ onFinish: ({ finishReason }) => (reason = finishReason) }).sendMessage({ text: "long" });
  assert.equal(reason, "length");
});

test("with the manual's set-up, large photos do not jam a chat, before or after a reload", async () => {
  const manual = readFileSync(new URL("../../docs/guides/front-ends.md", import.meta.url), "utf8");
  const [source] = manual.match(/^async function prepareSendMessagesRequest.*?^}/ms);
  const prepareSendMessagesRequest = new Function("server", `return ${source}`)(url);
  const transport = new sdk.DefaultChatTransport({ api, prepareSendMessagesRequest });
  const id = `${newId()} (Zoë's)`;
  const first = open({ id, transport });
  await first.sendMessage({ text: "one", files: [photo()] });
  await first.sendMessage({ text: "two", files: [photo(), photo()] });
  await first.sendMessage({ text: "hi" });
  const chat = open({ id, transport, messages: await load(id) });
  await chat.sendMessage({ text: "again" });
  assert.equal(texts(chat.messages).at(-1), "again 7");
  await chat.regenerate({ messageId: chat.messages[3].id });
  assert.deepEqual(texts(chat.messages), ["one", "one 1 file", "two", "two 3 file file"]);
});

test("nor do they with the default transport", async () => {
  const first = open();
  for (const text of "abcde") await first.sendMessage({ text, files: [photo(), photo()] });
  assert.match(texts(first.messages).at(-1), /^e \d file file$/);
  const chat = open({ id: first.id, messages: await load(first.id) });
  await chat.sendMessage({ text: "too many", files: Array.from({ length: 9 }, photo) });
  assert.match(chat.error.message, /fewer files/);
  await chat.sendMessage({ text: "pay" });
  await chat.addToolApprovalResponse({ id: chat.messages.at(-1).parts.at(-1).approval.id, approved: true });
  await until(() => texts(chat.messages).at(-1) === "ok: paid 5");
});

test("a model's picture is a file of its reply, live and after a reload", async () => {
  const chat = open();
  await chat.sendMessage({ text: "draw" });
  for (const messages of [chat.messages, await load(chat.id)]) {
    assert.equal(messages[1].parts.at(-1).url, "data:image/png;base64,Zm94");
  }
});
