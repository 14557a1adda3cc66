import assert from "node:assert/strict";
import { test } from "node:test";
import { Chat, sdk } from "./chat.js";
import { serverIsUp, until, url } from "./support.js";

const api = `${url}/v1/chat/bot`;
const open = (messages) =>
  new Chat({
    id: "s",
    messages,
    transport: new sdk.DefaultChatTransport({ api }),
    sendAutomaticallyWhen: sdk.lastAssistantMessageIsCompleteWithApprovalResponses,
  });
const load = async () => (await (await fetch(`${api}/s/messages`)).json()).messages;
const parts = (messages) => messages.at(-1).parts;
const text = (messages) => parts(messages).filter((p) => p.type === "text").map((p) => p.text).join("");
const call = (messages) => parts(messages).find((part) => part.type.startsWith("tool-"));

/** What a page does when its stream has broken. */
async function reload(chat) {
  await until(() => chat.status === "error");
  await until(serverIsUp);
  const again = open(await load());
  await again.resumeStream();
  return open(await load());
}

test("an approval, a kill in mid-reply, a kill in mid-tool, and a memory of it all", async () => {
  let chat = open();
  await chat.sendMessage({ text: "call pay" });
  assert.deepEqual([text(chat.messages), call(chat.messages).state], ["Calling.", "approval-requested"]);

  await chat.addToolApprovalResponse({ id: call(chat.messages).approval.id, approved: true });
  await until(() => text(chat.messages).startsWith("Calling.Got"));
  assert.equal(chat.status, "streaming");
  process.kill(Number(process.env.SERVER_PID), "SIGKILL");
  chat = await reload(chat);
  assert.deepEqual([text(chat.messages), call(chat.messages).output], ["Calling.Got paid x", "paid x"]);

  chat.sendMessage({ text: "call fatal" });
  chat = await reload(chat);
  assert.match(call(chat.messages).errorText, /may or may not/);
  assert.match(text(chat.messages), /^Calling.Got .*may or may not/);

  await chat.sendMessage({ text: "hi" });
  assert.equal(text(chat.messages), "hi 3");
});
